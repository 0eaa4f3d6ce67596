"""What happens in clients' episodes, as a log is told of it."""

from dataclasses import dataclass
from typing import Protocol

from stampede.arrays import Array, Arrays


@dataclass(frozen=True)
class Decided:
    episode: str  # a client may use a name again after its episode has ended
    step: int
    observed: Arrays  # one frame by the keys of the `Spec`, with any mask, and without an axis for the batch
    action: Array  # the command, in the environment's units
    log_probability: float
    version: str
    time: float
    agent: int = 0
    best: Array | None = None  # the command without exploration


@dataclass(frozen=True)
class Rewarded:
    """The rewards of one step add up, but those with the same `episode` and `id` count once.

    It may come after its episode has ended, or for one that this server has never seen.
    """

    episode: str
    step: int  # of the decision that it pays for
    reward: float
    id: str | None
    time: float
    agent: int = 0


@dataclass(frozen=True)
class Ended:
    """An episode that its client abandons has no such event."""

    episode: str
    step: int  # the number of its decisions
    observed: Arrays | None  # only an episode that has terminated may lack it
    terminated: bool
    time: float
    agent: int = 0


Event = Decided | Rewarded | Ended


class Log(Protocol):
    async def write(self, event: Event) -> None:
        """Returns once the event is durable. After an `OSError` the request fails, and its client may repeat it."""

    def close(self) -> None: ...
