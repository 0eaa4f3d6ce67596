"""One iteration's steps on the learner's device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stampede.arrays import Batch, is_tensor
from stampede.envs.batch import FINAL
from stampede.envs.spec import MASK, is_observation, is_policy_input
from stampede.replay.chunks import Sizes
from stampede.replay.table import frame_ages, zeros
from stampede.tensors import Tensors, to_device


@dataclass(frozen=True)
class Rollouts:
    """How an on-policy algorithm goes through each iteration's steps."""

    epochs: int
    max_lag: int | None
    """The iterations by which the weights that play may trail. None is 1 for copies that step at their own pace in
    processes, which would otherwise rest while the learner learns, and 0 for all others.
    """
    sequence: int = 1  # consecutive steps that stay together in a minibatch


class RolloutBuffer:
    """An iteration's chunks, side by side at fixed addresses: [time, lane, ...], laid out as `whole` chunks."""

    def __init__(self, sizes: Sizes, max_lag: int, device: torch.device) -> None:
        self.length, self.lanes, self.width, self.frames = sizes.chunk, sizes.lanes, sizes.width, sizes.frames
        self.max_lag, self.device = max_lag, device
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
        self.fresh = torch.ones(self.length, self.lanes, dtype=torch.bool, device=device)
        """Whether a row was played with the very weights that the learner has now."""
        self.timed_out = torch.zeros_like(self.fresh)
        """Whether the environment has truncated a row's episode. A row is also `truncated` where its play is cut."""

    def write(self, place: int, rows: Batch, version: int) -> None:
        """Takes the iteration's chunk number `place`. Rows without a `version` were played with the learner's."""
        lanes = slice(place * self.width, (place + 1) * self.width)
        rows = rows if is_tensor(rows["step"]) else to_device(rows, self.device)
        for key, column in (self.rows | {FINAL + key: each for key, each in self.final_observations.items()}).items():
            if key in rows:
                column[:, lanes] = rows[key][: len(column)]
        self.fresh[:, lanes] = rows["version"] == version if "version" in rows else True
        self.timed_out[:, lanes] = rows["timed_out" if "timed_out" in rows else "truncated"][: self.length]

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

    def single_steps(self, place: int) -> Tensors:
        """All rows of one chunk's lanes, the one to bootstrap from included, as [(length + 1) * width, 1]."""
        index = torch.arange((self.length + 1) * self.width, device=self.device)[:, None]
        return self.gather(index // self.width, place * self.width + index % self.width)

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
        return {key: rows[-1 - self.length : -1] for key, rows in self.rows.items() if is_policy_input(key)}

    def _extra_rows(self, key: str) -> int:
        return self.frames if is_observation(key) else int(is_policy_input(key) or key == "memory")
