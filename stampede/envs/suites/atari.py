"""Atari games with the usual preprocessing: from ALE's vector class if possible, and otherwise one at a time."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from stampede.errors import BadInput

Env = gym.Env[Any, Any]
NativeEnvs = gym.vector.VectorEnv[Any, Any, Any]

# With one of these, the user has taken the preprocessing in hand.
_PREPROCESSORS = (
    wrappers.AtariPreprocessing,
    wrappers.GrayscaleObservation,
    wrappers.MaxAndSkipObservation,
    wrappers.ResizeObservation,
)
# With these keywords of ALE, returns would not be game scores. The settings do the same for learning alone.
SETTINGS_FOR_KEYWORDS = {
    "episodic_life": "terminal_on_life_loss",
    "life_loss_info": "terminal_on_life_loss",
    "reward_clipping": "clip_reward",
}


def is_atari(registered: EnvSpec) -> bool:
    return str(registered.entry_point).startswith("ale_py")


def is_preprocessed_by_user(kwargs: Mapping[str, Any], wrap: Sequence[functools.partial[Env]]) -> bool:
    return "obs_type" in kwargs or any(each.func in _PREPROCESSORS for each in wrap)


def make_vector(registered: EnvSpec, **kwargs: Any) -> NativeEnvs:
    """With whole rewards, so that they sum to the score, and single frames."""
    kwargs = {"reward_clipping": False, "stack_num": 1, "num_threads": 1} | kwargs
    envs = gym.make_vec(registered, **kwargs)
    stack, *frame = envs.single_observation_space.shape or ()
    if stack > 1:
        return envs
    space = gym.spaces.Box(0, 255, frame, np.uint8)
    return wrappers.vector.TransformObservation(envs, lambda stacked: stacked[:, 0], single_observation_space=space)


def make_single(
    registered: EnvSpec,
    *,
    frameskip: int = 4,
    noop_max: int = 30,
    img_height: int = 84,
    img_width: int = 84,
    grayscale: bool = True,
    use_fire_reset: bool = True,
    num_threads: int = 1,
    max_episode_steps: int | None = None,
    **kwargs: Any,
) -> Env:
    """Takes the vector class's keywords for preprocessing, and has its defaults."""
    if kwargs.get("continuous"):
        raise BadInput("Continuous Atari actions are preprocessed only by ALE's vector class, which takes no wrappers.")
    env = gym.make(registered, frameskip=1, **kwargs)
    env = wrappers.AtariPreprocessing(env, noop_max, frameskip, (img_width, img_height), grayscale_obs=grayscale)
    if use_fire_reset and env.get_wrapper_attr("get_action_meanings")()[1] == "FIRE":
        env = _FireOnReset(env)
    return wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env


def game_keywords(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `make_single` passes on to the game."""
    return {name: value for name, value in kwargs.items() if name not in inspect.signature(make_single).parameters}


def describe(registered: EnvSpec, kwargs: Mapping[str, Any], preprocessed: bool) -> Iterator[str]:
    settings = registered.kwargs | dict(kwargs)
    sticky = f"sticky actions {settings.get('repeat_action_probability', 0):g}"
    if not preprocessed:
        yield f"Atari: Stampede adds no preprocessing, so the policy sees what ALE and your wrappers give; {sticky}."
        return
    size = f"{settings.get('img_height', 84)}x{settings.get('img_width', 84)}"
    colour = "grey" if settings.get("grayscale", True) else "colour"
    yield f"Atari: {size} {colour} frames, {kwargs.get('frameskip', 4)} emulator frames a step, {sticky}."


class _FireOnReset(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**kwargs)
        observation, _, _, _, info = self.env.step(1)
        return observation, info
