"""Saving a run's weights on the driver's machine when they cannot be written to the run's folder."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable

from stampede.errors import BadInput, RunFailure
from stampede.service.callbacks import Callbacks
from stampede.service.files.checkpoint_manager import SECONDS_IN_A_HURRY, CheckpointManager
from stampede.service.files.folder import RunFolder
from stampede.service.training.watchdog import Watchdog
from stampede.signals import StopRequest

log = logging.getLogger(__name__)

_SECONDS_TO_WRITE = 10
_TICK = 0.25  # seconds


class Rescue(contextlib.AbstractContextManager["Rescue"]):
    """Copies unwritten weights to the cache folder when its `with` block ends, or a few seconds after a signal.

    A thread does that, since the main thread may be waiting for a stalled disk while a scheduler's SIGKILL is on its
    way. `write_run_files` makes a new folder a run's folder.
    """

    def __init__(
        self,
        folder: RunFolder,
        write_run_files: Callable[[RunFolder], None],
        checkpoints: CheckpointManager,
        callbacks: Callbacks,
        stop: StopRequest,
    ) -> None:
        self._folder, self._write_run_files = folder, write_run_files
        self._checkpoints, self._callbacks, self._stop = checkpoints, callbacks, stop
        self._rescued: object = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rescue", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join(3 * _SECONDS_TO_WRITE)

    def _watch(self) -> None:
        waited = 0.0
        while not self._ended.wait(_TICK):
            waited = waited + _TICK if self._stop.signal and self._checkpoints.unwritten else 0
            if waited > SECONDS_IN_A_HURRY:
                waited = 0
                self._rescue()
        self._rescue()

    def _rescue(self) -> None:
        checkpoints = self._checkpoints
        weights = checkpoints.saved and checkpoints.saved.counters, checkpoints.best
        if not checkpoints.unwritten or weights == self._rescued:
            return
        refuge = RunFolder(self._folder.cache / f"rescued-{secrets.token_hex(4)}")
        try:
            self._copy_to(refuge)
        except (BadInput, RunFailure) as error:
            log.warning(f"The newest weights could not be saved on this machine either: {error}")
        else:
            self._rescued = weights
            log.warning(
                f"The newest weights have not reached {self._folder.name}. They are in {refuge.name}, which opens as "
                "any run does."
            )

    def _copy_to(self, refuge: RunFolder) -> None:
        with Watchdog(_SECONDS_TO_WRITE, "Writing"):
            self._write_run_files(refuge)
            copy = self._checkpoints.copied_to(refuge)
            self._callbacks.save(copy.writer, refuge)
            copy.close(_SECONDS_TO_WRITE)
        if copy.unwritten:
            raise RunFailure(f"Cannot write to {refuge.name}.")
