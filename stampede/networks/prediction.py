"""A self-predictive loss, which teaches an encoder what lasts from step to step (Schwarzer et al. 2021)."""

import torch
from torch import Tensor, nn

_WIDTH = 512


class SelfPrediction(nn.Module):
    """Predicts the features at s' from those at s and the `action_size` numbers of all actions between."""

    def __init__(self, features: int, action_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features + action_size, _WIDTH), nn.ELU(), nn.Linear(_WIDTH, features))

    def forward(self, features: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """The mean squared error. [B, 2, F], [B, n, d], [B, n] -> [B].

        Features are standardised over the batch, so that the encoder gains nothing by making them all alike.
        """
        variance, mean = torch.var_mean(features, (0, 1), correction=0)
        now, after = ((features - mean) * (variance + 1e-5).rsqrt()).unbind(1)
        taken = torch.where(mask[..., None], actions, 0).flatten(1)
        return (self.layers(torch.cat([now, taken], -1)) - after.detach()).square().mean(-1)
