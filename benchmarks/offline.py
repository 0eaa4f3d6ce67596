"""Makes a dataset, trains presets on it, and appends one line for each run to a result file.

    python -m benchmarks offline warehouse --train iql bc --seeds 0 1 2 --output benchmarks/results/offline.jsonl
    python -m benchmarks offline pendulum --train cql-pendulum 'cql-pendulum algorithm.max_q_backup=true'

The score is the last policy's mean return over 100 fresh episodes, so no evaluation has helped to pick it. The data is
kept in `--data`, where a recording is made only once. `hopper` and `walker2d` want a GPU.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import yaml

import stampede
from benchmarks.result_file import ResultFile, parser_for
from examples.warehouse.inventory import mean_profit

_WAREHOUSE = Path(__file__).parents[1] / "examples" / "warehouse"
_COLUMNS = "episode=warehouse time=date observations=[stock,due_tomorrow,due_later,weekday] action=order reward=profit"
_WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_QUIET = {"run.backend": "local", "wandb.mode": "disabled"}


class Recording(NamedTuple):
    env: str
    teacher: str  # a preset
    teachers_return: float  # at which it stops
    steps: int
    noise: float


RECORDINGS = {
    "pendulum": Recording("Pendulum-v1", "ppo-pendulum", -180, 4000, 0),
    "hopper": Recording("Hopper-v5", "ppo-mujoco", 1500, 200_000, 0.1),
    "walker2d": Recording("Walker2d-v5", "ppo-mujoco", 2000, 200_000, 0.1),
}


def make_data(task: str, folder: Path) -> list[str]:
    """Returns the settings that name it."""
    folder.mkdir(parents=True, exist_ok=True)
    if task == "warehouse":
        subprocess.run([sys.executable, _WAREHOUSE / "make_logs.py"], cwd=folder, check=True)
        return [f"dataset.path={folder / 'logs.csv'}", *(f"dataset.columns.{word}" for word in _COLUMNS.split())]
    recording, data = RECORDINGS[task], folder / task
    if not data.exists():
        settings = {"env.id": recording.env, "run.target_return": recording.teachers_return, "eval.every_seconds": 3}
        teacher = stampede.train(recording.teacher, _QUIET | settings | {"run.dir": folder / f"{task}-teacher"})
        stampede.record(teacher.run_dir, recording.steps, str(data), noise=recording.noise)
    return [f"env.id={recording.env}", f"dataset.path={data}"]


def measure(task: str, data: list[str], train: str, seed: int, folder: Path) -> dict:
    preset, *words = train.split()
    settings = {key: yaml.safe_load(value) for key, value in (word.split("=", 1) for word in [*data, *words])}
    began = time.monotonic()
    summary = stampede.train(preset, _QUIET | {"eval.every_seconds": 1e9, "seed": seed, "run.dir": folder} | settings)
    result = {"seconds": round(time.monotonic() - began, 1), "updates": summary.updates}
    if task == "warehouse":
        player = stampede.load_policy(folder, "latest")
        score = mean_profit(lambda obs: player.act([*obs[:3], _WEEKDAYS[int(obs[3])]]) // 50)
    else:
        score = stampede.evaluate(folder, which="latest").return_mean
    last: dict = {}
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        last |= json.loads(line)
    values = {key: last[key] for key in ("learner/q", "learner/q_policy") if key in last}
    return {"score": score, "data_return": summary.dataset_return} | result | values


def main() -> None:
    parser = parser_for("offline", __doc__)
    parser.add_argument("task", choices=["warehouse", *RECORDINGS])
    parser.add_argument("--train", nargs="+", default=["iql", "bc"], help="a preset and settings, in one string each")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--data", type=Path, default=Path("runs", "data"))
    options = parser.parse_args()
    results, data = ResultFile(options), make_data(options.task, options.data.resolve())
    for seed, train in itertools.product(options.seeds, options.train):
        with tempfile.TemporaryDirectory() as folder:
            result = measure(options.task, data, train, seed, Path(folder))
        results.add({"task": options.task, "train": train, "seed": seed} | result)
