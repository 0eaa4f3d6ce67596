"""Seconds from the command to the first update, and until the run has reached its target and ended.

python -m benchmarks start dqn-cartpole run.backend=local learner.compile=true
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.result_file import ResultFile, parser_for


def main() -> None:
    parser = parser_for("start", __doc__)
    parser.add_argument("words", nargs="+", help="what follows `stampede train`")
    results = ResultFile(options := parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        own = f"run.dir={folder}", "run.log_seconds=0.2", "wandb.mode=disabled"
        began, metrics = time.monotonic(), Path(folder, "metrics.jsonl")
        with subprocess.Popen([sys.executable, "-m", "stampede", "train", *options.words, *own]) as run:
            while run.poll() is None and not (metrics.exists() and re.search('"updates": [1-9]', metrics.read_text())):
                time.sleep(0.02)
            first_update = time.monotonic() - began
        seconds, summary = time.monotonic() - began, json.loads(Path(folder, "summary.json").read_text())
    times = {"first_update": round(first_update, 1), "seconds": round(seconds, 1)}
    results.add({"command": " ".join(options.words), "reason": summary["reason"]} | times)
