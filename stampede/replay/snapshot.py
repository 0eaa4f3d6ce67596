"""A table and its priorities in pieces: for a checkpoint, and for a new mirror."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from stampede.arrays import Array, Arrays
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
        # The oldest rows come first, so that they have usually been sent before inserts overwrite them.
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
    """Writes a piece in place into a sampler of the snapshot's lanes and depth. The index empties the sampler."""
    table, tensors = sampler.table, to_device(piece, sampler.table.device)
    if is_index(piece):
        table.head.copy_(tensors["head"])
        sampler.highest.copy_(tensors["highest"])
        sampler.tree.nodes.zero_()
        sampler.tree.set(torch.arange(len(tensors["priority"]), device=table.device), tensors["priority"])
    else:
        start, count = int(piece.get("start", 0)), len(piece["step"])
        slots = tensors.get("slots", slice(start, start + count))
        for key, column in table.columns.items():
            column[slots] = tensors[key]


def share_of_lanes(lanes: int, shard: int, shards: int) -> range:
    return range(shard * lanes // shards, (shard + 1) * lanes // shards)


def cut_out(saved: Mapping[range, Iterator[Arrays]], wanted: range) -> Iterator[Arrays]:
    """One snapshot of the lanes `wanted`, from the snapshots of the shards that held them, by their lanes.

    Its pieces name their rows' `slots` in place of a `start`.
    """
    indexes = {held: next(pieces) for held, pieces in saved.items()}
    depth = int(next(iter(indexes.values()))["depth"])
    head, priority = np.zeros(len(wanted), np.int64), np.zeros(depth * len(wanted))
    for held, index in indexes.items():
        kept, ids = _renumbered(index["head"], held, wanted)
        head[ids % len(wanted)] = ids
        kept, slots = _renumbered(np.arange(len(index["priority"])), held, wanted)
        priority[slots] = index["priority"][kept]
    highest = np.max([index["highest"] for index in indexes.values()], axis=0)
    yield {"head": head, "priority": priority, "highest": highest, "depth": np.array(depth)}
    for held, pieces in saved.items():
        for piece in pieces:
            kept, slots = _renumbered(piece["start"] + np.arange(len(piece["step"])), held, wanted)
            yield {key: rows[kept] for key, rows in piece.items() if key != "start"} | {"slots": slots}


def _renumbered(ids: Array, held: range, wanted: range) -> tuple[Array, Array]:
    """Which ids or slots of a table of the lanes `held` are in `wanted`, and their numbers in a table of those."""
    row, lane = np.divmod(ids, len(held))
    lane += held.start - wanted.start
    kept = (lane >= 0) & (lane < len(wanted))
    return kept, (row * len(wanted) + lane)[kept]
