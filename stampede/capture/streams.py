"""Two branches in one CUDA graph. A small network's kernels leave most of a GPU idle, so two can run at once."""

from collections.abc import Callable
from typing import TypeVar

import torch

from stampede.tensors import Tensors

T = TypeVar("T")


def side_by_side(
    first: Callable[[Tensors], T], second: Callable[[Tensors], T], device: torch.device
) -> Callable[[Tensors], tuple[T, T]]:
    """Calls both, each in a stream of its own. Their backward passes then run in the same two streams.

    Neither may change what the other reads, and the caller must keep the inputs until those passes are done.
    """
    streams = torch.get_device_module(device)
    side = streams.Stream()

    def both(inputs: Tensors) -> tuple[T, T]:
        main = streams.current_stream()
        side.wait_stream(main)
        with streams.stream(side):
            of_second = second(inputs)
        of_first = first(inputs)
        main.wait_stream(side)
        return of_first, of_second

    return both
