"""Twin critics for continuous actions."""

import dataclasses
import itertools

import torch
from torch import Tensor, nn

from actors.envs.spec import Spec
from actors.networks.torso import ACTIVATIONS, ModelConfig, Torso, precision
from actors.tensors import Tensors


class TwinCritics(nn.Module):
    """Two Q(s, a) networks over one encoder. Their layers are stacked, so each is one batched product."""

    def __init__(self, spec: Spec, model: ModelConfig, action_size: int) -> None:
        super().__init__()
        self.torso = Torso(spec, dataclasses.replace(model, hidden=[]))
        self.activation = ACTIVATIONS[model.activation]()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise([self.torso.width + action_size, *model.hidden, 1]):
            bound = inputs**-0.5  # as nn.Linear
            self.weights.append(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(2, 1, outputs).uniform_(-bound, bound))

    def features(self, seen: Tensors, bf16: bool = False) -> Tensor:
        return self.torso(seen, None, bf16)[0]

    def forward(self, features: Tensor, actions: Tensor, frozen: bool = False, bf16: bool = False) -> Tensor:
        """features [B, F], actions [B, K, d] -> values [2, B, K]. If `frozen`, gradients reach only the actions."""

        def held(tensor: Tensor) -> Tensor:
            return tensor.detach() if frozen else tensor

        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        batch, count, _ = actions.shape
        x = torch.cat([held(features)[:, None].expand(-1, count, -1), actions], -1).flatten(0, 1).expand(2, -1, -1)
        with precision(x.device, bf16):
            for weight, bias in hidden:
                x = self.activation(torch.bmm(x, held(weight)) + held(bias))
        return (torch.bmm(x.to(features.dtype), held(last_weight)) + held(last_bias)).view(2, batch, count)
