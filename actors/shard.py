"""The role that holds one shard of the replay buffer."""

from collections import Counter

import torch

from stampede.actors.buffer_holder import BufferHolder
from stampede.actors.report import Report
from stampede.actors.server import Server
from stampede.arrays import Arrays
from stampede.replay.buffer import ReplayBuffer
from stampede.replay.chunks import Chunk
from stampede.replay.plan import BufferPlan
from stampede.replay.sharded import Contents


class Shard(Server, BufferHolder):
    """Outside the shard, a row's id is its id in the shard times the number of shards, plus the shard's `index`."""

    buffer: ReplayBuffer

    def open(self, plan: BufferPlan, index: int) -> None:
        self.buffer = ReplayBuffer(plan.shard(index), torch.device("cpu"))
        self._index, self._shards = index, plan.shards
        self._incarnations: Counter[int] = Counter()  # each actor's newest

    def report(self) -> Report:
        return Report(self._take_effort(), self.buffer.played.metrics())

    def insert(self, actor: int, incarnation: int, chunk: Chunk) -> None:
        """Drops what an actor sends after its successor has begun to write to the same lanes."""
        if incarnation >= self._incarnations[actor]:
            self._incarnations[actor] = incarnation
            self.buffer.insert([chunk])

    def contents(self) -> Contents:
        sampler = self.buffer.played
        return Contents(sampler.table.size(), sampler.mass(), float(sampler.highest))

    def draw(self, count: int, seed: int, highest: float) -> Arrays:
        """`highest` is the highest priority in any shard, with which new slices then enter this one too."""
        self.buffer.played.highest.clamp_(min=highest)
        if not count:
            return {}
        slices = self.buffer.serve(count, seed)
        return slices | {key: slices[key] * self._shards + self._index for key in ("id", "row")}

    def update_priorities(self, feedback: Arrays) -> None:
        """Takes the `error` of each slice in `id` that this shard drew, and ignores the others."""
        own = feedback["id"] % self._shards == self._index
        if own.any():
            self.buffer.update_priorities({"id": feedback["id"][own] // self._shards, "error": feedback["error"][own]})
