"""The two ways to feed a learner from the replay buffer."""

import time

import numpy as np
import torch
from torch import Tensor, nn

from stampede.arrays import Arrays
from stampede.errors import BadInput
from stampede.learner.iterators.base import BatchIterator, Capture
from stampede.policies.base import Clock, Policy
from stampede.replay.buffer import ReplayBuffer
from stampede.replay.chunks import dummy_chunk
from stampede.replay.messages import Batches, Message, NewSteps, SnapshotPiece
from stampede.replay.plan import BufferPlan
from stampede.replay.priorities import importance_weights
from stampede.replay.sampler import SliceSampler
from stampede.replay.snapshot import restore
from stampede.tensors import Tensors, to_device, to_host

_LARGEST_CPU_MIRROR = 10**9
_FEEDBACK_SECONDS = 2.0


class MirrorIterator(BatchIterator):
    """Keeps a copy of the replay buffer on the learner's device: each step travels once and draws stay in the graph.

    A store begins by sending a snapshot, which replaces the dummy rows of the warm-up, or the rows of a lost store.
    """

    description = "its own copy of the replay buffer"
    mirrored = True

    def __init__(self, plan: BufferPlan, clock: Clock, device: torch.device) -> None:
        super().__init__()
        self.plan, self.clock, self.device = plan, clock, device
        self.buffer = ReplayBuffer(plan, device)
        self.sampler = self.buffer.played
        self._sent: Tensor | None = None  # the priorities as the store knows them
        self._sent_at = time.monotonic()

    def warmup(self, policy: Policy, rng: np.random.Generator, capture: Capture) -> None:
        for sampler in filter(None, (self.sampler, self.buffer.dataset)):
            _fill_with_dummies(sampler, policy, rng)

    def load(self, message: Message) -> int:
        if isinstance(message, SnapshotPiece):
            restore((message.of_dataset and self.buffer.dataset) or self.sampler, message.piece)
            self._sent = self.sampler.tree.leaves.clone()
            return 0
        assert isinstance(message, NewSteps)
        self.buffer.insert(message.chunks)
        self.buffer.offline.fill_(message.offline)
        return message.updates

    def draw(self) -> Tensors:
        return _weighted(self.priced(self.buffer.draw(self.plan.sizes.batch_size)), self.plan, self.clock)

    def score(self, batch: Tensors, errors: Tensor) -> Tensors:
        self.sampler.update(batch["id"], errors)
        return _metrics_of(batch, self.plan)

    def feedback(self, everything: bool = False) -> Arrays:
        """Now and then, the priorities that have changed, which the replay actor keeps for checkpoints."""
        if self._sent is None or not (everything or time.monotonic() > self._sent_at + _FEEDBACK_SECONDS):
            return {}
        leaves = self.sampler.tree.leaves
        slots = ((leaves != self._sent) & (leaves > 0)).nonzero().flatten()
        self._sent, self._sent_at = leaves.clone(), time.monotonic()
        changed = {"id": self.sampler.table.resident(slots), "priority": leaves[slots], "highest": self.sampler.highest}
        return to_host(changed) if len(slots) else {}


class ServedIterator(BatchIterator):
    """Takes blocks of batches that the replay actor or the shards drew, for a buffer too large to mirror."""

    def __init__(self, plan: BufferPlan, clock: Clock, device: torch.device) -> None:
        super().__init__()
        self.plan, self.clock, self.device = plan, clock, device
        servers = f"{plan.shards} shards serve" if plan.shards > 1 else "the replay actor serves"
        self.description = f"batches that {servers}"
        self.cursor = nn.Buffer(torch.zeros(1, dtype=torch.int64, device=device))
        self.errors = nn.Buffer(torch.zeros(plan.served_block, plan.sizes.batch_size, device=device))
        self.block: Tensors = {}  # [served_block, batch, ...]
        self._loaded = 0

    def warmup(self, policy: Policy, rng: np.random.Generator, capture: Capture) -> None:
        sampler = self.plan.sampler(min(self.plan.sizes.lanes, 8), self.plan.smallest().depth, self.device)
        _fill_with_dummies(sampler, policy, rng)
        drawn = sampler.draw(self.errors.numel())
        self.block = {key: value.unflatten(0, self.errors.shape).contiguous() for key, value in drawn.items()}

    def load(self, message: Message) -> int:
        assert isinstance(message, Batches)
        for part in message.parts:
            slices = to_device(part, self.device)
            for key, block in self.block.items():
                block.flatten(0, 1).index_copy_(0, slices["place"], slices[key])
        self.cursor.zero_()
        self.errors.fill_(torch.nan)  # a batch that is not learnt from gives no priorities
        self._loaded = message.updates
        return message.updates

    def draw(self) -> Tensors:
        batch = {key: value.index_select(0, self.cursor)[0] for key, value in self.block.items()}
        return _weighted(self.priced(batch), self.plan, self.clock)

    def score(self, batch: Tensors, errors: Tensor) -> Tensors:
        self.errors.index_copy_(0, self.cursor, errors[None])
        return _metrics_of(batch, self.plan)

    def advance(self) -> None:
        self.cursor.copy_((self.cursor + 1) % len(self.errors))

    def feedback(self, everything: bool = False) -> Arrays:
        loaded, self._loaded = self._loaded, 0
        scored = {"id": self.block["id"], "error": self.errors}
        return to_host({key: value[:loaded].flatten() for key, value in scored.items()}) if loaded else {}


def slice_iterator(plan: BufferPlan, clock: Clock, device: torch.device) -> BatchIterator:
    return MirrorIterator(plan, clock, device) if should_mirror(plan, device) else ServedIterator(plan, clock, device)


def should_mirror(plan: BufferPlan, device: torch.device) -> bool:
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    mirror = False if plan.shards > 1 else plan.config.mirror
    if mirror is None:
        on_cpu = 0 if plan.config.directory else _LARGEST_CPU_MIRROR
        mirror = plan.bytes <= (on_cpu if room is None else room / 2)
    elif mirror and room is not None and plan.bytes > room:
        raise BadInput(
            f"The replay buffer needs {plan.bytes / 1e9:.1f} GB on the GPU, which has {room / 1e9:.1f} GB "
            "free. Lower replay.capacity or, unless you use env.vector_factory, set replay.mirror=false."
        )
    return mirror


def _weighted(batch: Tensors, plan: BufferPlan, clock: Clock) -> Tensors:
    beta = clock.anneal(plan.config.beta, plan.config.beta_end)
    return batch | {"weight": importance_weights(batch["priority"], beta)}


def _metrics_of(batch: Tensors, plan: BufferPlan) -> Tensors:
    share = {"dataset_share": (batch["id"] < 0).float().mean()} if plan.logged else {}
    return share | {"importance": batch["weight"].mean()}


def _fill_with_dummies(sampler: SliceSampler, policy: Policy, rng: np.random.Generator) -> None:
    chunk = dummy_chunk(policy, sampler.ahead + 8, min(sampler.table.lanes, 8), rng)
    sampler.insert(chunk.lanes, chunk.rows)
