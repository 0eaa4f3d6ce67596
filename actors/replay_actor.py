"""The meeting point of actors and learner: steps go one way, weights the other, and whoever is ahead waits."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from stampede.actors.buffer_holder import BufferHolder
from stampede.actors.parameter_server import ParameterServer, Published
from stampede.actors.report import Report
from stampede.actors.rpc import Deferred
from stampede.actors.server import Server
from stampede.arrays import Arrays
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Idle, Message
from stampede.replay.step_budget import StepBudget
from stampede.replay.store import LearnerStatus, Store


@dataclass(frozen=True)
class Permit:
    """An actor's permission to collect one chunk, with newer weights if there are any."""

    weights: Published | None


class ReplayActor(Server, BufferHolder):
    """Lets the other roles reach the store, the parameter server and the step budget.

    An actor asks for a permit before it collects, and its chunk is then always accepted. So no chunk waits
    anywhere but in the store.
    """

    # Calls from the driver.

    def open(self, make_store: Callable[[], Store], budget: StepBudget) -> None:
        self.store, self.parameters, self._budget = make_store(), ParameterServer(), budget
        self.buffer = self.store.buffer
        self._incarnations: Counter[int] = Counter()  # each actor's first that is not dead
        self._lag = 0

    def mark_dead(self, actor: int, incarnation: int) -> None:
        """`actor` is gone up to that `incarnation`. What its process still has under way is ignored."""
        if incarnation >= self._incarnations[actor]:
            self._incarnations[actor] = incarnation + 1
            self._budget.book(actor, 0)
            self.store.mark_dead(actor)
            self._on_change()

    def report(self) -> Report:
        return Report(self._take_effort(), {"policy_lag": self._lag} | self.store.metrics())

    # Calls from the actors.

    def next_permit(self, actor: int, incarnation: int, version: int, chunk: Chunk | None) -> Deferred[Permit]:
        """Takes the chunk of `actor`'s last permit, and waits a while for its next permit."""
        if incarnation >= self._incarnations[actor]:
            self._incarnations[actor] = incarnation
            self._budget.book(actor, 0)
            if chunk is not None:
                self.store.insert(chunk)
                self._lag = self.parameters.version - chunk.version
                self._on_change()

        def admit() -> Permit | None:
            weights = self.parameters.published
            if weights is None or incarnation < self._incarnations[actor]:
                return None
            if not self.store.admits(actor, weights.version, self._budget.is_spent(self.store.steps_received)):
                return None
            self._budget.book(actor, 1)
            return Permit(self.parameters.newer_than(version))

        return Deferred(admit)

    # Calls from the learner.

    def attach(self, status: LearnerStatus) -> int:
        """Returns the version for the learner's next weights, which also identifies this learner."""
        self._learner = self.parameters.attach(status.version)
        self.store.attach(dataclasses.replace(status, version=self._learner))
        return self._learner

    def next_message(self) -> Deferred[Message]:
        """Waits a while for the learner's next work. A call that a replaced learner has left behind takes none."""
        asker = self._learner

        def take() -> Message | None:
            if message := self.store.take() if asker == self._learner else None:
                self._on_change()
            return message

        return Deferred(take, otherwise=lambda: Idle(self.store.env_steps))

    def publish(self, weights: Published | None, feedback: Arrays) -> None:
        if feedback and self.buffer:
            self.buffer.update_priorities(feedback)
        if weights is not None:
            self.parameters.publish(weights)
            self._on_change()
