"""Batches are flat dictionaries: of tensors inside a process, of numpy arrays between processes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from stampede.arrays import Array, Arrays

Tensors = dict[str, Tensor]


class Buffers(nn.Module):
    """Tensors by any key, at fixed addresses, where a graph can change them and the audit can see that."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names: dict[str, str] = {}
        for key, tensor in tensors.items():
            self.add(key, tensor)

    def add(self, key: str, tensor: Tensor) -> None:
        self.names[key] = repr(key).replace(".", "/")  # never the name of one of a module's own attributes
        self.register_buffer(self.names[key], tensor.clone(memory_format=torch.contiguous_format))

    def __getitem__(self, key: str) -> Tensor:
        return getattr(self, self.names[key])

    def read(self) -> Tensors:
        return {key: self[key] for key in self.names}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for key, buffer in self.read().items():
            buffer.copy_(tensors[key])


def to_device(arrays: Mapping[str, Array], device: torch.device | str) -> Tensors:
    """Always a copy: arrays that Ray delivers are read-only and pin its object store. Does not wait for a GPU."""
    if torch.device(device).type == "cpu":
        return {key: torch.tensor(array) for key, array in arrays.items()}
    return {key: _pinned(array).to(device, non_blocking=True) for key, array in arrays.items()}


def to_host(tensors: Mapping[str, Tensor]) -> Arrays:
    """Always a contiguous copy: the tensors may be overwritten by the next update."""
    return start_to_host(tensors)()


def start_to_host(tensors: Mapping[str, Any]) -> Callable[[], Arrays]:
    """Queues `to_host` behind the GPU's work so far. The result waits for it, asleep, and once for all tensors.

    A batch of numpy arrays is handed back as it is.
    """
    if any(isinstance(values, np.ndarray) for values in tensors.values()):
        return lambda: dict(tensors)
    copies = {key: t.detach().to("cpu", copy=True, non_blocking=True) for key, t in tensors.items()}
    arrived = torch.cuda.Event(blocking=True) if any(t.is_cuda for t in tensors.values()) else None
    if arrived:
        arrived.record()

    def wait() -> Arrays:
        if arrived:
            arrived.synchronize()
        return {key: np.asarray(copy.numpy(), order="C") for key, copy in copies.items()}

    return wait


def torch_type(dtype: DTypeLike | None) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` is set, and 0 if it is set nowhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def _pinned(array: Array) -> Tensor:
    """Torch reuses this memory only after the GPU has read it, so the caller may refill `array` at once."""
    pinned = torch.empty(array.shape, dtype=torch_type(array.dtype), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned
