"""Looking an id up in Gymnasium's registry."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from stampede.envs.suites import atari
from stampede.envs.suites.atari import NativeEnvs
from stampede.errors import BadInput, nearest
from stampede.importing import import_module, signature_of


def look_up(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module and hasattr(import_module(module, "env.id"), name) and not any(name in known for known in gym.registry):
        raise BadInput(f"env.id: {name} is not a registered id. For a class or a function, use env.factory={env_id}.")
    if name not in gym.registry and importlib.util.find_spec("ale_py"):
        import_module("ale_py", "env.id")  # registers the Atari games
    if name in gym.registry:
        return gym.registry[name]
    if versions := [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]:
        return max(versions, key=lambda spec: spec.version or 0)
    if name.startswith("ALE/") and not importlib.util.find_spec("ale_py"):
        raise BadInput(f"{name} needs the atari extra: pip install 'stampede-rl[atari]'")
    raise BadInput(f"env.id: there is no environment {name}.{nearest(name, gym.registry)}")


def creator_of(entry_point: Any) -> Any:
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except gym.error.DependencyNotInstalled as error:
        raise missing_dependency(entry_point, error) from None
    except ModuleNotFoundError as error:
        if not entry_point.startswith("gymnasium."):
            raise
        raise missing_dependency(entry_point, error) from None


def missing_dependency(name: str, error: Exception) -> BadInput:
    if "mujoco" in f"{name} {error}".lower():
        return BadInput(f"{name} needs the mujoco extra: pip install 'stampede-rl[mujoco]'")
    return BadInput(f"{name} lacks a dependency: {error}")


def loses_steps(vector_class: Any) -> bool:
    """In this class of Gymnasium 1.4.0, each reset of one environment makes all the others lose a step."""
    names = [kind.__name__ for kind in getattr(vector_class, "__mro__", ())]
    return "FunctionalJaxVectorEnv" in names and gym.__version__ == "1.4.0"


def native_maker(registered: EnvSpec, kwargs: dict[str, Any]) -> functools.partial[NativeEnvs] | None:
    """Makes the registered vector class, unless there is none or it does not take `kwargs`."""
    if registered.vector_entry_point is None or registered.additional_wrappers:
        return None
    creator = creator_of(registered.vector_entry_point)
    if loses_steps(creator) or not set(kwargs) <= set(signature_of(creator).parameters):
        return None
    if atari.is_atari(registered):
        return functools.partial(atari.make_vector, registered, **kwargs)
    return functools.partial(gym.make_vec, registered, **kwargs)


def takes_render_mode(function: Callable[..., Any]) -> bool:
    parameters = signature_of(function).parameters.values()
    return any(parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
