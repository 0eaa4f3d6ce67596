"""Stored runs, grouped by their settings. The runs of a group differ only in their seeds."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stampede.arrays import Array
from stampede.envs.steps.costs import excess_over
from stampede.redaction import redacted
from stampede.service.config.schema import Config, keys
from stampede.service.dashboard.axes import place_of
from stampede.service.dashboard.readouts import figure
from stampede.service.files.folder import CONFIG, RunFolder
from stampede.service.files.metrics_file import MetricsReader
from stampede.service.files.stored import stored_request

MOST_RUNS = 1000  # in a comparison, and so in a sweep
SWEEP = "sweep.json"
# These settings do not tell groups apart.
_INCIDENTAL = (
    *("name", "seed", "wandb.", "checkpoint.", "faults."),
    *("run.dir", "run.resume", "run.tensorboard", "run.log_seconds", "run.patience"),
)


@dataclass(frozen=True)
class Group:
    settings: dict[str, str]  # those in which the groups differ
    folders: list[RunFolder]
    configs: list[Config]

    @functools.cached_property
    def above_limits(self) -> int:
        """How many of its runs have no evaluation that kept their limits."""
        runs = zip(self.folders, (config.constraints for config in self.configs), strict=True)
        return sum(not len(kept_curve(folder, "eval/return", "env_steps", limits)) for folder, limits in runs if limits)


def folders_of(runs: Iterable[str | Path]) -> list[RunFolder]:
    """A sweep's folder stands for all its runs."""
    folders: list[RunFolder] = []
    for run in runs:
        if (folder := RunFolder(run)).exists(SWEEP):
            inner = (RunFolder(folder.describe(name)) for name in folder.list(""))
            folders += [each for each in inner if each.exists(CONFIG)]
        else:
            folders.append(RunFolder.of_run(run))
    return list({folder.local: folder for folder in folders}.values())


def grouped(folders: Sequence[RunFolder]) -> list[Group]:
    """A setting that only some of the algorithms have counts as differing only among those."""
    configs = [stored_request(folder).config() for folder in folders]
    all_settings = [_settings(config) for config in configs]
    names = dict.fromkeys(name for settings in all_settings for name in settings)
    differing = [name for name in names if len({_value(each, name) for each in all_settings} - {""}) > 1]
    groups: dict[tuple[str, ...], Group] = {}
    for folder, config, settings in zip(folders, configs, all_settings, strict=True):
        own = {name: _value(settings, name) for name in differing}
        group = groups.setdefault(tuple(own.values()), Group(own, [], []))
        group.folders.append(folder)
        group.configs.append(config)
    return list(groups.values())


def curve_of(folder: RunFolder, metric: str, axis: str) -> Array:
    """[point, (x, y)]. Where the run went back to a checkpoint, its later points replace the earlier ones."""
    points: list[tuple[float, float]] = []
    for row in (row for row in MetricsReader(folder).rows_with(metric) if metric in row):
        place = place_of(row, metric, axis)
        while points and points[-1][0] >= place:
            points.pop()
        points.append((place, row[metric]))
    return np.reshape(points, (-1, 2))


def kept_curve(folder: RunFolder, metric: str, axis: str, limits: Mapping[str, float]) -> Array:
    """The curve of an evaluation's metric, without the evaluations that broke a limit."""
    curve = curve_of(folder, metric, axis)
    costs = {key: dict(curve_of(folder, f"eval/cost/{key}", axis)) for key in limits}
    at_points = ({key: own[place] for key, own in costs.items() if place in own} for place in curve[:, 0])
    return curve[[not excess_over(limits, each) for each in at_points]]


def mean_and_spread(values: Sequence[float]) -> str:
    """The mean of the seeds' scores, and their standard deviation if there are several."""
    spread = f" +- {figure(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    return figure(float(np.mean(values))) + spread if values else "none"


def _settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in (key for key in keys(config) if not key.name.startswith(_INCIDENTAL)):
        if isinstance(key.value, dict):
            settings |= {f"{key.name}.{name}": value for name, value in key.value.items()}
        else:
            settings[key.name] = key.value
    return redacted(settings)


def _value(settings: dict[str, Any], name: str) -> str:
    if name not in settings:
        return "" if name.startswith("algorithm.") else "unset"
    value = settings[name]
    return value if value and isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
