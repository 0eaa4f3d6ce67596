"""The store for off-policy learning: a replay buffer behind a rate limiter."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from stampede.arrays import Arrays
from stampede.replay.buffer import ReplayBuffer
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Batches, Message, NewSteps, SnapshotPiece
from stampede.replay.plan import LARGEST_REPLY, BufferPlan
from stampede.replay.store import LearnerStatus, Store
from stampede.seeds import derive_seed

_MOST_UNSENT = 4 * LARGEST_REPLY  # bytes, which stay in Ray's object store until the mirror takes them


class ReplayStore(Store):
    """Passes new chunks on to a learner that has a mirror, and draws batches for one that has not.

    A learner in the same process gives its own buffer as `shared`, and is then only told how many updates to make.
    """

    buffer: ReplayBuffer

    def __init__(self, plan: BufferPlan, seed: int, shared: ReplayBuffer | None = None) -> None:
        self._plan, self._seed, self._shared = plan, seed, shared is not None
        self.buffer, self.limiter = shared or ReplayBuffer(plan, torch.device("cpu")), plan.limiter()
        for sampler in filter(None, [self.buffer.played, self.buffer.dataset]):
            sampler.clear()  # of the dummy rows on which a learner has captured its update
        self._mirrored = self._had_slices = False
        self._backlog: Iterator[tuple[bool, Arrays]] = iter(())  # the pieces that a new mirror lacks
        self._waiting: list[Chunk] = []  # to be inserted into the buffer together
        self._unsent: list[Chunk] = []  # the chunks that the mirror lacks
        self._waiting_bytes = self._unsent_bytes = 0
        self.most_credit = plan.most_credit
        offline_updates = plan.logged.offline_updates if plan.logged else 0
        self._offline_updates = math.inf if offline_updates is None else offline_updates
        self._updates = 0  # granted so far, offline ones included

    @property
    def room(self) -> float:
        return self.limiter.room if self._unsent_bytes < _MOST_UNSENT else 0

    def attach(self, status: LearnerStatus) -> None:
        self._insert_waiting()
        online_updates = int(max(0, status.updates - self._offline_updates))
        self.limiter.attach(status.env_steps, online_updates, self.buffer.played.table.size(), self._plan.sizes.rows)
        self.env_steps, self._updates = self.limiter.inserted, status.updates
        self._mirrored = status.mirrored and not self._shared
        self._unsent, self._unsent_bytes = [], 0
        self._backlog = self.buffer.snapshot_for_mirror() if self._mirrored else iter(())

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return not (spent or self._offline) and (self.room > 0 or not self._has_slices())

    def insert(self, chunk: Chunk) -> None:
        self.add_steps(chunk.steps)
        self._waiting.append(chunk)
        self._waiting_bytes += sum(rows.nbytes for rows in chunk.rows.values())
        if self._waiting_bytes > LARGEST_REPLY:
            self._insert_waiting()

    def add_steps(self, steps: int) -> None:
        self.limiter.inserted = self.env_steps = self.env_steps + steps

    def take(self) -> Message | None:
        self._insert_waiting()
        for of_dataset, piece in self._backlog:
            return SnapshotPiece(self.env_steps, piece, of_dataset)
        serves, offline = not (self._mirrored or self._shared), self._offline
        updates = self._grant(self._plan.served_block if serves else self._plan.block)
        if not (updates or self._unsent):
            return None
        message: Message
        if serves:
            message = Batches(self.env_steps, updates, (self._draw(updates),))
        else:
            message = NewSteps(self.env_steps, updates, tuple(self._unsent), offline)
            self._unsent, self._unsent_bytes = [], 0
        self._updates += updates
        return message

    def metrics(self) -> dict[str, float]:
        return self.buffer.played.metrics() | {"samples_per_insert": self.limiter.actual_ratio}

    @property
    def _offline(self) -> bool:
        return self._updates < self._offline_updates

    def _insert_waiting(self) -> None:
        self.buffer.insert(self._waiting)
        if self._mirrored:
            self._unsent += self._waiting
            self._unsent_bytes += self._waiting_bytes
        self._waiting, self._waiting_bytes = [], 0

    def _grant(self, most: int) -> int:
        if self._offline:
            return int(min(most, self._offline_updates - self._updates))
        return self.limiter.grant(most) if self.limiter.updates_owed and self._has_slices() else 0

    def _has_slices(self) -> bool:
        """Asking a buffer on a GPU waits for the GPU, so such a buffer is asked only until it has slices."""
        if not self._had_slices:
            self._insert_waiting()
        if self.buffer.device.type == "cpu" or not self._had_slices:
            self._had_slices = self.buffer.played.has_slices()
        return self._had_slices

    def _draw(self, updates: int) -> Arrays:
        """The draw is seeded by the count of updates, so that there is no random state to save."""
        self.buffer.offline.fill_(self._offline)
        count, seed = updates * self._plan.sizes.batch_size, derive_seed(self._seed, "replay", self._updates)
        return self.buffer.serve(count, seed) | {"place": np.arange(count)}
