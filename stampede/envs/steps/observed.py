"""From what an environment returns to flat arrays with a row for each lane."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays, Batch, library_of, select
from stampede.envs.spec import MASK, Part, Spec, categories, is_observation


class Misfit(Exception):
    """What came from `lane` must not be trained on."""

    def __init__(self, lane: int, problem: str) -> None:
        super().__init__(lane, problem)
        self.lane, self.problem = lane, problem

    def moved(self, lanes: int) -> "Misfit":
        """This misfit with `lanes` added to its lane, for a copy that is not the first in its batch."""
        return Misfit(self.lane + lanes, self.problem)


def blank(spec: Spec, count: int) -> Arrays:
    """A frame for each of `count` lanes, as an absent agent shows it. Its mask allows nothing."""
    parts = spec.parts if spec.team and spec.team.critic == "observations" else spec.all_parts
    observed = {part.key: np.zeros((count, *part.shape), part.dtype) for part in parts}
    for part in parts:
        if part.categorical:
            observed[part.key][:] = categories(part.space)[0].reshape(part.shape)
    return observed | ({MASK: np.zeros((count, sum(spec.choices)), bool)} if spec.masked else {})


def write_observation(spec: Spec, observed: Arrays, lane: int, observation: Any, info: Mapping[str, Any]) -> None:
    for key, value in entries(spec, observation, info, lane):
        store(observed[key][lane, ...], value, key, lane)


def flatten_batch(spec: Spec, count: int, observations: Any, info: Mapping[str, Any]) -> Arrays:
    """The flat arrays of a batch of observations that is nested as a Gymnasium vector environment gives it."""
    observed = blank(spec, count)
    for key, value in entries(spec, observations, info, 0, batched=True):
        store(observed[key], value, key, 0)
    return observed


def batch_size(spec: Spec, observation: Any) -> int | None:
    """How many observations a batch has. None for a single observation, and for anything that is no batch."""
    padded = {key for each in spec.sequences for key in each.keys}
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
        if part := next((part for part in spec.parts if part.key not in padded), None):
            shape = np.shape(part.pick(observation))
            return shape[0] if shape and shape[0] and shape[1:] == part.shape else None
        return spec.sequences[0].batch_size(observation)
    return None


def entries(
    spec: Spec, observation: Any, info: Mapping[str, Any], lane: int, batched: bool = False
) -> Iterator[tuple[str, Any]]:
    """The arrays of a nested observation by key, and its action mask if there is one."""
    padded: Arrays = {}
    for sequence in spec.sequences:
        rows = _picked(sequence.part, observation, lane)
        try:
            padded |= sequence.pad_batch(rows) if batched else sequence.pad(rows)
        except ValueError as error:
            raise Misfit(lane, str(error)) from None
    for part in spec.observed_parts:
        yield part.key, padded[part.key] if part.key in padded else _picked(part, observation, lane)
    mask = (observation if spec.mask_in_observation else info).get(MASK)
    if mask is None:
        return
    if not spec.masked:
        raise Misfit(lane, f"info has an {MASK}, which reset() did not give")
    try:
        yield MASK, spec.action_tree.flat_mask(mask)
    except ValueError as error:
        raise Misfit(lane, str(error)) from None


def _picked(part: Part, observation: Any, lane: int) -> Any:
    try:
        return part.pick(observation)
    except (KeyError, IndexError, TypeError):
        raise Misfit(lane, f"{part.key} is missing") from None


def scalar(reward: Any, lane: int) -> Any:
    return reward if isinstance(reward, float | int) else shaped(np.squeeze(np.asarray(reward)), (), "reward", lane)


def store(room: Array, value: Any, key: str, lane: int) -> None:
    value = np.asarray(shaped(value, room.shape, key, lane))
    if room.dtype.kind != "f" and value.dtype != room.dtype and is_observation(key):
        with np.errstate(invalid="ignore"):
            if (value.astype(room.dtype) != value).any():
                raise Misfit(lane, f"{key} has values that its space's type, {room.dtype}, cannot hold")
    room[...] = value


def shaped(value: Any, shape: tuple[int, ...], name: str, lane: int) -> Any:
    """Refuses a value of another shape, which an assignment would silently broadcast."""
    try:
        found = np.shape(value)
    except ValueError:
        kind = type(value).__name__
        raise Misfit(lane, f"{name} is a {kind} of things with unequal shapes, not an array of shape {shape}") from None
    if found != shape:
        stacked = name == MASK and len(found) > len(shape)
        advice = ". If a wrapper stacks frames, use env.frame_stack in its place" if stacked else ""
        raise Misfit(lane, f"{name} has shape {found} instead of {shape}{advice}")
    return value


def stack_frames(spec: Spec, observed: Batch, step: Any, previous: Batch) -> Batch:
    """Adds `observed` to the stacks in `previous`. An episode's first frame stands in for those before it."""
    stacked, xp = observed | {"step": step}, library_of(step)
    for part in spec.all_parts if spec.frames > 1 else ():
        newest = observed[part.key][:, None]
        first = xp.broadcast_to(newest, (len(newest), spec.frames, *part.shape))
        older = (previous[part.key] if previous else first)[:, 1:]
        stacked[part.key] = select(step == 0, first, xp.concatenate([older, newest], 1))
    return stacked


def newest_frames(spec: Spec, obs: Batch) -> Batch:
    """`obs` as it is stored: of stacked frames, only the newest."""
    return obs | {part.key: obs[part.key][:, -1] for part in spec.all_parts if spec.frames > 1}
