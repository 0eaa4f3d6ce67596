"""Steps a second with slow simulators and many copies, beside the ideal and RLlib.

    python -m benchmarks scale slow-dqn --cpus 2
    python -m benchmarks scale uneven --contender appo each=8
    python -m benchmarks scale lander --copies 224 --seconds 300

The simulators sleep, and the embedded cluster claims a CPU for each copy and two more. The rate is that of the last
three quarters of the time after the first update. A load with a target ends when the mean of 20 episodes reaches it.
"""

import itertools
import json
import logging
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import yaml

import stampede
from benchmarks.result_file import ResultFile, parser_for
from benchmarks.scale.loads import LOADS, Load
from stampede.service.launchers import cluster, connection
from stampede.service.launchers.embedded import EmbeddedCluster
from stampede.service.training.placement import Resources


def train(load: Load, copies: int, seconds: float, folder: Path, settings: dict) -> None:
    own = {"env.factory": f"benchmarks.scale.simulators:{load.simulator}", "env.kwargs": load.kwargs}
    own |= {"actors.total_envs": copies, "actors.device": "cpu", "learner.compile": False, "checkpoint.replay": False}
    own |= {"run.dir": folder, "run.seconds": seconds, "run.log_seconds": 0.5, "wandb.mode": "disabled"}
    if load.target is None:
        own |= {"run.steps": None, "eval.episodes": 0}
    else:
        own |= {
            "run.target_return": load.target,
            "eval.env_kwargs": {"ms": 0},
            "eval.share": 1,
            "eval.every_seconds": 1,
        }
    logging.getLogger("stampede").setLevel(logging.WARNING)
    stampede.train(load.preset, own | load.settings | settings)


class Watch(threading.Thread):
    """Notes when the metrics first show an update, and the memory of all processes a few seconds after that."""

    def __init__(self, metrics: Path) -> None:
        super().__init__(daemon=True)
        self._metrics, self.found = metrics, {}

    def rows(self) -> list[dict]:
        lines = self._metrics.read_text().splitlines(keepends=True) if self._metrics.exists() else []
        return [row for row in (json.loads(line) for line in lines if line.endswith("\n")) if row["updates"]]

    def run(self) -> None:
        while not self.rows():
            time.sleep(0.1)
        self.found["first_update"] = round(time.time() - psutil.Process().create_time(), 1)
        processes = psutil.Process().children(recursive=True)
        self.found["memory_mb"] = round(sum(map(_proportional_memory, processes)) / 1e6)


def _proportional_memory(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0


def main() -> None:
    parser = parser_for("scale", __doc__)
    parser.add_argument("load", choices=LOADS)
    parser.add_argument("settings", nargs="*", help="key=value, for the contender")
    parser.add_argument("--contender", choices=("stampede", "appo", "impala"), default="stampede")
    parser.add_argument("--copies", type=int)
    parser.add_argument("--cpus", type=int)
    parser.add_argument("--seconds", type=float, default=20)
    results = ResultFile(options := parser.parse_intermixed_args())
    load, machine = LOADS[options.load], cluster.machine()
    copies = options.copies or load.copies
    settings = {key: yaml.safe_load(value) for key, value in (word.split("=", 1) for word in options.settings)}
    claimed = Resources(options.cpus or copies + 2, machine.gpus, machine.memory)

    with tempfile.TemporaryDirectory() as folder, connection.to_embedded(EmbeddedCluster(claimed)):
        (watch := Watch(Path(folder, "metrics.jsonl"))).start()
        if options.contender == "stampede":
            train(load, copies, options.seconds, Path(folder), settings)
        else:
            from benchmarks.scale import rllib

            rllib.train(options.contender, load, copies, options.seconds, Path(folder), **settings)
        rows = watch.rows()
    moving = [row for row, after in itertools.pairwise(rows) if after["env_steps"] > row["env_steps"]]
    first, last = moving[len(moving) // 4], moving[-1]
    result = {"load": options.load, "contender": options.contender, "copies": copies, "settings": settings}
    result["steps_per_second"] = round((last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"]))
    result |= {"ideal": round(1000 * copies / load.step_ms)} if load.step_ms else {}
    for key in ("waiting/actors", "waiting/learner", "waiting/replay"):
        if shares := [row[key] for row in moving[len(moving) // 4 :] if key in row]:
            result[key] = round(statistics.fmean(shares), 2)
    if load.target is not None:
        result["seconds_to_learn"] = round(rows[0]["seconds"], 1)
        scored = [row for row in rows if "eval/return" in row]
        reached = next((row for row in scored if row["eval/return"] >= load.target), None)
        result["best_return"] = round(max(row["eval/return"] for row in scored))
        result["seconds_to_target"] = reached and round(reached["seconds"], 1)
        result["steps_to_target"] = reached and reached["env_steps"]
    results.add(result | watch.found)
