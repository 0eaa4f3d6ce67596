"""The tasks of DeepMind Control, which shimmy makes Gymnasium environments of."""

import contextlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from stampede.errors import BadInput, nearest

_NAME = re.compile(r"(?:shimmy:)?(dm_control/)?([a-z_]+(?:CMU)?-[a-z_]{2}[a-z_0-9]*)(?:-v0)?")
_PICTURE = {"height": 84, "width": 84}
_REPEAT_WITH_PIXELS = 2  # as in published scores


def task_in(env_id: str) -> str | None:
    """The task that `env_id` names, as `cheetah-run` or `dm_control/cheetah-run-v0` do. None for any other id."""
    if not (match := _NAME.fullmatch(env_id)):
        return None
    prefix, task = match.groups()
    is_other = env_id != task or any(re.fullmatch(rf"{task}(-v\d+)?", known) for known in gym.registry)
    return task if prefix or not is_other else None


def look_up(env_id: str, pixels: bool) -> EnvSpec | None:
    if not (task := task_in(env_id)):
        return None
    if not all(map(importlib.util.find_spec, ("shimmy", "dm_control"))):
        raise BadInput(
            f"env.id: there is no environment {env_id}. If it is a task of DeepMind Control, it needs the dm-control "
            "extra: pip install 'stampede-rl[dm-control]'"
        )
    if task not in (tasks := _tasks(pixels)):
        raise BadInput(f"env.id: there is no environment {env_id}.{nearest(task, tasks)}")
    return EnvSpec(f"dm_control/{task}-v0", f"{__name__}:make", kwargs={"task": task, "pixels": pixels})


def make(task: str, pixels: bool, action_repeat: int | None = None, **kwargs: Any) -> gym.Env[Any, Any]:
    """`kwargs` are shimmy's."""
    repeat = _repeat(pixels, action_repeat)
    if pixels:
        camera = {"camera_id": 2 if task.startswith("quadruped") else 0}
        kwargs |= {"render_mode": "rgb_array", "render_kwargs": _PICTURE | camera | kwargs.get("render_kwargs", {})}
    registered = _tasks(pixels)[task]
    shared = sys.modules["shimmy"].DmControlCompatibilityV0.metadata
    before, env = dict(shared), gym.make(registered, **kwargs).unwrapped
    env.metadata = dict(shared)  # shimmy writes one task's frame rate into its class
    shared.update(before)
    if task.startswith("lqr"):  # its forces have no bounds, which MuJoCo writes as 1e10
        env.action_space = gym.spaces.Box(-np.inf, np.inf, env.action_space.shape, np.float64)
    env = gym.wrappers.RepeatAction(env, repeat) if repeat > 1 else env
    with _needing_opengl(pixels):
        return gym.wrappers.AddRenderObservation(env) if pixels else env


def describe(pixels: bool, kwargs: dict[str, Any]) -> list[str]:
    repeat = _repeat(pixels, kwargs.get("action_repeat"))
    return [f"Each action is repeated, so each step of this run is {repeat} steps of the simulator."] * (repeat > 1)


def _repeat(pixels: bool, given: Any) -> int:
    if given is None:
        return _REPEAT_WITH_PIXELS if pixels else 1
    if type(given) is not int or given < 1:
        raise BadInput(f"env.kwargs.action_repeat must be a whole number of at least 1, not {given!r}.")
    return given


def _tasks(pixels: bool) -> dict[str, EnvSpec]:
    if pixels and sys.platform == "linux" and not {"DISPLAY", "MUJOCO_GL"} & set(os.environ):
        os.environ.update(MUJOCO_GL="egl", PYOPENGL_PLATFORM="egl")  # which are read at the first import
    with warnings.catch_warnings(action="ignore"), _needing_opengl(pixels):  # GLFW warns of a missing display
        importlib.import_module("shimmy")  # registers the tasks
    return {spec.name: spec for spec in gym.registry.values() if spec.namespace == "dm_control"}


@contextlib.contextmanager
def _needing_opengl(pixels: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library between here and the driver raises its own kind
        if not pixels:
            raise
        raise BadInput(
            f"env.pixels needs OpenGL, but MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')}: "
            f"{error}. Install EGL and set that variable to egl, or install OSMesa and set it to osmesa."
        ) from error
