"""The meeting point of actors and learner: steps go one way, weights the other, and whoever is ahead waits."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from stampede.actors.buffer_holder import BufferHolder
from stampede.actors.parameter_server import ParameterServer, Published
from stampede.actors.report import Report
from stampede.actors.rpc import Deferred
from stampede.actors.server import Server
from stampede.arrays import Array, Arrays
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Idle, Message
from stampede.replay.step_budget import StepBudget
from stampede.replay.store import LearnerStatus, Store


class Request(NamedTuple):
    """An actor's request for credit, which is counted in chunks that it may play."""

    actor: int
    incarnation: int
    version: int  # of its weights
    credit: int = 0  # that it has left
    wanted: int = 1  # that it would like to have in all


class Permit(NamedTuple):
    credit: int = 0  # to add to what the actor has
    weights: Published | None = None  # if there are newer ones than the actor's


class ReplayActor(Server, BufferHolder):
    """Lets the other roles reach the store, the parameter server and the step budget.

    An actor asks for a permit before it collects, and its chunks are then always accepted.
    """

    # Calls from the driver.

    def open(self, make_store: Callable[[], Store], budget: StepBudget) -> None:
        self.store, self.parameters, self._budget = make_store(), ParameterServer(), budget
        self.buffer = self.store.buffer
        self._incarnations: Counter[int] = Counter()  # each actor's first that is not dead
        self._lag = 0
        self._episodes: tuple[Array, ...] = ()  # that the learner has yet to be told of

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

    def next_permit(self, request: Request, chunk: Chunk | None) -> Deferred[Permit]:
        """Takes what the actor has played. The answer waits a while for credit only if the actor has none left."""
        if request.incarnation >= self._incarnations[request.actor]:
            self._incarnations[request.actor] = request.incarnation
            self._budget.book(request.actor, request.credit)
            if chunk is not None:
                self.store.insert(chunk)
                self._episodes += () if chunk.episodes is None else (chunk.episodes,)
                self._lag = self.parameters.version - chunk.version
                self._on_change()
        return Deferred(lambda: self._permit(request), otherwise=Permit)

    def newer_weights(self, version: int) -> Deferred[Published]:
        return Deferred(lambda: self.parameters.newer_than(version))

    def _permit(self, request: Request) -> Permit | None:
        store, budget, published = self.store, self._budget, self.parameters.published
        if published is None or request.incarnation < self._incarnations[request.actor]:
            return Permit() if request.credit else None
        spent = budget.left(store.steps_received) <= 0
        if not request.credit:
            # What other actors may play ahead counts against the store's room as if it had been inserted.
            crowded = store.most_credit > 1 and budget.ahead > 0 and budget.ahead >= store.room
            if crowded or not store.admits(request.actor, published.version, spent):
                return None
            budget.book(request.actor, 1)
        held = max(1, request.credit)
        if request.credit == 1 and store.admits_next(request.actor, published.version, spent):
            held = 2
        room = min(store.room - budget.ahead, budget.left(store.steps_received))
        credit = max(held, min(request.wanted, store.most_credit, held + int(room // budget.chunk_rows)))
        budget.book(request.actor, credit)
        return Permit(credit - request.credit, self.parameters.newer_than(request.version))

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
                message, self._episodes = dataclasses.replace(message, episodes=self._episodes), ()
                self._on_change()
            return message

        return Deferred(take, otherwise=lambda: Idle(self.store.env_steps))

    def publish(self, weights: Published | None, feedback: Arrays) -> None:
        if feedback and self.buffer:
            self.buffer.update_priorities(feedback)
        if weights is not None:
            self.parameters.publish(weights)
            self._on_change()
