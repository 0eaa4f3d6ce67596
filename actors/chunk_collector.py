"""The collector of a run's training: it explores, and cuts what happened into chunks."""

import dataclasses
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stampede.actors.chunking import take_episodes
from stampede.actors.config import ActorsConfig
from stampede.actors.inference import StatefulPolicy
from stampede.actors.report import Total
from stampede.actors.writers import RowList, RowSlots
from stampede.arrays import Array, Batch, library_of, to_numpy
from stampede.envs.calls import EnvCall, FailedCall, make_calls
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.envs.steps.bounds import BoundsCheck
from stampede.envs.steps.observed import newest_frames
from stampede.envs.trials.timing import StepTime
from stampede.envs.vector import Envs
from stampede.multipliers import greedy_envs
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.replay.chunks import Chunk
from stampede.replay.rollout import Rollouts
from stampede.replay.sampler import Slices
from stampede.seeds import derive_seed, seed_globals

log = logging.getLogger(__name__)

_MOST_CHECKED = 4096  # rows of a chunk that are compared with their bounds


@dataclass(frozen=True)
class CollectorPlan:
    config: ActorsConfig
    source: Source
    declared: Spec  # by the environment, whose bounds may not be the policy's
    experience: Slices | Rollouts
    tf32: bool = False
    autotune: bool = False

    @property
    def on_policy(self) -> bool:
        return isinstance(self.experience, Rollouts)


class ChunkCollector(ABC):
    """Number `index` of the run's collectors: a `HostCollector` in an actor, or a `DeviceCollector` in the learner."""

    inference: StatefulPolicy
    _writer: RowList | RowSlots
    _step: Callable[[bool], None]

    def __init__(self, plan: CollectorPlan, index: int, seed: int, policy: Policy) -> None:
        config, source, spec = plan.config, plan.source.on(plan.config.device), policy.spec
        self.index, self.version, self.plan, self._spec = index, -1, plan, spec
        self._bounds, self._chunks, self._stepping_share = BoundsCheck(plan.declared), 0, 0.0
        self.mid_chunk = False
        self.waits_for_lanes = source.processes is not None
        self._seed, self._restarts = derive_seed(seed, "restart", index), 0

        seed_globals(derive_seed(seed, "simulators", index))
        halves = config.overlap and not source.processes
        names = [f"actor {index}", f"actor {index}'s second half"] if halves else [f"actor {index}"]
        self.groups = [Envs(source, spec, config.envs // len(names), derive_seed(seed, name), name) for name in names]
        if source.config.check_seeding:  # a constructor may have fixed the global generators, alike in every actor
            seed_globals(derive_seed(seed, "simulators at play", index))
        torch.manual_seed(derive_seed(seed, "actor", index))

        # Ranks are interleaved, so that every actor covers their whole range.
        rank = torch.linspace(0, 1, (config.count or 1) * config.envs)[index :: config.count]
        measuring = greedy_envs((config.count or 1) * config.envs)[index :: config.count]
        greedy = measuring.repeat_interleave(spec.agents).view(len(names), -1) if spec.costs else None
        self._take_policy(policy, rank.repeat_interleave(spec.agents).view(len(names), -1), greedy)
        self._prepare_to_play()

    def load(self, weights: Weights) -> None:
        weights.copy_into(self.inference.policy)
        self.version = weights.version

    def collect(self, seconds: float = math.inf) -> Chunk | None:
        """None if the chunk takes longer than `seconds`. The next call then goes on with it."""
        deadline, overlaps = time.monotonic() + seconds, len(self.groups) > 1
        if not self.mid_chunk:
            self._began, self.mid_chunk = (time.monotonic(), self._seconds_stepping(), self.version), True
            stacks = self.plan.on_policy and self._spec.frames > 1
            self._first = _joined([envs.obs for envs in self.groups]) if stacks else {}
        while not self._is_full():
            self._step(overlaps and self._writer.counts[0] + 1 < self.plan.config.chunk)
            if time.monotonic() >= deadline and not self._is_full():
                return None
        self.mid_chunk = False
        return self._chunk()

    def start_over(self) -> None:
        """Resets every environment after a chunk may have been lost, so that replay cannot join new rows to an old
        episode. The next permit then brings weights.
        """
        self._reset()
        self.version = -1

    def make_calls(self, calls: Sequence[EnvCall], start_over: bool) -> FailedCall | None:
        """Before its first chunk it can `start_over`, so that the first episodes already begin under the calls."""
        failed = make_calls(calls, self.call)
        if start_over and not failed:
            self.start_over()
        return failed

    def call(self, call: EnvCall) -> None:
        replaced = [envs.call(call) for envs in self.groups]
        if any(replaced):
            self._reset()

    def take_totals(self) -> dict[str, Total]:
        totals: dict[str, Total] = {}
        for envs in self.groups:
            for name, total in envs.take_totals().items():
                totals[name] = totals.get(name, Total()).plus(Total(*total))
        return totals

    def metrics(self) -> dict[str, float]:
        return {"weight_version": self.version, "stepping_share": self._stepping_share}

    def close(self) -> None:
        for envs in self.groups:
            envs.close()

    @abstractmethod
    def _take_policy(self, policy: Policy, rank: Tensor, greedy: Tensor | None) -> None:
        """Sets `inference`. `StatefulPolicy` describes the arguments."""

    @abstractmethod
    def _prepare_to_play(self) -> None:
        """Sets a new `_writer`, and the `_step` that writes to it."""

    @abstractmethod
    def _laid_out(self, rows: Batch, lanes: Array, version: int) -> Chunk:
        """The writer's rows as a chunk."""

    def _reset(self) -> None:
        self._restarts += 1
        for group, envs in enumerate(self.groups):
            envs.reset(derive_seed(self._seed, f"envs {group}", self._restarts))
        self.mid_chunk = False
        self._prepare_to_play()

    def _is_full(self) -> bool:
        return self._writer.counts.sum() >= self.plan.config.chunk * len(self._writer.counts)

    def _chunk(self) -> Chunk:
        (began, stepped, version), (rows, lanes) = self._began, self._writer.take()
        stepping = self._seconds_stepping() - stepped
        self._stepping_share, self._chunks = stepping / (time.monotonic() - began), self._chunks + 1
        if self._chunks.bit_count() == 1:  # ever more rarely, since it may read the device
            self._advise_on_speed(stepping / len(lanes))
            self._bounds.check({key: to_numpy(rows[key][-_MOST_CHECKED:]) for key in (*self._bounds.keys, "final")})
        episodes = take_episodes(rows, self._spec.agents) if self._spec.costs else None
        return dataclasses.replace(self._laid_out(rows, lanes, version), episodes=episodes)

    def _advise_on_speed(self, step_seconds: float) -> None:
        source, copies = self.plan.source, self.plan.config.envs
        timed_as_quick = not (source.batched or source.processes or source.step_time.is_slow)
        if timed_as_quick and copies > 1 and StepTime(step_seconds).is_slow:
            log.warning(f"{source.name} has become slow. With actors.processes=true, its copies step side by side.")

    def _following(self) -> Batch:
        """The row after each lane's last, as far as it is known before the policy acts."""
        following = _joined([newest_frames(self._spec, envs.obs) for envs in self.groups])
        return following | ({"memory": self._memory()} if self.inference.policy.memory_size else {})

    def _memory(self) -> Any:
        """Each lane's recurrent state before that row."""
        return self.inference.memory.flatten(0, 1)

    def _seconds_stepping(self) -> float:
        return sum(envs.seconds_stepping for envs in self.groups)


def _joined(groups: list[Batch]) -> Batch:
    """A copy of the groups' arrays, with their lanes side by side."""
    return {key: library_of(first).concatenate([group[key] for group in groups]) for key, first in groups[0].items()}
