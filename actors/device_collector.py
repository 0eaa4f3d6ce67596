"""The collector of a learner that plays for itself. Its environments and chunks are tensors on its device."""

import dataclasses

import torch
from torch import Tensor

from stampede.actors.captured_step import CapturedStep
from stampede.actors.chunk_collector import ChunkCollector
from stampede.actors.chunking import whole_rows, with_final_rows
from stampede.actors.inference import StatefulPolicy
from stampede.actors.writers import RowSlots
from stampede.arrays import Array, Batch
from stampede.capture.graph import Speedups
from stampede.envs.calls import EnvCall
from stampede.policies.base import Policy
from stampede.replay.chunks import Chunk


class DeviceCollector(ChunkCollector):
    """Its whole step is captured. A chunk comes without waiting for the device, and so without its `steps`."""

    _writer: RowSlots
    _step: CapturedStep
    _speedups: Speedups

    def count_steps(self) -> int:
        """Waits for the device to have played the latest chunk, checks that, and returns its number of steps."""
        return self._review()

    def call(self, call: EnvCall) -> None:
        super().call(call)
        if self._step.holds_environment:  # its graph has frozen the environment's Python values
            self._prepare_to_play()

    def compile(self, autotune: bool) -> None:
        """Does the compiling that was put off at the start. It must come between two chunks."""
        if self._speedups.deferred:
            compiled = dataclasses.replace(self._speedups.undeferred(), autotune=autotune)
            self._step, self._speedups = self._captured_step(compiled), compiled

    def _take_policy(self, policy: Policy, rank: Tensor, greedy: Tensor | None) -> None:
        config, device = self.plan.config, torch.device(self.plan.config.device)
        speedups = Speedups.on(device, "actors", config.compile, config.capture).without_cpu_graph()
        self._speedups = dataclasses.replace(speedups, autotune=self.plan.autotune)
        self.inference = StatefulPolicy(policy, rank.to(device), greedy=greedy)

    def _prepare_to_play(self) -> None:
        self._writer = RowSlots(self.plan.config.chunk, self.groups[0].lanes, self.inference.rank.device)
        self._step = self._captured_step(self._speedups)

    def _captured_step(self, speedups: Speedups) -> CapturedStep:
        return CapturedStep(self.groups[0], self.inference, self._writer, speedups, self.plan.tf32)

    def _laid_out(self, rows: Batch, lanes: Array, version: int) -> Chunk:
        self._review = self.groups[0].start_review()
        if self.plan.on_policy:
            return Chunk(self.index, version, 0, whole_rows(self._spec, rows, self._first, self._following()))
        if self.groups[0].batch.same_step:
            rows, lanes = with_final_rows(rows, self._following()), lanes.repeat(2)
        return Chunk(self.index, version, 0, rows, lanes)
