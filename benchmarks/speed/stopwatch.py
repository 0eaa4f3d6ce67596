"""Timing any contender in the same way: from outside, by the rows of its metrics.jsonl."""

import contextlib
import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import psutil

_LONGEST_START = 300  # seconds
_WARM_UP = 0.25  # of the time that is measured, which steady rates leave out
_FEWEST_ROWS = 5
_SHARES = ("waiting/", "actors/stepping_share")

Row = dict[str, float]
Result = dict[str, Any]


class Contender:
    """Runs `command`, which reports into `folder`. Leaving its context ends it, with all that it started."""

    def __init__(self, command: list[str], folder: Path, environment: dict[str, str] | None = None) -> None:
        self._metrics, self._log = folder / "metrics.jsonl", folder.with_name(f"{folder.name}.log")
        self._began, self._held = time.monotonic(), False
        with self._log.open("w") as output:
            self._process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    @property
    def starting(self) -> bool:
        return self._running and not self._rows() and time.monotonic() < self._began + _LONGEST_START

    def hold(self) -> None:
        """Freezes it until it is measured."""
        self._to_all(psutil.Process.suspend)
        self._held = True

    def measure(self, seconds: float, score: float | None, patience: float = 0) -> Result:
        """Lets it work for `seconds` from its first update, and ends it. It gets longer if it reports rarely, and
        up to `patience` while its training episodes have not reached `score`.

        Times count from the command. One that was held has only rates.
        """
        unmeasured = len(self._rows()) if self._held else 0
        if self._held:
            self._began = time.monotonic()  # one that the others crowded out gets time to start alone
            self._to_all(psutil.Process.resume)
        while self.starting:
            time.sleep(0.05)
        first_update = time.monotonic()
        while self._running and (rows := self._rows()):
            moves = _moves(rows[unmeasured:])
            short = len(moves) < _FEWEST_ROWS or rows[-1]["seconds"] - moves[0]["seconds"] < 0.75 * seconds
            due = 6 * seconds if short else seconds
            if time.monotonic() > first_update + max(due, 0 if _reached(rows, "train/return", score) else patience):
                break
            time.sleep(0.5)
        rows, failed = self._rows()[unmeasured:], self._process.poll()
        self._end()
        if failed or len(_moves(rows)) < 3:
            return {"failed": self._log.read_text()[-1500:]}
        return _rates(rows) | ({} if self._held else _course(rows, first_update - self._began, score))

    @property
    def _running(self) -> bool:
        return self._process.poll() is None

    def _rows(self) -> list[Row]:
        """From the first update on."""
        rows = map(json.loads, self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else [])
        return [row for row in rows if row["updates"]]

    def _to_all(self, signal: Callable[[psutil.Process], None]) -> list[psutil.Process]:
        family = [self._process, *self._process.children(recursive=True)] if self._running else []
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                signal(member)
        return family

    def _end(self) -> None:
        psutil.wait_procs(self._to_all(psutil.Process.kill), timeout=3)


def hold_when_ready(contenders: Collection[Contender]) -> None:
    """Lets them start side by side, and freezes each at its first update."""
    starting = set(contenders)
    while starting:
        time.sleep(0.2)
        for contender in [contender for contender in starting if not contender.starting]:
            contender.hold()
            starting.remove(contender)


def _moves(rows: list[Row]) -> list[Row]:
    """The first row of each count. A slow learner's block of updates can outlast many.

    Rates are those after Stampede's pause for compiling, if it makes one.
    """
    rows = rows[max((place + 1 for place, row in enumerate(rows) if "learner/compile_seconds" in row), default=0) :]
    return [next(same) for _, same in itertools.groupby(rows, lambda row: (row["env_steps"], row["updates"]))]


def _rates(rows: list[Row]) -> Result:
    moves = _moves(rows)
    steady = moves[int(_WARM_UP * len(moves)) :]
    shares = {key: _mean(steady, key) for key in sorted(set().union(*steady)) if key.startswith(_SHARES)}
    return {f"{key}_per_second": _slope(steady, key) for key in ("env_steps", "updates")} | shares


def _course(rows: list[Row], first_update: float, score: float | None) -> Result:
    rows = [row | {"seconds": round(row["seconds"] - rows[0]["seconds"] + first_update, 1)} for row in rows]
    return {
        "seconds_to_first_update": rows[0]["seconds"],
        "seconds_to_score_in_training": _reached(rows, "train/return", score),
        "seconds_to_score_in_evaluation": _reached(rows, "eval/return", score),
        "restarts": max(sum(row[key] for key in row if key.startswith("restarts/")) for row in rows),
        "curves": {
            key: [(row["seconds"], round(row[key], 1)) for row in rows if key in row]
            for key in ("train/return", "eval/return")
        },
    }


def _reached(rows: list[Row], key: str, score: float | None) -> float | None:
    return next((row["seconds"] for row in rows if score is not None and key in row and row[key] >= score), None)


def _slope(rows: list[Row], key: str) -> float:
    return round(statistics.linear_regression([row["seconds"] for row in rows], [row[key] for row in rows]).slope, 1)


def _mean(rows: list[Row], key: str) -> float:
    return round(statistics.fmean(row[key] for row in rows if key in row), 2)
