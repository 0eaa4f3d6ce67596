"""A run's folder: its lock, its summary and its other JSON files."""

import contextlib
import dataclasses
import itertools
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from stampede.errors import BadInput
from stampede.redaction import redacted
from stampede.service.files.storage import Storage
from stampede.service.objective import Result

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
WRAPPERS = "wrappers.json"  # what `env.wrappers` do
ON_END_OWED = "on-end-owed.json"  # holds a finished run's status and reason until every `on_end` has returned


@dataclass(frozen=True)
class Summary:
    """How a run ended, as written to summary.json."""

    status: str
    """`finished`, `stopped` or `failed`."""
    reason: str
    """The limit that was reached, the signal, a callback's reason, or the error."""
    run_dir: str
    env_steps: int
    updates: int
    seconds: float
    """The time of all starts of the run together."""
    startup_seconds: float | None
    steps_per_second: float
    """Both speeds count from the first update."""
    updates_per_second: float
    eval_return: float | None
    """The return of the `latest` evaluation."""
    best_eval_return: float | None
    """The return of the `best` evaluation."""
    dataset_return: float | None
    """The mean return of the episodes in the run's dataset."""
    restarts: int
    """How many processes were replaced."""
    bottleneck: str | None
    """The sentence that says what limits the speed."""
    objective: str = "return"
    """What picked the best policy, as in `eval.objective`."""
    evaluations: int = 0
    latest: Result | None = None
    """The last evaluation, with its steps and episodes."""
    best: Result | None = None
    """The evaluation that picked the best policy. It is the luckiest of many, so it is likely to flatter."""

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C or another signal stopped it."""
        return self.status == "stopped" and self.reason.startswith("SIG")


class RunFolder(Storage):
    @classmethod
    def new(cls, name: str) -> "RunFolder":
        """Creates an empty folder under runs/."""
        stem = re.sub(r"[^\w-]+", "-", name)[:100] + time.strftime("-%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            folder = cls(Path("runs", stem if attempt == 1 else f"{stem}-{attempt}"))
            with _explained(), contextlib.suppress(FileExistsError):
                folder.local.mkdir(parents=True)
                break
        return folder

    @classmethod
    def of_run(cls, where: str | Path) -> "RunFolder":
        folder = cls(where)
        if not folder.exists(CONFIG):
            why = f"it has no {CONFIG}" if folder.exists("") else "it does not exist"
            raise BadInput(f"{folder.name} is not a run's folder: {why}.")
        return folder

    @property
    def never_began(self) -> bool:
        """Whether its run ended during start-up, so that a second try can lose nothing."""
        return all(map(self.exists, (CONFIG, SUMMARY))) and not any(map(self.exists, (METRICS, "checkpoints")))

    def check_free(self) -> None:
        for name in () if self.never_began else ("checkpoints", METRICS, CONFIG, SUMMARY):
            if self.exists(name):
                raise BadInput(
                    f"The folder {self.name} is in use: it holds {name}. Set another run.dir, or see `stampede resume`."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second driver out. The lock ends with the process; for a URI it holds on this machine only."""
        lock = filelock.FileLock(self.local / ".lock", blocking=False)
        with _explained():
            self.local.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise BadInput(f"The run in {self.name} is still running.") from None
            self.follow()
        try:
            yield
        finally:
            lock.release()

    def read_summary(self) -> Summary | None:
        """There is no summary while the run is running, or after it was killed."""
        if not self.exists(SUMMARY):
            return None
        saved = self.read_json(SUMMARY)
        values = {field.name: saved[field.name] for field in dataclasses.fields(Summary) if field.name in saved}
        values |= {key: Result(**saved[key]) for key in ("latest", "best") if saved.get(key)}
        return dataclasses.replace(Summary(**values), run_dir=self.name)

    def write_summary(self, summary: Summary) -> None:
        self.write_json(SUMMARY, dataclasses.asdict(summary) | {"run_dir": redacted(summary.run_dir, ())})

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except (OSError, ValueError) as error:
            raise BadInput(f"Cannot read {self.describe(name)}: {error}") from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2).encode() + b"\n")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot create the run's folder: {error.strerror}: {error.filename}") from None
