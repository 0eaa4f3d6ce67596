"""Trading digits for speed on a GPU.

Torch has two sets of flags for TF32: the old `allow_tf32` and `float32_matmul_precision`, and the new `fp32_precision`.
Kernels follow the new flags. Setting an old flag sets the new one too, but not the reverse, and reading an old flag
raises an error if the two differ.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_BACKENDS: Any = torch.backends


def has_bf16(device: torch.device) -> bool:
    """A GPU older than Ampere only emulates bfloat16, which is slower than float32."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def in_bf16(device: torch.device, wanted: bool) -> contextlib.AbstractContextManager[object]:
    # Autocast's cache would keep the cast weights of the moment of capture.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if wanted else contextlib.nullcontext()


def cast_together(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """What autocast would make of each weight, in one kernel for all of them, and one for their gradients."""
    device = weights[0].device.type
    if not torch.is_autocast_enabled(device):
        return weights
    flat = torch.cat([weight.flatten() for weight in weights]).to(torch.get_autocast_dtype(device))
    return [part.view_as(each) for part, each in zip(flat.split([w.numel() for w in weights]), weights, strict=True)]


def in_tf32(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Products of float32 matrices round their factors to three digits. Their sums stay float32."""
    return _products(tf32=True) if wanted else contextlib.nullcontext()


@contextlib.contextmanager
def consistent_tf32_flags() -> Iterator[None]:
    """Makes the old flags say what the new ones do, for torch's compiler and exporter, which still read the old."""
    products, convolutions = _BACKENDS.cuda.matmul.fp32_precision, _BACKENDS.cudnn.conv.fp32_precision
    with _products(tf32=products == "tf32"), _convolutions(tf32=convolutions == "tf32"):
        yield


@contextlib.contextmanager
def _products(tf32: bool) -> Iterator[None]:
    with _cleared(_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def _convolutions(tf32: bool) -> Iterator[None]:
    with _cleared(_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn):
        try:
            before = _BACKENDS.cudnn.allow_tf32
        except RuntimeError:  # the old flag differs from the cleared ones
            before = True
        _BACKENDS.cudnn.allow_tf32 = tf32
        if not tf32:  # the old flag leaves the new ones to inherit, perhaps TF32
            _BACKENDS.cudnn.conv.fp32_precision = _BACKENDS.cudnn.rnn.fp32_precision = "ieee"
        try:
            yield
        finally:
            _BACKENDS.cudnn.allow_tf32 = before


@contextlib.contextmanager
def _cleared(*operations: Any) -> Iterator[None]:
    """Sets the new flag of each of `operations` to full precision, and afterwards back to what it was."""
    before = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in zip(operations, before, strict=True):
            operation.fp32_precision = "none"  # which inherits from the backend's flag, as it may have before
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision
