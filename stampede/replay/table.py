"""The rows of a replay buffer."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from stampede.arrays import Array, Batch, is_tensor
from stampede.envs.spec import is_observation, is_policy_input
from stampede.replay.chunks import PADDING, Layout, row_bytes
from stampede.replay.on_disk import mapped_columns
from stampede.tensors import Tensors, torch_type


class OpenSnapshot(Protocol):
    def before_overwrite(self, slots: Tensor) -> None:
        """Is called while the table still holds the old rows of `slots`."""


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
        slots = self.capacity + 1  # rows that are not kept go to the spare slot at the end
        if directory and device.type == "cpu":
            self.columns = mapped_columns(layout, slots, directory)
        else:
            self.columns = {key: zeros((slots, *shape), kind, device) for key, (shape, kind) in layout.items()}
        self.head = torch.arange(lanes, device=device)  # the id that each lane writes next
        self.snapshots: weakref.WeakSet[OpenSnapshot] = weakref.WeakSet()

    def append(self, lanes: Array | Tensor, *parts: Batch) -> Tensor:
        """Writes the rows of `parts`, [n, ...] in all, each to its one of `lanes` [n], and returns their ids.

        Padding is left out. A lane that gets more rows than it can hold keeps the newest.
        """
        lane, real = self.upload([lanes]).long(), self.upload([part["step"] for part in parts]) != PADDING
        ids = self.head[lane] + self.lanes * _earlier_equals(torch.where(real, lane, -1))
        self.head.index_add_(0, lane, self.lanes * real)
        slots = torch.where(real & self.holds(ids), ids % self.capacity, self.capacity)
        for snapshot in self.snapshots:
            snapshot.before_overwrite(slots)
        for key, column in self.columns.items():
            values = [part[key] for part in parts]
            if column.is_cuda or is_tensor(values[0]):
                column.index_copy_(0, slots, self.upload(values))
            else:
                _scatter(column.numpy(), slots.numpy(), values)
        return ids

    def upload(self, parts: Sequence[Any]) -> Tensor:
        """Joins arrays into one tensor on the table's device, with one copy on the host and no wait for a GPU."""
        if is_tensor(parts[0]):
            return parts[0] if len(parts) == 1 else torch.cat(list(parts))
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        joined = torch.empty(shape, dtype=torch_type(parts[0].dtype), pin_memory=self.device.type == "cuda")
        np.concatenate(parts, out=joined.numpy())
        return joined.to(self.device, non_blocking=True)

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


def _scatter(column: Array, slots: Array, parts: Sequence[Array]) -> None:
    """Copies each part straight from where it lies, which may be Ray's object store."""
    for part in parts:
        column[slots[: len(part)]], slots = part, slots[len(part) :]


def _earlier_equals(values: Tensor) -> Tensor:
    """For each of `values` [n], how many before it are equal to it."""
    ordered, order = values.sort(stable=True)
    counts = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(counts).index_copy_(0, order, counts)


def frame_ages(step: Tensor, frames: int) -> Tensor:
    """How many rows back each frame of a stack lies, oldest first, never before its episode. [..., frames]."""
    return torch.minimum(torch.arange(frames - 1, -1, -1, device=step.device), step[..., None])


def inputs_of_rows(rows: Tensors, index: Tensor, frames: int) -> Tensors:
    """What a policy is shown at the rows `index` of whole episodes, [row, ...], with its frames stacked."""
    stacked = index[:, None] - frame_ages(rows["step"][index], frames) if frames > 1 else index
    return {key: rows[key][stacked if is_observation(key) else index] for key in rows if is_policy_input(key)}


def zeros(shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, dtype))  # takes memory only as it fills
    return torch.zeros(shape, dtype=torch_type(dtype), device=device)
