"""A learner that is one of several ranks."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

from stampede.algorithms.base import Update
from stampede.capture.audit import Audit
from stampede.errors import BadInput
from stampede.learner.experience import OffPolicy
from stampede.learner.iterators.slices import should_mirror
from stampede.learner.learner import Learner
from stampede.learner.plan import LearnerPlan
from stampede.learner.ranks import group
from stampede.learner.ranks.splitting import parallelize, splitting
from stampede.tensors import Tensors

log = logging.getLogger(__name__)


class Rank(Learner):
    """All ranks run the same graphs, but only rank 0 has real steps. It broadcasts each batch that it draws.

    Before each block it also broadcasts the algorithm's state and its random generators. That carries loaded
    checkpoints, schedules and all that a rollout has changed, and no difference in rounding outlasts a block.

    The other ranks draw from their dummy steps and drop the result, which keeps their random generators in step.
    """

    _splits = True

    def __init__(self, plan: LearnerPlan) -> None:
        config, experience = plan.config, plan.experience
        if not group.current.nccl:
            if config.device == "cuda":
                log.warning("Some of the learner's ranks share a GPU, so their updates are not captured, and are slow.")
            config = dataclasses.replace(config, capture=False)
        if isinstance(experience, OffPolicy):  # all ranks must draw in the same way, whatever memory each has
            buffer = experience.buffer
            mirror = not group.on_any_rank(not should_mirror(buffer, torch.device(config.device)))
            experience.buffer = dataclasses.replace(buffer, config=dataclasses.replace(buffer.config, mirror=mirror))
        super().__init__(dataclasses.replace(plan, config=config))

    def update(self, batch: Tensors, critics_only: bool = False) -> Update:
        with splitting(self._splits):
            return super().update(batch, critics_only)

    def run_block(self, updates: range) -> None:
        """On rank 0, this has the other ranks' `follow` run the same block."""
        self._agree_on(updates)
        super().run_block(updates)

    def follow(self) -> None:
        """Runs rank 0's blocks, up to an empty one."""
        while updates := self._agree_on(range(0)):
            super().run_block(updates)

    @torch.no_grad()
    def _agree_on(self, updates: range) -> range:
        """Takes rank 0's `updates`, state and random generators. The wait for rank 0 is on the host."""
        generators = [torch.default_generator]
        if self._config.device == "cuda":
            generators.append(torch.cuda.default_generators[0])
        own = [torch.tensor([updates.start, updates.stop]), *(generator.get_state() for generator in generators)]
        bounds, *states = group.of_first_rank(own)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state.clone())
        learnt = nn.ModuleList([self.state["algorithm"], self.policy])
        tensors: list[Tensor] = [*learnt.parameters(), *learnt.buffers()]
        torch._foreach_copy_(tensors, group.of_first_rank(tensors))
        return range(*bounds.tolist())

    def _warmup(self) -> None:
        if not parallelize(self.state["algorithm"]):
            log.warning("The algorithm has no network that learner.count can split, so each rank does all the work.")
        self._draw = functools.partial(_batch_of_first_rank, self._draw)
        self._agree_on(range(0))
        super()._warmup()

    def _audit(self, audit: Audit) -> None:
        """Also compares the split update with a whole one. All ranks reach the same verdicts, or some would hang."""
        audit.verdict = _verdict_of_all
        split, whole = (functools.partial(self._eager_update, audit, splits) for splits in (True, False))
        if audit.captured.name == "update" and (found := audit.differences_beyond_rounding(whole, split)):
            raise BadInput(
                f"With learner.count={self._config.count}, an update differs from that of one learner: {found}. "
                "model.encoder and your other networks must draw no random numbers, as dropout does, and mix no rows "
                "of a batch but by torch's batch norm. Every step must be that of stampede.optim.Adam. Change that, "
                "or set learner.count=1."
            )
        audit.run()

    def _eager_update(self, audit: Audit, splits: bool, inputs: Tensors) -> Tensors:
        before = self._flat_weights()
        self._splits = splits
        metrics = audit.eager(inputs)
        self._splits = True
        return metrics | {"the step": self._flat_weights() - before}

    def _flat_weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.state.parameters()])


def follow(plan: LearnerPlan) -> None:
    """All that a rank other than rank 0 does."""
    Rank(plan).follow()


def _batch_of_first_rank(draw: Callable[[], Tensors]) -> Tensors:
    batch = draw()
    return dict(zip(batch, group.of_first_rank(list(batch.values())), strict=True))


def _verdict_of_all(found: str | None) -> str | None:
    return (found or "on another rank") if group.on_any_rank(found is not None) else None
