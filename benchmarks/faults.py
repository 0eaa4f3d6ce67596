"""Harms real runs, and exits 1 if one does not get over it.

python -m benchmarks faults kills --set learner.device=cuda
"""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import safetensors

from benchmarks.result_file import ResultFile, parser_for

ENDLESS = "run.steps=null run.target_return=null"


class Run:
    def __init__(self, folder: Path, words: str, settings: str) -> None:
        self.folder, self._words, self._log = folder, f"{words} {settings}".split(), folder.with_suffix(".log")
        self.start()

    def start(self, words: str = "") -> None:
        (self.folder / "roles.json").unlink(missing_ok=True)
        command = ["resume", self.folder] if self.folder.exists() else ["train", *self._words, f"run.dir={self.folder}"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([sys.executable, "-m", "stampede", *command, *words.split()], stdout=log)

    def wait(self, condition: Callable[[], Any], every: float = 0.1) -> Any:
        """The condition's first true value, or None if the run ends before."""
        while self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError, LookupError):
                if result := condition():
                    return result
            time.sleep(every)
        return None

    def wait_for_updates(self) -> bool:
        seen = len(self.wait(self.rows) or ())
        return bool(self.wait(lambda: any(row.get("updates_per_second") for row in self.rows()[seen + 1 :])))

    def kill_all(self) -> None:
        driver = psutil.Process(self.process.pid)
        driver.suspend()  # or it would finish its write while its children are looked for
        processes = [driver, *driver.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def stop(self) -> dict:
        self.process.terminate()
        return self.summary()

    def summary(self) -> dict:
        self.process.wait()
        return self.read("summary.json")

    def read(self, name: str) -> dict:
        return json.loads((self.folder / name).read_text())

    def rows(self) -> list[dict]:
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().split("\n")[:-1]]

    def output(self) -> str:
        return self._log.read_text()

    def checkpoints(self) -> set[Path]:
        return set(self.folder.glob("checkpoints/learner-0*.safetensors"))

    def is_saving(self) -> bool:
        """Whether a checkpoint is half written."""
        unfinished = (not (path / "index.safetensors").exists() for path in self.folder.glob("checkpoints/replay-*"))
        return any(self.folder.glob("checkpoints/learner-*.partial")) or any(unfinished)


def kills(scratch: Path, settings: str, total: int = 30) -> Iterator[dict]:
    """SIGKILL to one role after another, up to five in each run, all before the run has reached its target."""
    victims = ["actor 0", "learner", "replay actor", "actor 1", "evaluator"]
    for seed, preset in enumerate(itertools.cycle(["dqn-cartpole", "ppo-cartpole"])):
        if not total:
            return
        run = Run(
            scratch / str(seed),
            f"{preset} seed={seed} actors.count=2 run.log_seconds=0.2 checkpoint.every_seconds=1",
            settings,
        )
        killed = {}
        for victim in random.sample(victims, min(5, total)) if run.wait_for_updates() else ():
            time.sleep(random.uniform(0, 0.5))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid := run.read("roles.json")[victim]["pid"], signal.SIGKILL)
            began = time.monotonic()

            def is_back(run: Run = run, victim: str = victim, pid: int = pid) -> bool:
                return (role := run.read("roles.json")[victim])["pid"] != pid and role["ready"]

            if not run.wait(is_back):  # the others reached the target meanwhile
                break
            killed[victim] = round(time.monotonic() - began, 1)
        summary, total = run.summary(), total - len(killed)
        met = summary["reason"] == "run.target_return"
        yield {"preset": preset, "seconds_to_return": killed, "return": summary["best_eval_return"], "met": met}


def sigkills(scratch: Path, settings: str, total: int = 20) -> Iterator[dict]:
    """SIGKILL to every process of one run, again and again; every other time while it writes a checkpoint."""
    run = Run(scratch / "run", f"dqn-cartpole {ENDLESS} run.log_seconds=0.2 checkpoint.every_seconds=0.5", settings)
    run.wait_for_updates()
    run.wait(lambda: any(run.folder.glob("checkpoints/replay-*/index.safetensors")))
    before = 0
    for trial in range(total):
        known = run.checkpoints()  # the next may have been begun before this start's first update
        run.wait(lambda known=known: len(run.checkpoints() - known) > 1)
        time.sleep(random.uniform(0, 1))
        if trial % 2:
            run.wait(run.is_saving, every=0)
        run.kill_all()
        mid_checkpoint, reached = run.is_saving(), run.rows()[-1]["updates"]
        with safetensors.safe_open(max(run.checkpoints()), "np") as newest:
            saved = json.loads(newest.metadata()["notes"])["counters"]
        with safetensors.safe_open(max(run.folder.glob("checkpoints/replay-*/index.safetensors")), "np") as index:
            heads, depth = index.get_tensor("head"), index.get_tensor("depth")
        rows = int((heads // len(heads)).clip(max=depth).sum())
        run.start()
        run.wait(lambda: run.read("roles.json"))
        trains, said = run.wait_for_updates(), run.output()
        resumed = int(re.search(r"and ([\d,]+) updates\.", said)[1].replace(",", ""))
        whole = f"Resuming at {saved['env_steps']:,} steps and {saved['updates']:,} updates" in said
        met = (
            trains and whole and resumed > before and f"checkpoint with {rows:,} rows" in said and "damaged" not in said
        )
        yield {"mid_checkpoint": mid_checkpoint, "killed_at": reached, "resumed_at": (before := resumed), "met": met}
    run.stop()
    run.start("run.target_return=500 run.seconds=600")
    yield {"return": run.summary()["eval_return"], "met": run.summary()["status"] == "finished"}


def memory(scratch: Path, settings: str) -> Iterator[dict]:
    """Twenty minutes in which the actors could play many times faster than the learner learns."""
    slow = "replay.samples_per_insert=64 replay.capacity=20000 actors.count=2 eval.every_seconds=30"
    run = Run(scratch / "run", f"dqn-cartpole {ENDLESS} run.seconds=1200 {slow}", settings)
    status = run.summary()["status"]
    rows = [row for row in run.rows() if row.get("replay/rows", 0) >= 20000]
    fifths = collections.defaultdict(list)
    for fifth in range(5):
        part = rows[fifth * len(rows) // 5 : (fifth + 1) * len(rows) // 5]
        for key in (key for key in rows[0] if key.startswith(("memory/", "waiting/"))):
            fifths[key].append(round(statistics.median(row[key] for row in part if key in row), 2))
    flat = all(values[-1] < 1.05 * values[0] + 1 for values in fifths.values())
    yield {"full_after_seconds": round(rows[0]["seconds"]), **fifths, "met": flat and status == "finished"}


def soak(scratch: Path, settings: str, minutes: int = 60) -> Iterator[dict]:
    """Checkpoints every 10 s, evaluations, and SIGKILL to another role every three minutes.

    Each process's own memory in MB and its open files, and the folders' sizes in MB, at the end of each quarter.
    """
    os.environ["RAY_TMPDIR"] = str(scratch)
    run = Run(
        scratch / "run",
        f"dqn-cartpole {ENDLESS} actors.count=2 checkpoint.every_seconds=10 eval.every_seconds=20",
        settings,
    )
    run.wait_for_updates()
    victims = itertools.cycle(["actor 0", "learner", "replay actor", "actor 1", "evaluator"])
    began, usage, killed = time.monotonic(), collections.defaultdict(list), 0
    for minute in range(1, minutes + 1):
        time.sleep(max(0, began + 60 * minute - time.monotonic()))
        roles = run.read("roles.json")
        if minute % max(1, minutes // 4) == 0:
            for name, amount in _usage(run, scratch, roles).items():
                usage[name].append(amount)
        if minute % 3 == 1:
            os.kill(roles[next(victims)]["pid"], signal.SIGKILL)
            killed += 1
    summary = run.stop()
    counts = {key: summary[key] for key in ("env_steps", "updates", "evaluations", "restarts")}
    yield {
        "minutes": minutes,
        **counts,
        **usage,
        "met": (summary["status"], summary["restarts"]) == ("stopped", killed),
    }


def _usage(run: Run, scratch: Path, roles: dict) -> dict:
    driver, usage = psutil.Process(run.process.pid), collections.Counter()
    names = {role["pid"]: name for name, role in roles.items()} | {driver.pid: "driver"}
    for process in [driver, *driver.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            name, memory = names.get(process.pid, process.name()), process.memory_info()
            usage[f"{name}: MB"] += round((memory.rss - memory.shared) / 1e6)
            usage[f"{name}: files"] += process.num_fds()
    folders = {"checkpoints": run.folder / "checkpoints", "wandb": run.folder / "wandb", "whole run": run.folder}
    for name, folder in (folders | {"Ray's logs": scratch / "ray" / "session_latest" / "logs"}).items():
        kilobytes = subprocess.run(["du", "-sk", f"{folder}/"], capture_output=True, text=True).stdout.split()[0]
        usage[f"{name}: MB on disk"] = round(int(kilobytes) / 1000, 1)
    return usage


def pause(scratch: Path, settings: str) -> Iterator[dict]:
    """Saves a full table of a million Atari steps while training goes on. Wants a GPU."""
    run = Run(scratch / "run", f"dqn-atari {ENDLESS} run.log_seconds=0.5 checkpoint.every_seconds=150", settings)
    run.wait(run.is_saving)
    first, began = len(run.rows()), time.monotonic()
    run.wait(lambda: not run.is_saving())
    seconds, rows = time.monotonic() - began, run.rows()
    size = sum(path.stat().st_size for path in run.folder.glob("checkpoints/replay-*/*"))
    before, during = rows[first - 21 : first - 1], rows[first - 2 :]
    moved = [now["seconds"] for then, now in itertools.pairwise(during) if now["updates"] > then["updates"]]
    yield {
        "rows": max(row.get("replay/rows", 0) for row in before),
        "gigabytes": round(size / 1e9, 1),
        "seconds_to_write": round(seconds, 1),
        "steps_per_second_before": _rate(before),
        "steps_per_second_during": _rate(during),
        "longest_gap_between_reports_of_updates": round(max(b - a for a, b in itertools.pairwise(moved)), 2),
        "met": run.stop()["status"] == "stopped",
    }


def _rate(rows: list[dict]) -> int:
    return round((rows[-1]["env_steps"] - rows[0]["env_steps"]) / (rows[-1]["seconds"] - rows[0]["seconds"]))


def main() -> int:
    trials = {function.__name__: function for function in (kills, sigkills, memory, soak, pause)}
    parser = parser_for("faults", __doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--set", default="", help="settings for every run")
    results, missed = ResultFile(options := parser.parse_args()), False
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for result in trials[options.trial](Path(scratch), options.set):
            results.add({"trial": options.trial, "variant": options.set} | result)
            missed |= not result["met"]
    return int(missed)
