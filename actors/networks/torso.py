"""The body of every network: encoder, dense layers, and memory if there is any."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from actors.envs.made_up import random_observations
from actors.envs.spec import Spec
from actors.errors import BadInput
from actors.networks.encoders import Encoder
from actors.networks.memory import Memory
from actors.networks.user_encoder import UserEncoder
from actors.settings import setting
from actors.tensors import Tensors, to_device

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU}


@dataclass
class ModelConfig:
    """The network."""

    hidden: list[int] = setting([256, 256], "Widths of the layers after the encoder.", low=1, high=16_384)
    activation: str = setting("relu", "After each of those layers.", choices=tuple(ACTIVATIONS))
    encoder: str | None = setting(None, "`module:Class` of your own encoder; `null` picks by the spaces.")
    memory: str = setting("none", "A recurrent core after the layers.", choices=("none", "lstm", "gru"))
    memory_size: int = setting(128, "Width of that core.", low=1, high=4096)
    distribution: str = setting("normal", "How PPO draws Box actions.", choices=("normal", "tanh_normal", "beta"))


class Torso(nn.Module):
    def __init__(self, spec: Spec, config: ModelConfig) -> None:
        super().__init__()
        self.shapes = {part.key: spec.seen_shape(part) for part in spec.parts}
        self.encoder = UserEncoder(spec, config.encoder) if config.encoder else Encoder(spec)
        self.width = _output_width(self.encoder, spec)
        self.layers = nn.Sequential()
        for width in config.hidden:
            self.layers.extend([nn.Linear(self.width, width), ACTIVATIONS[config.activation]()])
            self.width = width
        self.memory = None
        self.memory_size = 0
        if config.memory != "none":
            self.memory = Memory(config.memory, self.width, config.memory_size)
            self.width, self.memory_size = config.memory_size, self.memory.state_size

    def forward(self, seen: Tensors, state: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor | None]:
        """Features of single steps, [B, ...], or of sequences, [B, L, ...], and the state after them.

        `bf16` covers the encoder and the dense layers. Memory and the result stay float32, because small
        differences between values and between log-probs are what the losses are made of.
        """
        step = seen["step"]
        rows = {key: seen[key].reshape(-1, *shape) for key, shape in self.shapes.items()}
        with precision(step.device, bf16):
            features = self.layers(self.encoder(rows)).float()
        if self.memory is not None:
            first = step.reshape(step.shape[0], -1) == 0
            features, state = self.memory(features.reshape(*first.shape, -1), state, first)
        return features.reshape(*step.shape, -1), state


def precision(device: torch.device, bf16: bool) -> contextlib.AbstractContextManager[object]:
    # Autocast's cache would keep the cast weights of the moment of capture.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if bf16 else contextlib.nullcontext()


def _output_width(encoder: nn.Module, spec: Spec) -> int:
    with torch.no_grad():
        features = encoder.eval()(to_device(random_observations(spec, 2), "cpu"))
    encoder.train()
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = f"shape {list(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
        raise BadInput(f"model.encoder must return [batch, features]. For a batch of 2 it returned {found}.")
    return features.shape[1]
