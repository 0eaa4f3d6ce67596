"""A linear layer that stays fast on a GPU when one of its sides is narrow."""

import torch
from torch import Tensor, nn

_NARROW = 4  # inputs or outputs


class Dense(nn.Linear):
    """A GPU's matrix kernels waste most of their time on a few inputs or outputs, as a first layer or a head has.

    Written as products and a sum, such a layer is fused by the compiler with its neighbours, forward and backward.
    """

    def forward(self, x: Tensor) -> Tensor:
        fused = x.is_cuda and torch.compiler.is_compiling() and not torch.is_autocast_enabled("cuda")
        return self.summed(x) if fused and min(self.weight.shape) <= _NARROW else super().forward(x)

    def summed(self, x: Tensor) -> Tensor:
        return (x[..., None, :] * self.weight).sum(-1) + self.bias
