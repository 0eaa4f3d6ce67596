"""What the terminal shows: a live bar, or a plain line now and then if the output is a log."""

import contextlib
import math
import sys
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 10
_SHOWN = {
    "env_steps": "{:,.0f} steps",
    "updates": "{:,.0f} updates",
    "steps_per_second": "{:,.0f} steps/s",
    "train/return": "return {:,.1f}",
    "eval/return": "eval {:,.1f}",
    "dataset/return": "data {:,.1f}",
}
_DEBUGGER_EVENTS = ("builtins.breakpoint", "pdb.Pdb")
_OF_PLAY = ("env_steps", "steps_per_second")  # not shown while a run learns from data alone


class Display:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(12), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("starting", total=None)
        self._latest: dict[str, float] = {}
        self._printed_at = -math.inf

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    def make_way_for_debuggers(self) -> None:
        """A bar that redraws itself would write over a debugger's prompt, so a debugger ends it."""

        def end_bar(event: str, _: object) -> None:
            if event in _DEBUGGER_EVENTS and self._bar.live.is_started:
                self._bar.stop()

        if self._live:
            sys.addaudithook(end_bar)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError, SystemExit):  # a full disk or a closed pipe must not end the run
            self._console.print(text)

    def status(self, text: str) -> None:
        self._bar.update(self._task, description=text)
        if not self._live:
            self.say(text)

    def count(self, what: str, done: int, total: int) -> None:
        line = f"{what}: {done:,} of {total:,}"
        self._bar.update(self._task, description=line, total=total, completed=done)
        self._print_now_and_then(line)

    def show(self, row: Mapping[str, float], progress: float) -> None:
        self._latest |= row
        shown = self._latest.keys() - (() if row["env_steps"] or not row["updates"] else _OF_PLAY)
        line = "  ".join(form.format(self._latest[key]) for key, form in _SHOWN.items() if key in shown)
        self._bar.update(self._task, description=line, total=1, completed=progress)
        self._print_now_and_then(f"{row['seconds']:6.0f} s  {line}")

    def _print_now_and_then(self, line: str) -> None:
        if not self._live and time.monotonic() > self._printed_at + _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self.say(line)

    @property
    def _live(self) -> bool:
        return self._bar.live.is_started
