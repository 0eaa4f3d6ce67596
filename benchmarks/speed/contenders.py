"""Who can run a workload, and the command for each."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.speed.workloads import WORKLOADS, Workload

_ENDLESS = "run.updates=null run.target_return=null run.log_seconds=0.5"
VARIANTS = {
    "stampede": "",
    "compiled": "actors.compile=true learner.compile=true",
    "cold": "",  # with an empty compile cache
    "no-compile": "actors.compile=false learner.compile=false",
    "no-capture": "actors.capture=false learner.capture=false",
    "eager": "actors.compile=false learner.compile=false actors.capture=false learner.capture=false",
    "autotune": "learner.autotune=true",
    "served": "replay.mirror=false",
    "no-overlap": "actors.overlap=false",
}
CEILINGS = ("environments", "update")


def everyone(workload: Workload) -> list[str]:
    if workload.batch:
        return ["stampede", *workload.peers]
    served = ["served"] if workload.pixels and workload.algorithm == "dqn" else []
    return ["stampede", *served, *workload.peers, *(CEILINGS if workload.samples_per_step else ["update"])]


def command(workload: str, contender: str, seed: int, folder: Path) -> list[str]:
    """`contender` is a name and then, for Stampede and the ceilings, settings: `served actors.count=4`."""
    name, *settings = contender.split()
    dataset = None if WORKLOADS[workload].samples_per_step else _dummy_dataset(folder.with_suffix(".npz"))
    settings += [f"dataset.path={dataset}", "run.updates=1e9"] if dataset else []
    if name in VARIANTS:
        steps = "1e12" if WORKLOADS[workload].batch else "1e7"
        words = [
            *WORKLOADS[workload].words(),
            *_ENDLESS.split(),
            f"run.steps={steps}",
            *VARIANTS[name].split(),
            *settings,
        ]
        words = ["stampede", "train", *words, f"seed={seed}", f"run.dir={folder}"]
    elif name in CEILINGS:
        words = ["benchmarks.speed.ceilings", name, workload, folder, "--settings", *settings]
    else:
        words = [f"benchmarks.speed.peers.{name}", workload, folder, "--seed", seed]
        words += ["--dataset", dataset] if dataset else []
    return [sys.executable, "-m", *map(str, words)]


def variables(contender: str, folder: Path) -> dict[str, str]:
    """For its environment."""
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder.with_name("cache"))} if contender == "cold" else {}


def _dummy_dataset(path: Path, steps: int = 100_000) -> Path:
    """Of HalfCheetah's sizes. An update takes as long on these numbers as on any."""
    rng = np.random.default_rng(0)
    seen = rng.standard_normal((steps + 1, 17), np.float32)
    np.savez(
        path,
        observations=seen[:-1],
        next_observations=seen[1:],
        actions=rng.uniform(-1, 1, (steps, 6)).astype(np.float32),
        rewards=rng.standard_normal(steps, np.float32),
        terminals=np.zeros(steps, bool),
        timeouts=np.arange(steps) % 1000 == 999,
    )
    return path
