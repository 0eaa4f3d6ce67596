"""Calling a method of the user's environments, for a curriculum."""

import copy
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from stampede.errors import BadInput, nearest

_DEEPEST = 100  # the most wrappers that are searched for a method


class NoSuchMethod(BadInput):
    pass


class EnvCall(NamedTuple):
    method: str
    args: list[Any]
    kwargs: dict[str, Any]

    def apply(self, env: Any) -> None:
        """Calls the outermost of `env` and what it wraps that has the method."""
        args, kwargs = copy.deepcopy((self.args, self.kwargs))
        layer, names = env, []
        for _ in range(_DEEPEST):
            if callable(method := getattr(layer, self.method, None)):
                method(*args, **kwargs)
                return
            if isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
                layer.call(self.method, *args, **kwargs)
                return
            names += [name for name in dir(layer) if name != self.method]
            inner = getattr(layer, "env", getattr(layer, "scenario", None))  # VMAS keeps the user's code in the second
            if inner is None:
                break
            layer = inner
        raise NoSuchMethod(f"{type(layer).__name__} has no method {self.method}.{nearest(self.method, names)}")


class FailedCall(NamedTuple):
    call: EnvCall
    cause: str


def make_calls(calls: Sequence[EnvCall], apply: Callable[[EnvCall], None]) -> FailedCall | None:
    """Makes the calls until one fails. That is returned and not raised, since a new process would fail as well."""
    for call in calls:
        try:
            apply(call)
        except Exception as error:
            return FailedCall(call, str(error) if isinstance(error, BadInput) else traceback.format_exc())
    return None
