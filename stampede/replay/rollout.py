"""One iteration's steps on the learner's device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stampede.arrays import Arrays
from stampede.envs.spec import MASK, is_observation, is_policy_input
from stampede.replay.chunks import Sizes
from stampede.replay.table import frame_ages, zeros
from stampede.tensors import Tensors, to_device


@dataclass(frozen=True)
class Rollouts:
    """How an on-policy algorithm goes through each iteration's steps."""

    epochs: int
    max_lag: int
    sequence: int = 1  # consecutive steps that stay together in a minibatch


@dataclass(frozen=True)
class RolloutPlan:
    rollouts: Rollouts
    sizes: Sizes
    colocated: bool = False  # whether the learner's own policy plays, in the learner's process
    tf32: bool = False  # whether it then plays with TF32 products


class RolloutBuffer:
    """A chunk from every actor, side by side at fixed addresses: [time, lane, ...], laid out as `whole` chunks."""

    def __init__(self, plan: RolloutPlan, device: torch.device) -> None:
        sizes = plan.sizes
        self.length, self.lanes, self.width, self.frames = sizes.chunk, sizes.lanes, sizes.width, sizes.frames
        self.device, self.colocated = device, plan.colocated
        self.rows = {
            key: zeros((self.length + self._extra_rows(key), self.lanes, *shape), dtype, device)
            for key, (shape, dtype) in sizes.layout.items()
        }
        self.final_observations = {
            key: zeros((self.length, self.lanes, *shape), dtype, device)
            for key, (shape, dtype) in sizes.layout.items()
            if sizes.same_step and (is_observation(key) or key == MASK)
        }
        """Where a row ends its episode and the next row begins a new one: the frame that came in between."""
        self.fresh = torch.ones(self.lanes, dtype=torch.bool, device=device)
        """Whether a lane was played with the very weights that the learner has now."""

    def write(self, actor: int, rows: Arrays, fresh: bool) -> None:
        lanes = slice(actor * self.width, (actor + 1) * self.width)
        for key, value in to_device(rows, self.device).items():
            self.rows[key][:, lanes] = value[: len(self.rows[key])]
        self.fresh[lanes] = fresh

    def gather(self, time: Tensor, lane: Tensor) -> Tensors:
        """The rows at `time` and `lane`, [B, L] each, with stacked observations and the `memory` before each
        sequence. Time may reach `length`: there what is seen is real, and all else repeats the last step.
        """
        batch = {}
        for key, rows in self.rows.items():
            if key == "memory":
                batch[key] = rows[time[:, 0], lane[:, 0]]
            elif is_observation(key) and self.frames > 1:
                ages = frame_ages(self.rows["step"][time, lane], self.frames)
                batch[key] = rows[time[..., None] + self.frames - 1 - ages, lane[..., None]]
            else:
                batch[key] = rows[time.clamp(max=len(rows) - 1), lane]
        return batch

    def single_steps(self, actor: int) -> Tensors:
        """All rows of one actor's lanes, the one to bootstrap from included, as [(length + 1) * width, 1]."""
        index = torch.arange((self.length + 1) * self.width, device=self.device)[:, None]
        return self.gather(index // self.width, actor * self.width + index % self.width)

    def final_steps(self) -> Tensors:
        """What would have been seen after each row if its episode had gone on, as [length * lanes, 1]."""
        index = torch.arange(self.length * self.lanes, device=self.device)[:, None]
        time, lane = index // self.lanes, index % self.lanes
        steps = self.gather(time, lane)
        for key, frames in self.final_observations.items():
            newest = frames[time, lane]
            stacked = is_observation(key) and self.frames > 1
            steps[key] = torch.cat([steps[key][:, :, 1:], newest[:, :, None]], 2) if stacked else newest
        memory = {"memory": self.rows["memory"][1:].flatten(0, 1)} if "memory" in self.rows else {}
        return steps | memory | {"step": steps["step"] + 1}

    def frames_played(self) -> Tensors:
        """The newest frame of each row that was acted on, [length, lanes, ...]."""
        return {key: rows[self.frames - 1 : -1] for key, rows in self.rows.items() if is_observation(key)}

    def _extra_rows(self, key: str) -> int:
        return self.frames if is_observation(key) else int(is_policy_input(key) or key == "memory")
