"""A replay buffer that is split by lanes over several processes, its shards."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.replay.chunks import Chunk
from stampede.replay.messages import NewSteps
from stampede.replay.plan import BufferPlan
from stampede.replay.store import LearnerStatus, Store


class ShardedStore(Store):
    """Holds only the rate limiter. Actors send their rows to the shards, and the learner draws from the shards."""

    def __init__(self, plan: BufferPlan) -> None:
        self._plan, self.limiter, self.most_credit = plan, plan.limiter(), plan.most_credit

    @property
    def room(self) -> float:
        return self.limiter.room

    def attach(self, status: LearnerStatus) -> None:
        self.limiter.attach(status.env_steps, status.updates, status.sharded_rows, self._plan.sizes.rows)
        self.env_steps = self.limiter.inserted

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return not spent and self.room > 0

    def insert(self, chunk: Chunk) -> None:
        self.limiter.inserted = self.env_steps = self.env_steps + chunk.steps

    def take(self) -> NewSteps | None:
        updates = self.limiter.grant(self._plan.served_block)
        return NewSteps(self.env_steps, updates) if updates else None

    def metrics(self) -> dict[str, float]:
        return {"samples_per_insert": self.limiter.actual_ratio}


class Contents(NamedTuple):
    """What a shard holds."""

    rows: int = 0
    mass: float = 0  # the sum of its priorities
    highest: float = 1  # priority so far


def places_by_shard(shards: Sequence[Contents], count: int, rng: np.random.Generator) -> list[Array]:
    """Shares out the places 0 to `count` - 1 among the shards that are to draw a slice for them.

    Each place goes to a shard in proportion to its mass, and the shard draws in proportion to priority. So a slice is
    drawn with the probability that it would have in one buffer, and its priority gives the same importance weight.
    """
    mass = np.array([shard.mass for shard in shards])
    chosen = rng.choice(len(shards), count, p=mass / mass.sum()) if count else np.zeros(0)
    return [np.flatnonzero(chosen == shard) for shard in range(len(shards))]


def rows_in(chunk: Chunk, lanes: range) -> Chunk:
    """The rows of a flat chunk that belong to `lanes`, with lanes counted from the first of those."""
    inside = (chunk.lanes >= lanes.start) & (chunk.lanes < lanes.stop)
    rows: Arrays = chunk.rows if inside.all() else {key: rows[inside] for key, rows in chunk.rows.items()}
    return Chunk(0, chunk.version, 0, rows, chunk.lanes[inside] - lanes.start)


def joint_metrics(shards: Collection[dict[str, float]]) -> dict[str, float]:
    """`SliceSampler.metrics` of the whole buffer, from those of its shards."""
    rows = sum(metrics["rows"] for metrics in shards)
    return {
        "rows": rows,
        "mean_priority": sum(metrics["mean_priority"] * metrics["rows"] for metrics in shards) / max(1, rows),
        "highest_priority": max(metrics["highest_priority"] for metrics in shards),
    }
