"""Branches in one CUDA graph. A small network's kernels leave most of a GPU idle, so several can run at once."""

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

from stampede.capture.graph import Speedups

P = ParamSpec("P")
T = TypeVar("T")


def side_by_side(branches: Sequence[Callable[P, T]], device: torch.device, speedups: Speedups) -> Callable[P, list[T]]:
    """A function that calls all `branches`. In a graph, each runs its forward and backward pass in its own stream.

    None may change what another reads, and the caller must keep the inputs until those passes are done.
    """
    if not speedups.recorder:
        return lambda *args, **kwargs: [branch(*args, **kwargs) for branch in branches]
    streams = torch.get_device_module(device)
    first, *others = branches
    sides = [streams.Stream() for _ in others]

    def together(*args: P.args, **kwargs: P.kwargs) -> list[T]:
        main, results = streams.current_stream(), []
        for side, branch in zip(sides, others, strict=True):
            side.wait_stream(main)
            with streams.stream(side):
                results.append(branch(*args, **kwargs))
        results.insert(0, first(*args, **kwargs))
        for side in sides:
            main.wait_stream(side)
        return results

    return together
