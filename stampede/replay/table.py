"""The rows of a replay table. The same class is the record in the replay actor and the mirror on a GPU."""

import weakref
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stampede.envs.spec import is_observation
from stampede.replay.chunks import Layout, row_bytes
from stampede.replay.on_disk import mapped_columns
from stampede.tensors import Tensors, select, torch_type


class Reader(Protocol):
    def spare(self, slots: Tensor) -> None:
        """Hears that `slots` are about to be overwritten."""


class Table:
    """One ring of `depth` rows for each of `lanes`: an environment, or one agent in it.

    The n-th row ever written to a lane has the id `n * lanes + lane` and lives in slot `id % capacity`.
    So the row after `id` is `id + lanes`, no walk from row to row can change lanes, and an id tells by
    itself whether its row has been overwritten.

    All methods have static shapes. Only `size`, and `append` while a snapshot is open, read anything back to the host.
    """

    def __init__(
        self, layout: Layout, lanes: int, depth: int, frames: int, device: torch.device, directory: str | None = None
    ) -> None:
        """On a CPU, the rows are in files in `directory` if there is one."""
        self.lanes, self.depth, self.frames, self.device = lanes, depth, frames, device
        self.capacity, self.row_bytes = lanes * depth, row_bytes(layout)
        if directory and device.type == "cpu":
            self.columns = mapped_columns(layout, self.capacity, directory)
        else:
            self.columns = {key: zeros((self.capacity, *shape), kind, device) for key, (shape, kind) in layout.items()}
        self.head = torch.arange(lanes, device=device)  # the id that each lane writes next
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()

    def append(self, first_lane: int, rows: Tensors, lengths: Tensor | None = None) -> Tensor:
        """Writes `rows` [time, lane, ...] to neighbouring lanes and returns their ids.

        With `lengths` [lane], each lane takes only that many of them.
        """
        length, width = rows["step"].shape
        head = self.head[first_lane : first_lane + width]
        time = torch.arange(length, device=self.device)[:, None]
        ids = head + self.lanes * time
        slots = (ids % self.capacity).flatten()
        for reader in self.readers:
            reader.spare(slots)
        for key, column in self.columns.items():
            values = rows[key].flatten(0, 1)
            column.index_copy_(0, slots, values if lengths is None else select(time < lengths, values, column[slots]))
        head += self.lanes * (length if lengths is None else lengths)
        return ids

    def holds(self, ids: Tensor) -> Tensor:
        """Whether each row has been written and not yet overwritten."""
        head = self.head[ids % self.lanes]
        return (ids >= (head - self.capacity).clamp(min=0)) & (ids < head)

    def resident(self, slots: Tensor) -> Tensor:
        """The id of the row in each slot; negative if there is none yet."""
        oldest = self.head[slots % self.lanes] - self.capacity
        return oldest + (slots - oldest) % self.capacity

    def read(self, key: str, ids: Tensor) -> Tensor:
        column = self.columns[key]
        return column.index_select(0, (ids % self.capacity).flatten()).view(*ids.shape, *column.shape[1:])

    def gather(self, key: str, ids: Tensor) -> Tensor:
        """Like `read`, but observations come stacked, as the policy saw them."""
        if self.frames == 1 or not is_observation(key):
            return self.read(key, ids)
        return self.read(key, ids[..., None] - self.lanes * frame_ages(self.read("step", ids), self.frames))

    def size(self) -> int:
        return int((self.head // self.lanes).clamp(max=self.depth).sum())


def frame_ages(step: Tensor, frames: int) -> Tensor:
    """How many rows back each frame of a stack lies, oldest first, never before its episode. [..., frames]."""
    return torch.minimum(torch.arange(frames - 1, -1, -1, device=step.device), step[..., None])


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, dtype))  # takes memory only as it fills
    return torch.zeros(shape, dtype=torch_type(dtype), device=device)
