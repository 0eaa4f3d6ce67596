"""The base class of roles that only answer calls."""

import time
from collections.abc import Callable

from stampede.actors.report import Effort, own_memory


class Server:
    """Its launcher makes one call at a time, so a server needs no lock."""

    def __init__(self, on_change: Callable[[], None], busy_seconds: Callable[[], float]) -> None:
        """`on_change` is called when a `Deferred` answer may have become ready. `busy_seconds` is the time at work."""
        self._on_change, self._busy_seconds = on_change, busy_seconds
        self._reported = time.monotonic(), busy_seconds()

    def _take_effort(self) -> Effort:
        """The time at work and the time without work, since the last call."""
        (then, busy_then), self._reported = self._reported, (time.monotonic(), self._busy_seconds())
        seconds, busy = self._reported[0] - then, self._reported[1] - busy_then
        return Effort(seconds, min(seconds, max(0, seconds - busy)), own_memory())
