"""The replay buffer: the steps that actors have played and, beside them, those of a dataset."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import nn

from stampede.arrays import Arrays, select
from stampede.capture.graph import Speedups
from stampede.replay.chunks import Chunk
from stampede.replay.plan import BufferPlan
from stampede.replay.reshard import reshard
from stampede.replay.sampler import SliceSampler
from stampede.replay.snapshot import Snapshot, is_index, restore
from stampede.tensors import Tensors, to_device


class ReplayBuffer(nn.Module):
    """The same class holds the rows in the replay actor and on the learner's device.

    The dataset is never overwritten. It is drawn uniformly, because CQL's penalty is an expectation over the data as
    it is. Its slices have negative ids, for which priority updates are dropped, and an infinite priority.
    """

    def __init__(self, plan: BufferPlan, device: torch.device) -> None:
        super().__init__()
        self.plan, self.device = plan, device
        self.played = plan.sampler(plan.sizes.lanes, plan.depth, device)
        self.dataset = plan.sampler(1, plan.logged.rows + plan.reach, device) if plan.logged else None
        self.offline = nn.Buffer(torch.zeros(1, dtype=torch.bool, device=device))  # draw from the dataset alone
        self._restoring: SliceSampler | None = None
        self.speedups: Speedups | None = None
        """Set where all chunks are tensors of one shape, so that their insert can be captured."""
        self._insert: Callable[[Tensors], Tensors] | None = None

    def insert(self, chunks: Sequence[Chunk]) -> None:
        """Copies the rows of any number of chunks, from any actors, in one insert."""
        if self.speedups and len(chunks) == 1 and not self.played.table.snapshots:
            (chunk,) = chunks
            self._insert = self._insert or self.played.captured_insert(chunk.lanes, chunk.rows, self.speedups)
            self._insert(chunk.rows)
        elif chunks:
            lanes = np.concatenate([chunk.actor * self.plan.sizes.width + chunk.lanes for chunk in chunks])
            self.played.insert(lanes, *(chunk.rows for chunk in chunks))

    def load_dataset(self, piece: Arrays) -> None:
        """Appends a piece of the dataset, [time, 1, ...]."""
        assert self.dataset is not None
        self.dataset.insert(np.zeros(len(piece["step"]), np.int64), {key: rows[:, 0] for key, rows in piece.items()})

    def draw(self, count: int) -> Tensors:
        """`count` slices, which fill one batch after the other. `SliceSampler.draw` describes them."""
        batch_size, logged = self.plan.sizes.batch_size, self.plan.logged
        if self.dataset is None or logged is None:
            return self.played.draw(count)
        of_dataset = self.dataset.draw(count)
        of_dataset |= {key: -1 - of_dataset[key] for key in ("id", "row")}
        of_dataset["priority"] = torch.full_like(of_dataset["priority"], torch.inf)
        if logged.offline_updates is None:
            return of_dataset
        # Drawing from both in full keeps the shapes, and so the graph, the same before and after actors start.
        place = torch.arange(count, device=self.device) % batch_size
        chosen = self.offline | (place < logged.per_batch)
        return {key: select(chosen, of_dataset[key], played) for key, played in self.played.draw(count).items()}

    def serve(self, count: int, seed: int) -> Arrays:
        """`draw` on a CPU, for another process."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return {key: value.contiguous().numpy() for key, value in self.draw(count).items()}

    def update_priorities(self, feedback: Arrays) -> None:
        """`feedback` has `id`, and either the `error` of served slices or a mirror's `priority` and `highest`."""
        tensors = to_device(feedback, self.device)
        if "error" in tensors:
            self.played.update(tensors["id"], tensors["error"])
        else:
            self.played.assign(tensors["id"], tensors["priority"])
            self.played.highest.copy_(tensors["highest"])

    def snapshot(self) -> Iterator[Arrays]:
        """The played rows, in pieces for a checkpoint. A dataset is read from its own files again."""
        return Snapshot(self.played) if self.played.table.size() or self.plan.shards > 1 else iter(())

    def snapshot_for_mirror(self) -> Iterator[tuple[bool, Arrays]]:
        """The pieces of all rows, each with whether it belongs to the dataset."""
        played = zip(itertools.repeat(False), Snapshot(self.played))
        return itertools.chain(played, zip(itertools.repeat(True), Snapshot(self.dataset) if self.dataset else ()))

    def restore(self, piece: Arrays | None) -> None:
        """Takes a snapshot's pieces in order, and then None. The snapshot may have other lanes or another depth."""
        own = self.played
        if piece is not None and is_index(piece):
            own.clear()
            lanes, depth = len(piece["head"]), int(piece["depth"])
            fits = (lanes, depth) == (own.table.lanes, own.table.depth)
            self._restoring = own if fits else self.plan.sampler(lanes, depth, torch.device("cpu"))
        assert self._restoring is not None
        if piece is not None:
            restore(self._restoring, piece)
            return
        if self._restoring is not own:
            reshard(self._restoring, own)
        self._restoring = None

    def drop_unfinished_restore(self) -> None:
        """A snapshot whose pieces stopped short is not used."""
        if self._restoring is not None:
            self.played.clear()
        self._restoring = None
