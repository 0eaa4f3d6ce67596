"""Arrays of numpy or torch, for code that serves both. Importing this module does not import torch."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Batch = dict[str, Any]
"""Arrays by name, all of numpy or all of torch."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library_of(array: Any) -> Any:
    """numpy or torch, for the functions that both have, such as `where` and `stack`."""
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def to_numpy(array: Any) -> Array:
    """Waits for the device, if the array is on one."""
    return array.numpy(force=True) if is_tensor(array) else np.asarray(array)


def select(rows: Any, chosen: Any, other: Any) -> Any:
    """`chosen` [B, ...] where `rows` [B] is set, and `other` elsewhere."""
    if isinstance(other, np.ndarray):
        if other.ndim == 1:
            return np.where(rows, chosen, other)
        # np.where takes many times as long for pictures.
        selected = other.copy()
        selected[rows] = chosen[rows]
        return selected
    return library_of(chosen).where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)
