"""A result file has one line of JSON for each measurement, with the machine and the commit that it was made on."""

import argparse
import json
import os
import subprocess
from pathlib import Path


def parser_for(name: str, description: str) -> argparse.ArgumentParser:
    """It has the options that a `ResultFile` needs."""
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {name}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path("runs", f"{name}.jsonl"), help="a file to append to")
    parser.add_argument("--commit", help="for a copy of the source that has no git history")
    return parser


class ResultFile:
    def __init__(self, options: argparse.Namespace) -> None:
        self.path = options.output
        self.path.parent.mkdir(parents=True, exist_ok=True)
        card = _output_of("nvidia-smi --query-gpu=name --format=csv,noheader") or "no GPU"
        self.machine = f"{card}, {len(os.sched_getaffinity(0))} cores"
        self._commit = options.commit or _output_of("git describe --always --dirty")

    def add(self, result: dict, shown: str | None = None) -> None:
        """Also prints the result, or `shown` in its place."""
        with self.path.open("a") as file:
            print(json.dumps(result | {"machine": self.machine, "commit": self._commit}), file=file)
        print(shown or json.dumps(result), flush=True)


def _output_of(command: str) -> str:
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip()
