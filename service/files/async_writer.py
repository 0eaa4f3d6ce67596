"""Writing in the background, so that a slow or full disk holds up nothing."""

import logging
import threading
import time
from collections.abc import Callable

from stampede.errors import RunFailure

log = logging.getLogger(__name__)

_SECONDS_TO_RETRY = 2.0


class AsyncWriter:
    """One thread that does named jobs in order. A job replaces one of its name that has not begun, or has failed.

    With `retries`, a job that fails is tried again until it works. The thread lasts until `close`, because matplotlib
    loads its fonts again for each thread that draws.
    """

    def __init__(self, say: object = None, retries: bool = True) -> None:
        self._retries = retries
        self._jobs: dict[str, Callable[[], None]] = {}
        self._failed: dict[str, Callable[[], None]] = {}
        self._changed, self._retry_at = threading.Condition(), 0.0
        self.busy = self._started = self._closed = False
        self.failures: dict[str, Exception] = {}  # of the jobs whose latest try failed
        self._dispensable: set[str] = set()

    def write(self, name: str, job: Callable[[], None], dispensable: bool = False) -> None:
        """A run does not fail for want of a `dispensable` file."""
        if dispensable:
            self._dispensable.add(name)
        with self._changed:
            self._jobs[name], self.busy = job, True
            self._changed.notify()
            if not self._started:
                self._started = True
                threading.Thread(target=self._work, name="writer", daemon=True).start()

    def wait(self, patience: float, outage: float = 0) -> None:
        """Until every job has been tried. Those that fail have up to `outage` seconds to succeed."""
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
            self._retry()
            self._changed.notify()

    def _work(self) -> None:
        while job := self._next_job():
            name, write = job
            try:
                write()
                self.failures.pop(name, None)
            except Exception as error:  # each file system has its own
                if name not in self.failures:
                    log.warning(f"cannot save {name}: {error}. What was saved before is kept.")
                self.failures[name] = error.with_traceback(None)
                with self._changed:
                    if self._retries and not self._closed:
                        self._failed[name], self._retry_at = write, time.monotonic() + _SECONDS_TO_RETRY

    def _next_job(self) -> tuple[str, Callable[[], None]] | None:
        with self._changed:
            while not self._jobs:
                self.busy = False
                if self._closed:
                    self._started = False
                    return None
                self._changed.wait(max(0, self._retry_at - time.monotonic()) if self._failed else None)
                if time.monotonic() >= self._retry_at:
                    self._retry()
            name = next(iter(self._jobs))
            self._failed.pop(name, None)
            return name, self._jobs.pop(name)

    def _retry(self) -> None:
        self._jobs, self._failed = self._failed | self._jobs, {}
        self.busy |= bool(self._jobs)
