"""Observations that fit a `Spec` but come from no environment, to size networks and to audit them."""

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.parts import bounds_of
from stampede.envs.spec import AGENT, MASK, Part, Spec


def random_observations(spec: Spec, count: int, rng: np.random.Generator | None = None) -> Arrays:
    """Observations for `count` lanes, laid out like `Envs.obs`."""
    rng = rng or np.random.default_rng(0)
    obs = {part.key: _random(part, (count, *spec.stacked_shape(part)), rng) for part in spec.all_parts}
    if spec.masked:
        masks = [rng.random((count, size)) for size in spec.choices]
        obs[MASK] = np.concatenate([mask >= mask.max(axis=1, keepdims=True) / 2 for mask in masks], axis=1)
    if spec.team:
        obs[AGENT] = rng.integers(0, spec.agents, count)
    return obs | {"step": rng.integers(0, 8, count, np.int32)}


def _random(part: Part, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    low, high = bounds_of(part.space)
    if part.dtype.kind != "f":
        if low.size and (low == low.flat[0]).all() and (high == high.flat[0]).all():  # far quicker, for pictures
            low, high = low.flat[0], high.flat[0]
        return rng.integers(low, high, shape, part.dtype, endpoint=True)
    # Up to 2 either way from the allowed value nearest to 0, so that wide bounds give no huge numbers.
    low, high = low.astype(float), high.astype(float)
    middle = np.clip(0, low, high)
    return rng.uniform(np.maximum(low, middle - 2), np.minimum(high, middle + 2), shape).astype(part.dtype)
