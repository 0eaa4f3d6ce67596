"""What a role tells the service after each work interval."""

from dataclasses import dataclass, field
from typing import NamedTuple

import psutil


class Effort(NamedTuple):
    seconds: float
    waited: float  # of those, for other roles
    memory: int  # bytes


class Total(NamedTuple):
    sum: float = 0
    terms: float = 0

    @property
    def mean(self) -> float:
        return self.sum / self.terms

    def plus(self, other: "Total") -> "Total":
        return Total(self.sum + other.sum, self.terms + other.terms)


@dataclass(frozen=True)
class Report:
    effort: Effort
    metrics: dict[str, float]
    totals: dict[str, Total] = field(default_factory=dict)  # by metric
    mid_chunk: bool = False  # an actor has stepped its environments, but has more to do before it hands in


def own_memory() -> int:
    """This process's resident bytes, without libraries and Ray's object store, which it shares."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
