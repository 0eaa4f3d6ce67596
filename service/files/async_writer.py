"""Writing in the background, so that a slow or full disk holds up nothing."""

import threading
import time
from collections.abc import Callable

from stampede.errors import RunFailure


class AsyncWriter:
    """One thread that does named jobs in order. A job replaces one of its name that has not begun.

    The thread lasts until `close`, because matplotlib loads its fonts again for each thread that draws.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._jobs: dict[str, Callable[[], None]] = {}
        self._changed = threading.Condition()
        self.busy = self._started = self._closed = False
        self.failures: dict[str, Exception] = {}  # of the jobs whose latest try failed

    def write(self, name: str, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs[name], self.busy = job, True
            self._changed.notify()
            if not self._started:
                self._started = True
                threading.Thread(target=self._work, name="writer", daemon=True).start()

    def wait(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while self.busy:
            if time.monotonic() > deadline:
                raise RunFailure(f"Writing to the run's folder has not ended within run.patience={patience:g} s.")
            time.sleep(0.01)

    def close(self) -> None:
        """Lets the thread end once it has no more jobs."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self.busy = bool(self._jobs)
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    self._started = False
                    return
                name = next(iter(self._jobs))
                job = self._jobs.pop(name)
            try:
                job()
                self.failures.pop(name, None)
            except Exception as error:  # each file system has its own
                if name not in self.failures:
                    self._say(f"Warning: cannot save {name}: {error}. What was saved before is kept.")
                self.failures[name] = error.with_traceback(None)
