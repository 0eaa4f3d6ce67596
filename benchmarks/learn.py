"""Trains once for each seed, then scores a saved policy on fresh episodes, all through the command line.

    python benchmarks/learn.py --seeds 0 1 2 --at-least 475 --within 120 -- dqn-cartpole [key=value ...]

Prints one JSON line for each seed, and exits 1 if any missed a bound. `seconds` is the whole `train` command.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def stampede(*words: object) -> str:
    command = [sys.executable, "-m", "stampede", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(words: list[str], seed: int, episodes: int, policy: str, folder: Path) -> dict[str, float]:
    began = time.monotonic()
    stampede("train", *words, f"seed={seed}", f"run.dir={folder}")
    seconds = time.monotonic() - began
    summary = json.loads((folder / "summary.json").read_text())
    score = json.loads(stampede("eval", folder, "--episodes", episodes, "--policy", policy, "--json"))
    kept = (
        "eval_return",
        "dataset_return",
        "env_steps",
        "updates",
        "startup_seconds",
        "steps_per_second",
        "updates_per_second",
    )
    return {"seed": seed, "return_mean": score["return_mean"], "seconds": seconds} | {
        key: summary[key] for key in kept if summary[key] is not None
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="+", help="what follows `stampede train`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--policy", default="best", help="as for `stampede eval`")
    parser.add_argument("--at-least", type=float, default=-math.inf)
    parser.add_argument("--at-most", type=float, default=math.inf)
    parser.add_argument("--within", type=float, default=math.inf, help="seconds")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    options = parser.parse_args()

    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            folder = Path(options.keep or scratch, f"seed-{seed}")
            result = measure(options.words, seed, options.episodes, options.policy, folder)
            met = options.at_least <= result["return_mean"] <= options.at_most and result["seconds"] <= options.within
            missed |= not met
            rounded = {key: round(value, 2) for key, value in result.items()}
            print(json.dumps({"train": " ".join(options.words), **rounded, "met": met}), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
