"""The files of one run. Only the driver writes them."""

import itertools
import json
import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from actors.errors import BadInput
from service.config.load import to_yaml
from service.config.schema import Config


@dataclass(frozen=True)
class Summary:
    """How a run ended, as written to summary.json."""

    status: str  # finished, stopped or failed
    reason: str  # the limit that was reached, the signal, or the error
    run_dir: str
    env_steps: int
    updates: int
    seconds: float
    startup_seconds: float | None
    steps_per_second: float  # from the first update on, as is the next
    updates_per_second: float
    eval_return: float | None  # of the last evaluation
    best_eval_return: float | None
    dataset_return: float | None


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def claim(cls, config: Config) -> "RunFolder":
        """Creates the run's folder with its config, unless another run is or has been there."""
        try:
            folder = cls(config.run.dir or _new_folder(config.name))
            folder.check_free()
            folder.path.mkdir(parents=True, exist_ok=True)
            # Of two runs that race for the folder, one fails here.
            if folder._never_began():
                folder.summary.unlink()
            else:
                folder.checkpoints.mkdir()
            folder.config.write_text(to_yaml(config), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"Cannot create the run's folder: {error.strerror}: {error.filename}") from None
        return folder

    def check_free(self) -> None:
        for path in (self.config, self.metrics, self.summary, self.checkpoints):
            if path.exists() and not self._never_began():
                raise BadInput(f"The folder {self.path} is in use: it has a {path.name}. Set another run.dir.")

    def _never_began(self) -> bool:
        """Whether a run ended here during start-up, so that a second try can lose nothing."""
        empty = self.checkpoints.is_dir() and not any(self.checkpoints.iterdir())
        return empty and self.summary.exists() and not self.metrics.exists()

    def policy(self, which: str) -> Path:
        """`which` is `best` or `latest`."""
        return self.checkpoints / f"policy-{which}.safetensors"

    def save_policy(self, which: str, data: bytes) -> None:
        _replace(self.policy(which), data)

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            print(json.dumps({key: value for key, value in row.items() if math.isfinite(value)}), file=file)

    def write_summary(self, summary: Summary) -> None:
        _replace(self.summary, json.dumps(asdict(summary), indent=2).encode() + b"\n")


def _new_folder(name: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", name)[:100] + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


def _replace(path: Path, data: bytes) -> None:
    """A reader, or a crash, sees the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
