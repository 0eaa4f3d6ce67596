"""The learner's side of a sharded replay buffer: it draws each block of batches from all shards at once."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from stampede.actors.rpc import Died, Future, Handle, NotReady
from stampede.actors.shard import Shard
from stampede.actors.worker import WorkInterval
from stampede.arrays import Array, Arrays
from stampede.replay.messages import Batches, Idle, Message, NewSteps
from stampede.replay.sharded import Contents, places_by_shard
from stampede.seeds import derive_seed


class ShardClient:
    """Turns a message that grants updates into one that has their batches.

    That takes two rounds of calls: one asks each shard for its mass, and one for its share of the slices. A wait that
    ends the learner's interval is taken up again in the next. A shard that is lost counts as empty.
    """

    def __init__(self, batch_size: int, seed: int, updates: int) -> None:
        self._batch_size, self._seed, self._updates = batch_size, seed, updates
        self.shards: Sequence[Handle | None] = ()  # None for one that is being replaced
        self.pending: Message | None = None  # whose batches are on their way
        self._feedback: list[Future] = []

    def count_rows(self, interval: WorkInterval) -> int:
        return sum(_answer(future, interval, Contents()).rows for _, future in self._ask_for_contents())

    def begin(self, message: Message, interval: WorkInterval) -> None:
        """Sets the shards to draw. For a message without updates they still agree on the highest priority."""
        self.pending = message
        self._contents: list[tuple[Handle, Future]] | None = None
        self._draws: list[tuple[Array, Future]] | None = None
        with contextlib.suppress(NotReady):
            self._ask_for_slices(interval)

    def finish(self, interval: WorkInterval) -> Message:
        """The pending message, with its batches."""
        message = self.pending
        assert message
        try:
            draws = self._ask_for_slices(interval) if self._draws is None else self._draws
            parts = [interval.wait(future) | {"place": places} for places, future in draws]
        except Died:
            self.begin(message, interval)
            return self.finish(interval)
        self.pending, parts = None, [part for part in parts if len(part["place"])]
        if not isinstance(message, NewSteps):
            return message
        if not parts:  # no shard holds a whole slice yet, so the updates are not made
            return Idle(message.env_steps, episodes=message.episodes)
        self._updates += message.updates
        return Batches(message.env_steps, message.updates, tuple(parts), episodes=message.episodes)

    def update_priorities(self, feedback: Arrays) -> None:
        self._feedback += [shard.call(Shard.update_priorities, feedback) for shard in self.shards if shard]

    def _ask_for_contents(self) -> list[tuple[Handle, Future]]:
        """Each answer stays with the process that gave it, since its successor may hold nothing to draw."""
        return [(shard, shard.call(Shard.contents)) for shard in self.shards if shard]

    def _ask_for_slices(self, interval: WorkInterval) -> list[tuple[Array, Future]]:
        for future in self._feedback:
            _answer(future, interval, None)
        self._feedback, self._contents = [], self._contents or self._ask_for_contents()
        alive = [(shard, contents) for shard, future in self._contents if (contents := _answer(future, interval, None))]
        held = [contents for _, contents in alive]
        wanted = self.pending.updates if isinstance(self.pending, NewSteps) and any(c.mass for c in held) else 0
        rng = np.random.default_rng(derive_seed(self._seed, "shards", self._updates))
        highest = max((contents.highest for contents in held), default=1)
        self._draws = [
            (places, shard.call(Shard.draw, len(places), int(rng.integers(2**63)), highest))
            for (shard, _), places in zip(alive, places_by_shard(held, wanted * self._batch_size, rng), strict=True)
        ]
        return self._draws


def _answer(future: Future, interval: WorkInterval, if_lost: Any) -> Any:
    try:
        return interval.wait(future)
    except Died:
        return if_lost
