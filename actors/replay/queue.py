"""The store for on-policy learning: a queue with a bound on policy lag."""

from collections import deque

from actors.chunks import Chunk
from actors.replay.store import Delivery
from actors.tensors import Arrays


class RolloutQueue:
    """A `Store` whose n-th delivery is the n-th chunk of every actor.

    The learner publishes once for each delivery, so it learns from the n-th with weights of version n.
    An actor may collect that chunk once there are weights of version `n - max_lag`. With 0, collecting and
    learning take turns; and no actor ever has more than `max_lag + 1` chunks waiting.

    Iterations 1, 2, 4, 8, ... allow no lag. Otherwise the learner would never again hold the weights that
    a chunk was played with, and could not check the actors' log-probs.
    """

    def __init__(self, actors: int, max_lag: int) -> None:
        self._max_lag = max_lag
        self._waiting: list[deque[Chunk]] = [deque() for _ in range(actors)]
        self._begun = self._delivered = self.env_steps = 0

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        iteration = self._delivered + len(self._waiting[actor])
        lag = self._max_lag if iteration.bit_count() > 1 else 0
        # An iteration that any actor has begun is completed, even past the budget.
        if iteration > version + lag or (spent and iteration >= self._begun):
            return False
        self._begun = max(self._begun, iteration + 1)
        return True

    def insert(self, chunk: Chunk) -> None:
        self._waiting[chunk.actor].append(chunk)

    def take(self) -> Delivery | None:
        if not all(self._waiting):
            return None
        chunks = [waiting.popleft() for waiting in self._waiting]
        self._delivered += 1
        self.env_steps += sum(chunk.steps for chunk in chunks)
        return Delivery(self.env_steps, chunks=chunks)

    def give_back(self, feedback: Arrays) -> None:
        """Steps are used once, so there is nothing to note about them."""

    def metrics(self) -> dict[str, float]:
        return {"waiting_chunks": sum(map(len, self._waiting))}
