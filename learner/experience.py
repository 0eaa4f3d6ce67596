"""On-policy or off-policy: decided here, once, by the experience that the algorithm asks for.

All that differs between the two is behind `Experience`: the store, the batch iterator, the checks and the advice.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from stampede.algorithms.base import Algorithm, OnPolicyAlgorithm
from stampede.errors import BadInput
from stampede.learner.iterators.base import BatchIterator
from stampede.learner.iterators.epochs import EpochIterator
from stampede.learner.iterators.slices import MirrorIterator, slice_iterator
from stampede.policies.base import Clock
from stampede.replay.chunks import Sizes, row_bytes
from stampede.replay.lockstep import LockstepStore
from stampede.replay.off_policy import ReplayStore
from stampede.replay.plan import BufferPlan, Logged, ReplayConfig
from stampede.replay.queue import RolloutQueue
from stampede.replay.rollout import Rollouts
from stampede.replay.sampler import Slices
from stampede.replay.sharded import ShardedStore
from stampede.replay.store import Store
from stampede.settings import Unused


@dataclass(frozen=True)
class ExperienceOptions:
    """What the run's settings say about its experience. On-policy and off-policy learning each use a part."""

    replay: ReplayConfig
    logged: Logged | None
    block: int  # the most updates in one message
    steps: int | None  # the run's budget
    learner_device: str
    lockstep: bool
    seed: int
    learner_plays: bool = False  # whether the learner is also the only actor, and holds the store
    tf32: bool = False  # whether the policy plays with TF32 products


class Experience(ABC):
    """Building one raises `BadInput` for sizes that cannot work."""

    takes_datasets: ClassVar[bool]
    draws_statistics: ClassVar[bool]  # or else the algorithm adds each step to its normalisers itself
    unused_settings: ClassVar[Unused] = {}

    sizes: Sizes
    in_rounds: bool  # whether actors wait for the weights that end each round
    bytes: int  # of memory, in the replay actor or in all shards
    shards: Sequence[range] = ()  # the lanes of each, if the replay buffer is split
    advice: dict[str, str]  # what to change for less `memory`, `learning`, `waiting`, and `serving`

    @abstractmethod
    def __init__(self, wanted: Any, sizes: Sizes, options: ExperienceOptions) -> None: ...

    @abstractmethod
    def make_store(self, iterator: BatchIterator | None = None) -> Store:
        """A learner that holds the store itself gives its `iterator`, so that the two share one replay buffer."""

    @abstractmethod
    def make_iterator(self, algorithm: Algorithm, clock: Clock, device: torch.device) -> BatchIterator: ...


class OffPolicy(Experience):
    """Slices, drawn by priority from a replay buffer."""

    takes_datasets, draws_statistics = True, True

    def __init__(self, wanted: Slices, sizes: Sizes, options: ExperienceOptions) -> None:
        replay, self._seed, self.in_rounds = options.replay, options.seed, options.lockstep
        for_an_update = math.ceil(sizes.batch_size / replay.samples_per_insert)  # steps
        if options.learner_plays:  # the learner's buffer is the only one, and it makes its updates after each chunk
            slack = sizes.rows + for_an_update
            replay, self.in_rounds = dataclasses.replace(replay, mirror=True, slack=slack), False
        if sizes.actors:
            self.buffer = BufferPlan(replay, wanted, sizes, options.logged, options.block)
            self.buffer.check()
            if options.steps is not None and options.steps < replay.warmup + for_an_update:
                raise BadInput(
                    f"run.steps={options.steps} would end the run before its first update on played steps, which "
                    f"waits for replay.warmup={replay.warmup} steps, and for {for_an_update} more."
                )
        else:  # nothing is played, so the buffer needs no room for played steps
            unlimited = ReplayConfig(slack=sizes.batch_size, alpha=0, mirror=replay.mirror, directory=replay.directory)
            sizes = dataclasses.replace(sizes, actors=1, width=1, chunk=1)
            self.buffer = BufferPlan(unlimited, wanted, sizes, options.logged, options.block).smallest()
        self.sizes = sizes
        mirrored_in_memory = replay.mirror and options.learner_device == "cpu" and not options.learner_plays
        self.bytes = self.buffer.bytes_in_memory * (2 if mirrored_in_memory else 1)
        self.advice = {
            "memory": "Set replay.directory to keep them on disk, or lower replay.capacity",
            "learning": "lower replay.samples_per_insert",
            "waiting": "raise replay.slack and actors.chunk",
            "serving": "" if replay.mirror else " or set replay.mirror=true",
        }

    def shard(self, count: int) -> None:
        """Splits the replay buffer into `count` shards, before any role is started."""
        if count > 1:
            self.buffer = dataclasses.replace(self.buffer, shards=count)
            self.buffer.check()
            self.shards = [self.buffer.lanes_of(shard) for shard in range(count)]
            self.advice["serving"] = " or raise replay.shards"

    def make_store(self, iterator: BatchIterator | None = None) -> Store:
        shared = iterator.buffer if isinstance(iterator, MirrorIterator) else None
        store = ShardedStore(self.buffer) if self.shards else ReplayStore(self.buffer, self._seed, shared)
        return LockstepStore(store, self.sizes.actors) if self.in_rounds else store

    def make_iterator(self, algorithm: Algorithm, clock: Clock, device: torch.device) -> BatchIterator:
        return slice_iterator(self.buffer, clock, device)


class OnPolicy(Experience):
    """Iterations of fresh rollouts, each gone through for some epochs and then dropped."""

    takes_datasets, draws_statistics = False, False
    unused_settings: ClassVar = dict.fromkeys(
        ["replay.", "checkpoint.replay", "learner.publish_every"],
        "an on-policy algorithm has no replay buffer, and publishes weights after each iteration",
    )

    def __init__(self, wanted: Rollouts, sizes: Sizes, options: ExperienceOptions) -> None:
        if sizes.chunk % wanted.sequence:
            raise BadInput(f"algorithm.sequence={wanted.sequence} must divide actors.chunk={sizes.chunk}.")
        wanted = dataclasses.replace(wanted, max_lag=0) if options.lockstep else wanted
        self.rollouts, self._tf32 = wanted, options.tf32
        self.sizes, self.in_rounds = sizes, True
        self.bytes = ((wanted.max_lag or 0) + 2) * sizes.rows * row_bytes(sizes.layout)
        self.advice = {
            "memory": "Lower actors.chunk, or use fewer environments",
            "learning": "lower algorithm.epochs",
            "waiting": "raise actors.chunk" if wanted.max_lag else "set algorithm.max_lag=1",
            "serving": "",
        }

    def make_store(self, iterator: BatchIterator | None = None) -> Store:
        return RolloutQueue(self.sizes.actors, self.rollouts.max_lag or 0)

    def make_iterator(self, algorithm: Algorithm, clock: Clock, device: torch.device) -> BatchIterator:
        assert isinstance(algorithm, OnPolicyAlgorithm)
        return EpochIterator(self.rollouts, self.sizes, algorithm, device, self._tf32)


def kind_of(wanted: Slices | Rollouts) -> type[Experience]:
    return OnPolicy if isinstance(wanted, Rollouts) else OffPolicy
