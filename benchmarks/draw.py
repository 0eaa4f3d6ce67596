"""The time of one prioritized draw and write-back on a CPU, at capacities ten times apart."""

import timeit

import numpy as np
import torch

from benchmarks.result_file import ResultFile, parser_for
from stampede.replay.sampler import Slices, SliceSampler
from stampede.replay.table import Table

LANES, BATCH = 100, 128
FLAG = ((), np.dtype(bool))
LAYOUT = {
    "observation": ((4,), np.dtype(np.float32)),
    "step": ((), np.dtype(np.int32)),
    "terminated": FLAG,
    "truncated": FLAG,
}


def microseconds(capacity: int) -> float:
    table = Table(LAYOUT, LANES, capacity // LANES, 1, torch.device("cpu"))
    sampler = SliceSampler(table, Slices(3, right=2, ends_only=True), alpha=0.6)
    length = table.depth // 10
    for part in range(10):
        rows = {key: column[: length * LANES].clone() for key, column in table.columns.items()}
        rows["step"][:] = torch.arange(part * length, (part + 1) * length).repeat_interleave(LANES)
        sampler.insert(np.tile(np.arange(LANES), length), rows)
    errors = torch.rand(BATCH)
    return min(timeit.repeat(lambda: sampler.update(sampler.draw(BATCH)["id"], errors), number=200, repeat=7)) / 200e-6


def main() -> None:
    results = ResultFile(parser_for("draw", __doc__).parse_args())
    torch.set_num_threads(1)
    for capacity in (10_000, 100_000, 1_000_000, 10_000_000):
        results.add({"rows": capacity, "batch": BATCH, "microseconds": round(microseconds(capacity))})
