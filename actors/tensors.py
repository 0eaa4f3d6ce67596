"""Batches are flat dictionaries: of tensors inside a process, of numpy arrays between processes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Arrays = dict[str, Array]
Tensors = dict[str, Tensor]


def to_device(arrays: Mapping[str, Array], device: torch.device | str) -> Tensors:
    """Always a copy: arrays that Ray delivers are read-only and pin its object store."""
    return {key: torch.tensor(array, device=device) for key, array in arrays.items()}


def to_host(tensors: Mapping[str, Tensor]) -> Arrays:
    """Always a contiguous copy: the tensors may be overwritten by the next update."""
    return {key: np.asarray(t.detach().to("cpu", copy=True).numpy(), order="C") for key, t in tensors.items()}


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` is set, and 0 if it is set nowhere."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)
