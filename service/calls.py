"""Ray calls in flight: each is fetched, none is waited on for ever, and errors come out as their own kind."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from actors.errors import BadInput, RunFailure


class _Call(NamedTuple):
    role: str
    then: Callable[[Any], None] | None
    deadline: float


class Calls:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._pending: dict[Any, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, role: str, reference: Any, then: Callable[[Any], None] | None = None) -> None:
        """`then` will get the call's result."""
        self._pending[reference] = _Call(role, then, time.monotonic() + self._patience)

    def poll(self, seconds: float = 0.1) -> None:
        """Waits that long for a result, and hands on all that have arrived, in the order of their calls."""
        references = list(self._pending)
        ray.wait(references, timeout=seconds)
        arrived = set(ray.wait(references, num_returns=len(references), timeout=0)[0])
        for reference in references:
            call = self._pending[reference]
            if reference in arrived:
                del self._pending[reference]
                result = _fetch(call.role, reference)
                if call.then:
                    call.then(result)
            elif time.monotonic() > call.deadline:
                raise RunFailure(
                    f"The {call.role} has not answered for run.patience={self._patience:g} seconds. It hangs, "
                    "or the cluster no longer has room for it."
                )


def _fetch(role: str, reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, BadInput | RunFailure):
            raise type(cause)(str(cause)) from None
        raise RunFailure(f"The {role} failed:\n\n{error}") from None
    except RayError as error:
        raise RunFailure(f"The {role} died, or a role that it needs did: {error}") from None
