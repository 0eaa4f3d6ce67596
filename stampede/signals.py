"""Signals that ask a run to stop: Ctrl-C, a scheduler's SIGTERM, and the SIGHUP of a closed terminal."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
_SECONDS_OF_ECHO = 1.0  # shells and `timeout` send one signal to a process and again to its group


@dataclass
class StopRequest:
    signal: str | None = None


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """The first signal asks for a clean stop. A later SIGINT or SIGTERM raises `KeyboardInterrupt` at once."""
    request, first_at = StopRequest(), 0.0

    def handle(number: int, _: object) -> None:
        nonlocal first_at
        if not request.signal:
            request.signal, first_at = signal.Signals(number).name, time.monotonic()
        elif number != signal.SIGHUP and time.monotonic() > first_at + _SECONDS_OF_ECHO:
            raise KeyboardInterrupt

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = STOP_SIGNALS - {signal.SIGHUP} if under_nohup else STOP_SIGNALS
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in numbers if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
