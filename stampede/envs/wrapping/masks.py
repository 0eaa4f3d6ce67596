"""Putting the mask from a method `action_masks()`, as sb3-contrib's MaskablePPO calls it, into the info."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from stampede.envs.spec import MASK, Spec
from stampede.envs.wrapping.layers import layers_of
from stampede.envs.wrapping.proxy import Proxy
from stampede.importing import signature_of


def has_masks_method(env: Any, spec: Spec) -> bool:
    """Whether it has one that is needed, and that MaskablePPO could call."""
    method = _method_of(env)
    if method is None or spec.masked or spec.team or not spec.choices:
        return False
    try:
        signature_of(method).bind()
    except TypeError:
        return False
    return True


def with_masks(env: Any) -> Any:
    method, shape = _method_of(env), (env.num_envs, -1) if hasattr(env, "single_action_space") else (-1,)
    assert method

    def masked(*result: Any) -> tuple[Any, ...]:
        mask = method()
        if isinstance(mask, list | tuple):  # of flags, or with an array for each element of the action
            mask = np.concatenate(mask) if np.ndim(mask[0]) else np.array(mask)
        return *result[:-1], {**result[-1], MASK: mask.reshape(shape)}

    def step(action: Any) -> Any:
        result = env.step(action)
        # MaskablePPO never asks for the mask of an episode that has ended, so the method need not have one.
        if len(shape) == 1 and (result[2] or result[3]):
            with contextlib.suppress(Exception):
                return masked(*result)
            return result
        return masked(*result)

    return Proxy(env, reset=lambda **kwargs: masked(*env.reset(**kwargs)), step=step)


def _method_of(env: Any) -> Callable[[], Any] | None:
    """The outermost `action_masks`, unless a wrapper above it has changed the action space."""
    layers = layers_of(env)
    for each in (*layers[::-1], layers[0].env if layers else env):
        if callable(method := getattr(each, "action_masks", None)):
            return method if each is env or each.action_space == env.action_space else None
    return None
