"""An encoder that the user wrote."""

from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from stampede.envs.dummy import random_observations
from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput
from stampede.importing import import_callable
from stampede.tensors import Tensors, to_device


class UserEncoder(nn.Module):
    """Built from the observation space, and called with observations nested like it."""

    def __init__(self, spec: Spec, path: str) -> None:
        super().__init__()
        self.layout = spec.nest({part.key: part.key for part in spec.parts})
        space = spec.observations
        if isinstance(space, spaces.Dict):
            space = spaces.Dict([entry for entry in space.spaces.items() if entry[0] != MASK])
        self.module = import_callable(path, "model.encoder")(
            batch_space(space, spec.frames) if spec.frames > 1 else space
        )

    def forward(self, obs: Tensors) -> Tensor:
        return self.module(_fill(self.layout, obs))


def check_user_encoder(spec: Spec, path: str) -> None:
    """Refuses an encoder that would not be the same in every process."""
    if path.startswith("__main__:"):
        raise BadInput(f"model.encoder: other processes cannot import {path}. Move it from your script to a module.")
    obs = to_device(random_observations(spec, 8), "cpu")
    one, other = UserEncoder(spec, path).eval(), UserEncoder(spec, path).eval()
    other.load_state_dict(one.state_dict())
    with torch.no_grad():
        with torch.random.fork_rng(devices=[]):
            expected = one(obs)
        if not torch.allclose(other(obs), expected, equal_nan=True):
            raise BadInput(
                f"model.encoder: two copies of {path} with the same state_dict give different features, so actors "
                "would not play what the learner trains. Keep random tensors in parameters or persistent buffers, "
                "and draw noise with torch."
            )


def _fill(layout: Any, obs: Tensors) -> Any:
    """`layout` with each key replaced by its tensor."""
    if isinstance(layout, dict):
        return {name: _fill(inner, obs) for name, inner in layout.items()}
    if isinstance(layout, tuple):
        return tuple(_fill(inner, obs) for inner in layout)
    return obs[layout] if obs[layout].dtype == torch.int64 else obs[layout].float()
