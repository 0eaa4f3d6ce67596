"""A bound on what the driver itself waits for: the user's code, and reads from the disk."""

import contextlib
import math
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Self, TypeVar

from stampede.errors import RunFailure

T = TypeVar("T")
_TICK = 0.25  # seconds. Ticks are counted, so time for which the process is suspended is not.
_SIGNALS_BEFORE_NOTICE = 3


class _Stalled(BaseException):
    """Passes through the `except Exception` of a simulator's retry loop."""


class Watchdog:
    """Interrupts the main thread if it goes for `patience` seconds without `feed`, unless it is being debugged."""

    def __init__(self, patience: float, what: str) -> None:
        self._patience, self._what = patience, what
        self._idle, self._unanswered, self._ended = 0.0, 0, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def feed(self) -> None:
        self._idle = 0

    def rest(self) -> None:
        """Until it is fed again."""
        self._idle = -math.inf

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For one that rests at other times. It is far cheaper than a new one."""
        self.feed()
        try:
            yield
        except _Stalled as stalled:
            raise self._failure(stalled) from None
        finally:
            self.rest()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # the only one that a signal can interrupt
            self._handler = signal.signal(signal.SIGALRM, self._interrupt)
            self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._ended.set()
        if self._thread.ident:
            self._thread.join()
            signal.signal(signal.SIGALRM, self._handler)
        if isinstance(error, _Stalled):
            raise self._failure(error) from None

    def _failure(self, stalled: _Stalled) -> RunFailure:
        while isinstance(stalled.__context__, _Stalled):  # after a `reset` that hangs, `close` may hang too
            stalled = stalled.__context__
        where = "".join(traceback.format_tb(stalled.__traceback__)[-4:-1]).rstrip()
        return RunFailure(
            f"{self._what} has made no progress for run.patience={self._patience:g} seconds. It was here:\n{where}"
        )

    def _watch(self) -> None:
        main = threading.main_thread().ident or 0
        while not self._ended.wait(_TICK):
            self._idle += _TICK
            if self._idle > self._patience:
                self._idle -= min(2, self._patience)  # whatever cleans up gets a moment
                self._unanswered += 1
                signal.pthread_kill(main, signal.SIGALRM)
                if self._unanswered == _SIGNALS_BEFORE_NOTICE:
                    where = "".join(traceback.format_stack(sys._current_frames()[main])[-3:])
                    print(f"{self._what} is stuck in a call that cannot be interrupted:\n{where}", file=sys.stderr)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        ours, self._unanswered = self._unanswered, 0
        if not ours:  # an alarm of the user's
            if callable(self._handler):
                self._handler(number, frame)
        elif "bdb" in sys.modules and sys.gettrace():
            self._idle = min(self._idle, 0)
        elif not self._ended.is_set() and self._idle > -math.inf:
            raise _Stalled


def each_within(patience: float, what: str, items: Iterator[T]) -> Iterator[T]:
    while True:
        with Watchdog(patience, what):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
