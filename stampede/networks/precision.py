"""Trading digits for speed on a GPU."""

import contextlib
from collections.abc import Iterator

import torch


def in_bf16(device: torch.device, wanted: bool) -> contextlib.AbstractContextManager[object]:
    # Autocast's cache would keep the cast weights of the moment of capture.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if wanted else contextlib.nullcontext()


@contextlib.contextmanager
def in_tf32(wanted: bool) -> Iterator[None]:
    """Products of float32 matrices round their factors to three digits. Their sums stay float32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if wanted else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
