"""What the roles that work with the replay actor share: intervals of work, between which they report."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from stampede.actors.parameter_server import Published
from stampede.actors.report import Effort, own_memory
from stampede.actors.rpc import Died, Future, Handle, NotReady
from stampede.policies.weights import Weights

INTERVAL_SECONDS = 0.5
_LONGEST_WAIT = 1.0  # seconds; then the interval ends, and the next one waits on


class WorkInterval:
    """True while it lasts. The time since the one before it ended counts as waiting."""

    def __init__(self, since: float | None, seconds: float) -> None:
        now = time.monotonic()
        self._since, self._ends = since or now, now + seconds
        self._waited = now - self._since

    def __bool__(self) -> bool:
        return time.monotonic() < self._ends

    def wait(self, future: Future) -> Any:
        began = time.monotonic()
        try:
            return future.result(_LONGEST_WAIT)
        finally:
            self._waited += time.monotonic() - began

    def fetch(self, published: Published) -> Weights:
        return published.weights if isinstance(published.weights, Weights) else self.wait(published.weights)

    def sit_out(self) -> None:
        rest = max(0, self._ends - time.monotonic())
        time.sleep(rest)
        self._waited += rest

    def effort(self) -> Effort:
        return Effort(time.monotonic() - self._since, self._waited, own_memory())


class Worker:
    """Each interval is told which replay actor to work with. A wait or another role's death only ends the interval."""

    def __init__(self) -> None:
        self._server: Handle | None = None
        self._rested_since: float | None = None
        self._shortest_interval = 0.0
        self._resources = contextlib.ExitStack()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function in this role's process."""
        return function(*args)

    def close(self) -> None:
        self._resources.close()

    def _detach(self) -> None:
        """Forgets the calls under way, which may be lost."""

    @contextlib.contextmanager
    def _interval(self, server: Handle | None) -> Iterator[WorkInterval]:
        if self._server is not None and server != self._server:
            self._detach()
        self._server = server
        interval = WorkInterval(self._rested_since, max(INTERVAL_SECONDS, self._shortest_interval))
        try:
            yield interval
        except NotReady:
            pass
        except Died:
            self._detach()
            interval.sit_out()
        self._rested_since = time.monotonic()
