"""Writes files in the background, so that a slow or full disk does not hold up training."""

import logging
import threading
import time
from collections.abc import Callable

from stampede.errors import RunFailure

log = logging.getLogger(__name__)

_SECONDS_TO_RETRY = 2.0


class AsyncWriter:
    """One thread that does named jobs in order. A new job replaces a waiting one of the same name.

    With `retries`, a job that fails is tried again until it works, and the other jobs go on meanwhile. The thread is a
    daemon, unlike an executor's, so that a stalled disk cannot keep the process from ending.
    """

    def __init__(self, retries: bool = True) -> None:
        self._retries, self._changed = retries, threading.Condition()
        self._jobs: dict[str, tuple[Callable[[], None], float]] = {}  # each with the time from which it is due
        self._dispensable: set[str] = set()
        self._running = self._closed = False
        self.busy = False  # whether a job is running or due
        self.failures: dict[str, Exception] = {}  # of the jobs whose latest try failed

    def write(self, name: str, job: Callable[[], None], dispensable: bool = False) -> None:
        """The run does not fail if a `dispensable` job never works."""
        if dispensable:
            self._dispensable.add(name)
        with self._changed:
            if name in self.failures:  # the new job takes its turn after the others, not that of the failed one
                self._jobs.pop(name, None)
            self._jobs[name], self.busy = (job, 0), True
            self._changed.notify()
            if not self._running:
                self._running = True
                threading.Thread(target=self._work, name="writer", daemon=True).start()

    def wait(self, patience: float, outage: float = 0) -> None:
        """Waits until every job has been tried. Jobs that fail get up to `outage` more seconds to succeed."""
        began = time.monotonic()
        while self.busy or (self.failures and time.monotonic() < began + min(outage, patience / 2)):
            if time.monotonic() > began + patience:
                raise RunFailure(f"Writing to the run's folder has not ended within run.patience={patience:g} s.")
            time.sleep(0.01)

    def check(self) -> None:
        """Raises if a file that matters is still not written."""
        for name, error in self.failures.copy().items():
            if name not in self._dispensable:
                raise RunFailure(f"The run could not save {name}: {error}. What was saved before is kept.")

    def close(self) -> None:
        """Gives the jobs that have failed a last try, and lets the thread end once it has no more."""
        with self._changed:
            self._closed = True
            self.busy |= bool(self._jobs)
            self._changed.notify()

    def _work(self) -> None:
        while named_job := self._next_job():
            name, job = named_job
            try:
                job()
                self.failures.pop(name, None)
            except Exception as error:  # each file system has its own errors
                if name not in self.failures:
                    log.warning(f"cannot save {name}: {error}. What was saved before is kept.")
                self.failures[name] = error.with_traceback(None)
                with self._changed:
                    if self._retries and not self._closed:
                        self._jobs.setdefault(name, (job, time.monotonic() + _SECONDS_TO_RETRY))

    def _next_job(self) -> tuple[str, Callable[[], None]] | None:
        with self._changed:
            while True:
                due = [name for name, (_, due_at) in self._jobs.items() if self._closed or due_at <= time.monotonic()]
                self.busy = bool(due)
                if due:
                    return due[0], self._jobs.pop(due[0])[0]
                if self._closed:
                    self._running = False
                    return None
                self._changed.wait(_SECONDS_TO_RETRY if self._jobs else None)
