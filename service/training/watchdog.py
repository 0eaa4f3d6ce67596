"""A bound on what the driver itself waits for: the user's code, and reads from the disk."""

import contextlib
import ctypes
import math
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Self, TypeVar

from stampede.errors import RunFailure

T = TypeVar("T")
_TICK = 0.25  # seconds. Ticks are counted, so time for which the process is suspended is not.
_TRIES_BEFORE_NOTICE = 3

stuck: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
"""The threads that no watchdog could interrupt, and where they are."""


class _Stalled(BaseException):
    """Passes through the `except Exception` of a simulator's retry loop."""


class Watchdog:
    """Interrupts its thread if that goes for `patience` seconds without `feed`, unless it is being debugged.

    The main thread gets a signal, which also ends a blocking call. Any other is interrupted only in Python code.
    """

    def __init__(self, patience: float, what: str) -> None:
        self._patience, self._what = patience, what
        self._idle, self._tries, self._alarmed, self._ended = 0.0, 0, False, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def feed(self) -> None:
        self._idle, self._tries = 0.0, 0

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
        self._watched = threading.current_thread()
        if self._watched is threading.main_thread():
            self._handler = signal.signal(signal.SIGALRM, self._on_alarm)
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._ended.set()
        self._thread.join()
        stuck.pop(self._watched, None)
        if self._watched is threading.main_thread():
            signal.signal(signal.SIGALRM, self._handler)
        if isinstance(error, _Stalled):
            raise self._failure(error) from None

    def _failure(self, stalled: _Stalled) -> RunFailure:
        while isinstance(stalled.__context__, _Stalled):  # after a `reset` that hangs, `close` may hang too
            stalled = stalled.__context__
        frames = [frame for frame in traceback.extract_tb(stalled.__traceback__) if frame.filename != __file__]
        return RunFailure(self._describe(frames))

    def _describe(self, frames: list[traceback.FrameSummary]) -> str:
        where = "".join(traceback.format_list(frames[-3:])).rstrip()
        return f"{self._what} has made no progress for run.patience={self._patience:g} seconds. It was here:\n{where}"

    def _watch(self) -> None:
        thread, place = self._watched.ident or 0, None
        while not self._ended.wait(_TICK):
            self._idle += _TICK
            if self._idle <= self._patience:
                continue
            frame = sys._current_frames()[thread]
            if _is_debugged(frame):
                self._idle = min(self._idle, 0)
                continue
            self._idle -= min(2, self._patience)  # whatever cleans up gets a moment
            before, place = place, (frame, frame.f_lasti)
            self._tries = self._tries + 1 if place == before else 1
            if self._tries == _TRIES_BEFORE_NOTICE:
                stuck[self._watched] = self._describe(traceback.extract_stack(frame))
                print(f"{stuck[self._watched]}\nThat call cannot be interrupted.", file=sys.stderr)
            if self._watched is threading.main_thread():
                self._alarmed = True
                signal.pthread_kill(thread, signal.SIGALRM)
            else:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Stalled))

    def _on_alarm(self, number: int, frame: FrameType | None) -> None:
        ours, self._alarmed = self._alarmed, False
        if not ours:  # an alarm of the user's
            if callable(self._handler):
                self._handler(number, frame)
        elif not self._ended.is_set() and self._idle > -math.inf:
            raise _Stalled


def _is_debugged(frame: FrameType) -> bool:
    """Whether its thread stands still in pdb, or in an editor's debugger."""
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    return any(module == "bdb" or "pydevd" in module for module in modules)


def each_within(patience: float, what: str, items: Iterator[T]) -> Iterator[T]:
    while True:
        with Watchdog(patience, what):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
