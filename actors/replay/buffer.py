"""The store for off-policy learning: table, sampler and limiter together."""

import dataclasses
from dataclasses import dataclass

import torch

from actors.chunks import Chunk, Layout, row_bytes
from actors.errors import BadInput
from actors.replay.limiter import RateLimiter
from actors.replay.sampler import Slices, SliceSampler
from actors.replay.store import Delivery
from actors.replay.table import Table
from actors.settings import setting
from actors.tensors import Arrays, to_device, to_host

_LARGEST_REPLY = 64 << 20
_LARGEST_BLOCK = 32
_PRIORITY_BYTES = 9  # a float64 leaf, and its share of the sums above it


@dataclass
class ReplayConfig:
    """The prioritized replay table. PPO does not use it."""

    capacity: int = setting(100_000, "Rows, shared evenly among all environments.", low=1)
    warmup: int = setting(1000, "Steps collected before the first update.", low=1)
    samples_per_insert: float = setting(8.0, "Slices trained on for each step collected.", above=0)
    slack: int = setting(1024, "Steps that actors may be ahead of that ratio before they wait.", low=1)
    alpha: float = setting(0.6, "Priority exponent; 0 draws uniformly.", low=0, high=1)
    beta: float = setting(0.4, "Exponent of the importance weights at the start.", low=0, high=1)
    beta_end: float = setting(1.0, "The same when the run's budget is spent.", low=0, high=1)
    mirror: bool | None = setting(
        None,
        "Whether the learner draws from its own copy of the table. If not, the replay actor serves batches. "
        "`null` mirrors up to half of the GPU's memory, or 1 GB on a CPU.",
    )


@dataclass(frozen=True)
class TablePlan:
    """A table's dimensions, from which the replay actor and the learner build identical ones."""

    config: ReplayConfig
    slices: Slices
    layout: Layout
    frames: int
    actors: int
    envs: int
    chunk: int
    batch_size: int

    @property
    def depth(self) -> int:
        return self.config.capacity // (self.actors * self.envs)

    @property
    def bytes(self) -> int:
        return self.config.capacity * (row_bytes(self.layout) + _PRIORITY_BYTES)

    @property
    def served_block(self) -> int:
        """How many batches go into one reply."""
        rows = self.batch_size * self.frames * (2 if self.slices.ends_only else self.slices.length + 1)
        return max(1, min(_LARGEST_BLOCK, _LARGEST_REPLY // (rows * row_bytes(self.layout))))

    def smallest(self) -> "TablePlan":
        """The same with the least capacity that works."""
        capacity = self.actors * self.envs * (self.chunk + sum(self.slices.reach(self.frames)))
        return dataclasses.replace(self, config=dataclasses.replace(self.config, capacity=capacity))

    def check(self) -> None:
        config, needed = self.config, self.smallest().config.capacity
        if config.capacity < needed:
            raise BadInput(
                f"replay.capacity={config.capacity} is too small: {self.actors * self.envs} environments "
                f"need room for a chunk and a slice each, {needed} rows in all."
            )
        if config.warmup > config.capacity:
            raise BadInput(
                f"replay.warmup={config.warmup} is more than replay.capacity={config.capacity}: "
                "the table can never hold that many steps."
            )
        self.limiter()

    def sampler(self, device: torch.device) -> SliceSampler:
        table = Table(self.layout, self.actors * self.envs, self.depth, self.frames, device)
        return SliceSampler(table, self.slices, self.config.alpha)

    def limiter(self) -> RateLimiter:
        config = self.config
        return RateLimiter(config.samples_per_insert, self.batch_size, config.warmup, config.slack)


class ReplayBuffer:
    """A `Store`. If `mirrored` it passes new chunks on to the learner; otherwise it draws batches for it."""

    def __init__(self, plan: TablePlan, mirrored: bool) -> None:
        self._plan, self._mirrored = plan, mirrored
        self.sampler = plan.sampler(torch.device("cpu"))
        self.limiter = plan.limiter()
        self._unsent: list[Chunk] = []  # bounded by the limiter: nothing is granted before these are sent

    @property
    def env_steps(self) -> int:
        return self.limiter.inserted

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return not spent and (self.limiter.may_insert or not self.sampler.has_slices())

    def insert(self, chunk: Chunk) -> None:
        rows = to_device(chunk.rows, "cpu")
        self.sampler.insert(chunk.actor * self._plan.envs, rows)
        self.limiter.inserted += chunk.steps
        if self._mirrored:
            self._unsent.append(dataclasses.replace(chunk, rows={key: t.numpy() for key, t in rows.items()}))

    def take(self) -> Delivery | None:
        most = _LARGEST_BLOCK if self._mirrored else self._plan.served_block
        updates = self.limiter.grant(most) if self.sampler.has_slices() else 0
        if not (updates or self._unsent):
            return None
        chunks, self._unsent = self._unsent, []
        return Delivery(self.env_steps, updates, chunks, {} if self._mirrored else self._draw(updates))

    def give_back(self, feedback: Arrays) -> None:
        """`id` with either `priority` from a mirror or `error` from served batches."""
        tensors = to_device(feedback, "cpu")
        if self._mirrored:
            self.sampler.assign(tensors["id"], tensors["priority"])
        else:
            self.sampler.update(tensors["id"], tensors["error"])

    def metrics(self) -> dict[str, float]:
        limiter = self.limiter
        sampled = limiter.updates * limiter.batch_size
        return {
            "rows": self.sampler.table.size(),
            "samples_per_insert": sampled / max(1, limiter.inserted - limiter.warmup),
            "highest_priority": float(self.sampler.highest),
        }

    def _draw(self, updates: int) -> Arrays:
        drawn = self.sampler.draw(updates * self._plan.batch_size)
        return to_host({key: value.unflatten(0, (updates, -1)) for key, value in drawn.items()})
