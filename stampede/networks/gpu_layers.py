"""Torch's layers, rearranged where a GPU computes them slowly. On a CPU they are the plain ones.

A GPU's convolutions need many channels, and a picture has few. So each square of pixels is folded into the channels.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_CORNERS = list(itertools.product((0, 1), repeat=2))  # of a square of four pixels, as row and column


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A layer with one output is a sum, which the compiler fuses with its neighbours. A matrix product is not fused."""
    if _is_compiled_for_gpu(x) and len(weight) == 1:
        return (x * weight[0]).sum(-1, keepdim=True) + bias
    return functional.linear(x, weight, bias)


class FoldedConv2d(nn.Conv2d):
    """An unpadded first convolution, whose stride divides its kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return self.folded(x) if x.is_cuda else super().forward(x)

    def folded(self, x: Tensor) -> Tensor:
        side = self.stride[0]
        whole = x[..., : x.shape[-2] // side * side, : x.shape[-1] // side * side]
        return _folded_convolution(whole, self.weight, self.bias, side)


class PooledConv2d(nn.Conv2d):
    """A padded 3x3 convolution, and then 3x3 max pooling with a stride of 2."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if _is_compiled_for_gpu(x) and x.shape[-2] % 2 == x.shape[-1] % 2 == 0:
            return self.folded(x)
        return functional.max_pool2d(super().forward(x), 3, 2, 1)

    def folded(self, x: Tensor) -> Tensor:
        """The same for even sides. One 4x4 convolution with a stride of 2 gives all four corners of each square."""
        kernels = [functional.pad(self.weight, (right, 1 - right, down, 1 - down)) for down, right in _CORNERS]
        squares = _folded_convolution(functional.pad(x, (1, 1, 1, 1)), torch.cat(kernels), None, 2).permute(0, 2, 3, 1)
        assert self.bias is not None
        pooled = _MaxPool.apply(squares.unflatten(-1, (4, -1)))
        return (pooled + self.bias.to(pooled.dtype)).permute(0, 3, 1, 2)


class _MaxPool(torch.autograd.Function):
    """[N, H, W, corner, C] -> [N, H, W, C]. A window covers its own square, and the row and the column before that.

    The compiler's own backward pass of pooling looks up indices, and takes several times as long as these shifts.
    """

    @staticmethod
    def forward(ctx: Any, squares: Tensor) -> Tensor:
        largest = torch.full_like(squares[..., 0, :], -torch.inf)
        winner = torch.zeros_like(largest, dtype=torch.int8)  # which of 4 shifts has won, times 4, plus its corner
        for row, column in itertools.product((-1, 0, 1), repeat=2):
            shift, corner = (int(row < 0), int(column < 0)), _CORNERS.index((row % 2, column % 2))
            pixel = _shifted(squares[..., corner, :], *shift, fill=-torch.inf)
            winner = winner.masked_fill(pixel > largest, 4 * _CORNERS.index(shift) + corner)
            largest = torch.maximum(largest, pixel)
        ctx.save_for_backward(winner)
        return largest

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (winner,), corners = ctx.saved_tensors, torch.arange(4, device=gradient.device)[:, None]
        total = gradient.new_zeros(())
        for shift, (down, right) in enumerate(_CORNERS):
            won = _shifted(winner, -down, -right, fill=-1)[..., None, :] == 4 * shift + corners
            total = total + torch.where(won, _shifted(gradient, -down, -right, fill=0)[..., None, :], 0)
        return total.contiguous()


def _is_compiled_for_gpu(x: Tensor) -> bool:
    """The audit compares what is compiled with the plain layers."""
    return x.is_cuda and torch.compiler.is_compiling()


def _folded_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    folded = functional.pixel_unshuffle(x, stride).contiguous(memory_format=torch.channels_last)
    return functional.conv2d(folded, functional.pixel_unshuffle(weight, stride), bias)


def _shifted(x: Tensor, down: int, right: int, fill: float) -> Tensor:
    """Moves the pixels of `x` [N, H, W, C]."""
    return functional.pad(x, (0, 0, right, -right, down, -down), value=fill)
