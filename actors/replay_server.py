"""The meeting point of actors and learner: steps go one way, weights the other, and whoever is ahead waits."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stampede.actors.report import Effort, Report, own_memory
from stampede.actors.rpc import Deferred, Future
from stampede.arrays import Arrays
from stampede.policies.weights import Weights
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Idle, Message
from stampede.replay.store import LearnerStatus, Store


@dataclass(frozen=True)
class Published:
    """Weights of `version`, or a reference to them. The server only hands them on."""

    version: int
    weights: Weights | Future


@dataclass(frozen=True)
class Permit:
    """An actor's permission to collect one chunk, with newer weights if there are any."""

    weights: Published | None


class ReplayServer:
    """An actor asks for a permit before it collects, and its chunk is then always accepted. So no chunk waits
    anywhere but in the store, and each is played with the newest weights that its actor could have had.

    Its launcher makes one call at a time, so nothing here needs a lock.
    """

    def __init__(self, on_change: Callable[[], None], busy_seconds: Callable[[], float]) -> None:
        """`on_change` hears when a `Deferred` answer may have become ready. `busy_seconds` counts the time at work."""
        self._on_change, self._busy_seconds = on_change, busy_seconds
        self._reported = time.monotonic(), busy_seconds()

    # From the driver. All of a dataset and of a checkpoint come before any work.

    def open(self, make_store: Callable[[], Store], chunk_rows: int, step_budget: int | None) -> None:
        self.store, self._chunk_rows, self._step_budget = make_store(), chunk_rows, step_budget
        self.published: Published | None = None
        self._version = -1  # the highest that any learner has used
        self._collecting: set[int] = set()
        self._incarnations: Counter[int] = Counter()  # each actor's first that is not dead
        self._lag = 0

    def load_dataset(self, chunk: Chunk) -> None:
        self.store.insert(chunk)

    def restore(self, piece: Arrays | None) -> None:
        self.store.restore(piece)

    def begin_snapshot(self) -> None:
        self._snapshot: Iterator[Arrays] = self.store.snapshot()

    def next_piece(self) -> Arrays | None:
        return next(self._snapshot, None)

    def end_snapshot(self) -> None:
        self._snapshot = iter(())

    def mark_dead(self, actor: int, incarnation: int) -> None:
        """`actor` is gone up to that `incarnation`. What its process still has under way is ignored."""
        if incarnation >= self._incarnations[actor]:
            self._incarnations[actor] = incarnation + 1
            self._collecting.discard(actor)
            self.store.mark_dead(actor)
            self._on_change()

    def report(self) -> Report:
        (then, busy_then), self._reported = self._reported, (time.monotonic(), self._busy_seconds())
        seconds, busy = self._reported[0] - then, self._reported[1] - busy_then
        effort = Effort(seconds, min(seconds, max(0, seconds - busy)), own_memory())
        return Report(effort, {"policy_lag": self._lag} | self.store.metrics())

    # From the actors.

    def next_permit(self, actor: int, incarnation: int, version: int, chunk: Chunk | None) -> Deferred[Permit]:
        """Takes the chunk of `actor`'s last permit, and waits a while for its next."""
        if incarnation >= self._incarnations[actor]:
            self._incarnations[actor] = incarnation
            self._collecting.discard(actor)
            if chunk is not None:
                self.store.insert(chunk)
                self._lag = self._version - chunk.version
                self._on_change()

        def admit() -> Permit | None:
            weights = self.published
            if weights is None or incarnation < self._incarnations[actor]:
                return None
            if not self.store.admits(actor, weights.version, self._budget_is_booked()):
                return None
            self._collecting.add(actor)
            return Permit(weights if weights.version > version else None)

        return Deferred(admit)

    # From the learner.

    def attach(self, status: LearnerStatus) -> int:
        """Returns the version for the learner's next weights: one that no actor has had."""
        self._version, self.published = max(status.version, self._version + 1), None
        self.store.attach(dataclasses.replace(status, version=self._version))
        self._first_version = self._version
        return self._version

    def next_message(self) -> Deferred[Message]:
        """Waits a while for the learner's next work."""
        asker = self._first_version

        def take() -> Message | None:
            if message := self.store.take() if asker == self._first_version else None:
                self._on_change()
            return message

        return Deferred(take, otherwise=lambda: Idle(self.store.env_steps))

    def publish(self, weights: Published | None, feedback: Arrays) -> None:
        if feedback:
            self.store.update_priorities(feedback)
        if weights is not None and weights.version >= self._version:
            self._version, self.published = weights.version, weights
            self._on_change()

    def _budget_is_booked(self) -> bool:
        booked = self.store.steps_received + len(self._collecting) * self._chunk_rows
        return self._step_budget is not None and booked >= self._step_budget
