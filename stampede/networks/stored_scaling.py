"""How runs with `model.input_version` 1 and 2 scale observations and rewards. Their weights depend on these rules."""

import torch
from torch import Tensor, nn

from stampede.networks.moments import Moments
from stampede.tensors import Tensors


def standardise(x: Tensor, moments: Moments, version: int) -> Tensor:
    """A feature that has hardly varied is centred, but keeps its unit. Values are rounded to float32 first."""
    varied = moments.variance > 1e-12 * (moments.mean.square() + 1e-4)
    variance = torch.where(varied, moments.variance + (1e-8 if version == 1 else 1e-16), 1)
    z = ((x.float() - moments.mean) * variance.rsqrt()).float()
    if version == 1:
        return z.clamp(-10, 10)
    linear = z.clamp(-5, 5)
    return linear + z.sign() * (z - linear).abs().log1p()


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


class RootMeanSquare(nn.Module):
    """Divides rewards by the root mean square of all that were drawn, or by a tenth of the largest if that is more."""

    def __init__(self) -> None:
        super().__init__()
        # Not scalars: torch.compile can take a float64 scalar for a Python number, and drop changes to it.
        self.count = nn.Buffer(torch.zeros(1, dtype=torch.float64))
        self.square = nn.Buffer(torch.zeros(1, dtype=torch.float64))
        self.largest = nn.Buffer(torch.zeros(1, dtype=torch.float64))

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        size = torch.where(batch["mask"], batch["reward"], 0).abs().double()
        sound = size.sum().isfinite()  # or the update is skipped, and must leave no trace
        size = torch.where(sound, size, 0)
        self.count.add_(batch["mask"].sum() * sound)
        self.square.add_(size.square().sum())
        self.largest.copy_(torch.maximum(self.largest, size.amax()))
        scale = torch.maximum((self.square / self.count.clamp(min=1)).sqrt(), self.largest / 10)
        scale = torch.where(scale > 0, scale, 1).float()
        return batch | {"reward": batch["reward"] / scale}, {"reward_scale": scale[0]}
