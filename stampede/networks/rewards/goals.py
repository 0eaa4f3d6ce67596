"""Scaling the rewards of relabelled goals."""

import torch
from torch import Tensor, nn

from stampede.networks.rewards.extremes import RECURRING
from stampede.networks.rewards.scaler import RewardScaler
from stampede.tensors import Tensors


class GoalScaler(RewardScaler):
    """For relabelled goals. It takes a goal's worth off all values, which changes no policy (Ng et al. 1999).

    That worth is the `prize` where a goal ends the episode, and the highest reward for ever where it does not. Each
    step then costs something, and the goal nothing. Otherwise a step toward the goal would change a value by only
    1 - gamma of its size. That is less than a critic's errors, and all values would drift to the top.
    """

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma, self.prize = gamma, nn.Buffer(torch.zeros(1))

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        return super().normalize(self._shaped(batch))

    def add_slices(self, batch: Tensors) -> None:
        """The prize is a reward that terminating steps have often paid. Statistics begin anew if it grows much."""
        paid = torch.where(batch["terminated"] & batch["mask"], batch["reward"], 0).flatten()
        prize = paid.topk(min(RECURRING, len(paid))).values[-1:]
        grown = prize > 2 * self.prize
        self.prize.copy_(torch.where(grown, prize, self.prize))
        self.ends.extremes.values.masked_fill_(grown, -torch.inf)
        self.moments.restart_if(grown)
        super().add_slices(self._shaped(batch))

    def _origin(self, highest: Tensor) -> Tensor:
        return highest

    def _shaped(self, batch: Tensors) -> Tensors:
        return batch | {"reward": batch["reward"] - self.prize * torch.where(batch["terminated"], 1, 1 - self.gamma)}
