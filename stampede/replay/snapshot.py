"""A table and its priorities in pieces: for a checkpoint, and for a new mirror."""

import numpy as np
import torch
from torch import Tensor

from stampede.arrays import Arrays
from stampede.replay.sampler import SliceSampler
from stampede.tensors import to_device, to_host

PIECE_BYTES = 32 << 20


class Snapshot:
    """Iterates over `sampler` as it was when this was made, while inserts go on.

    The first piece is the index: `head`, `depth`, `priority` and `highest`. Each later one holds the rows from
    slot `start` on. A piece is copied when it is asked for, or just before an insert would overwrite it.
    """

    def __init__(self, sampler: SliceSampler) -> None:
        table = self._table = sampler.table
        self._length = max(1, PIECE_BYTES // table.row_bytes)
        self._used = min(table.capacity, int(table.head.max()) // table.lanes * table.lanes)
        index = {"head": table.head, "priority": sampler.tree.leaves[: self._used], "highest": sampler.highest}
        # Oldest first, to stay ahead of the inserts.
        oldest = int(table.head.min()) % table.capacity // self._length * self._length
        starts = sorted(range(0, self._used, self._length), key=lambda start: start < oldest)
        self._left: dict[int, Arrays | None] = {-1: to_host(index) | {"depth": np.array(table.depth)}}
        self._left |= dict.fromkeys(starts)
        table.snapshots.add(self)

    def __iter__(self) -> "Snapshot":
        return self

    def __next__(self) -> Arrays:
        start = next(iter(self._left))
        return self._left.pop(start) or self._copy(start)

    def before_overwrite(self, slots: Tensor) -> None:
        for start in (slots // self._length * self._length).unique().tolist() if self._left else ():
            if start in self._left:
                self._left[start] = self._left[start] or self._copy(start)

    def _copy(self, start: int) -> Arrays:
        stop = min(self._used, start + self._length)
        rows = to_host({key: column[start:stop] for key, column in self._table.columns.items()})
        return rows | {"start": np.array(start)}


def is_index(piece: Arrays) -> bool:
    return "head" in piece


def restore(sampler: SliceSampler, piece: Arrays) -> None:
    """Writes a piece, in place, into a sampler of the snapshot's lanes and depth. The index drops all it held."""
    table, tensors = sampler.table, to_device(piece, sampler.table.device)
    if is_index(piece):
        table.head.copy_(tensors["head"])
        sampler.highest.copy_(tensors["highest"])
        sampler.tree.nodes.zero_()
        sampler.tree.set(torch.arange(len(tensors["priority"]), device=table.device), tensors["priority"])
    else:
        start = int(piece["start"])
        for key, column in table.columns.items():
            column[start : start + len(tensors[key])] = tensors[key]
