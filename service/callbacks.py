"""Callbacks: the user's code in a run's driver, and the state and environment calls that are saved for it."""

import contextlib
import copy
import inspect
import json
import logging
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from stampede.envs.calls import EnvCall
from stampede.errors import BadInput
from stampede.importing import named_with_arguments
from stampede.service.config.named_code import names_in
from stampede.service.config.schema import Config
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.folder import RunFolder, Summary
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.supervision.env_calls import EnvCalls

log = logging.getLogger(__name__)

MOST_NAMES, LONGEST_NAME = 256, 200  # of `Run.log`
_RESERVED_NAMES = re.compile(
    r"(_|(env_steps|updates|seconds|steps_per_second|updates_per_second)$"
    r"|(train|eval|estimate|dataset|actors|replay|learner|waiting|restarts|memory)/)"
)
_FILES = {"latest": "callbacks.json", "best": "checkpoints/callbacks-best.json"}


class Callback:
    """Extend this class and override the methods that you need. Training waits for one that takes over a second."""

    def on_start(self, run: "Run") -> None:
        """Before the first step of each start of the run, a resume too."""

    def on_metrics(self, run: "Run", row: Mapping[str, float]) -> None:
        """For each row of metrics.jsonl. An evaluation is a row of its own, so not every row has every key."""

    def on_checkpoint(self, run: "Run") -> None:
        """When a new checkpoint has been written."""

    def on_end(self, run: "Run") -> None:
        """However the run has ended. `run.summary` says how.

        If it raises or is killed, the run is not done, and a resume calls it again.
        """


class Run:
    """A running run, as its callbacks see it."""

    def __init__(self, config: Config, folder: RunFolder, resumed: bool, calls: EnvCalls, state: Any) -> None:
        self._folder, self._calls = folder, calls
        self.config: Config = copy.deepcopy(config)
        """A copy of its settings."""
        self.resumed: bool = resumed
        """Whether the run has been started before."""
        self.state: dict[str, Any] = state
        """Yours to keep numbers, text, lists and dictionaries in. It is saved with each checkpoint."""
        self.progress: float = 0.0
        """The share of the budget that is spent."""
        self.stop_reason: str | None = None
        self.summary: Summary | None = None
        """In `on_end`, how the run has ended."""
        self._names: set[str] = set()
        self._write_row: Callable[[dict[str, float]], None] = self._append_to_file

    @property
    def dir(self) -> str:
        return self._folder.name

    def stop(self, reason: str = "callback") -> None:
        """Ends the run with a checkpoint and a last evaluation."""
        self.stop_reason = self.stop_reason or str(reason) or "callback"

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Charts your own numbers at the run's present step, as a row of metrics that `on_metrics` does not get.

        In `on_end`, wandb and TensorBoard have been closed, so the row reaches only metrics.jsonl.
        """
        if not isinstance(metrics, Mapping):
            raise BadInput(f"run.log takes a dictionary of names and numbers, not {metrics!r:.100}.")
        row = {_checked_name(name): _as_number(name, value) for name, value in metrics.items()}
        if len(self._names | row.keys()) > MOST_NAMES:
            raise BadInput(f"run.log takes at most {MOST_NAMES} different names. Keep steps and values out of them.")
        self._names |= row.keys()
        if row:
            (self._append_to_file if self.summary else self._write_row)(row)

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls `method` on every training environment, within a second or so, and never on those of evaluation.

        New environments, after a fault or a resume, get all calls again in order. So the arguments are saved as JSON,
        and a tuple or an array arrives as a list.
        """
        self._calls.add(EnvCall(*json.loads(_as_json([method, args, kwargs], f"The arguments of {method}"))))

    def _append_to_file(self, row: dict[str, float]) -> None:
        assert self.summary
        place = {name: getattr(self.summary, name) for name in ("env_steps", "updates", "seconds")}
        file = MetricsFile(self._folder)
        file.append(place | {name: value for name, value in row.items() if math.isfinite(value)})
        file.upload()


class _Unanswered(NamedTuple):
    """The calls from `first` up to `end` came from one event, and `state` is `run.state` before it, as JSON."""

    first: int
    end: int
    state: str


class Callbacks:
    """Calls the callbacks of one start of a run, and saves their state and calls for the next start."""

    def __init__(
        self,
        callbacks: Sequence[Callback],
        config: Config,
        folder: RunFolder,
        resumed: bool,
        start_from: str = "latest",
        given: Collection[str] = (),
    ) -> None:
        """`config` has its counts filled in. `start_from` is the `latest` checkpoint or the `best`.

        If `callbacks` is among the settings that the user has `given`, an earlier callback is missing on purpose.
        """
        self._callbacks, self._folder, file = callbacks, folder, _FILES[start_from]
        self._has_file = resumed and folder.exists(_FILES["latest"])  # which `save` must keep up to date
        saved = folder.read_json(file) if resumed and folder.exists(file) else {}
        try:
            made = [EnvCall(*call) for call in saved.get("calls", ())]
            self.calls = EnvCalls(made, bool(config.actors.count), saved.get("answered", 0))
        except (TypeError, AttributeError) as error:
            raise BadInput(f"{folder.describe(file)} is damaged: {error}") from None
        self.run = Run(config, folder, resumed, self.calls, saved.get("state", {}))
        self._unanswered: list[_Unanswered] = []
        self._names = [type(each).__name__ for each in callbacks if not type(each).__module__.startswith("stampede.")]
        self._missing = [name for name in saved.get("callbacks", ()) if name not in self._names]
        self._may_be_missing = "callbacks" in given
        if made:
            self.refuse_missing("its callbacks have been steering its environments")
        for name in self._missing:
            log.warning(f"The run had the callback {name}, and goes on without it.")

    @property
    def act_at_the_end(self) -> bool:
        return any(type(callback).on_end is not Callback.on_end for callback in self._callbacks)

    def refuse_missing(self, because: str) -> None:
        if self._missing and not self._may_be_missing:
            raise BadInput(
                f"The run had the callback {self._missing[0]}, and {because}. Give it to stampede.resume again. To go "
                "on without it, set callbacks to those that stay, as in 'callbacks=[]'."
            )

    def on_start(self, progress: float, write_row: Callable[[dict[str, float]], None]) -> None:
        """`write_row` takes what the callbacks log."""
        self.run.progress, self.run._write_row = progress, write_row
        self._call_each(lambda callback: callback.on_start(self.run))

    def on_metrics(self, row: Mapping[str, float], progress: float) -> None:
        self.run.progress = progress
        self._call_each(lambda callback: callback.on_metrics(self.run, dict(row)))

    def on_checkpoint(self) -> None:
        self._call_each(lambda callback: callback.on_checkpoint(self.run))

    def on_end(self, summary: Summary) -> None:
        """Every callback is called, even after one has raised."""
        self.run.summary = summary
        with contextlib.ExitStack() as stack:
            for callback in reversed(self._callbacks):
                stack.callback(callback.on_end, self.run)

    def save(self, writer: AsyncWriter, folder: RunFolder | None = None, which: str = "latest") -> None:
        """Writes the callbacks' file for the `latest` checkpoint or the `best`.

        Calls that have not worked yet are left out, and `run.state` is saved as it was before them. So after a resume
        the callback makes them again, or makes the right ones if it has been mended.
        """
        file, folder = _FILES[which], folder or self._folder
        if self._has_file or self._callbacks or self.calls.made:
            waiting = self._still_unanswered()
            count, state = (waiting[0].first, waiting[0].state) if waiting else (len(self.calls.made), self._state())
            saved = {"callbacks": self._names, "state": json.loads(state), "calls": self.calls.to_save(count)}
            saved["answered"] = min(count, self.calls.answered)
            writer.write(file, lambda: folder.write(file, json.dumps(saved).encode()))

    def _call_each(self, event: Callable[[Callback], None]) -> None:
        first, state = len(self.calls.made), self._state()
        try:
            for callback in self._callbacks:
                event(callback)
        finally:
            if (end := len(self.calls.made)) > first:
                self._unanswered = [*self._still_unanswered(), _Unanswered(first, end, state)]

    def _still_unanswered(self) -> list[_Unanswered]:
        return [event for event in self._unanswered if event.end > self.calls.answered]

    def _state(self) -> str:
        return _as_json(self.run.state, "The values in run.state")


def callbacks_of(config: Config, given: Sequence[Callback] = ()) -> list[Callback]:
    """The callbacks that the config names, and then those that were `given` in Python."""
    named = [named_with_arguments(entry, "callbacks", "Class")() for entry in config.callbacks]
    callbacks = [*named, *([given] if isinstance(given, Callback | type) else given)]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise BadInput(f"A callback must be an instance of a class that extends stampede.Callback, not {callback}.")
        _check_methods(type(callback))
    return callbacks


def _check_methods(kind: type[Callback]) -> None:
    """A method that is misspelt, or named as in another library, would silently never run."""
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    own = [each for base in kind.__mro__ if issubclass(base, Callback) for each in vars(base).values()]
    methods = [each for each in own if inspect.isfunction(each)]
    used = {name for method in methods for name in names_in(method.__code__)}
    for name in {method.__name__ for method in methods} - {*hooks, *used}:
        if name.startswith(("on_", "_on_")):
            raise BadInput(f"{kind.__name__}.{name} would never be called. A callback has {', '.join(hooks)}.")


def _checked_name(name: Any) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_NAME):
        raise BadInput(f"run.log: a name is text of up to {LONGEST_NAME} characters, unlike {name!r:.100}.")
    if _RESERVED_NAMES.match(name):
        raise BadInput(f"run.log: names like {name} are the run's own. Use one such as mine/{name.split('/')[-1]}.")
    return name


def _as_number(name: str, value: Any) -> float:
    """A flag counts as a number, and so does an array or a tensor with one element."""
    with contextlib.suppress(ValueError, RuntimeError, OverflowError):
        if isinstance(number := value.item() if hasattr(value, "item") else value, numbers.Real):
            return float(number)
    raise BadInput(f"run.log: {name} must be a single number, not {value!r:.100}.")


def _as_json(value: Any, what: str) -> str:
    try:
        _check_keys(value)
        return json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{what} must be numbers, text, lists, arrays or dictionaries of these: {error}") from None


def _check_keys(value: Any) -> None:
    """Refuses keys that are not text, because JSON would silently turn the key 1 into "1"."""
    if isinstance(value, dict):
        if others := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {others[0]!r} is not text")
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple) else ():
        _check_keys(inner)
