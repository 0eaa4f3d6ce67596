"""The store for off-policy learning: tables, samplers and limiter together."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch

from stampede.arrays import Arrays
from stampede.replay.chunks import DATASET, Chunk
from stampede.replay.messages import Batches, Message, NewSteps, TablePiece
from stampede.replay.plan import TablePlan
from stampede.replay.reshard import reshard
from stampede.replay.sampler import SliceSampler
from stampede.replay.snapshot import Snapshot, is_index, restore
from stampede.replay.store import LearnerStatus, Store
from stampede.seeds import derive_seed
from stampede.tensors import to_device

_CPU = torch.device("cpu")


class ReplayBuffer(Store):
    """Passes new chunks on to a learner that has a mirror, and draws batches for one that has not."""

    def __init__(self, plan: TablePlan, seed: int) -> None:
        self._plan, self._seed = plan, seed
        self._mixed, self.limiter = plan.mixed_replay(_CPU), plan.limiter()
        self._restoring: SliceSampler | None = None
        self._attached = self._mirrored = False
        self._backlog: Iterator[tuple[bool, Arrays]] = iter(())  # for a new mirror: of the dataset?, piece
        self._unsent: list[Chunk] = []  # bounded by the limiter: nothing is granted before these are sent
        offline_updates = plan.logged.offline_updates if plan.logged else 0
        self._offline_updates = math.inf if offline_updates is None else offline_updates
        self._updates = 0  # granted, offline ones included

    @property
    def sampler(self) -> SliceSampler:
        return self._mixed.played

    @property
    def env_steps(self) -> int:
        return self.limiter.inserted

    def attach(self, status: LearnerStatus) -> None:
        """A learner that comes back to this table is owed the updates that it lost, as far as the rows bear them."""
        plan, self._updates = self._plan, status.updates
        self.limiter.updates = int(max(0, status.updates - self._offline_updates))
        if self._attached:
            self.limiter.owe_no_more_than(self.sampler.table.size())
        else:
            self.limiter.resume(status.env_steps, self.sampler.table.size(), plan.sizes.rows)
        self._attached, self._mirrored, self._unsent, self._restoring = True, status.mirrored, [], None
        mirrored = filter(None, [self.sampler, self._mixed.dataset]) if status.mirrored else ()
        self._backlog = itertools.chain(
            *(zip(itertools.repeat(sampler is not self.sampler), Snapshot(sampler)) for sampler in mirrored)
        )

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return not (spent or self._offline) and (self.limiter.may_insert or not self.sampler.has_slices())

    def insert(self, chunk: Chunk) -> None:
        rows = self._mixed.insert(chunk)
        self.limiter.inserted += chunk.steps
        if self._mirrored and chunk.actor != DATASET:
            self._unsent.append(dataclasses.replace(chunk, rows={key: t.numpy() for key, t in rows.items()}))

    def take(self) -> Message | None:
        for of_dataset, piece in self._backlog:
            return TablePiece(self.env_steps, piece, of_dataset)
        most, offline = self._plan.block if self._mirrored else self._plan.served_block, self._offline
        if offline:
            updates = int(min(most, self._offline_updates - self._updates))
        else:
            updates = self.limiter.grant(most) if self.sampler.has_slices() else 0
        if not (updates or self._unsent):
            return None
        message: Message
        if self._mirrored:
            message, self._unsent = NewSteps(self.env_steps, updates, tuple(self._unsent), offline), []
        else:
            message = Batches(self.env_steps, updates, self._draw(updates, offline))
        self._updates += updates
        return message

    def metrics(self) -> dict[str, float]:
        return self.sampler.metrics() | {"samples_per_insert": self.limiter.actual_ratio}

    def update_priorities(self, feedback: Arrays) -> None:
        """`id` with either `priority` and `highest` from a mirror, or `error` from served batches."""
        tensors = to_device(feedback, _CPU)
        if "error" in tensors:
            self.sampler.update(tensors["id"], tensors["error"])
        else:
            self.sampler.assign(tensors["id"], tensors["priority"])
            self.sampler.highest.copy_(tensors["highest"])

    def snapshot(self) -> Iterator[Arrays]:
        """Only of what was played: a dataset is read from its own files again."""
        return Snapshot(self.sampler) if self.sampler.table.size() else iter(())

    def restore(self, piece: Arrays | None) -> None:
        if piece is not None and is_index(piece):
            self._restoring = self._plan.sized_sampler(len(piece["head"]), int(piece["depth"]), _CPU)
        assert self._restoring is not None
        saved, own = self._restoring.table, self.sampler.table
        if piece is not None:
            restore(self._restoring, piece)
        elif (saved.lanes, saved.depth) == (own.lanes, own.depth):
            self._mixed.played = self._restoring
        else:
            reshard(self._restoring, self.sampler)

    @property
    def _offline(self) -> bool:
        return self._updates < self._offline_updates

    def _draw(self, updates: int, offline: bool) -> Arrays:
        self._mixed.offline.fill_(offline)
        with torch.random.fork_rng(devices=[]):  # seeded by the count, so that there is no state to save
            torch.default_generator.manual_seed(derive_seed(self._seed, "replay", self._updates))
            drawn = self._mixed.draw(updates)
        return {key: value.unflatten(0, (updates, -1)).contiguous().numpy() for key, value in drawn.items()}
