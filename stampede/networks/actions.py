"""Encoded actions as tensors: turning them into commands, and showing them to a critic."""

from typing import cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.arrays import Array
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.networks.sets import Rows
from stampede.tensors import Tensors

_LARGEST_EXPONENT = 30.0


class ActionDecoder(nn.Module):
    """Turns a batch of encoded actions into commands, as `stampede.envs.spaces.actions` describes them."""

    def __init__(self, tree: ActionTree) -> None:
        super().__init__()
        self.shape, self.choices, self.amounts = tree.shape, len(tree.choices), tree.amounts
        self.rounds = bool(tree.integer.any())
        dtype = torch.float64 if self.rounds or tree.dtype == np.float64 else torch.float32
        self.starts, self.integer = _constant(tree.starts, torch.int64), _constant(tree.integer, torch.bool)
        self.low, self.high = _constant(tree.low, dtype), _constant(tree.high, dtype)
        self.centre, self.radius = _constant(tree.centre, dtype), _constant(tree.radius, dtype)
        reach = np.where(tree.one_sided, tree.linear_reach, np.inf)
        self.linear_reach = _constant(reach, dtype) if np.isfinite(reach).any() else None

    def forward(self, encoded: Tensor) -> Tensor:
        if not self.amounts:
            commands = encoded + self.starts
        elif not self.choices:
            commands = self._amounts(encoded)
        else:
            choices, amounts = encoded.split([self.choices, self.amounts], -1)
            commands = torch.cat([choices.double() + self.starts, self._amounts(amounts)], -1)
        return commands.reshape(-1, *self.shape)

    def log_growth(self, encoded: Tensor) -> Tensor | float:
        """The logarithm of the decoding's slope beyond what the radii give, summed over each action's amounts."""
        return 0 if self.linear_reach is None else self._exponent(encoded[..., self.choices :]).sum(-1).float()

    def _exponent(self, encoded: Tensor) -> Tensor:
        return (encoded.abs() - cast(Tensor, self.linear_reach)).clamp(0.0, _LARGEST_EXPONENT)

    def _amounts(self, encoded: Tensor) -> Tensor:
        if self.linear_reach is not None:
            exponent = self._exponent(encoded)
            encoded = encoded + encoded.sign() * (exponent.exp() - 1 - exponent)
        amounts = (self.centre + self.radius * encoded).clamp(self.low, self.high)
        return torch.where(self.integer, amounts.round(), amounts) if self.rounds else amounts


class ActionFeatures(nn.Module):
    """Encoded actions as a critic takes them: the choices one-hot, and then the amounts.

    A choice that picks a row of a set is shown as that row, since the row's place means nothing.
    """

    def __init__(self, spec: Spec, model: ModelConfig) -> None:
        super().__init__()
        tree, self.count = spec.action_tree, len(spec.choices)
        self._is_discrete = isinstance(spec.actions, spaces.Discrete)
        self.rows = nn.ModuleList(rows := [Rows(spec, each, model) for each in spec.sets for _ in each.choices])
        picks = [(choice, tree.row_values[choice][: each.rows]) for each in spec.sets for choice in each.choices]
        self._picks = [(choice, values.start - tree.spans[choice][0], len(values)) for choice, values in picks]
        # One-hot output j stands for flag `flags[j]` of a mask: it is 1 if choice `choice[j]` has the index `value[j]`.
        self.flags = np.delete(np.arange(sum(spec.choices)), [place for _, values in picks for place in values])
        choice = np.repeat(np.arange(self.count), spec.choices)[self.flags]
        value = self.flags - np.cumsum([0, *spec.choices])[choice]
        self.choice, self.value = _constant(choice, torch.int64), _constant(value, torch.int64)
        shown = [np.full(each.width, choice) for each, (choice, _) in zip(rows, picks, strict=True)]
        self.elements = np.concatenate([choice, *shown, self.count + np.arange(tree.amounts)])  # of each output
        self.width = len(self.elements)

    def forward(self, obs: Tensors, encoded: Tensor) -> Tensor:
        """`obs` has been standardised. A lone Discrete action lacks the last axis."""
        encoded = encoded[..., None] if self._is_discrete else encoded
        features = [(encoded[..., self.choice] == self.value).float()] if len(self.choice) else []
        for rows, (choice, first, count) in zip(self.rows, self._picks, strict=True):
            picked = encoded[..., choice, None] == torch.arange(first, first + count, device=encoded.device)
            features.append((picked[..., None] * cast(Rows, rows).newest(obs)[..., :count, :]).sum(-2))
        return torch.cat([*features, encoded[..., self.count :].float()], -1)


def _constant(values: Array, dtype: torch.dtype) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)
