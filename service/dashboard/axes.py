"""The x-axis of a run's charts, and where on it each metric is drawn."""

from collections.abc import Mapping

from stampede.service.config.schema import Config

EVALUATION_AXES = {"env_steps": "eval/policy_steps", "updates": "eval/policy_updates"}
"""An evaluation is drawn where its policy was published, not where the run was when it ended."""

EVALUATION_SECTIONS = ("eval/", "estimate/")


def axis_of(config: Config) -> str:
    return "updates" if config.dataset.path else "env_steps"


def axis_for(key: str, axis: str) -> str:
    """The metric over which `key` is drawn in a run whose charts are over `axis`."""
    return EVALUATION_AXES.get(axis, axis) if key.startswith(EVALUATION_SECTIONS) else axis


def place_of(row: Mapping[str, float], key: str, axis: str) -> float:
    return row.get(axis_for(key, axis), row[axis])
