"""Trains a preset on several tasks, and appends one line for each run to a result file.

    python -m benchmarks scores ppo --tasks LunarLander-v3 doorkey --seeds 0 1 2 --output benchmarks/results/ppo.jsonl
    python -m benchmarks scores dqn --tasks Acrobot-v1 inventory --jobs 2 --variants '' 'algorithm.n_step=1'

A line has the settings, the machine, the commit, the curve of evaluations, and the score: the last policy's evaluation.
Seconds count from the command. Runs that share the machine (`--jobs`) give true curves by steps, but not by time.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import yaml

from benchmarks.result_file import ResultFile, parser_for

ROOT = Path(__file__).parents[1]
TASKS = {
    "own": [],  # the preset's
    "doorkey": ["env.id=minigrid:MiniGrid-DoorKey-5x5-v0", "env.observation_keys=image"],
    "inventory": ["env.factory=examples.warehouse.inventory:Inventory"],
    "inventory-box": ["env.factory=examples.warehouse.inventory:Inventory", "env.kwargs.continuous=true"],
    "warehouse": [
        "env.factory=examples.warehouse.warehouse:Warehouse",
        "env.wrappers=[{gymnasium.wrappers:TimeLimit: {max_episode_steps: 100}}]",
    ],
    "playground-humanoid": [
        "env.vector_factory=benchmarks.speed.peers.envs:playground",
        "env.kwargs.task=HumanoidWalk",
    ],
    "pong-not-sticky": ["env.id=ALE/Pong-v5", "env.kwargs.repeat_action_probability=0"],
}
"""Any other task is a Gymnasium id."""

_SECTIONS = ("env", "model", "algorithm", "optimizer", "actors", "replay", "learner", "eval")
_MOST_POINTS = 40


def measure(preset: str, task: str, settings: str, seed: int, timeout: float) -> dict:
    words = [preset, *TASKS.get(task, [f"env.id={task}"]), *settings.split(), f"seed={seed}"]
    result = {"preset": preset, "task": task, "variant": settings, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stampede", "train", *words, f"run.dir={folder}", "wandb.mode=disabled"]
        began = time.monotonic()
        with subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                output = process.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired:
                process.terminate()
                output = process.communicate()[0]
        if not Path(folder, "summary.json").exists() or process.returncode > 0:  # a signal may have hit only its exit
            return result | {"failed": output[-3000:]}
        return result | outcome(Path(folder), time.monotonic() - began)


def outcome(folder: Path, seconds: float) -> dict:
    summary = json.loads((folder / "summary.json").read_text())
    config = yaml.safe_load((folder / "config.yaml").read_text())
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    late = seconds - summary["seconds"]  # what the run's own clock misses: Python's start and its exit
    last_step = next(row["seconds"] for row in rows if row["env_steps"] == summary["env_steps"])
    since_summary = time.time() - (folder / "summary.json").stat().st_mtime

    def curve(key: str, axis: str) -> list[list[float]]:
        points = [[row[axis], round(row["seconds"] + late, 1), round(row[key], 2)] for row in rows if key in row]
        return points[::-1][:: len(points) // _MOST_POINTS + 1][::-1]

    kept = ("status", "reason", "env_steps", "updates", "startup_seconds", "steps_per_second", "bottleneck")
    return {
        "score": summary["eval_return"] if summary["status"] == "finished" else None,
        "episodes": config["eval"]["episodes"],
        "seconds": round(seconds, 1),
        "seconds_after_last_step": round(summary["seconds"] - last_step + since_summary, 1),  # less up to one log line
        **{key: round(summary[key], 1) if isinstance(summary[key], float) else summary[key] for key in kept},
        "evaluations": curve("eval/return", "eval/policy_steps"),  # steps, seconds, return
        "training": curve("train/return", "env_steps"),
        "values": curve("learner/q", "env_steps"),
        "settings": {section: config[section] for section in _SECTIONS},
    }


def main() -> int:
    parser = parser_for("scores", __doc__)
    parser.add_argument("preset")
    parser.add_argument("--tasks", nargs="+", default=["own"], help=f"Gymnasium ids, or {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--variants", nargs="+", default=[""], help="settings, one string for each variant")
    parser.add_argument("--set", default="", help="settings for all of them")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each run")
    options = parser.parse_args()
    results, failed = ResultFile(options), False

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [
            pool.submit(measure, options.preset, task, f"{options.set} {variant}".strip(), seed, options.timeout)
            for seed, task, variant in itertools.product(options.seeds, options.tasks, options.variants)
        ]
        for run in as_completed(runs):
            result = run.result() | {"jobs": options.jobs}
            failed |= "failed" in result
            returns = " ".join(f"{point[2]:.4g}" for point in result.get("evaluations", [])[-10:])
            variant = result["variant"].removeprefix(options.set).strip()
            ending = result.get("failed") or f"{result['env_steps']:,} steps in {result['seconds']:.0f} s: {returns}"
            results.add(result, f"{result['task']} [{variant}] seed {result['seed']}, {ending}")
    return int(failed)
