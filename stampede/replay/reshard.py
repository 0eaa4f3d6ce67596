"""Moving rows to a table of other lanes or depth, when a run resumes with other actors or another capacity."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from stampede.replay.sampler import SliceSampler
from stampede.replay.snapshot import PIECE_BYTES
from stampede.replay.table import Table


def reshard(old: SliceSampler, new: SliceSampler) -> None:
    """Lays the old lanes end to end and cuts that evenly into the new, empty ones. The oldest rows are dropped if there
    is no room. `old` is on the CPU.

    The few slices that would reach across a cut are lost. All others keep their rows and their priority.
    """
    stretches = list(_newest_rows(old.table, new.table.capacity))
    shortest = new.behind + new.ahead + 2
    each = min(new.table.depth, max(8 * shortest, -(-sum(map(len, stretches)) // new.table.lanes)))
    lane, room = 0, each
    for ids in stretches:
        while len(ids):
            moved, ids = ids[:room], ids[room:]
            if len(moved) >= shortest:
                _move(old, moved, new, lane)
            lane, room = (lane, room - len(moved)) if len(moved) < room else (lane + 1, each)
    new.highest.copy_(old.highest)


def _newest_rows(table: Table, most: int) -> Iterator[Tensor]:
    """The ids in each lane, oldest first, and no more than `most` in all."""
    share = min(1.0, most / max(1, table.size()))
    for head in table.head.tolist():
        count = int(share * min(table.depth, head // table.lanes))
        yield torch.arange(head - count * table.lanes, head, table.lanes)


def _move(old: SliceSampler, ids: Tensor, new: SliceSampler, lane: int) -> None:
    # An episode that was cut counts from 0 again, so that it cannot seem to continue the rows before it.
    step = old.table.read("step", ids)
    cut = (step > 0).cumprod(0).bool()
    step = torch.where(cut, step - step[0], step)
    length = max(1, PIECE_BYTES // old.table.row_bytes)
    moved = []
    for part, steps in zip(ids.split(length), step.split(length), strict=True):
        rows = {key: old.table.read(key, part).numpy() for key in old.table.columns} | {"step": steps.numpy()}
        moved.append(new.table.append(np.full(len(part), lane), rows))

    anchors = torch.cat(moved)
    reads_across_cut = cut & (step <= new.behind)
    priority = old.tree.leaves[ids % old.table.capacity] * ~reads_across_cut
    new.tree.set(anchors % new.table.capacity, priority.to(anchors.device) * new.drawable(anchors))
