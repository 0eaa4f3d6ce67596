"""The collector of an actor. Its environments and its chunks are numpy's, and only its policy is captured."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stampede.actors.chunk_collector import ChunkCollector
from stampede.actors.chunking import Packing, whole_rows, with_cuts
from stampede.actors.collector import Collector
from stampede.actors.inference import InferencePolicy
from stampede.actors.writers import RowList
from stampede.arrays import Array, Batch, select, to_numpy
from stampede.capture.graph import Speedups
from stampede.policies.base import Policy
from stampede.replay.chunks import Chunk
from stampede.replay.rollout import Rollouts


class HostCollector(ChunkCollector):
    inference: InferencePolicy
    _writer: RowList
    _may_compile: bool

    def compile(self) -> None:
        """Does the compiling that was put off at the start."""
        if self._may_compile:
            self._may_compile = False  # it is tried only once
            self.inference.compile()

    def _take_policy(self, policy: Policy, rank: Tensor, greedy: Tensor | None) -> None:
        config, device = self.plan.config, torch.device(self.plan.config.device)
        # A policy has few kernels, and a pool of compilers for every actor would cost more than it saves.
        speedups = Speedups.on(device, "actors", config.compile, config.capture, compile_threads=1)
        self.inference = InferencePolicy(policy, rank, device, speedups, greedy=greedy)
        self.inference.audit()
        self._may_compile = speedups.deferred is not None

    def _prepare_to_play(self) -> None:
        self._writer = RowList(*self.inference.rank.shape)
        self._step = Collector(self.groups, self._act, self._writer).step

    def _act(self, obs: Batch, group: int, acting: Array | None) -> Callable[[], Batch]:
        """On-policy rows also say which weights have chosen them."""
        deciding, version = self.inference.act(obs, group, acting), np.full(len(obs["step"]), self.version)
        return (lambda: deciding() | {"version": version}) if self.plan.on_policy else deciding

    @functools.cached_property
    def _packing(self) -> Packing | None:
        """On-policy rows need it if the lanes do not move together."""
        plan, processes = self.plan, self.plan.source.processes
        if isinstance(plan.experience, Rollouts) and (self._spec.turns or (processes and not processes.in_step)):
            return Packing(self._spec, plan.config.chunk, plan.config.envs, plan.experience.sequence)
        return None

    def _is_full(self) -> bool:
        return self._packing.is_full(self._writer.counts) if self._packing else super()._is_full()

    def _laid_out(self, rows: Batch, lanes: Array, version: int) -> Chunk:
        steps = int((~rows["final"]).sum())
        if not self.plan.on_policy:
            return Chunk(self.index, version, steps, rows, lanes)
        if self._packing:
            rows = self._packing.pack(rows, lanes, self._first, self._following())
        else:
            rows = whole_rows(self._spec, rows, self._first, self._following())
        return Chunk(self.index, version, steps, with_cuts(rows) if self.waits_for_lanes or self._packing else rows)

    def _memory(self) -> Array:
        """A lane whose step is under way has already moved its memory on, so its row has the state before."""
        memory, ready = to_numpy(super()._memory()), self.groups[0].ready
        return memory if ready is None else select(ready, memory, self._writer.begun[0]["memory"])
