"""How many of an environment's steps pass in a second of its own time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from stampede.envs.wrapping.layers import layers_of
from stampede.envs.wrapping.proxy import Proxy

_UNDECLARED = 30
_ATARI_FRAMES, _ATARI_FRAMESKIP = 60, 4  # ALE declares 30 frames a second, whatever it skips


@contextlib.contextmanager
def measuring_frame_rate(env: Any) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the rate once `env` has taken one step.

    A wrapper that skips frames steps the inner environment several times, so those steps are counted, unless the
    wrapper declares a rate of its own.
    """
    inner: Any = getattr(env, "unwrapped", env)
    rate, steps = _render_fps(env), 0
    counts = isinstance(env, gym.Wrapper) and rate == _render_fps(inner)
    if hasattr(inner, "ale") and rate == _render_fps(inner):
        settings = inner.spec.kwargs if inner.spec else {}
        rate = _ATARI_FRAMES / float(np.mean(settings.get("frameskip", _ATARI_FRAMESKIP)))
    if not (rate and counts):
        yield lambda: rate or _UNDECLARED
        return

    def counted(action: Any) -> Any:
        nonlocal steps
        steps += 1
        return beneath.step(action)

    innermost = layers_of(env)[0]
    beneath, innermost.env = innermost.env, Proxy(innermost.env, step=counted)
    try:
        yield lambda: rate / max(1, steps)
    finally:
        innermost.env = beneath


def _render_fps(env: Any) -> float | None:
    return (getattr(env, "metadata", None) or {}).get("render_fps")
