"""The store for on-policy learning: a queue with a bound on policy lag."""

import dataclasses
from collections import Counter, deque
from collections.abc import Sequence

from stampede.replay.chunks import Chunk
from stampede.replay.messages import Iteration
from stampede.replay.store import LearnerStatus, Store

_WITHOUT_LAG = {0, *(16**power for power in range(1, 8))}  # iterations


class RolloutQueue(Store):
    """An iteration is the next `actors` chunks to arrive. The learner learns from the n-th with its n-th weights.

    Chunks for the n-th iteration may be begun once there are the weights of `max_lag` iterations earlier. With 0,
    collecting and learning take turns, and each actor plays one chunk. Above 0, whichever actors deliver fill the
    iteration. A chunk that comes late goes into a later one, since dropping it would favour quick episodes.

    Iterations 0, 16, 256, ... allow no lag. Otherwise the learner might never again hold the weights that
    a step was played with, and could not check the actors' log-probs.

    While an actor is lost, the others play its chunk too, so an iteration keeps its size.
    """

    def __init__(self, actors: int, max_lag: int) -> None:
        self._actors, self._max_lag = actors, max_lag
        self._present = set(range(actors))
        self.attach(LearnerStatus())

    @property
    def steps_received(self) -> int:
        return self.env_steps + self._steps_waiting

    def attach(self, status: LearnerStatus) -> None:
        self._waiting: deque[Chunk] = deque()
        self._collecting: Counter[int] = Counter()  # the chunks that each actor may play
        self.env_steps, self._steps_waiting = status.env_steps, 0
        self._first_version, self._iterations = status.version, 0

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return self._admits(actor, version, spent, held=0)

    def admits_next(self, actor: int, version: int, spent: bool) -> bool:
        return self._max_lag > 0 and self._admits(actor, version, spent, held=1)

    def insert(self, chunk: Chunk) -> None:
        self._collecting -= Counter([chunk.actor])
        if chunk.version >= self._first_version:  # or else it was played for a learner that is gone
            self._waiting.append(chunk)
            self._steps_waiting += chunk.steps

    def take(self) -> Iteration | None:
        chunks = self.take_chunks()
        return (
            Iteration(self.env_steps, _seated(chunks), self._first_version + self._iterations - 1) if chunks else None
        )

    def take_chunks(self) -> list[Chunk]:
        """The next iteration's chunks in the order of their actors, or none if it is not complete."""
        if len(self._waiting) < self._actors:
            return []
        chunks = [self._waiting.popleft() for _ in range(self._actors)]
        steps = sum(chunk.steps for chunk in chunks)
        self.env_steps += steps
        self._steps_waiting -= steps
        self._iterations += 1
        return sorted(chunks, key=lambda chunk: chunk.actor)

    def metrics(self) -> dict[str, float]:
        return {"waiting_chunks": len(self._waiting)}

    def mark_dead(self, actor: int) -> None:
        self._present.discard(actor)
        del self._collecting[actor]

    def _admits(self, actor: int, version: int, spent: bool, held: int) -> bool:
        """Whether `actor` may play one more chunk than the `held` ones."""
        self._present.add(actor)
        self._collecting[actor] = held
        ahead, begun = divmod(len(self._waiting) + self._collecting.total(), self._actors)
        iteration = self._iterations + ahead
        lag = 0 if iteration in _WITHOUT_LAG else self._max_lag
        # An iteration that any actor has begun is completed, even past the budget.
        if self._first_version + iteration > version + lag or (spent and not begun):
            return False
        if self._max_lag == 0 and not self._leaves_room_for_others(actor):
            return False
        self._collecting[actor] += 1
        return True

    def _leaves_room_for_others(self, actor: int) -> bool:
        """Whether, after a chunk of `actor`, the iteration has room for one of each actor that has yet to play."""
        playing = [chunk.actor for chunk in self._waiting] + list(self._collecting.elements())
        yet_to_play = self._present.difference(playing)
        return actor in yet_to_play or len(playing) + len(yet_to_play) < self._actors


def _seated(chunks: Sequence[Chunk]) -> tuple[Chunk, ...]:
    """One chunk for each actor's lanes of the learner's rollout. An actor's further chunks take the lanes left free."""
    first: dict[int, Chunk] = {}
    further = iter([chunk for chunk in chunks if first.setdefault(chunk.actor, chunk) is not chunk])
    return tuple(first.get(seat) or dataclasses.replace(next(further), actor=seat) for seat in range(len(chunks)))
