"""Residual layers whose activations and weights keep their size however long they train (FlashSAC, 2026)."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from stampede.networks.precision import cast_together

_EXPANSION = 4
_MOMENTUM = 0.1  # slower statistics lag behind the weights, and actors then play another policy than is trained
_EPSILON = 1e-5
_ALIGNMENT = 8  # a GPU multiplies matrices several times faster if their sides are multiples of this


class ResidualLayers(nn.Module):
    """Batch norm, a linear layer, residual `blocks` and RMS norm, followed by a linear head if there are `outputs`.

    It holds `copies` independent networks, which run as batched products: [N, inputs] -> [copies, N, width or outputs].
    The learner calls `settle` after each update.
    """

    def __init__(self, inputs: int, width: int, blocks: int, copies: int = 1, outputs: int = 0) -> None:
        super().__init__()
        sizes = [inputs, width, *[_EXPANSION * width, width] * blocks]
        self.normalized = [inputs, *sizes[2:]]  # the width of each batch norm
        first, *others = (_orthogonal(copies, *pair) for pair in itertools.pairwise(sizes))
        self.weights = nn.ParameterList([_aligned(first.mT).mT.contiguous(), *others])
        self.affines = nn.ParameterList(_identity(copies, size) for size in self.normalized)
        self.gain = nn.Parameter(torch.ones(copies, 1, width))
        self.head = nn.Parameter(_aligned(_orthogonal(copies, width, outputs))) if outputs else None
        self.bias = nn.Parameter(torch.zeros(copies, 1, outputs)) if outputs else None
        # The running means and variances of all batch norms, and those of the latest batch, [2, copies, 1, features].
        start = torch.zeros(copies, 1, sum(self.normalized))
        self.running = nn.Buffer(torch.stack([start, start + 1]))
        self.latest = nn.Buffer(torch.full_like(self.running, torch.nan), persistent=False)
        self.settle(torch.tensor(False))

    def forward(self, x: Tensor, batch_statistics: bool | None = None, frozen: bool = False) -> Tensor:
        """`batch_statistics` defaults to the training mode. If `frozen`, no weight gets a gradient."""

        def held(parameter: Tensor) -> Tensor:
            return parameter.detach() if frozen else parameter

        def norm(x: Tensor, index: int) -> Tensor:
            x, mean, factor = x.float(), means[index], factors[index]
            gain, shift = held(self.affines[index]).mT.chunk(2, 1)
            if from_batch:
                mean, variance = self.moments(x)
                measured.append(torch.stack([mean, variance]).detach().expand(2, *gain.shape).mT)
                factor = (variance + _EPSILON).rsqrt()
            return (x - mean) * factor * gain + shift

        from_batch = self.training if batch_statistics is None else batch_statistics
        running = self.running[0], (self.running[1] + _EPSILON).rsqrt()
        means, factors = (each.mT.split(self.normalized, 1) for each in running)
        weights = cast_together([held(weight) for weight in self.weights])
        measured: list[Tensor] = []
        # Activations are [copies, features, N]. Each feature's values then lie side by side, and the compiler makes
        # one kernel of a whole batch norm, as it does of a layer norm.
        x = weights[0] @ _aligned(norm(x.mT[None], 0))
        for index in range(1, len(weights), 2):
            wide = norm(weights[index] @ x, index).relu()
            x = x + norm(weights[index + 1] @ wide, index + 1).relu()
        if from_batch and self.training:
            self.latest.copy_(torch.cat(measured, -1))
        x = functional.rms_norm(x.mT, self.gain.shape[-1:], eps=1e-6) * held(self.gain)
        if self.head is None or self.bias is None:
            return x
        with torch.autocast(x.device.type, enabled=False):
            return (x @ held(self.head).mT)[..., : self.bias.shape[-1]] + held(self.bias)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's mean and variance. [copies, features, N] -> [copies, features, 1] each."""
        mean = x.mean(2, keepdim=True)
        return mean, (x.square().mean(2, keepdim=True) - mean.square()).clamp(min=0)

    @torch.no_grad()
    def settle(self, stepped: Tensor) -> None:
        """Moves the running statistics toward the latest batch's, and projects the weights back to their length.

        A row of weights has the length 1, and a norm's gain and shift together have that of a gain of ones.
        """
        moved = self.running.lerp(self.latest, _MOMENTUM)
        self.running.copy_(torch.where(stepped & moved.isfinite(), moved, self.running))
        for index, size in enumerate(self.normalized):
            _project(self.affines[index], math.sqrt(size))
            _project(self.weights[index], 1)
        _project(self.gain, math.sqrt(self.gain.shape[-1]))
        if self.head is not None:
            _project(self.head, 1)


class SingleResidualLayers(ResidualLayers):
    """One network, [N, inputs] -> [N, width]."""

    def forward(self, x: Tensor, batch_statistics: bool | None = None, frozen: bool = False) -> Tensor:
        return super().forward(x, batch_statistics, frozen)[0]


def _orthogonal(copies: int, inputs: int, outputs: int) -> Tensor:
    return torch.stack([nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(copies)])


def _aligned(x: Tensor) -> Tensor:
    """Pads axis 1 of three with zeros. Padded weights get no gradient, and so stay 0."""
    return functional.pad(x, (0, 0, 0, -x.shape[1] % _ALIGNMENT))


def _identity(copies: int, size: int) -> Tensor:
    """A norm's gain and shift, side by side."""
    return torch.cat([torch.ones(copies, 1, size), torch.zeros(copies, 1, size)], -1)


def _project(rows: Tensor, length: float) -> None:
    rows.mul_(length * (rows.square().sum(-1, keepdim=True) + 1e-12).rsqrt())
