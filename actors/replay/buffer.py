"""The store for off-policy learning: tables, samplers and limiter together."""

import dataclasses
import math

import torch

from actors.chunks import DATASET, Chunk, row_bytes
from actors.replay.plan import LARGEST_BLOCK, LARGEST_REPLY, TablePlan
from actors.replay.store import Delivery
from actors.tensors import Arrays, to_device, to_host


class ReplayBuffer:
    """A `Store`. If `mirrored` it passes new chunks on to the learner; otherwise it draws batches for it."""

    def __init__(self, plan: TablePlan, mirrored: bool) -> None:
        self._plan, self._mirrored = plan, mirrored
        self._blend = plan.blend(torch.device("cpu"))
        self.sampler, self.limiter = self._blend.played, plan.limiter()
        self._unsent: list[Chunk] = []  # bounded by the limiter: nothing is granted before these are sent
        self._dataset_rows_sent = 0
        offline_updates = plan.logged.offline_updates if plan.logged else 0
        self._offline_left = math.inf if offline_updates is None else offline_updates

    @property
    def env_steps(self) -> int:
        return self.limiter.inserted

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return not (spent or self._offline_left) and (self.limiter.may_insert or not self.sampler.has_slices())

    def insert(self, chunk: Chunk) -> None:
        rows = self._blend.insert(chunk)
        self.limiter.inserted += chunk.steps
        if self._mirrored and chunk.actor != DATASET:
            self._unsent.append(dataclasses.replace(chunk, rows={key: t.numpy() for key, t in rows.items()}))

    def take(self) -> Delivery | None:
        if self._mirrored and (piece := self._next_dataset_piece()):
            return Delivery(self.env_steps, chunks=[piece])
        most, offline = LARGEST_BLOCK if self._mirrored else self._plan.served_block, self._offline_left > 0
        if offline:
            updates = int(min(most, self._offline_left))
            self._offline_left -= updates
        else:
            updates = self.limiter.grant(most) if self.sampler.has_slices() else 0
        if not (updates or self._unsent):
            return None
        chunks, self._unsent = self._unsent, []
        return Delivery(
            self.env_steps, updates, chunks, {} if self._mirrored else self._draw(updates, offline), offline
        )

    def give_back(self, feedback: Arrays) -> None:
        """`id` with either `priority` from a mirror or `error` from served batches."""
        tensors = to_device(feedback, "cpu")
        if self._mirrored:
            self.sampler.assign(tensors["id"], tensors["priority"])
        else:
            self.sampler.update(tensors["id"], tensors["error"])

    def metrics(self) -> dict[str, float]:
        limiter = self.limiter
        sampled = limiter.updates * limiter.batch_size
        return {
            "rows": self.sampler.table.size(),
            "samples_per_insert": sampled / max(1, limiter.inserted - limiter.warmup),
            "highest_priority": float(self.sampler.highest),
        }

    def _draw(self, updates: int, offline: bool) -> Arrays:
        self._blend.offline.fill_(offline)
        return to_host({key: value.unflatten(0, (updates, -1)) for key, value in self._blend.draw(updates).items()})

    def _next_dataset_piece(self) -> Chunk | None:
        """Read back from the table, so that no second copy waits here for the mirror."""
        dataset, start = self._blend.dataset, self._dataset_rows_sent
        if dataset is None or start == dataset.table.size():
            return None
        stop = min(dataset.table.size(), start + max(1, LARGEST_REPLY // 8 // row_bytes(self._plan.layout)))
        self._dataset_rows_sent = stop
        return Chunk(
            DATASET, 0, 0, to_host({key: rows[start:stop, None] for key, rows in dataset.table.columns.items()})
        )
