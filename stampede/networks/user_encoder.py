"""An encoder that the user wrote."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from stampede.capture.cpu_graph import left_out_of_graph
from stampede.capture.graph import Speedups, draws_random_numbers
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.parts import nested_like
from stampede.envs.spec import Spec, without_mask
from stampede.errors import BadInput
from stampede.importing import check_arguments, import_callable, with_tuples
from stampede.networks.modes import evaluating
from stampede.tensors import Tensors, to_device


class UserEncoder(nn.Module):
    """The user's module, which is built from the observation space and gets observations that are nested like it."""

    def __init__(self, spec: Spec, path: str, kwargs: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.spec, space = spec, without_mask(spec.padded)
        self.layout = nested_like(space, {part.path: part.key for part in spec.parts}.get)
        make, kwargs = import_callable(path, "model.encoder"), copy.deepcopy(dict(kwargs or {}))
        check_arguments(make, path, space, **kwargs)
        self.module = make(batch_space(space, spec.frames) if spec.frames > 1 else space, **with_tuples(make, kwargs))
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):
                _keep_from_cudnn(layer)

    def forward(self, obs: Tensors) -> Tensor:
        return left_out_of_graph(self._encode, obs)

    def _encode(self, obs: Tensors) -> Tensor:
        return self.module(_fill(self.layout, obs))


def user_encoders(module: nn.Module) -> list[UserEncoder]:
    return [part for part in module.modules() if isinstance(part, UserEncoder)]


def can_be_compiled(policy: nn.Module, training: bool) -> bool:
    """False if the user's encoder has a recurrent layer, or draws random numbers in that mode."""
    encoder = next(iter(user_encoders(policy)), None)
    if encoder is None:
        return True
    trial, obs = copy.deepcopy(encoder).cpu(), to_device(random_observations(encoder.spec, 2), "cpu")
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        contextlib.nullcontext() if training else evaluating(trial),
    ):
        draws = draws_random_numbers(lambda: trial(obs))
    return not (draws or any(isinstance(layer, nn.RNNBase) for layer in trial.modules()))


def speedups_for(module: nn.Module, speedups: Speedups) -> Speedups:
    """On a CPU, a user's code need not keep to the rules of a graph, so a module that has any runs eagerly.

    Where nothing is trained, a user's encoder is only left out of the graph.
    """
    encoded = {part for encoder in user_encoders(module) for part in encoder.modules()}
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    others = (type(part).__module__ for part in module.modules() if part not in encoded)
    is_built_in = all(name.startswith(("stampede.", "torch.nn.")) for name in others)
    return speedups if is_built_in and not (encoded and is_trained) else speedups.without_cpu_graph()


def check_user_encoder(spec: Spec, path: str, kwargs: Mapping[str, Any] | None = None) -> None:
    """Refuses an encoder that would not be the same in every process."""
    obs = to_device(random_observations(spec, 8), "cpu")
    one, other = (UserEncoder(spec, path, kwargs).eval() for _ in range(2))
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


def _keep_from_cudnn(layer: Any) -> None:
    """Makes a recurrent layer run without cuDNN.

    cuDNN refuses gradients in evaluation mode, in which PPO learns, and would move the weights out of Adam's buffer.
    """
    layer.flatten_parameters = _do_nothing
    layer.register_forward_pre_hook(_turn_cudnn_off)
    layer.register_forward_hook(_turn_cudnn_back, always_call=True)


def _do_nothing() -> None: ...


def _turn_cudnn_off(layer: Any, _: Any) -> None:
    layer.cudnn_was_enabled = layer.weight_ih_l0.is_cuda and torch.backends.cudnn.enabled
    if layer.cudnn_was_enabled:
        torch.backends.cudnn.enabled = False


def _turn_cudnn_back(layer: Any, *_: Any) -> None:
    if layer.cudnn_was_enabled:
        torch.backends.cudnn.enabled = True


def _fill(layout: Any, obs: Tensors) -> Any:
    """`layout` with each key replaced by its tensor."""
    if isinstance(layout, dict):
        return {name: _fill(inner, obs) for name, inner in layout.items()}
    if isinstance(layout, tuple):
        return tuple(_fill(inner, obs) for inner in layout)
    return obs[layout] if obs[layout].dtype == torch.int64 else obs[layout].float()
