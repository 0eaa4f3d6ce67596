"""Batches drawn from a dataset, from what actors played, or from both."""

from dataclasses import dataclass

import torch
from torch import nn

from stampede.replay.chunks import DATASET, Chunk
from stampede.replay.sampler import SliceSampler
from stampede.tensors import Tensors, select, to_device


@dataclass(frozen=True)
class Logged:
    """A dataset's part in a run."""

    rows: int
    offline_updates: int | None  # before actors start; None: they never do
    per_batch: int  # slices in each batch after that


class MixedReplay(nn.Module):
    """The table of `played` steps and, beside it, that of a `dataset`, which is never overwritten.

    The dataset is drawn uniformly, because CQL's penalty is an expectation over the data as it is. Its
    slices have negative ids, for which priority updates are dropped, and an infinite priority.
    """

    def __init__(
        self, played: SliceSampler, dataset: SliceSampler | None, logged: Logged | None, width: int, batch_size: int
    ) -> None:
        super().__init__()
        self.played, self.dataset, self.logged, self.width, self.batch_size = played, dataset, logged, width, batch_size
        self.offline = nn.Buffer(torch.zeros(1, dtype=torch.bool, device=played.table.device))

    def insert(self, chunk: Chunk) -> Tensors:
        """Returns its own copy of the rows."""
        rows = to_device(chunk.rows, self.offline.device)
        if self.dataset is not None and chunk.actor == DATASET:
            self.dataset.insert(0, rows)
        else:
            self.played.insert(chunk.actor * self.width, rows)
        return rows

    def draw(self, batches: int = 1) -> Tensors:
        """`batches` batches, one after the other; see `SliceSampler.draw`."""
        count = batches * self.batch_size
        if self.dataset is None or self.logged is None:
            return self.played.draw(count)
        logged = self.dataset.draw(count)
        logged |= {key: -1 - logged[key] for key in ("id", "row")}
        logged["priority"] = torch.full_like(logged["priority"], torch.inf)
        if self.logged.offline_updates is None:
            return logged
        # Drawing both in full keeps the shapes, and so the graph, the same before and after actors start.
        place = torch.arange(count, device=self.offline.device) % self.batch_size
        chosen = self.offline | (place < self.logged.per_batch)
        return {key: select(chosen, logged[key], played) for key, played in self.played.draw(count).items()}
