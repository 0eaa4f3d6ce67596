"""The collector of a run's training: it explores, and cuts what happened into chunks."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stampede.actors.captured_step import CapturedStep
from stampede.actors.chunking import Packing, take_episodes, whole_rows, with_cuts, with_final_rows
from stampede.actors.collector import Collector
from stampede.actors.config import ActorsConfig
from stampede.actors.inference import InferencePolicy, StatefulPolicy
from stampede.actors.report import Total
from stampede.actors.writers import RowList, RowSlots
from stampede.arrays import Array, Batch, library_of, select, to_numpy
from stampede.capture.graph import Speedups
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

    @property
    def whole(self) -> bool:
        return isinstance(self.experience, Rollouts)


class ChunkCollector:
    """Number `index` of the run's collectors. It is the same in an actor and in the learner's process.

    Environments on the host give chunks of numpy arrays. Those on a device give tensors, and their step is captured.
    """

    def __init__(self, plan: CollectorPlan, index: int, seed: int, policy: Policy) -> None:
        config, source, spec = plan.config, plan.source.on(plan.config.device), policy.spec
        self.index, self.version, self.plan, self._spec = index, -1, plan, spec
        self._bounds, self._chunks, self._stepping_share = BoundsCheck(plan.declared), 0, 0.0
        self.mid_chunk = False
        self.waits_for_lanes = source.processes is not None
        self._packing = None
        out_of_step = spec.turns or (source.processes and not source.processes.in_step)
        if isinstance(plan.experience, Rollouts) and out_of_step:
            self._packing = Packing(spec, config.chunk, config.envs, plan.experience.sequence)
        self._seed, self._restarts = derive_seed(seed, "restart", index), 0

        seed_globals(derive_seed(seed, "simulators", index))
        names = [f"actor {index}", f"actor {index}'s second half"][
            : 2 if config.overlap and not source.processes else 1
        ]
        self.groups = [Envs(source, spec, config.envs // len(names), derive_seed(seed, name), name) for name in names]
        if source.config.check_seeding:  # a constructor may have fixed the global generators, alike in every actor
            seed_globals(derive_seed(seed, "simulators at play", index))
        torch.manual_seed(derive_seed(seed, "actor", index))

        # Ranks are interleaved, so that every actor covers their whole range.
        rank = torch.linspace(0, 1, (config.count or 1) * config.envs)[index :: config.count]
        measuring = greedy_envs((config.count or 1) * config.envs)[index :: config.count]
        greedy = measuring.repeat_interleave(spec.agents).view(len(names), -1) if spec.costs else None
        rank, device = rank.repeat_interleave(spec.agents).view(len(names), -1), torch.device(config.device)
        self.inference: StatefulPolicy
        self._writer: RowList | RowSlots
        self._step: Callable[[bool], None]
        if self.groups[0].on_host:
            # A policy has few kernels, and a pool of compilers for every actor would cost more than it saves.
            self._speedups = Speedups.on(device, "actors", config.compile, config.capture, compile_threads=1)
            self.inference = InferencePolicy(policy, rank, device, self._speedups, greedy=greedy)
            self.inference.audit()
        else:
            self._speedups = Speedups.on(device, "actors", config.compile, config.capture).without_cpu_graph()
            self.inference = StatefulPolicy(policy, rank.to(device), greedy=greedy)
        self._prepare_to_play()

    def load(self, weights: Weights) -> None:
        weights.copy_into(self.inference.policy)
        self.version = weights.version

    def collect(self, seconds: float = math.inf) -> Chunk | None:
        """None if the chunk takes longer than `seconds`. The next call then goes on with it.

        A chunk of tensors comes without waiting for the device, and so without its `steps`; see `count_steps`.
        """
        deadline, overlaps = time.monotonic() + seconds, len(self.groups) > 1
        if not self.mid_chunk:
            self._began, self.mid_chunk = (time.monotonic(), self._seconds_stepping(), self.version), True
            stacks = self.plan.whole and self._spec.frames > 1
            self._first = _joined([envs.obs for envs in self.groups]) if stacks else {}
        while not self._is_full():
            self._step(overlaps and self._writer.counts[0] + 1 < self.plan.config.chunk)
            if time.monotonic() >= deadline and not self._is_full():
                return None
        self.mid_chunk = False
        return self._chunk()

    def count_steps(self) -> int:
        """Waits for the device to have played the latest chunk, checks that, and returns its number of steps."""
        return self._review()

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
        elif isinstance(self._step, CapturedStep) and self._step.holds_environment:
            self._prepare_to_play()  # its graph has frozen the environment's Python values

    def compile(self) -> None:
        """Does the compiling that was put off at the start. For a batch on a device, it comes between two chunks."""
        if not self._speedups.deferred:
            return
        if isinstance(self.inference, InferencePolicy):
            self._speedups = self._speedups.undeferred()  # it is tried only once
            self.inference.compile()
        else:
            compiled = self._speedups.undeferred()
            assert isinstance(self._writer, RowSlots)
            self._step = CapturedStep(self.groups[0], self.inference, self._writer, compiled, self.plan.tf32)
            self._speedups = compiled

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

    def _prepare_to_play(self) -> None:
        self.mid_chunk, (groups, width) = False, self.inference.rank.shape
        if isinstance(self.inference, InferencePolicy):
            self._writer = RowList(groups, width)
            self._step = Collector(self.groups, self._act, self._writer).step
        else:
            self._writer = RowSlots(self.plan.config.chunk, width, self.inference.rank.device)
            self._step = CapturedStep(self.groups[0], self.inference, self._writer, self._speedups, self.plan.tf32)

    def _act(self, obs: Batch, group: int, acting: Array | None) -> Callable[[], Batch]:
        """On-policy rows also say which weights have chosen them."""
        assert isinstance(self.inference, InferencePolicy)
        deciding, version = self.inference.act(obs, group, acting), np.full(len(obs["step"]), self.version)
        return (lambda: deciding() | {"version": version}) if self.plan.whole else deciding

    def _reset(self) -> None:
        self._restarts += 1
        for group, envs in enumerate(self.groups):
            envs.reset(derive_seed(self._seed, f"envs {group}", self._restarts))
        self._prepare_to_play()

    def _is_full(self) -> bool:
        counts = self._writer.counts
        return self._packing.is_full(counts) if self._packing else counts.sum() >= self.plan.config.chunk * len(counts)

    def _chunk(self) -> Chunk:
        (began, stepped, version), (rows, lanes), envs = self._began, self._writer.take(), self.groups[0]
        self._stepping_share = (self._seconds_stepping() - stepped) / (time.monotonic() - began)
        self._chunks += 1
        if self._chunks.bit_count() == 1:  # ever more rarely, since it may read the device
            self._advise_on_speed((self._seconds_stepping() - stepped) / len(lanes))
            self._bounds.check({key: to_numpy(rows[key][-_MOST_CHECKED:]) for key in (*self._bounds.keys, "final")})
        if envs.on_host:
            steps = int((~rows["final"]).sum())
        else:
            steps, self._review = 0, envs.start_review()
        episodes = take_episodes(rows, self._spec.agents) if self._spec.costs else None
        if self.plan.whole:
            first, following = self._first, self._following()
            if self._packing:
                rows = self._packing.pack(rows, lanes, first, following)
            else:
                rows = whole_rows(self._spec, rows, first, following)
            rows = with_cuts(rows) if self.waits_for_lanes or self._packing else rows
            return Chunk(self.index, version, steps, rows, episodes=episodes)
        if envs.batch.same_step:
            rows, lanes = with_final_rows(rows, self._following()), lanes.repeat(2)
        return Chunk(self.index, version, steps, rows, lanes, episodes)

    def _advise_on_speed(self, step_seconds: float) -> None:
        source, copies = self.plan.source, self.plan.config.envs
        timed_as_quick = not (source.batched or source.processes or source.step_time.is_slow)
        if timed_as_quick and copies > 1 and StepTime(step_seconds).is_slow:
            log.warning(f"{source.name} has become slow. With actors.processes=true, its copies step side by side.")

    def _following(self) -> Batch:
        """The row after each lane's last, as far as it is known before the policy acts."""
        following = _joined([newest_frames(self._spec, envs.obs) for envs in self.groups])
        if self.inference.policy.memory_size:  # a lane whose step is under way has already moved its memory on
            memory = self.inference.memory.flatten(0, 1)
            following["memory"] = to_numpy(memory) if self.groups[0].on_host else memory
            if (ready := self.groups[0].ready) is not None and isinstance(self._writer, RowList):
                following["memory"] = select(ready, following["memory"], self._writer.begun[0]["memory"])
        return following

    def _seconds_stepping(self) -> float:
        return sum(envs.seconds_stepping for envs in self.groups)


def _joined(groups: list[Batch]) -> Batch:
    """A copy of the groups' arrays, with their lanes side by side."""
    return {key: library_of(first).concatenate([group[key] for group in groups]) for key, first in groups[0].items()}
