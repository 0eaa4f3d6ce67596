"""The store for on-policy learning: a queue with a bound on policy lag."""

import dataclasses
from collections import deque

from stampede.replay.chunks import Chunk
from stampede.replay.messages import Iteration
from stampede.replay.store import LearnerStatus, Store


class RolloutQueue(Store):
    """Has a queue of chunks, called a seat, for each actor. Its n-th iteration is the n-th chunk of every seat.

    The learner publishes once for each iteration, so it learns from the n-th with its n-th weights.
    An actor may collect that chunk once there are the weights of `max_lag` iterations earlier. With 0,
    collecting and learning take turns; and no seat ever has more than `max_lag + 1` chunks waiting.

    Iterations 1, 2, 4, 8, ... allow no lag. Otherwise the learner would never again hold the weights that
    a chunk was played with, and could not check the actors' log-probs.

    While an actor is away, the others fill its seat too, so an iteration keeps its size.
    """

    def __init__(self, actors: int, max_lag: int) -> None:
        self._actors, self._max_lag = actors, max_lag
        self._away: set[int] = set()
        self.attach(LearnerStatus())

    @property
    def steps_received(self) -> int:
        return self.env_steps + sum(chunk.steps for waiting in self._waiting for chunk in waiting)

    def attach(self, status: LearnerStatus) -> None:
        self._waiting: list[deque[Chunk]] = [deque() for _ in range(self._actors)]
        self._seat_of: dict[int, int] = {}  # for the actors that are collecting
        self.env_steps, self._first_version = status.env_steps, status.version
        self._begun = self._delivered = 0

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        self._away.discard(actor)
        self._seat_of.pop(actor, None)
        free = [seat for seat in (actor, *self._away) if seat not in self._seat_of.values()]
        if not free:
            return False
        seat = min(free, key=lambda seat: len(self._waiting[seat]))
        iteration = self._delivered + len(self._waiting[seat])
        lag = self._max_lag if iteration.bit_count() > 1 else 0
        # An iteration that any actor has begun is completed, even past the budget.
        if self._first_version + iteration > version + lag or (spent and iteration >= self._begun):
            return False
        self._begun = max(self._begun, iteration + 1)
        self._seat_of[actor] = seat
        return True

    def insert(self, chunk: Chunk) -> None:
        seat = self._seat_of.pop(chunk.actor, chunk.actor)
        if chunk.version >= self._first_version:  # or it was played for a learner that is gone
            self._waiting[seat].append(dataclasses.replace(chunk, actor=seat))

    def take(self) -> Iteration | None:
        if not all(self._waiting):
            return None
        chunks = tuple(waiting.popleft() for waiting in self._waiting)
        self._delivered += 1
        self.env_steps += sum(chunk.steps for chunk in chunks)
        return Iteration(self.env_steps, chunks, self._first_version + self._delivered - 1)

    def metrics(self) -> dict[str, float]:
        return {"waiting_chunks": sum(map(len, self._waiting))}

    def mark_dead(self, actor: int) -> None:
        self._away.add(actor)
        self._seat_of.pop(actor, None)
