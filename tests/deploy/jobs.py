"""The `ray job` command of a user who has the token, and a folder with an environment that the nodes lack."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.end_to_end.commands import ROOT

# Without periodic checkpoints, the only one is that of the stop.
ENDLESS = "run.steps=null run.target_return=null run.log_seconds=0.5 checkpoint.every_seconds=1e6"
SMALL = "actors.count=1 actors.envs=8 eval.every_seconds=1e6 eval.episodes=1 wandb.mode=disabled"


class Jobs:
    def __init__(self, folder, address, token, prefix=()):
        """`prefix` runs a command where `address` can be reached."""
        self.folder, self._prefix = shutil.copytree(ROOT / "examples" / "warehouse", folder), prefix
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_API_SERVER_ADDRESS": f"http://{address}",
            "RAY_AUTH_TOKEN": token.strip(),
            "no_proxy": "*",
        }

    def start(self, words, **variables):
        return subprocess.Popen(
            [*self._prefix, *shlex.split(words)],
            cwd=self.folder,
            env=self.environment | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def submit(self, name, overrides):
        documented = re.search(r"^ray job submit .*", (ROOT / "docs" / "clusters.md").read_text(), re.MULTILINE)[0]
        return self.start(f"{documented.replace('submit', f'submit --submission-id {name}')} {overrides}")


def ended(process):
    output, _ = process.communicate(timeout=240)
    return process.returncode, output
