"""How the roles of a run call each other. A launcher supplies the handles, and no role knows which one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class NotReady(Exception):
    """A call has no result yet. Asking again later is fine."""


class Lost(Exception):
    """The called role has failed or stopped answering."""

    def __init__(self, what: str, details: str = "") -> None:
        super().__init__(what, details)
        self.what, self.details = what, details

    def __str__(self) -> str:
        return self.details or self.what


class Died(Lost):
    """The called role's process is gone."""


class Future(Protocol):
    def result(self, timeout: float) -> Any:
        """Raises `NotReady` if there is none in time, and `Lost` if there never will be."""


class Handle(Protocol):
    """A role, as the others see it. It answers calls in their order."""

    def call(self, method: Callable[Concatenate[Any, P], Any], /, *args: P.args, **kwargs: P.kwargs) -> Future: ...

    def share(self, value: Any) -> Future:
        """A reference through which many roles can read a large value."""


def is_settled(future: Future) -> bool:
    """Whether the result is there. Raises `Lost` if it never will be."""
    try:
        future.result(0)
    except NotReady:
        return False
    return True


@dataclass(frozen=True)
class Deferred(Generic[T]):
    """An answer that waits for other roles. The launcher tries `attempt` for a while, and then settles for less."""

    attempt: Callable[[], T | None]
    otherwise: Callable[[], T | None] = lambda: None
