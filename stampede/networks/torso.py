"""The body of every network: encoder, dense layers, and memory if there is any."""

import torch
from torch import Tensor, nn

from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.unequal import seen_by
from stampede.envs.spec import AGENT, MASK, Spec
from stampede.errors import BadInput
from stampede.networks.config import ACTIVATIONS, ModelConfig
from stampede.networks.encoders import Encoder
from stampede.networks.memory import Memory
from stampede.networks.modes import evaluating
from stampede.networks.per_agent import is_agent, own
from stampede.networks.precision import in_bf16
from stampede.networks.residual import SingleResidualLayers
from stampede.networks.sets import SetEncoder
from stampede.networks.user_encoder import UserEncoder
from stampede.tensors import Tensors, to_device


class Torso(nn.Module):
    """If `central`, it also sees the parts that are only for the critic and, in a team, the index of the agent."""

    def __init__(self, spec: Spec, config: ModelConfig, central: bool = False) -> None:
        super().__init__()
        self.shapes = {part.key: spec.stacked_shape(part) for part in (spec.all_parts if central else spec.parts)}
        if any(rows.flags == MASK for rows in spec.sets):
            self.shapes[MASK] = (sum(spec.choices),)
        self.encoder = _encoder_for(spec, config)
        self.state_encoder = Encoder(spec.state_parts, spec.frames, config) if central else None
        self.indices = spec.agents if spec.team and (central or config.agents == "indexed") else 0
        self.width = self.indices + sum(
            _output_width(part, spec) for part in (self.encoder, self.state_encoder) if part
        )
        self.layers = nn.Sequential()
        for width in config.hidden[-1:] if config.blocks else config.hidden:
            if config.blocks:
                self.layers.append(SingleResidualLayers(self.width, width, config.blocks))
            else:
                self.layers.extend(dense_layer(self.width, width, config))
            self.width = width
        self.memory = None
        self.memory_size = 0
        if config.memory != "none":
            self.memory = Memory(config.memory, self.width, config.memory_size)
            self.width, self.memory_size = config.memory_size, self.memory.state_size

    def forward(self, obs: Tensors, state: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor | None]:
        """Features of single steps, [B, ...], or of sequences, [B, L, ...], and the state after them.

        `bf16` covers the encoder and the dense layers. Memory and the result stay float32, because small
        differences between values and between log-probs are what the losses are made of.
        """
        step = obs["step"]
        rows = {key: obs[key].reshape(-1, *shape) for key, shape in self.shapes.items()}
        with in_bf16(step.device, bf16):
            parts = [encode(rows) for encode in (self.encoder, self.state_encoder) if encode]
            if self.indices:
                parts.append(is_agent(obs[AGENT].flatten(), self.indices).to(parts[0].dtype))
            features = self.layers(torch.cat(parts, -1) if len(parts) > 1 else parts[0]).float()
        if self.memory is not None:
            first = step.reshape(step.shape[0], -1) == 0
            features, state = self.memory(features.reshape(*first.shape, -1), state, first)
        return features.reshape(*step.shape, -1), state


class Torsos(nn.Module):
    """A torso for each agent of a team, which run as `per_agent` describes."""

    def __init__(self, torsos: list[Torso]) -> None:
        super().__init__()
        self.torsos = nn.ModuleList(torsos)
        self.width, self.memory_size = torsos[0].width, torsos[0].memory_size

    def forward(self, obs: Tensors, state: Tensor | None, bf16: bool = False) -> tuple[Tensor, Tensor | None]:
        features, states = zip(*(torso(obs, state, bf16) for torso in self.torsos), strict=True)
        agent = obs[AGENT]
        if self.memory_size:
            state = own(torch.stack(states, -2), agent.reshape(agent.shape[0], -1)[:, 0])
        return own(torch.stack(features, -2), agent), state


def dense_layer(inputs: int, width: int, config: ModelConfig) -> list[nn.Module]:
    if config.layer_norm and width < 3:
        raise BadInput(f"Layer norm would erase a layer of {width}. Widen model.hidden, or set model.layer_norm=false.")
    norm = [nn.LayerNorm(width, elementwise_affine=False)] if config.layer_norm else []
    return [nn.Linear(inputs, width), *norm, ACTIVATIONS[config.activation]()]


def torso_for(spec: Spec, config: ModelConfig, central: bool = False) -> Torso | Torsos:
    torsos = [Torso(spec if central else seen_by(spec, agent), config, central) for agent in range(config.copies(spec))]
    if len({torso.width for torso in torsos}) > 1:
        raise BadInput("Agents with unequal spaces need at least one layer in model.hidden.")
    return Torsos(torsos) if len(torsos) > 1 else torsos[0]


def _encoder_for(spec: Spec, config: ModelConfig) -> nn.Module:
    if config.encoder:
        return UserEncoder(spec, config.encoder, config.encoder_kwargs)
    if not spec.sets:
        return Encoder(spec.parts, spec.frames, config)
    parts = [part for part in spec.parts if not part.in_set]
    others = Encoder(parts, spec.frames, config) if parts else None
    return SetEncoder(spec, config, others, _output_width(others, spec) if others else 0)


def _output_width(encoder: nn.Module, spec: Spec) -> int:
    with torch.no_grad(), evaluating(encoder):
        features = encoder(to_device(random_observations(spec, 2), "cpu"))
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = f"shape {list(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
        raise BadInput(f"model.encoder must return [batch, features]. For a batch of 2 it returned {found}.")
    return features.shape[1]
