"""From what an environment returns to flat, checked arrays with a row for each lane."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.envs.spec import AGENT, MASK, Spec, categories

LARGEST = float(np.finfo(np.float32).max)  # a float64 beyond it is infinite in a network


class Misfit(Exception):
    """What came from `lane` must not be trained on."""

    def __init__(self, lane: int, problem: str) -> None:
        super().__init__(lane, problem)
        self.lane, self.problem = lane, problem


def blank(spec: Spec, count: int) -> Arrays:
    """Room for one frame from each of `count` lanes. A mask that is not given allows nothing."""
    observed = {part.key: np.empty((count, *part.shape), part.dtype) for part in spec.all_parts}
    if spec.team:
        for part in spec.all_parts:  # what an absent agent shows
            observed[part.key][:] = categories(part.space)[0].reshape(part.shape) if part.categorical else 0
        observed[AGENT] = np.arange(count) % spec.agents
    if spec.masked:
        observed[MASK] = np.zeros((count, sum(spec.choices)), bool)
    return observed


def write_observation(spec: Spec, observed: Arrays, lane: int, observation: Any, info: Mapping[str, Any]) -> None:
    for key, value in entries(spec, observation, info, lane):
        store(observed[key][lane, ...], value, key, lane)


def flatten_batch(spec: Spec, count: int, observations: Any, info: Mapping[str, Any]) -> Arrays:
    """From a batch as a Gymnasium vector environment gives it."""
    observed = blank(spec, count)
    for key, value in entries(spec, observations, info, 0):
        store(observed[key], value, key, 0)
    return observed


def entries(spec: Spec, observation: Any, info: Mapping[str, Any], lane: int) -> Iterator[tuple[str, Any]]:
    """The arrays of a nested observation by key, and its action mask if there is one."""
    for part in spec.observed_parts:
        try:
            value = part.pick(observation)
        except (KeyError, IndexError, TypeError):
            raise Misfit(lane, f"{part.key} is missing") from None
        yield part.key, value
    mask = (observation if spec.mask_in_observation else info).get(MASK)
    if mask is None:
        return
    if not spec.masked:
        raise Misfit(lane, f"info has an {MASK}, which reset() did not give")
    # Gymnasium masks a MultiDiscrete space with one array for each element.
    nested = isinstance(mask, tuple | list) and np.ndim(mask[0]) > 0
    yield MASK, np.concatenate(mask, axis=-1) if nested else mask


def scalar(reward: Any, lane: int) -> Any:
    return shaped(np.squeeze(np.asarray(reward)), (), "reward", lane)


def store(room: Array, value: Any, key: str, lane: int) -> None:
    value = np.asarray(shaped(value, room.shape, key, lane))
    if room.dtype.kind != "f" and value.dtype != room.dtype and key != MASK:
        with np.errstate(invalid="ignore"):
            if (value.astype(room.dtype) != value).any():
                raise Misfit(lane, f"{key} has values that its space's type, {room.dtype}, cannot hold")
    room[...] = value


def shaped(value: Any, shape: tuple[int, ...], name: str, lane: int) -> Any:
    """Assignment alone would broadcast a wrong shape silently."""
    if np.shape(value) != shape:
        stacked = name == MASK and np.ndim(value) > len(shape)
        advice = ". If a wrapper stacks frames, use env.frame_stack in its place" if stacked else ""
        raise Misfit(lane, f"{name} has shape {np.shape(value)} instead of {shape}{advice}")
    return value


def check_observed(spec: Spec, arrays: Arrays, final: Array) -> None:
    for key, array in arrays.items():
        if array.dtype.kind == "f":
            finite = np.abs(array) <= LARGEST if array.itemsize > 4 else np.isfinite(array)
            _require(finite, f"{key} is NaN or infinite")
    for part in spec.all_parts:
        if part.categorical:
            start, size = categories(part.space)
            index = arrays[part.key].reshape(len(final), -1) - start
            _require((index >= 0) & (index < size), f"{part.key} is outside {part.space}")
    if spec.masked:
        for mask in np.split(arrays[MASK], np.cumsum(spec.choices)[:-1], axis=1):
            mask[final & ~mask.any(axis=1)] = True  # an ended episode need not offer a move
            _require(np.asarray(mask.any(axis=1)), f"{MASK} is missing or allows no action")


def stack_frames(spec: Spec, observed: Arrays, step: Array, previous: Arrays) -> Arrays:
    """An episode's first frame stands in for those before it, as in `Table.gather`."""
    frames, stacked = spec.frames, observed | {"step": step}
    for part in spec.all_parts if frames > 1 else ():
        newest = observed[part.key][:, None]
        older = previous[part.key][:, 1:] if previous else newest.repeat(frames - 1, axis=1)
        stacked[part.key] = np.concatenate([older, newest], axis=1)
        stacked[part.key][step == 0] = newest[step == 0]
    return stacked


def _require(fine: Array, problem: str) -> None:
    if not fine.all():
        raise Misfit(int(np.argwhere(~fine)[0, 0]), problem)
