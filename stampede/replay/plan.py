"""The replay buffer's settings, and the dimensions that follow from them."""

import dataclasses
from dataclasses import dataclass

import torch

from stampede.envs.steps.goals import REWARDS
from stampede.errors import BadInput
from stampede.replay.chunks import Sizes, row_bytes
from stampede.replay.hindsight import HindsightSampler
from stampede.replay.limiter import RateLimiter
from stampede.replay.sampler import Slices, SliceSampler
from stampede.replay.snapshot import share_of_lanes
from stampede.replay.table import Table
from stampede.settings import setting

LARGEST_REPLY = 32 << 20  # bytes; glibc maps larger arrays afresh each time, which takes six times as long as a draw
BLOCK = 32  # updates
_PRIORITY_BYTES = 9  # a float64 leaf, and its share of the sums above it


@dataclass
class ReplayConfig:
    """The prioritized replay buffer. PPO does not use it."""

    capacity: int = setting(100_000, "Rows, shared evenly among all environments and their agents.", low=1)
    warmup: int = setting(1000, "Steps collected before the first update.", low=1)
    samples_per_insert: float = setting(8.0, "The replay ratio: samples trained on for each step collected.", above=0)
    slack: int = setting(1024, "Steps that actors may be ahead of that ratio before they wait.", low=1)
    alpha: float = setting(0.6, "Priority exponent; 0 draws uniformly.", low=0, high=1)
    beta: float = setting(0.4, "Exponent of the importance weights at the start.", low=0, high=1)
    beta_end: float = setting(1.0, "The same when the run's budget is spent.", low=0, high=1)
    hindsight: float = setting(
        0.8, "With goals: the share of drawn steps that get a goal which their episode achieved later.", low=0, high=1
    )
    mirror: bool | None = setting(
        None,
        "Whether the learner draws from its own copy of the buffer. If not, the replay actor serves batches. "
        "`null` mirrors up to half of the GPU's memory, or 1 GB on a CPU.",
    )
    shards: int | None = setting(
        None,
        "Processes over which the buffer is split, which then serve the batches. `null` takes as many as the nodes' "
        "memory needs, and up to 4 to serve large batches to a GPU.",
        low=1,
        high=256,
    )
    directory: str | None = setting(None, "Keep the buffer and any dataset in files in this folder, not in memory.")


@dataclass(frozen=True)
class Logged:
    """A dataset's part in a run."""

    rows: int
    offline_updates: int | None  # before actors start; None if they never do
    per_batch: int  # slices in each batch once they have started


@dataclass(frozen=True)
class BufferPlan:
    """The dimensions from which the replay actor, the shards and the learner build their replay buffers."""

    config: ReplayConfig
    slices: Slices
    sizes: Sizes
    logged: Logged | None = None
    block: int = BLOCK  # the most updates in one message
    shards: int = 1

    @property
    def depth(self) -> int:
        return self.config.capacity // self.sizes.lanes

    @property
    def reach(self) -> int:
        """The rows that a slice reads beside its anchor."""
        return sum(self.slices.reach(self.sizes.frames))

    @property
    def bytes(self) -> int:
        return self._rows * (row_bytes(self.sizes.layout) + _PRIORITY_BYTES)

    @property
    def bytes_in_memory(self) -> int:
        return self._rows * _PRIORITY_BYTES if self.config.directory else self.bytes

    @property
    def _rows(self) -> int:
        return self.config.capacity + (self.logged.rows if self.logged else 0)

    @property
    def served_block(self) -> int:
        """How many batches go into one message, of which each shard sends a part."""
        return max(1, min(self.block, self.shards * LARGEST_REPLY // self.batch_bytes))

    @property
    def batch_bytes(self) -> int:
        rows = self.sizes.batch_size * self.sizes.frames * (2 if self.slices.ends_only else self.slices.length + 1)
        return rows * row_bytes(self.sizes.layout)

    @property
    def most_credit(self) -> int:
        """The chunks that an actor may have under way: one, and as much of its share of the slack as fits a call."""
        chunk_bytes = self.sizes.width * self.sizes.chunk * row_bytes(self.sizes.layout)
        return 1 + min(self.config.slack // self.sizes.rows, max(1, LARGEST_REPLY // chunk_bytes))

    def smallest(self) -> "BufferPlan":
        """This plan with room for only a chunk and a slice in each lane."""
        rows = self.sizes.chunk * (2 if self.sizes.same_step else 1)  # each step may bring a final observation
        capacity = self.sizes.lanes * (rows + self.reach)
        return dataclasses.replace(self, config=dataclasses.replace(self.config, capacity=capacity))

    def lanes_of(self, shard: int) -> range:
        return share_of_lanes(self.sizes.lanes, shard, self.shards)

    def shard(self, index: int) -> "BufferPlan":
        """The plan of a buffer that holds only the lanes of one shard."""
        lanes = len(self.lanes_of(index))
        config = dataclasses.replace(self.config, capacity=lanes * self.depth)
        return dataclasses.replace(self, config=config, sizes=dataclasses.replace(self.sizes, actors=1, width=lanes))

    def check(self) -> None:
        config, needed = self.config, self.smallest().config.capacity
        if config.capacity < needed:
            raise BadInput(
                f"replay.capacity={config.capacity} is too small: {self.sizes.lanes} playing agents "
                f"need room for a chunk and a slice each, {needed} rows in all."
            )
        if config.warmup > config.capacity:
            raise BadInput(
                f"replay.warmup={config.warmup} is more than replay.capacity={config.capacity}: "
                "the buffer can never hold that many steps."
            )
        if self.shards > self.sizes.lanes:
            raise BadInput(
                f"The replay buffer cannot have {self.shards} shards: each needs an environment or agent of its own, "
                f"and there are {self.sizes.lanes}. Lower replay.shards, or use more environments."
            )
        self.limiter()

    def limiter(self) -> RateLimiter:
        config = self.config
        return RateLimiter(config.samples_per_insert, self.sizes.batch_size, config.warmup, config.slack)

    def sampler(self, lanes: int, depth: int, device: torch.device) -> SliceSampler:
        table = Table(self.sizes.layout, lanes, depth, self.sizes.frames, device, self.config.directory)
        if REWARDS in table.columns:
            return HindsightSampler(table, self.slices, self.config.alpha, self.config.hindsight)
        return SliceSampler(table, self.slices, self.config.alpha)
