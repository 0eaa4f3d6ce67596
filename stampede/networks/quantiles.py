"""The layer that makes a Q-network an implicit quantile network (Dabney et al. 2018)."""

import torch
from torch import Tensor, nn

from stampede.networks.config import ModelConfig
from stampede.networks.precision import in_bf16
from stampede.networks.torso import dense_layer

_COSINES = 64


class QuantileLayer(nn.Module):
    """Multiplies features by an embedding of each quantile's fraction, and applies the model's last hidden layer."""

    def __init__(self, inputs: int, model: ModelConfig, count: int) -> None:
        super().__init__()
        self.width = model.hidden[-1]
        self.frequencies = nn.Buffer(torch.pi * torch.arange(_COSINES), persistent=False)
        self.midpoints = nn.Buffer((torch.arange(count) + 0.5) / count, persistent=False)
        self.embedding = nn.Linear(_COSINES, inputs)
        self.hidden = nn.Sequential(*dense_layer(inputs, self.width, model))

    def forward(self, features: Tensor, fractions: Tensor | None, bf16: bool = False) -> Tensor:
        """features [..., F], fractions [..., N] -> [..., N, width].

        Without `fractions` it takes evenly spaced ones, so that the best action depends on no draw.
        """
        cosines = ((self.midpoints if fractions is None else fractions)[..., None] * self.frequencies).cos()
        with in_bf16(features.device, bf16):
            return self.hidden(features[..., None, :] * self.embedding(cosines).relu()).float()
