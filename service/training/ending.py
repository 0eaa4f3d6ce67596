"""The end of a run, however it comes: the summary, the last writes, and the rescue of weights that were not written."""

import contextlib
import dataclasses
import threading
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from stampede.envs.source import Source
from stampede.errors import BadInput, RunFailure
from stampede.redaction import redacted
from stampede.service.callbacks import Callbacks
from stampede.service.config.named_code import named_code
from stampede.service.config.schema import Config
from stampede.service.dashboard.monitor import Monitor
from stampede.service.files.checkpoint_manager import SECONDS_IN_A_HURRY, CheckpointManager
from stampede.service.files.config_file import has_secrets, write_config
from stampede.service.files.folder import CONFIG, ON_END_OWED, SUMMARY, RunFolder, Summary
from stampede.service.files.identity import Identity
from stampede.service.files.trust import vouch_for
from stampede.service.trained.handover import write_conversion
from stampede.service.training.signals import StopRequest
from stampede.service.training.watchdog import Watchdog

_SECONDS_TO_WRITE = 10
_TICK = 0.25  # seconds


@dataclass
class Ending:
    """Surrounds the training, which sets `status` and `reason` if it ends as it should. Then it has the `summary`."""

    config: Config
    folder: RunFolder
    identity: Identity
    source: Source | None
    earlier_config: bytes | None  # of a resumed run
    checkpoints: CheckpointManager
    monitor: Monitor
    callbacks: Callbacks
    stop: StopRequest
    status: str = "failed"
    reason: str = "an unexpected exit"
    summary: Summary = dataclasses.field(init=False)

    def __enter__(self) -> Self:
        self._first, self._ended, self._rescuing = self.checkpoints.saved, threading.Event(), threading.Lock()
        self._tried: object = None
        self._rescued: object = None
        self._failed_rescues = 0
        threading.Thread(target=self._rescue_after_a_signal, name="rescue", daemon=True).start()
        return self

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
        try:
            self._write_out()
        finally:
            self._ended.set()
            self._rescue()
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
        if (earlier := self.earlier_config) and self.checkpoints.saved is self._first:
            private = has_secrets(self.config)
            self.checkpoints.writer.write(CONFIG, lambda: self.folder.write(CONFIG, earlier, private=private))
            self.monitor.display.say(f"No checkpoint was made, so {CONFIG} keeps the settings from before this resume.")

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
        if checkpoints.best_on_disk is not best:  # its last try has changed that
            self.summary = monitor.write_summary(self.status, self.reason, checkpoints.best_on_disk)
            checkpoints.close(patience)

    def _rescue_after_a_signal(self) -> None:
        """The main thread may be waiting for a stalled disk, and a scheduler's SIGKILL will not wait for it."""
        waited = 0.0
        while not self._ended.wait(_TICK):
            waited = waited + _TICK if self.stop.signal and self.checkpoints.unwritten else 0
            if waited > SECONDS_IN_A_HURRY:
                self._rescue(again=False)

    def _rescue(self, again: bool = True) -> None:
        """`again` also tries weights for which it has failed before."""
        weights = self.checkpoints.saved and self.checkpoints.saved.counters, self.checkpoints.best
        if self.checkpoints.unwritten and self._rescuing.acquire(timeout=2 * _SECONDS_TO_WRITE):
            try:
                if weights != (self._rescued if again else self._tried):
                    self._tried = weights
                    refuge, self._rescued = self._copy_to_this_machine(), weights
                    self.monitor.display.say(
                        f"The newest weights have not reached {self.folder.name}. They are in {refuge.name}, which "
                        "opens as any run does."
                    )
            except (BadInput, RunFailure) as error:
                self._failed_rescues += 1
                self.monitor.display.say(f"The newest weights could not be saved on this machine either: {error}")
            finally:
                self._rescuing.release()

    def _copy_to_this_machine(self) -> RunFolder:
        """Each try after a failed one has a new folder, since that one's files may be half there."""
        name = f"rescued-{self.identity.id}-{self.identity.starts}-{self._failed_rescues}"
        refuge = RunFolder(self.folder.cache / name)
        with Watchdog(_SECONDS_TO_WRITE, "Writing"):
            write_run_files(refuge, self.config, self.identity, self.source)
            copy = self.checkpoints.copied_to(refuge)
            self.callbacks.save(copy.writer, refuge)
            copy.close(_SECONDS_TO_WRITE)
        if copy.unwritten:
            raise RunFailure(f"Cannot write to {refuge.name}.")
        return refuge


def call_on_end(callbacks: Callbacks, folder: RunFolder, summary: Summary) -> None:
    """A run is not done before this has returned."""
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
    """For a run that has reached its limit, but whose `on_end` failed or was killed."""
    callbacks.refuse_missing("its on_end has not been completed")
    folder.write_summary(summary)
    callbacks.run.progress = 1.0
    call_on_end(callbacks, folder, summary)
    folder.remove(ON_END_OWED)


def _mark_failed(folder: RunFolder, summary: Summary, reason: str) -> Summary:
    summary = dataclasses.replace(summary, status="failed", reason=reason)
    with contextlib.suppress(Exception), Watchdog(_SECONDS_TO_WRITE, "Writing"):  # which must not hide the reason
        folder.write_summary(summary)
    return summary


def write_run_files(folder: RunFolder, config: Config, identity: Identity, source: Source | None) -> None:
    """For a start or a rescue. config.yaml makes it a run's folder, so it comes after run.json."""
    try:
        identity.write(folder)
        folder.remove(SUMMARY)
        folder.remove(ON_END_OWED)
        write_conversion(folder, source)
        write_config(folder, config)
    except OSError as error:
        raise BadInput(f"Cannot write to {folder.name}: {error}") from None
    with contextlib.suppress(OSError):  # without a home folder to note it in, the run opens as anyone's does
        vouch_for(named_code(config))
