"""Shows progress as a live bar in a terminal or a notebook, and otherwise as a log line now and then."""

import contextlib
import html
import importlib
import logging
import math
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from stampede.actors.score import OF_MATCHES
from stampede.redaction import printable
from stampede.service.dashboard.readouts import figure
from stampede.service.terminal import without_repeats

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_NOTEBOOK_UPDATES = 0.2
_SHOWN = {
    "env_steps": "{:,.0f} steps",
    "updates": "{:,.0f} updates",
    "steps_per_second": "{:,.0f} steps/s",
}
_DEBUGGER_EVENTS = ("builtins.breakpoint", "pdb.Pdb")


class Display:
    """While it is entered, each warning is also printed only once."""

    def __init__(self) -> None:
        shown, in_notebook = log.isEnabledFor(logging.INFO), Console().is_jupyter
        self._notebook = _NotebookBar() if shown and in_notebook else None
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
        columns = BarColumn(12), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        live = shown and console.is_terminal and not in_notebook
        self._bar = Progress(*columns, console=console, transient=True, disable=not live)
        self._task = self._bar.add_task("starting", total=None)
        self._latest: dict[str, float] = {}
        self._printed_at = -math.inf
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(without_repeats())
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        if self._live:
            self._bar.stop()

    def make_way_for_debuggers(self) -> None:
        """A bar that redraws itself would write over a debugger's prompt, so a debugger ends it."""

        def end_bar(event: str, _: object) -> None:
            if event in _DEBUGGER_EVENTS and self._live:
                self._bar.stop()

        if self._live:
            sys.addaudithook(end_bar)

    def status(self, text: str) -> None:
        self._bar.update(self._task, description=printable(text))
        if not (self._live or self._notebook):
            log.info(text)

    def count(self, what: str, done: int, total: int) -> None:
        line = f"{what}: {done:,} of {total:,}"
        if self._printed_at == -math.inf:  # a count that is soon over needs no line in a log
            self._printed_at = time.monotonic()
        self._update(line, done / max(1, total), line)

    def show(
        self,
        row: Mapping[str, float],
        progress: float,
        objective: str = "return",
        limits: Mapping[str, float] | None = None,
    ) -> None:
        latest = self._latest = self._latest | dict(row)
        shown = ["updates"] if row["updates"] and not row["env_steps"] else _SHOWN  # a run on data alone has no steps
        counts = [_SHOWN[key].format(latest[key]) for key in shown if key in latest]
        scores = {
            "train/return": "train",
            "eval/return": "eval",
            f"eval/{objective}": f"eval {objective.removeprefix('info/')}" if objective != "return" else "eval",
            "estimate/policy_value": "estimated value",
            "estimate/data_value": "logged value",
        } | ({} if "estimate/data_value" in latest else {"dataset/return": "data"})
        if objective in OF_MATCHES:
            scores = {"eval/win_rate": "wins against random", "eval/rating": "rating"}
        words = counts + [f"{name} {figure(latest[key])}" for key, name in scores.items() if key in latest]
        for key, limit in (limits or {}).items():
            if side := next((side for side in ("eval", "train") if f"{side}/cost/{key}" in latest), None):
                cost = latest[f"{side}/cost/{key}"]
                words.append(f"{side} {key} {figure(cost, cost - limit)} {'>' if cost > limit else '<='} {limit:g}")
        line = "  ".join(words)
        self._update(line, progress, f"{row['seconds']:6.0f} s  {line}")

    def _update(self, description: str, share: float, line: str) -> None:
        self._bar.update(self._task, description=printable(description), total=1, completed=share)
        if self._notebook:
            self._notebook.update(printable(line), share)
        elif not self._live and time.monotonic() > self._printed_at + _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            log.info(line)

    @property
    def _live(self) -> bool:
        return self._bar.live.is_started


class _NotebookBar:
    """A bar in plain HTML, which needs no widgets and stays in the saved notebook."""

    def __init__(self) -> None:
        self._handle: Any = importlib.import_module("IPython.display").DisplayHandle()
        self._updated_at = -math.inf

    def update(self, text: str, share: float) -> None:
        if share < 1 and time.monotonic() < self._updated_at + _SECONDS_BETWEEN_NOTEBOOK_UPDATES:
            return
        bar = f'<progress value="{share:.3f}"></progress> <code>{html.escape(text)}</code>'
        show = self._handle.display if self._updated_at == -math.inf else self._handle.update
        show({"text/html": bar, "text/plain": text}, raw=True)
        self._updated_at = time.monotonic()
