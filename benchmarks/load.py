"""Time and memory of reading a float64 dataset of HalfCheetah's sizes into a replay table: python benchmarks/load.py"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from stampede.replay.buffer import ReplayBuffer
from stampede.replay.chunks import DATASET, Chunk
from stampede.service.config.load import load_config
from stampede.service.placement import Resources
from stampede.service.plan import plan_run
from stampede.service.task import inspect_task


def write(path: Path, steps: int) -> None:
    rng = np.random.default_rng(0)
    observations = rng.random((steps + 1, 17))
    log = {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": rng.random((steps, 6)),
        "rewards": rng.random(steps),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % 1000 == 999,
    }
    if path.suffix == ".npz":
        np.savez(path, **log)
    else:
        with h5py.File(path, "w") as file:
            file.update(log)


def load(path: Path, steps: int) -> None:
    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    settings = {"env.id": None, "dataset.path": path, "dataset.action_low": -1, "dataset.action_high": 1}
    config = load_config("cql-mujoco", settings)
    before, began = peak_megabytes(), time.monotonic()
    plan = plan_run(config, inspect_task(config), Resources(2, 0, 1e12))
    read, grown = time.monotonic() - began, peak_megabytes() - before
    buffer = ReplayBuffer(plan.learner.experience.table, seed=0)
    while plan.dataset.pieces:
        buffer.insert(Chunk(DATASET, 0, 0, plan.dataset.pieces.popleft()))
    print(
        f"{path.suffix:6}{steps:>11,} steps, file {path.stat().st_size / 1e6:5.0f} MB: read in {read:4.1f} s with "
        f"{grown:5.0f} MB more at the peak; in the table after {time.monotonic() - began:4.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    for name in ("log.npz", "log.hdf5"):
        for steps in (1_000_000, 10_000_000):
            with tempfile.TemporaryDirectory() as folder:
                for job in (write, load):  # each in a new process, which has a peak of its own
                    process = multiprocessing.get_context("spawn").Process(target=job, args=(Path(folder, name), steps))
                    process.start()
                    process.join()
                    if process.exitcode:
                        raise SystemExit(1)
