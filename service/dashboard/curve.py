"""Draws a run's learning curves for curve.png: the return, the objective, and each cost beside its limit."""

import io
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stampede.actors.score import OF_MATCHES
from stampede.arrays import Array
from stampede.service.dashboard.axes import EVALUATION_SECTIONS, place_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 4000
_SMOOTHED_SHARE = 0.03  # of a line's points, to either side


class Panel(NamedTuple):
    quantity: str
    lines: Mapping[str, str]  # the label of each metric
    limit: float | None = None


_RETURNS = Panel("return", {"train/return": "training", "eval/return": "evaluation", "dataset/return": "dataset"})
_VALUES = Panel("discounted value", {"estimate/policy_value": "policy, estimated", "estimate/data_value": "logged"})
_GAMES = Panel("against random play", {"eval/win_rate": "won", "eval/draw_rate": "drawn", "eval/loss_rate": "lost"})


def panels_for(objective: str, limits: Mapping[str, float], estimated: bool) -> list[Panel]:
    """A run whose policy is `estimated` has discounted values in place of returns, and a game has its results."""
    panels = [_VALUES if estimated else _GAMES if objective in OF_MATCHES else _RETURNS]
    if objective not in ("return", "win_rate"):
        panels.append(_of_training_and_evaluation(objective))
    return panels + [_of_training_and_evaluation(f"cost/{key}", limit) for key, limit in limits.items()]


def smoothed(values: Array) -> Array:
    """A moving mean. Its window is centred, and narrows toward the ends, so that a trend is not bent there."""
    index = np.arange(len(values))
    reach = np.minimum(int(_SMOOTHED_SHARE * len(values)), np.minimum(index, index[::-1]))
    return np.array([values[at - own : at + own + 1].mean() for at, own in zip(index, reach, strict=True)])


class Curve:
    def __init__(self, title: str, axis: str, panels: Sequence[Panel] = (_RETURNS,)) -> None:
        self._title, self._axis, self._panels = title, axis, panels
        self._points: dict[str, list[tuple[float, float]]] = {key: [] for panel in panels for key in panel.lines}

    def add(self, row: Mapping[str, float]) -> None:
        """A long run is thinned to points that are evenly spaced along its axis."""
        for key in [key for key in self._points if math.isfinite(row.get(key, math.nan))]:
            points = self._points[key]
            points.append((place_of(row, key, self._axis), row[key]))
            if len(points) >= _MOST_POINTS:
                spacing = max(1, max(points)[0]) / (_MOST_POINTS // 2)
                self._points[key] = list({point[0] // spacing: point for point in points}.values())

    def png(self) -> bytes:
        for axes, panel in zip(self._axes, self._panels, strict=True):
            for key, faint, line in zip(panel.lines, axes.lines[::2], axes.lines[1::2], strict=False):
                places, values = np.reshape(self._points[key].copy(), (-1, 2)).T
                faint.set_data(places, values)
                line.set_data(places, smoothed(values))
                line.set_marker("." if key.startswith(EVALUATION_SECTIONS) and len(values) < 100 else "")
            axes.relim()
            axes.autoscale_view()
            if drawn := [line for line in axes.lines if np.size(line.get_xdata()) and line.get_alpha() is None]:
                axes.legend(handles=drawn)
        self._canvas.print_png(picture := io.BytesIO())
        return picture.getvalue()

    @cached_property
    def _axes(self) -> list["Axes"]:
        """One figure is reused, because a dropped one holds megabytes until Python's next full garbage collection."""
        from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow, so imported by the writer's thread
        from matplotlib.figure import Figure

        self._canvas = FigureCanvasAgg(Figure(figsize=(8, 2 + 2.5 * len(self._panels)), layout="constrained"))
        column = list(self._canvas.figure.subplots(len(self._panels), sharex=True, squeeze=False)[:, 0])
        for axes, panel in zip(column, self._panels, strict=True):
            for colour, label in enumerate(panel.lines.values()):
                axes.plot([], [], color=f"C{colour}", alpha=0.25)
                axes.plot([], [], color=f"C{colour}", label=label)
            if panel.limit is not None:
                axes.axhline(panel.limit, color="black", linestyle="--", label="limit")
            axes.set_ylabel(panel.quantity, parse_math=False)
            axes.grid(alpha=0.3)
        column[0].set_title(self._title, parse_math=False)
        column[-1].set_xlabel("environment steps" if self._axis == "env_steps" else self._axis)
        return column


def _of_training_and_evaluation(name: str, limit: float | None = None) -> Panel:
    return Panel(name, {f"train/{name}": "training", f"eval/{name}": "evaluation"}, limit)
