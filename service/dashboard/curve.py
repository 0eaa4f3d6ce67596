"""Draws a run's learning curve for curve.png."""

import io
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from stampede.service.dashboard.axes import EVALUATION_SECTIONS, place_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RETURNS = {"train/return": "training", "eval/return": "evaluation", "dataset/return": "dataset"}
_VALUES = {"estimate/policy_value": "policy, estimated", "estimate/data_value": "logged"}
_MOST_POINTS = 4000


class Curve:
    def __init__(self, title: str, axis: str, estimated: bool = False) -> None:
        """A run whose policy is `estimated` has discounted values in place of returns."""
        self._title, self._axis = title, axis
        self._lines, self._quantity = (_VALUES, "discounted value") if estimated else (_RETURNS, "return")
        self._points: dict[str, list[tuple[float, float]]] = {key: [] for key in self._lines}

    def add(self, row: Mapping[str, float]) -> None:
        """A long run is thinned to points that are evenly spaced along its axis."""
        for key in self._lines.keys() & row.keys():
            points = self._points[key]
            points.append((place_of(row, key, self._axis), row[key]))
            if len(points) >= _MOST_POINTS:
                spacing = max(1, max(points)[0]) / (_MOST_POINTS // 2)
                self._points[key] = list({point[0] // spacing: point for point in points}.values())

    def png(self) -> bytes:
        axes = self._axes
        for line, points in zip(axes.lines, self._points.values(), strict=True):
            line.set_data(np.reshape(points.copy(), (-1, 2)).T)
        axes.relim()
        axes.autoscale_view()
        if drawn := [line for line in axes.lines if np.size(line.get_xdata())]:
            axes.legend(handles=drawn)
        self._canvas.print_png(picture := io.BytesIO())
        return picture.getvalue()

    @cached_property
    def _axes(self) -> "Axes":
        """One figure is reused, because a dropped one holds megabytes until Python's next full garbage collection."""
        from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow, so imported by the writer's thread
        from matplotlib.figure import Figure

        self._canvas = FigureCanvasAgg(Figure(figsize=(8, 4.5), layout="constrained"))
        axes = self._canvas.figure.subplots()
        for key, label in self._lines.items():
            axes.plot([], [], label=label, marker="." if key.startswith(EVALUATION_SECTIONS) else None)
        axes.set_title(self._title, parse_math=False)
        axes.set(xlabel="environment steps" if self._axis == "env_steps" else self._axis, ylabel=self._quantity)
        axes.grid(alpha=0.3)
        return axes
