"""A time limit on what the driver itself waits for: the user's code, and reads from the disk."""

import ctypes
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Self, TypeVar

from stampede.errors import RunFailure

T = TypeVar("T")
_TICK = 0.25  # seconds. Ticks are counted, so the time for which the process is suspended does not count.
_SECONDS_TO_CLEAN_UP = 2  # between one interruption and the next
_TRIES_BEFORE_NOTICE = 3
_SIGNAL = signal.SIGVTALRM  # SIGALRM stays free for the user's own alarms

_active: set["Watchdog"] = set()
stuck: dict[threading.Thread, str] = {}
"""The threads that no watchdog could interrupt, each with a message that says where it is."""


class _Stalled(BaseException):
    """It is no `Exception`, so that it passes through the `except Exception` of a simulator's retry loop."""


class Watchdog:
    """Ends its `with` block by a `RunFailure` after `patience` seconds without `feed`, except in a debugger.

    The main thread gets a signal, which also ends a blocking call. Other threads are interrupted only in Python code.
    """

    def __init__(self, patience: float, what: str) -> None:
        self._patience, self._what, self._thread = patience, what, threading.current_thread()
        self.feed()

    def feed(self) -> None:
        self._idle = 0.0
        self._interrupted_at: list[tuple[FrameType, int]] = []

    def __enter__(self) -> Self:
        if self._thread is threading.main_thread():
            signal.signal(_SIGNAL, _raise_stalled)
        _start_ticking(os.getpid())
        _active.add(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        _active.discard(self)
        stuck.pop(self._thread, None)
        if isinstance(error, _Stalled):
            while isinstance(error.__context__, _Stalled):  # after a `reset` that hangs, `close` may hang too
                error = error.__context__
            raise RunFailure(self._describe(traceback.extract_tb(error.__traceback__))) from None

    def tick(self) -> None:
        self._idle += _TICK
        frame = sys._current_frames().get(self._thread.ident or 0) if self._idle > self._patience else None
        if frame and _is_debugged(frame):
            self.feed()
        elif frame:
            self._idle -= min(_SECONDS_TO_CLEAN_UP, self._patience)
            self._interrupt(frame)

    def _interrupt(self, frame: FrameType) -> None:
        place, thread = (frame, frame.f_lasti), self._thread.ident or 0
        self._interrupted_at = [*self._interrupted_at, place] if place in self._interrupted_at else [place]
        if len(self._interrupted_at) == _TRIES_BEFORE_NOTICE:
            stuck[self._thread] = self._describe(traceback.extract_stack(frame))
            print(f"{stuck[self._thread]}\nThat call cannot be interrupted.", file=sys.stderr)
        if self._thread is threading.main_thread():
            signal.pthread_kill(thread, _SIGNAL)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Stalled))

    def _describe(self, stack: traceback.StackSummary) -> str:
        frames = [frame for frame in stack if frame.filename != __file__]
        where = "".join(traceback.format_list(frames[-3:])).rstrip()
        return f"{self._what} has made no progress for run.patience={self._patience:g} seconds. It was here:\n{where}"


def feed_watchdogs(*_: object) -> None:
    """Feeds the calling thread's watchdogs. It ignores its arguments, so that it can be a callback for progress."""
    for watchdog in list(_active):
        if watchdog._thread is threading.current_thread():
            watchdog.feed()


def each_within(patience: float, what: str, items: Iterator[T]) -> Iterator[T]:
    """The `items`, each of which must come within `patience` seconds."""
    while True:
        with Watchdog(patience, what):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


@functools.cache
def _start_ticking(pid: int) -> None:
    """Starts the one thread that serves all watchdogs of the process `pid`."""

    def tick_forever() -> None:
        while True:
            time.sleep(_TICK)
            for watchdog in list(_active):
                watchdog.tick()

    threading.Thread(target=tick_forever, name="watchdog", daemon=True).start()


def _raise_stalled(*_: object) -> None:
    if any(watchdog._thread is threading.main_thread() for watchdog in list(_active)):  # or the block has just ended
        raise _Stalled


def _is_debugged(frame: FrameType) -> bool:
    """Whether the frame's thread stands still in pdb, or in an editor's debugger."""
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    return any(module == "bdb" or "pydevd" in module for module in modules)
