"""Making one copy of the user's environment, in any process."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from stampede.envs.config import EnvConfig
from stampede.envs.single.copies import Copies, Copy, GymnasiumCopy
from stampede.envs.single.team import TeamCopy, is_team
from stampede.envs.single.turns import TurnCopy
from stampede.envs.spec import Spec
from stampede.envs.wrapping.adjustments import Adjustments
from stampede.envs.wrapping.layers import wrapped
from stampede.errors import BadInput


def make_raw(name: str, make: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """A copy that shares neither its arguments nor its spaces, with their random generators, with any other."""
    env = make(**copy.deepcopy(kwargs))
    for attribute in ("observation_space", "action_space") if isinstance(env, gym.Env) else ():
        if isinstance(space := getattr(type(env.unwrapped), attribute, None), gym.Space):
            vars(env.unwrapped).setdefault(attribute, copy.deepcopy(space))
    if not (isinstance(env, gym.Env) or is_team(env)):
        raise BadInput(
            f"{name} returned a {type(env).__name__}, not a gymnasium.Env or a PettingZoo environment "
            "with `possible_agents` and `observation_space(agent)`. For a batch, use env.vector_factory."
        )
    return env


def make_wrapped(raw: Callable[[], Any], wrappers: Sequence[functools.partial[Any]], adjustments: Adjustments) -> Any:
    return adjustments.apply(wrapped(raw(), wrappers))


def batch_of_one(make: Callable[[], Any], spec: Spec, config: EnvConfig) -> Copies:
    return Copies(kind_of_copy(spec), [make()], spec, config)


def kind_of_copy(spec: Spec) -> type[Copy]:
    return TurnCopy if spec.turns else TeamCopy if spec.team else GymnasiumCopy
