"""Calls of roles that are Ray actors, with Ray's errors translated into those of `stampede.actors.rpc`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayError, RayTaskError

from stampede.actors.rpc import Died, Lost, NotReady
from stampede.errors import BadInput, RunFailure
from stampede.log_relay import detach_logs

_COLOUR = re.compile(r"\x1b\[\d+m")  # in Ray's tracebacks


class Unplaced(Died):
    """Ray has found no room for an actor on the node that was chosen for it."""


@dataclass(frozen=True)
class RayFuture:
    reference: Any

    def result(self, timeout: float) -> Any:
        try:
            return detach_logs(ray.get(self.reference, timeout=timeout))
        except RayTaskError as error:
            if isinstance(error.cause, BadInput | RunFailure):  # a new process would do no better
                raise type(error.cause)(str(error.cause)) from None
            raise Lost("failed", _COLOUR.sub("", str(error))) from None
        except GetTimeoutError:
            raise NotReady from None
        except ActorUnschedulableError as error:
            raise Unplaced("found no room", str(error)) from None
        except RayError as error:
            raise Died("died", _COLOUR.sub("", str(error))) from None


@dataclass(frozen=True)
class RayHandle:
    actor: Any

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> RayFuture:
        if not ray.is_initialized():  # or the call would start Ray again
            raise Died("died", "The run has ended.")
        try:
            return RayFuture(self.actor.call.remote(method.__name__, *args, **kwargs))
        except TypeError as error:  # which is what Ray raises for an argument that cannot be pickled
            raise BadInput(
                f"Your code cannot be sent to Ray's workers: {error.__cause__ or error}. Define it in a file that they "
                "can import, or set run.backend=local."
            ) from None

    def share(self, value: Any) -> RayFuture:
        return RayFuture(ray.put(value))
