"""The end of a run, however it comes: the summary, the last writes, and the callbacks' `on_end`."""

import contextlib
import dataclasses
import logging
from dataclasses import dataclass
from types import TracebackType

from stampede.errors import BadInput, RunFailure
from stampede.redaction import holds_secrets, redacted
from stampede.service.callbacks import Callbacks
from stampede.service.config.schema import Config
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.folder import CONFIG, ON_END_OWED, RunFolder, Summary
from stampede.service.training.rescue import Rescue
from stampede.service.training.watchdog import Watchdog
from stampede.signals import StopRequest

log = logging.getLogger(__name__)

_SECONDS_TO_WRITE = 10


@dataclass
class Ending(contextlib.AbstractContextManager["Ending"]):
    """Surrounds the training, which sets `status` and `reason` if it ends without an error. Then `summary` is set."""

    config: Config
    folder: RunFolder
    earlier_config: bytes | None  # of a resumed run
    checkpoints: CheckpointManager
    monitor: Monitor
    callbacks: Callbacks
    stop: StopRequest
    rescue: Rescue
    status: str = "failed"
    reason: str = "an unexpected exit"
    summary: Summary = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._first_checkpoint = self.checkpoints.saved

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, KeyboardInterrupt):
            self.status, self.reason = "stopped", self.stop.signal or "SIGINT"
        elif isinstance(error, Exception):
            self.status, self.reason = "failed", redacted(str(error)) or type(error).__name__
        if self.status != "finished":
            self._restore_config()
        if self.callbacks.calls.failure:
            with contextlib.suppress(BadInput):
                self.callbacks.save(self.checkpoints.writer)  # without the call that has failed
        if self.status == "finished" and self.callbacks.act_at_the_end:
            ended = {"status": self.status, "reason": self.reason}
            self.checkpoints.writer.write(ON_END_OWED, lambda: self.folder.write_json(ON_END_OWED, ended))
        with self.rescue:
            self._write_out()
        unsaved = self._unsaved() if self.status != "failed" else None
        if unsaved:
            self.summary = _mark_failed(self.folder, self.summary, str(unsaved))
        call_on_end(self.callbacks, self.folder, self.summary)
        if unsaved:
            raise unsaved
        return isinstance(error, KeyboardInterrupt)

    def _unsaved(self) -> RunFailure | None:
        try:
            self.checkpoints.writer.check()
            self.monitor.check_metrics()
        except RunFailure as failure:
            return failure
        return None

    def _restore_config(self) -> None:
        """If a resume fails or is stopped before its first checkpoint, its new settings may be the cause."""
        if (earlier := self.earlier_config) and self.checkpoints.saved is self._first_checkpoint:
            private = holds_secrets(dataclasses.asdict(self.config))
            self.checkpoints.writer.write(CONFIG, lambda: self.folder.write(CONFIG, earlier, private=private))
            log.info(f"No checkpoint was made, so {CONFIG} keeps the settings from before this resume.")

    def _write_out(self) -> None:
        checkpoints, monitor, patience = self.checkpoints, self.monitor, self.config.run.patience
        with contextlib.suppress(RunFailure):
            checkpoints.writer.wait(_SECONDS_TO_WRITE)
        best = checkpoints.best_on_disk
        self.summary = monitor.write_summary(self.status, self.reason, best)
        try:
            monitor.close(self.summary, patience)
        finally:
            checkpoints.close(patience)
        if checkpoints.best_on_disk is not best:  # the writer's last try has succeeded
            self.summary = monitor.write_summary(self.status, self.reason, checkpoints.best_on_disk)
            checkpoints.close(patience)


def call_on_end(callbacks: Callbacks, folder: RunFolder, summary: Summary) -> None:
    """An `on_end` that raises fails the run, and a resume calls it again."""
    try:
        callbacks.on_end(summary)
    except BaseException as error:
        if summary.status != "failed":
            _mark_failed(folder, summary, redacted(f"A callback's on_end raised {error!r}"))
        raise
    if callbacks.act_at_the_end and summary.status == "finished":
        with contextlib.suppress(OSError):  # at worst, on_end is called once more
            folder.remove(ON_END_OWED)


def end_again(callbacks: Callbacks, folder: RunFolder, summary: Summary) -> None:
    """Calls `on_end` for a run that has reached its limit, but whose `on_end` failed or was killed."""
    callbacks.refuse_missing("its on_end has not been completed")
    folder.write_summary(summary)
    callbacks.run.progress = 1.0
    call_on_end(callbacks, folder, summary)
    folder.remove(ON_END_OWED)


def _mark_failed(folder: RunFolder, summary: Summary, reason: str) -> Summary:
    summary = dataclasses.replace(summary, status="failed", reason=reason)
    with contextlib.suppress(Exception), Watchdog(_SECONDS_TO_WRITE, "Writing"):  # the reason matters more
        folder.write_summary(summary)
    return summary
