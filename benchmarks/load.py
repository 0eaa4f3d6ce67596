"""Time and memory of reading a dataset, and the update rate with it in memory or on disk.

    python -m benchmarks load --formats csv parquet npz hdf5 --steps 1e6 1e7
    python -m benchmarks load --formats hdf5 --steps 1e7 --columns 200 --updates 2000 --on-disk --cap 2

Numbers are random. Each measurement has a new process. `--cap` limits its own memory (RLIMIT_DATA) to that many GB,
which does not count the system's cache of files.
"""

import itertools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import stampede
from benchmarks.result_file import ResultFile, parser_for
from stampede.service.config.load import load_config
from stampede.service.training.task import inspect_task

_EPISODE = 1000  # steps


def write(path: Path, steps: int, columns: int) -> dict:
    """Returns the settings that name it. A table's episodes are interleaved, and have text for names."""
    rng, index = np.random.default_rng(0), np.arange(steps)
    observations, actions, rewards = rng.random((steps, columns), np.float32), index % 4, rng.random(steps, np.float32)
    if path.suffix in (".csv", ".parquet"):
        numbers = {f"x{place}": column for place, column in enumerate(observations.T)}
        day, shop = np.divmod(index, steps // _EPISODE)
        table = pa.table(numbers | {"shop": np.char.add("S", shop.astype(str)), "day": day, "a": actions, "r": rewards})
        (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(table, path)
        named = {"episode": "shop", "time": "day", "observations": list(numbers), "action": "a", "reward": "r"}
        return {"dataset.path": path} | {f"dataset.columns.{key}": value for key, value in named.items()}
    log = {"observations": observations, "actions": actions, "rewards": rewards}
    log |= {"terminals": index % _EPISODE == _EPISODE - 1}
    if path.suffix == ".npz":
        np.savez(path, **log)
    else:
        with h5py.File(path, "w") as file:
            file.update(log)
    return {"dataset.path": path, "dataset.action_count": 4}


def read(settings: dict) -> dict:
    config = load_config("iql", settings)
    before, began, used = _peak_megabytes(), time.monotonic(), time.process_time()
    inspect_task(config)
    seconds = {"seconds": round(time.monotonic() - began, 1), "cpu_seconds": round(time.process_time() - used, 1)}
    return seconds | {"added_mb": round(_peak_megabytes() - before)}


def train(settings: dict, cap: float | None) -> dict:
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)
    summary = stampede.train("iql", settings | {"run.backend": "local", "wandb.mode": "disabled"})
    return {"updates_per_second": round(summary.updates_per_second, 1), "startup": round(summary.startup_seconds, 1)}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    parser = parser_for("load", __doc__)
    parser.add_argument("--formats", nargs="+", choices=("csv", "parquet", "npz", "hdf5"), required=True)
    parser.add_argument("--steps", type=float, nargs="+", default=[1e6])
    parser.add_argument("--columns", type=int, default=10, help="of an observation")
    parser.add_argument("--updates", type=int, help="train instead of only reading")
    parser.add_argument("--on-disk", action="store_true")
    parser.add_argument("--cap", type=float)
    results = ResultFile(options := parser.parse_args())
    asked = {key: getattr(options, key) for key in ("columns", "on_disk", "cap")}
    for kind, steps in itertools.product(options.formats, map(int, options.steps)):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with pool, tempfile.TemporaryDirectory() as folder:
            settings = pool.submit(write, path := Path(folder, f"log.{kind}"), steps, options.columns).result()
            settings |= {"replay.directory": folder if options.on_disk else None, "run.dir": Path(folder, "run")}
            settings |= {"run.updates": options.updates or 1, "eval.every_seconds": 1e9}
            job = pool.submit(train, settings, options.cap) if options.updates else pool.submit(read, settings)
            result = {"format": kind, "steps": steps, "file_mb": round(path.stat().st_size / 1e6)} | job.result()
        results.add(asked | result)
