"""Metrics summed on the device, so that the host reads them once a block instead of once an update."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stampede.errors import BadInput
from stampede.tensors import Tensors, start_to_host

MOST_METRICS = 256  # a graph needs its buffers before the first update has named the metrics


class Block(NamedTuple):
    sums: dict[str, float]  # over the updates that were finite
    finite: int
    skipped: int
    longest_streak: int  # of skipped updates, one that began in an earlier block included
    not_finite: list[str]  # the metrics that were NaN or infinite in a skipped update
    notes: dict[str, float]


class MetricAccumulator(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.names: tuple[str, ...] = ()
        self.sums = nn.Buffer(torch.zeros(MOST_METRICS))
        self.skipped_sums = nn.Buffer(torch.zeros(MOST_METRICS))
        self.counts = nn.Buffer(torch.zeros(2))  # finite, skipped
        self.longest_streak = nn.Buffer(torch.zeros(1))
        self.streak = nn.Buffer(torch.zeros(1))
        self.to(device)

    def add(self, metrics: Tensors, finite: Tensor) -> None:
        if len(metrics) > MOST_METRICS:
            raise BadInput(f"An update may have at most {MOST_METRICS} metrics, but this one has {len(metrics)}.")
        self.names = tuple(metrics)
        values = torch.stack([value.float() for value in metrics.values()])
        values = nn.functional.pad(values, (0, MOST_METRICS - len(values)))
        self.sums.add_(torch.where(finite, values, 0))
        self.skipped_sums.add_(torch.where(finite, 0, values))
        self.counts.add_(torch.stack([finite, ~finite]))
        self.streak.copy_(torch.where(finite, 0, self.streak + 1))
        self.longest_streak.copy_(torch.maximum(self.longest_streak, self.streak))

    def take(self, notes: Tensors) -> Callable[[], Block]:
        """Starts one host read of the sums since the last call and of the scalars `notes`. The result waits for it."""
        parts: list[Tensor] = [self.counts, self.longest_streak, self.sums, self.skipped_sums]
        read = start_to_host({"all": torch.cat(parts + [note[None] for note in notes.values()])})
        for part in parts:
            part.zero_()
        return lambda: self._block(read()["all"].tolist(), list(notes))

    def _block(self, values: list[float], notes: list[str]) -> Block:
        finite, skipped, longest_streak, *sums = values
        skipped_sums = zip(self.names, sums[MOST_METRICS:], strict=False)
        return Block(
            dict(zip(self.names, sums, strict=False)),
            int(finite),
            int(skipped),
            int(longest_streak),
            [name for name, total in skipped_sums if not math.isfinite(total)],
            dict(zip(notes, sums[2 * MOST_METRICS :], strict=True)),
        )
