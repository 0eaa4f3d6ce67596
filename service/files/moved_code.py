"""Names in a stored run's settings that Stampede no longer has: paths of code that has moved, and retired keys."""

from typing import Any

_MOVED = {
    ("env.factory", "actors.envs.recall:Recall"): "stampede.envs.recall:Recall",
    **{("algorithm.name", f"learner.{name}"): name for name in ("dqn", "ppo", "cql")},
}
_RETIRED = {"cql": ("algorithm.sequence", "algorithm.burn_in", "algorithm.priority_eta")}  # they never had an effect


def is_retired(key: str, algorithm: str) -> bool:
    return key in _RETIRED.get(algorithm, ())


def present_value(key: str, stored: Any) -> Any:
    """What the setting `key` now calls its `stored` value."""
    return _MOVED.get((key, stored), stored) if isinstance(stored, str) else stored
