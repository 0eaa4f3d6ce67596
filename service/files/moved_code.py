"""Stampede's own code that a stored run may name by a path that it no longer has."""

from typing import Any

_MOVED = {
    ("env.factory", "actors.envs.recall:Recall"): "stampede.envs.recall:Recall",
    **{("algorithm.name", f"learner.{name}"): name for name in ("dqn", "ppo", "cql")},
}


def present_value(key: str, stored: Any) -> Any:
    """What the setting `key` now calls its `stored` value."""
    return _MOVED.get((key, stored), stored) if isinstance(stored, str) else stored
