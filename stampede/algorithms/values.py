"""What twin critics' outputs mean, and how they learn from a target. Outputs are [2, B, size]."""

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.networks.rewards import LARGEST_RETURN


class ScalarValues(nn.Module):
    """Each critic gives the expected return, and learns it by the squared error."""

    size = 1

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def target(self, next_outputs: Tensor, returns: Tensor, discount: Tensor) -> Tensor:
        """`returns` [B] plus `discount` [B] times the lesser critic's value, as [B, size]."""
        return (returns + discount * self.mean(next_outputs).amin(0))[:, None]

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each critic's loss, and the error of its value. Both are [2, B]."""
        error = (outputs - target)[..., 0]
        return error.square(), error


class CategoricalValues(nn.Module):
    """Each critic gives logits of `size` evenly spaced returns, and learns by cross-entropy (Bellemare et al. 2017)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, reach = size, LARGEST_RETURN + 1  # a policy may be worth more than any return so far
        self.atoms = nn.Buffer(torch.linspace(-reach, reach, size), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.atoms).sum(-1)

    def target(self, next_outputs: Tensor, returns: Tensor, discount: Tensor) -> Tensor:
        first, second = self.mean(next_outputs)
        lesser = torch.where((first < second)[:, None], next_outputs[0], next_outputs[1]).softmax(-1)
        return losses.project_onto_atoms(returns[:, None] + discount[:, None] * self.atoms, lesser, self.atoms)

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return -(target * outputs.log_softmax(-1)).sum(-1), self.mean(outputs) - (target * self.atoms).sum(-1)
