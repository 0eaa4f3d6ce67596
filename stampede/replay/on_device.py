"""The stores of a colocated run, whose steps are played where they are learnt from and never travel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stampede.arrays import Arrays
from stampede.envs.spec import is_observation
from stampede.replay.buffer import ReplayBuffer
from stampede.replay.messages import Iteration, Message, NewSteps
from stampede.replay.plan import TablePlan
from stampede.replay.rollout import RolloutBuffer
from stampede.replay.sampler import SliceSampler
from stampede.replay.snapshot import Snapshot, restore
from stampede.replay.store import LearnerStatus
from stampede.tensors import Tensors


class DeviceStore:
    """For on-policy learning. Each chunk is played into `rollout`, and that is the iteration."""

    def __init__(self, rollout: RolloutBuffer) -> None:
        self.rollout = rollout

    def attach(self, status: LearnerStatus) -> None:
        """Comes after any `restore`, and before the first chunk."""

    def take(self, env_steps: int) -> Message:
        """The learner's work for the chunk in `rollout`. `env_steps` leaves it out: the device is still counting."""
        return Iteration(env_steps, (), version=0)

    def metrics(self) -> dict[str, float]:
        return {}

    def snapshot(self) -> Iterator[Arrays]:
        return iter(())

    def restore(self, piece: Arrays | None) -> None:
        """As `Store.restore`."""


class DeviceReplay(DeviceStore):
    """For off-policy learning. Chunks go on into the table that the learner draws from."""

    def __init__(self, rollout: RolloutBuffer, plan: TablePlan, sampler: SliceSampler) -> None:
        super().__init__(rollout)
        self._plan, self._sampler, self._limiter = plan, sampler, plan.limiter()
        self._restored = ReplayBuffer(plan, seed=0)  # on the host, and empty unless it is given pieces
        self._has_slices = False

    def attach(self, status: LearnerStatus) -> None:
        for piece in Snapshot(self._restored.sampler):  # which also drops the rows of the learner's warm-up
            restore(self._sampler, piece)
        del self._restored
        self._limiter.updates = status.updates
        self._limiter.resume(status.env_steps, self._sampler.table.size(), self._plan.sizes.rows)

    def take(self, env_steps: int) -> Message:
        self._sampler.insert(0, *_table_rows(self.rollout))
        self._limiter.inserted = env_steps
        self._has_slices = self._has_slices or self._sampler.has_slices()
        return NewSteps(env_steps, self._limiter.grant(self._limiter.updates_owed * self._has_slices))

    def metrics(self) -> dict[str, float]:
        return self._sampler.metrics() | {"samples_per_insert": self._limiter.actual_ratio}

    def snapshot(self) -> Iterator[Arrays]:
        return Snapshot(self._sampler) if self._sampler.table.size() else iter(())

    def restore(self, piece: Arrays | None) -> None:
        self._restored.restore(piece)


def _table_rows(rollout: RolloutBuffer) -> tuple[Tensors, Tensor | None]:
    """The chunk's rows, and how many each lane has. Each final observation becomes a row of its own."""
    from tensordict import TensorDict  # takes a second, which runs on ordinary environments need not pay

    older = rollout.frames - 1
    played = {key: rows[older * is_observation(key) :][: rollout.length] for key, rows in rollout.rows.items()}
    if not rollout.final_observations:
        return played, None
    ended, never = played["terminated"] | played["truncated"], torch.zeros_like(played["final"])
    final = played | rollout.final_observations | {"step": played["step"] + 1, "final": ~never}
    final |= {"reward": torch.zeros_like(played["reward"]), "terminated": never, "truncated": never}

    both: Any = torch.stack([TensorDict(rows, ended.shape) for rows in (played, final)], 1).flatten(0, 1)
    unused = torch.stack([never, ~ended], 1).flatten(0, 1)
    return both.gather(0, unused.byte().argsort(dim=0, stable=True)).to_dict(), (~unused).sum(0)
