"""Intercepting calls to an environment without changing it."""

import operator
from collections.abc import Callable
from typing import Any


class Proxy:
    """Behaves as `env` does, but for the `methods` that are given.

    The environment itself stays as it is, so it may call its own `step`, or step a copy of itself to look ahead.
    """

    def __init__(self, env: Any, **methods: Callable[..., Any]) -> None:
        vars(self).update(methods, _env=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` see the environment's class."""
        return self._env.__class__

    def __reduce_ex__(self, _: Any) -> Any:
        """A deep copy or a pickle is one of the environment."""
        return operator.getitem, ([self._env], 0)
