"""One role of a run, through all its incarnations, with its calls in flight."""

from collections.abc import Callable, Collection, Generator
from typing import Any

from stampede.actors.rpc import Future
from stampede.service.launchers.base import Process

Preparation = Generator[Future, Any, None]
"""Yields the calls that make a new process ready, and is sent their results."""

_SECONDS_TO_FETCH = 600  # a result that is settled, from whichever node holds it


class WorkerHandle:
    """An incarnation has three stages: it waits for room in the cluster, it is `placed`, and it is `ready` for work."""

    def __init__(
        self,
        name: str,
        launch: Callable[[], Process],
        prepare: Callable[["WorkerHandle"], Preparation],
        now: Callable[[], float],
        first: Process | None = None,
    ) -> None:
        """`first` is a process that has been launched for the role already."""
        self.name, self._launch, self._prepare, self._now = name, launch, prepare, now
        self.incarnation = -1
        self.losses = 0  # in a row, without a long stretch of work between them
        self.begin(first)

    def begin(self, process: Process | None = None) -> None:
        self.incarnation += 1
        self.process = process or self._launch()
        self.placed: dict[str, Any] | None = None  # its node and pid
        self.ready = self.compiling = False
        self.calls: dict[Future, Callable[[Any], None] | None] = {}
        self.heard_at = self._ready_at = self._now()
        self.expect(self.process.locate(), self._place)

    def end(self) -> None:
        self.process.kill()
        self.ready, self.placed, self.calls = False, None, {}

    @property
    def processes(self) -> list[Process]:
        return [self.process]

    @property
    def awaited(self) -> Process:
        """Until the role is `placed`: the process that has yet to be located."""
        return self.process

    @property
    def seconds_worked(self) -> float:
        return self.heard_at - self._ready_at if self.ready else 0

    @property
    def seconds_silent(self) -> float:
        return self._now() - max(self.heard_at, self._asked_at) if self.calls else 0

    def expect(self, future: Future, then: Callable[[Any], None] | None = None) -> None:
        """Every call is fetched, so that no error stays hidden. `then` gets the result."""
        if not self.calls:
            self._asked_at = self._now()
        self.calls[future] = then

    def hear(self, settled: Collection[Future]) -> None:
        """Hands on the result of the oldest call, if that is `settled`."""
        if self.calls and (future := next(iter(self.calls))) in settled:
            then, result = self.calls.pop(future), future.result(_SECONDS_TO_FETCH)
            self.heard_at = self._now()
            if then:
                then(result)

    def _place(self, location: dict[str, Any]) -> None:
        self.placed, self._preparation = location, self._prepare(self)
        self._advance(None)

    def _advance(self, result: Any) -> None:
        try:
            self.expect(self._preparation.send(result), self._advance)
        except StopIteration:
            self.ready, self._ready_at = True, self._now()
