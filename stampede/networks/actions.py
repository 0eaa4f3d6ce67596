"""Encoded actions as tensors: turning them into commands, and showing them to a critic."""

import numpy as np
import torch
from torch import Tensor, nn

from stampede.arrays import Array
from stampede.envs.actions import ActionTree


class ActionDecoder(nn.Module):
    """Turns a batch of encoded actions into commands, as `stampede.envs.actions` describes them."""

    def __init__(self, tree: ActionTree) -> None:
        super().__init__()
        self.shape, self.choices, self.amounts = tree.shape, len(tree.choices), tree.amounts
        self.rounds = bool(tree.integer.any())
        dtype = torch.float64 if self.rounds or tree.dtype == np.float64 else torch.float32
        self.starts, self.integer = _constant(tree.starts, torch.int64), _constant(tree.integer, torch.bool)
        self.low, self.high = _constant(tree.low, dtype), _constant(tree.high, dtype)
        self.centre, self.radius = _constant(tree.centre, dtype), _constant(tree.radius, dtype)

    def forward(self, encoded: Tensor) -> Tensor:
        if not self.amounts:
            commands = encoded + self.starts
        elif not self.choices:
            commands = self._amounts(encoded)
        else:
            choices, amounts = encoded.split([self.choices, self.amounts], -1)
            commands = torch.cat([choices.double() + self.starts, self._amounts(amounts)], -1)
        return commands.reshape(-1, *self.shape)

    def _amounts(self, encoded: Tensor) -> Tensor:
        amounts = (self.centre + self.radius * encoded).clamp(self.low, self.high)
        return torch.where(self.integer, amounts.round(), amounts) if self.rounds else amounts


def action_features(tree: ActionTree, encoded: Tensor) -> Tensor:
    """Encoded Box or Discrete actions as a critic takes them, [..., tree.width]: a Discrete one is one-hot."""
    if not tree.choices:
        return encoded
    return (encoded[..., None] == torch.arange(tree.width, device=encoded.device)).float()


def _constant(values: Array, dtype: torch.dtype) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)
