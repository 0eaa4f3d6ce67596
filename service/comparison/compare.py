"""Runs' curves in one picture, and a table of how they differ."""

import io
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stampede.arrays import Array
from stampede.errors import BadInput, nearest
from stampede.redaction import printable
from stampede.service.comparison.groups import (
    MOST_RUNS,
    Group,
    curve_of,
    folders_of,
    grouped,
    kept_curve,
    mean_and_spread,
)
from stampede.service.dashboard.axes import axis_of
from stampede.service.dashboard.readouts import table
from stampede.service.files.metrics_file import MetricsReader
from stampede.service.files.storage import write_output

_AXES = {"env_steps": "environment steps", "updates": "updates", "seconds": "seconds"}
_FORMATS = ("png", "svg", "pdf")
_MOST_METRICS = 12
_MOST_POINTS = 500
_MOST_LINES = 10  # colours cannot tell more apart


Ranked = list[tuple[Group, dict[str, list[Array]]]]  # each group, with its seeds' curves of each metric


def compare(
    runs: Sequence[str | Path] | str | Path,
    output: str | Path | None = None,
    metric: Sequence[str] | str | None = None,
    axis: str | None = None,
) -> str:
    """Draws `metric` over `axis` into the file `output`, and returns the table. Seeds become a mean and a band.

    By default these are the first run's objective, and its steps, or its updates if it has a dataset. Of several
    metrics each gets a chart, and the first ranks the runs.
    """
    kind = Path(output or "a.png").suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise BadInput(f"The picture's name must end in .png, .svg or .pdf, unlike {output}.")
    if not 0 < len(folders := folders_of([runs] if isinstance(runs, str | Path) else runs)) <= MOST_RUNS:
        raise BadInput(f"A comparison takes from 1 to {MOST_RUNS:,} runs, not {len(folders):,}.")
    groups = grouped(folders)
    config = groups[0].configs[0]
    metric = metric or (f"eval/{config.eval.objective}" if config.env.name else "estimate/policy_value")
    metrics = [metric] if isinstance(metric, str) else list(dict.fromkeys(metric))
    if len(metrics) > _MOST_METRICS:
        raise BadInput(f"A comparison takes at most {_MOST_METRICS} metrics, not {len(metrics)}.")
    if (axis := axis or axis_of(config)) not in _AXES:
        raise BadInput(f"The axis must be one of {', '.join(_AXES)}, not {axis}.")

    drawn = {id(group): {name: _curves(group, name, axis) for name in metrics} for group in groups}
    ranked = [(group, _judged(group, drawn[id(group)], axis)) for group in groups]
    for name in metrics:
        if not any(curves[name] for _, curves in ranked):
            logged = {key for row in MetricsReader(folders[0]).tail() for key in row}
            raise BadInput(f"None of the runs has logged {name}.{nearest(name, logged)}")
    evaluations = [each.eval for group in groups for each in group.configs]
    sign = 1 if any(each.minimize and metrics[0] == f"eval/{each.objective}" for each in evaluations) else -1
    # The groups are ranked by their seeds' last values of the first metric. A group without any comes last.
    ranked.sort(key=lambda pair: np.mean([sign * curve[-1, 1] for curve in pair[1][metrics[0]]] or np.inf))
    ranked.sort(key=lambda pair: pair[0].above_limits > 0)
    if output:
        write_output(output, _picture([(group, drawn[id(group)]) for group, _ in ranked], metrics, axis, kind))
    return printable(_table(ranked, metrics, axis))


def _curves(group: Group, metric: str, axis: str) -> list[Array]:
    return [curve for folder in group.folders if len(curve := curve_of(folder, metric, axis))]


def _judged(group: Group, curves: dict[str, list[Array]], axis: str) -> dict[str, list[Array]]:
    """Drops the evaluations that broke a limit, if every run has others. Breaking a limit buys a higher score."""
    if not (limits := group.configs[0].constraints) or group.above_limits:
        return curves
    return curves | {
        name: [curve for folder in group.folders if len(curve := kept_curve(folder, name, axis, limits))]
        for name in curves
        if name.startswith("eval/")
    }


def _table(ranked: Ranked, metrics: list[str], axis: str) -> str:
    """A row for each setting and a column for each group, or the other way round if there are many groups."""
    groups, curves = zip(*ranked, strict=True)
    unfinished = [_unfinished(group) for group in groups]
    rows = [["", *map(_name, groups)], ["seeds", *(_seeds(group, own[metrics[0]]) for group, own in ranked)]]
    for name in metrics:
        rows.append([f"last {name}", *(mean_and_spread([curve[-1, 1] for curve in own[name]]) for own in curves)])
        rows.append([f"at {axis}", *(_span([curve[-1, 0] for curve in own[name]]) for own in curves)])
    if any(group.above_limits for group in groups):
        rows.append(["above a limit", *(f"{group.above_limits} of {len(group.folders)}" for group in groups)])
    rows += [["unfinished", *unfinished]] if any(unfinished) else []
    rows += [[name, *(group.settings[name] for group in groups)] for name in groups[0].settings]
    return table(rows if len(rows) > len(groups) else zip(*rows, strict=True))


def _seeds(group: Group, curves: list[Array]) -> str:
    seeds, runs = len({config.seed for config in group.configs}), len(group.configs)
    text = f"{seeds} in {runs} runs" if runs > seeds else str(seeds)
    return f"{text}, {len(curves)} with a curve" if len(curves) < runs else text


def _span(places: list[float]) -> str:
    """Such as "10 to 2,000", or one number if the lowest equals the highest."""
    ends = [f"{end(places):,.0f}" for end in (min, max) if places]
    return " to ".join(dict.fromkeys(ends))


def _unfinished(group: Group) -> str:
    summaries = filter(None, (folder.read_summary() for folder in group.folders))
    counts = Counter(summary.status for summary in summaries if summary.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _picture(ranked: Ranked, metrics: list[str], axis: str, kind: str) -> bytes:
    """A chart for each metric, one above the other. A group has the same colour in all of them."""
    from matplotlib.figure import Figure

    picture = Figure(figsize=(9, 2.5 + 3 * len(metrics)), layout="constrained")
    charts = picture.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
    lines, labels = [], []
    for rank, (group, curves) in enumerate(pair for pair in ranked if any(pair[1].values())):
        drawn = [_draw(chart, curves[name], rank) for chart, name in zip(charts, metrics, strict=True) if curves[name]]
        if rank < _MOST_LINES:
            lines.append(drawn[0])
            labels.append(_label(group, max(map(len, curves.values()))))
    legend = picture.legend(lines, labels, loc="outside lower left", frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    for chart, name in zip(charts, metrics, strict=True):
        chart.set_title(f"{name}: the mean of the seeds, and their range", parse_math=False)
        chart.grid(alpha=0.3)
    charts[-1].set_xlabel(_AXES[axis])
    picture.savefig(data := io.BytesIO(), format=kind, dpi=120)
    return data.getvalue()


def _draw(chart: Any, curves: list[Array], rank: int) -> Any:
    """Draws the seeds' mean and range, and returns the line of the mean."""
    places, values = _aligned(curves)
    style: dict[str, Any] = {"color": f"C{rank}"} if rank < _MOST_LINES else {"color": "lightgray", "zorder": 1}
    if rank < _MOST_LINES:
        chart.fill_between(places, np.nanmin(values, 0), np.nanmax(values, 0), alpha=0.2, lw=0, **style)
    return chart.plot(places, np.nanmean(values, 0), marker="." if len(places) < 30 else "", **style)[0]


def _aligned(curves: list[Array]) -> tuple[Array, Array]:
    """Common x values, and each seed's curve interpolated at them, with NaN beyond its ends."""
    places = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    places = places[np.unique(np.linspace(0, len(places) - 1, _MOST_POINTS).astype(int))]
    return places, np.array([np.interp(places, curve[:, 0], curve[:, 1], np.nan, np.nan) for curve in curves])


def _name(group: Group) -> str:
    return group.folders[0].basename + ", ..." * (len(group.folders) > 1)


def _label(group: Group, seeds: int) -> str:
    settings = " ".join(f"{name}={value}" for name, value in group.settings.items() if value)
    label = settings if 0 < len(settings) < 100 else _name(group)
    return textwrap.shorten(
        f"{label} ({seeds} seed{'s' * (seeds > 1)}{', above a limit' * (group.above_limits > 0)})", 120
    )
