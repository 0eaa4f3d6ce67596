"""How runs with `model.input_version` 1 and 2 scale observations and rewards. Their weights depend on these rules."""

import torch
from torch import Tensor

from stampede.networks.moments import Moments


def divide_by_returns(reward: Tensor, counted: Tensor, returns: Moments, sizes: Moments | None) -> Tensor:
    """PPO's rewards over the spread of `returns`. In version 2, that is at least a quarter of the rewards' geometric
    mean, for which `sizes` collects their logarithms.
    """
    square = returns.variance + returns.mean.square() / 100
    if sizes is not None:
        paid = counted & (reward != 0)
        sizes.add(torch.where(paid, reward.abs().log(), 0).flatten(), paid.flatten())
        square = square.clamp(min=(sizes.mean.exp() / 4) ** 2)
    return (reward * torch.where(square > 0, square, 1).rsqrt()).float()
