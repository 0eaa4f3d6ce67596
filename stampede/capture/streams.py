"""Branches in one CUDA graph. A small network's kernels leave most of a GPU idle, so several can run at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from stampede.capture.graph import Speedups
from stampede.tensors import Tensors

T = TypeVar("T")


def side_by_side(
    branches: Sequence[Callable[[Tensors], T]], device: torch.device, speedups: Speedups
) -> Callable[[Tensors], list[T]]:
    """A function that calls all `branches`. In a graph, each runs its forward and backward pass in its own stream.

    None may change what another reads, and the caller must keep the inputs until those passes are done.
    """
    if not speedups.recorder:
        return lambda inputs: [branch(inputs) for branch in branches]
    streams = torch.get_device_module(device)
    first, *others = branches
    sides = [streams.Stream() for _ in others]

    def together(inputs: Tensors) -> list[T]:
        main, results = streams.current_stream(), []
        for side, branch in zip(sides, others, strict=True):
            side.wait_stream(main)
            with streams.stream(side):
                results.append(branch(inputs))
        results.insert(0, first(inputs))
        for side in sides:
            main.wait_stream(side)
        return results

    return together
