"""Running Stampede as a user does: in another process, with real Ray and real offline wandb."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import time
import uuid
from pathlib import Path
from unittest import mock

import psutil
import pytest

from stampede.service import cli

ROOT = Path(__file__).parents[2]
STAMPEDE = [sys.executable, "-m", "stampede"]
needs_ray_start = pytest.mark.skipif(" " in sys.executable, reason="`ray start` fails if Python's path has a space")

LOCAL = "run.backend=local"
QUIET = "wandb.mode=disabled"  # which saves two seconds


def add_namesakes(folder):
    """Gives a project a `service` package, an `actors` folder, a `learner.py`, and a wrapper that needs them."""
    files = {
        "service/__init__.py": "",
        "service/api.py": "PRICE = 1",
        "actors/collector.py": "COUNT = 2",
        "learner.py": "RATE = 3",
        "namesakes.py": (
            "import gymnasium, learner\n"
            "from actors import collector\n"
            "from service.api import PRICE\n"
            "class Checked(gymnasium.Wrapper):\n"
            "    def __init__(self, env):\n"
            "        assert (PRICE, collector.COUNT, learner.RATE) == (1, 2, 3)\n"
            "        super().__init__(env)\n"
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return "env.wrappers=[namesakes:Checked]"


class Commands:
    def __init__(self, folder):
        self.folder, self.run_dir, self.mark = folder, folder / "run é", uuid.uuid4().hex
        search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        # Ray's workers overwrite their environment with their title unless SPT_NOENV is set.
        self.environment = os.environ | {"PYTHONPATH": search, "TEST_MARK": self.mark, "SPT_NOENV": "1"}

    def start(self, command, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = self.environment | variables
        return subprocess.Popen(command, cwd=self.folder, env=environment, text=True, process_group=0, **pipes)

    def run(self, command, status=0, **variables):
        return self.finish(self.start(command, **variables), status)

    def finish(self, process, status=0):
        output, error = process.communicate(timeout=240)
        assert process.returncode == status, output + error
        return output + error if status else output

    def here(self, words, status=0):
        """Runs `stampede WORDS` in this process, which saves the seconds that a new one takes to import torch."""
        with (
            contextlib.chdir(self.folder),
            mock.patch.multiple(sys, argv=["stampede", *shlex.split(words)], path=sys.path.copy()),
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as error,
            pytest.raises(SystemExit) as stop,
        ):
            cli.main()
        assert stop.value.code == status, output.getvalue() + error.getvalue()
        return output.getvalue() + error.getvalue() * bool(status)

    def train_here(self, words, status=0):
        return self.here(f"train {words} {LOCAL} {QUIET} 'run.dir={self.run_dir}'", status)

    def train_command(self, words):
        return [*STAMPEDE, "train", *words.split(), f"run.dir={self.run_dir}"]

    def train(self, words, status=0, **variables):
        return self.run(self.train_command(words), status, **variables)

    def resume(self, words="", status=0, **variables):
        return self.run([*STAMPEDE, "resume", self.run_dir, *words.split()], status, **variables)

    def resume_here(self, words="", status=0):
        return self.here(f"resume '{self.run_dir}' {words} {LOCAL}", status)

    def wait_until(self, process, condition, seconds=120):
        """While `process` lives. Files that are not there yet count as not yet."""
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(FileNotFoundError, LookupError):
                if result := condition():
                    return result
            assert process.poll() is None, process.communicate()
            if time.monotonic() > deadline:
                process.kill()
                raise AssertionError(process.communicate())
            time.sleep(0.1)

    def wait_for_more(self, process, key="updates"):
        """Until the run is seen to count `key` up."""
        seen = len(self.wait_until(process, lambda: self.column(key)))
        self.wait_until(process, lambda: self.column(key)[-1] > self.column(key)[seen:][-2])

    @property
    def roles(self):
        return json.loads((self.run_dir / "roles.json").read_text())

    def evaluate(self, *words):
        return json.loads(self.run([*STAMPEDE, "eval", str(self.run_dir), "--json", *words]))

    @property
    def summary(self):
        return json.loads((self.run_dir / "summary.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in (self.run_dir / "metrics.jsonl").read_text().split("\n")[:-1]]

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


def marked_processes(mark):
    """The living processes that descend from the commands with this mark."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found
