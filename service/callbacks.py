"""The user's own code in a run's driver, and what it may do to the run."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from stampede.envs.calls import EnvCall, FailedCall
from stampede.errors import BadInput, RunFailure
from stampede.importing import named_with_arguments
from stampede.service.config.schema import Config
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.folder import RunFolder, Summary

MOST_CALLS = 1_000_000
_FILES = {"latest": "callbacks.json", "best": "checkpoints/callbacks-best.json"}


class Callback:
    """Override what you need. The roles work on for about a second while a method runs, and then wait for it."""

    def on_start(self, run: "Run") -> None:
        """Before the first step of each start of the run, a resume too."""

    def on_metrics(self, run: "Run", row: Mapping[str, float]) -> None:
        """For each row of metrics.jsonl. An evaluation is a row of its own, so not every row has every key."""

    def on_checkpoint(self, run: "Run") -> None:
        """When a new checkpoint has been written."""

    def on_end(self, run: "Run") -> None:
        """However the run has ended. `run.summary` says how."""


class Run:
    """A running run, as its callbacks see it."""

    def __init__(self, config: Config, folder: RunFolder, resumed: bool, calls: "EnvCalls", state: Any) -> None:
        self.config, self._folder, self._calls = copy.deepcopy(config), folder, calls
        self.resumed: bool = resumed
        """Whether the run has been started before."""
        self.state: dict[str, Any] = state
        """Yours to keep numbers, text, lists and dictionaries in. It is saved with each checkpoint."""
        self.progress = 0.0
        """The share of the budget that is spent."""
        self.stop_reason: str | None = None
        self.summary: Summary | None = None

    @property
    def dir(self) -> str:
        return self._folder.name

    def stop(self, reason: str = "callback") -> None:
        """Ends the run with a checkpoint and a last evaluation."""
        self.stop_reason = self.stop_reason or str(reason) or "callback"

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls `method` on every training environment, within a second or so, and never on those of evaluation.

        New environments, after a fault or a resume, get all calls again in order. So the arguments are saved as JSON,
        and a tuple or an array arrives as a list.
        """
        self._calls.add(EnvCall(*json.loads(_as_json([method, args, kwargs], f"The arguments of {method}"))))


class EnvCalls:
    """All that callbacks have asked of the training environments since the run began."""

    def __init__(self, made: Sequence[EnvCall] = (), possible: bool = True) -> None:
        self.made, self._inherited, self._possible = list(made), len(made), possible
        self._failure: FailedCall | None = None

    def add(self, call: EnvCall) -> None:
        if not self._possible:
            raise BadInput(f"call_envs({call.method!r}) has no training environments: the run learns from data alone.")
        if len(self.made) >= MOST_CALLS:
            raise BadInput(f"A run keeps at most {MOST_CALLS:,} calls of call_envs. Call it only when a value changes.")
        self.made.append(call)

    def hear(self, failure: FailedCall | None) -> None:
        self._failure = self._failure or failure

    def check(self) -> None:
        """Raises if a call has failed. A new one is then forgotten, or it would fail every resume."""
        if failure := self._failure:
            old = failure.call in self.made[: self._inherited]
            self.made = [call for call in self.made if old or call != failure.call]
            remedy = (
                f"\nIt was made before this resume. Mend the environment, or take it out of {_FILES['latest']}." * old
            )
            raise RunFailure(f"call_envs({failure.call.method!r}) failed: {failure.cause.rstrip()}{remedy}")


class Callbacks:
    """Those of one start of a run, and the file with what they leave for the next."""

    def __init__(
        self,
        callbacks: Sequence[Callback],
        config: Config,
        folder: RunFolder,
        resumed: bool,
        start_from: str = "latest",
    ) -> None:
        """`config` has its counts filled in. `start_from` is the `latest` checkpoint or the `best`."""
        self._callbacks, self._folder, file = callbacks, folder, _FILES[start_from]
        self._has_file = resumed and folder.exists(_FILES["latest"])  # which must not go stale
        saved = folder.read_json(file) if resumed and folder.exists(file) else {}
        try:
            self.calls = EnvCalls([EnvCall(*call) for call in saved.get("calls", ())], bool(config.actors.count))
        except (TypeError, AttributeError) as error:
            raise BadInput(f"{folder.describe(file)} is damaged: {error}") from None
        self.run = Run(config, folder, resumed, self.calls, saved.get("state", {}))
        self._names = [type(each).__name__ for each in callbacks if not type(each).__module__.startswith("stampede.")]
        self.warnings = [
            f"Warning: the run had the callback {name}, and goes on without it. Its calls of call_envs still hold."
            for name in saved.get("callbacks", ())
            if name not in self._names
        ]

    def on_start(self, progress: float) -> None:
        self.run.progress = progress
        for callback in self._callbacks:
            callback.on_start(self.run)

    def on_metrics(self, row: Mapping[str, float], progress: float) -> None:
        self.run.progress = progress
        for callback in self._callbacks:
            callback.on_metrics(self.run, dict(row))

    def on_checkpoint(self) -> None:
        for callback in self._callbacks:
            callback.on_checkpoint(self.run)

    def on_end(self, summary: Summary) -> None:
        self.run.summary = summary
        for callback in self._callbacks:
            callback.on_end(self.run)

    def save(self, writer: AsyncWriter, folder: RunFolder | None = None, which: str = "latest") -> None:
        """For the `latest` checkpoint or the `best`."""
        file, folder = _FILES[which], folder or self._folder
        if self._has_file or self._callbacks or self.calls.made:
            state = json.loads(_as_json(self.run.state, "The values in run.state"))
            saved = {"callbacks": self._names, "state": state, "calls": self.calls.made.copy()}
            writer.write(file, lambda: folder.write(file, json.dumps(saved).encode()))


def callbacks_of(config: Config, given: Sequence[Callback] = ()) -> list[Callback]:
    """Those that the config names, and then those that were `given` in Python."""
    named = [named_with_arguments(entry, "callbacks", "Class")() for entry in config.callbacks]
    callbacks = [*named, *([given] if isinstance(given, Callback | type) else given)]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise BadInput(f"A callback must be an instance of a class that extends stampede.Callback, not {callback}.")
    return callbacks


def _as_json(value: Any, what: str) -> str:
    try:
        _check_keys(value)
        return json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{what} must be numbers, text, lists, arrays or dictionaries of these: {error}") from None


def _check_keys(value: Any) -> None:
    """JSON would turn the key 1 into "1" without a word."""
    for key in value if isinstance(value, dict) else ():
        if not isinstance(key, str):
            raise TypeError(f"the key {key!r} is not text")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _check_keys(inner)
