"""Feeding an on-policy algorithm: each iteration is gone through in shuffled minibatches."""

import numpy as np
import torch
from torch import nn

from stampede.algorithms.base import OnPolicyAlgorithm
from stampede.learner.iterators.base import BatchIterator, Capture
from stampede.multipliers import GREEDY
from stampede.networks.precision import in_tf32
from stampede.policies.base import Policy
from stampede.replay.chunks import Sizes, dummy_rows
from stampede.replay.messages import Iteration, Message
from stampede.replay.rollout import RolloutBuffer, Rollouts
from stampede.tensors import Tensors


class EpochIterator(BatchIterator):
    description = "fresh rollouts"

    def __init__(
        self, wanted: Rollouts, sizes: Sizes, algorithm: OnPolicyAlgorithm, device: torch.device, tf32: bool
    ) -> None:
        """`tf32` says whether the policy plays with TF32 products, which the algorithm must then match."""
        super().__init__()
        self.wanted, self.sizes, self.algorithm, self._tf32 = wanted, sizes, algorithm, tf32
        self.rollout = RolloutBuffer(sizes, wanted.max_lag or 0, device)
        # All minibatches have one size. The few sequences that this leaves over differ from epoch to epoch.
        self.sequences = sizes.rows // wanted.sequence
        self.minibatches = min(self.sequences, sizes.minibatches)
        shape = wanted.epochs * self.minibatches, self.sequences // self.minibatches
        self.order = nn.Buffer(torch.zeros(shape, dtype=torch.int64, device=device))
        self.cursor = nn.Buffer(torch.zeros(1, dtype=torch.int64, device=device))
        self.columns = nn.Module()  # what the algorithm works out for each step, as [time, lane] buffers
        self._lag = 0.0

    def warmup(self, policy: Policy, rng: np.random.Generator, capture: Capture) -> None:
        sizes = self.sizes
        rows = dummy_rows(policy, sizes.chunk + sizes.frames, sizes.width, rng)
        for place in range(sizes.actors):
            self.rollout.write(place, rows, version=0)
        for name in self.algorithm.columns:
            self.columns.register_buffer(name, torch.zeros_like(self.rollout.rows["reward"]))
        self._prepared = capture("preparation of a rollout", self._prepare)
        self._concluded = capture("conclusion of an iteration", self._conclude)
        self._notes = self._prepared.replay()

    def load(self, message: Message) -> int:
        assert isinstance(message, Iteration)
        for chunk in message.chunks:
            self.rollout.write(chunk.actor, chunk.rows, message.version)
        if GREEDY in (rows := self.rollout.rows):  # a greedy step is not the policy's own draw, so it teaches nothing
            rows["final"] |= rows[GREEDY]
            rows["reward"].copy_(self.priced(rows)["reward"])
        self._lag = message.version - float(np.mean([chunk.version for chunk in message.chunks]))
        self._notes = self._prepared.replay()
        return len(self.order)

    def draw(self) -> Tensors:
        lanes, length = self.rollout.lanes, self.wanted.sequence
        picked = self.order.index_select(0, self.cursor).T
        time = picked // lanes * length + torch.arange(length, device=picked.device)
        lane = (picked % lanes).expand_as(time)
        return self.rollout.gather(time, lane) | {
            name: column[time, lane] for name, column in self.columns.named_buffers()
        }

    def advance(self) -> None:
        self.cursor.copy_((self.cursor + 1) % len(self.order))

    def conclude(self) -> Tensors:
        self._concluded.replay()
        return self._notes

    def review(self, notes: dict[str, float]) -> dict[str, float]:
        return self.algorithm.review(notes) | {"policy_lag": self._lag}

    def _prepare(self, _: Tensors) -> Tensors:
        with in_tf32(self._tf32):
            columns, notes = self.algorithm.prepare(self.rollout)
        for name, column in self.columns.named_buffers():
            column.copy_(columns[name])
        shuffled = torch.rand(self.wanted.epochs, self.sequences, device=self.order.device).argsort(-1)
        self.order.copy_(shuffled[:, : self.minibatches * self.order.shape[1]].reshape(self.order.shape))
        self.cursor.zero_()
        return notes

    def _conclude(self, _: Tensors) -> Tensors:
        self.algorithm.conclude(self.rollout)
        return {}
