"""Twin critics of an observation and an action."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stampede.envs.spec import Spec
from stampede.networks.config import ACTIVATIONS, ModelConfig
from stampede.networks.gpu_layers import linear
from stampede.networks.precision import in_bf16
from stampede.networks.residual import ResidualLayers
from stampede.networks.torso import Torso
from stampede.tensors import Tensors

BOTH = (0, 1)


class TwinCritics(nn.Module):
    """Two Q(s, a) networks over one encoder.

    With `layer_norm`, values far from the data are bounded by the last layer's weights (Ball et al. 2023).
    """

    def __init__(self, spec: Spec, model: ModelConfig, action_size: int, layer_norm: bool, outputs: int = 1) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        self.torso = _encoder(spec, model)
        self.activation = ACTIVATIONS[model.activation]()
        widths = [self.torso.width + action_size, *model.hidden, outputs]
        self.twins = nn.ModuleList(
            nn.ModuleList(nn.Linear(*sizes) for sizes in itertools.pairwise(widths)) for _ in range(2)
        )

    def features(self, obs: Tensors, bf16: bool = False) -> Tensor:
        return self.torso(obs, None, bf16)[0]

    def forward(
        self, features: Tensor, actions: Tensor, frozen: bool = False, bf16: bool = False, twins: Sequence[int] = BOTH
    ) -> Tensor:
        """features [B, F], actions [B, K, d] -> values [twin, B, K]. If `frozen`, gradients reach only the actions."""
        return self.outputs(features[:, None].expand(-1, actions.shape[1], -1), actions, frozen, bf16, twins)[..., 0]

    def outputs(
        self, features: Tensor, actions: Tensor, frozen: bool = False, bf16: bool = False, twins: Sequence[int] = BOTH
    ) -> Tensor:
        """features [..., F], actions [..., d] -> [twin, ..., outputs]."""

        def held(tensor: Tensor) -> Tensor:
            return tensor.detach() if frozen else tensor

        def value(layers: Any, x: Tensor) -> Tensor:
            *hidden, last = layers
            with in_bf16(x.device, bf16):
                for layer in hidden:
                    x = functional.linear(x, held(layer.weight), held(layer.bias))
                    x = self.activation(functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
            return linear(x.float(), held(last.weight), held(last.bias))

        inputs = torch.cat([held(features), actions], -1)
        return torch.stack([value(self.twins[twin], inputs) for twin in twins])


class ResidualCritics(nn.Module):
    """Twin critics of residual blocks. Batch norm uses the batch's own statistics, unless they are `frozen`."""

    def __init__(self, spec: Spec, model: ModelConfig, action_size: int, outputs: int = 1) -> None:
        super().__init__()
        self.torso = _encoder(spec, model)
        self.twins = ResidualLayers(self.torso.width + action_size, model.hidden[-1], model.blocks, 2, outputs)

    def features(self, obs: Tensors, bf16: bool = False) -> Tensor:
        return self.torso(obs, None, bf16)[0]

    def outputs(self, features: Tensor, actions: Tensor, frozen: bool = False, bf16: bool = False) -> Tensor:
        inputs = torch.cat([features.detach() if frozen else features, actions], -1)
        with in_bf16(inputs.device, bf16):
            return self.twins(inputs.flatten(0, -2), not frozen, frozen).unflatten(1, inputs.shape[:-1])


def _encoder(spec: Spec, model: ModelConfig) -> Torso:
    return Torso(spec, dataclasses.replace(model, hidden=[]), central=bool(spec.state_parts))
