"""The spec of a trained policy with room for another number of rows in its sets, which changes no weight."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.envs.spaces.parts import Path
from stampede.envs.spaces.sets import MOST_ROWS, replaced, row_of
from stampede.envs.spec import MASK, Space, Spec
from stampede.errors import BadInput


def with_max_rows(spec: Spec, rows: int) -> Spec:
    """Every set gets that many rows, and each choice among them as many values more or fewer."""
    if not (spec.sets and 1 <= rows <= MOST_ROWS) or any(each.ordered for each in spec.sets):
        raise BadInput(f"max_rows is for a policy that observes sets in any order, and from 1 to {MOST_ROWS:,}.")
    sizes, actions, first = np.array(spec.choices), dict[Path, Space](), 0
    for each in spec.sets:
        sizes[list(each.choices)] += rows - each.rows
    for part in spec.action_tree.parts:
        space: Any = part.space
        own, first = sizes[first : first + part.size], first + part.size
        if isinstance(space, spaces.Discrete):
            actions[part.path] = spaces.Discrete(max(1, own[0]), start=space.start, dtype=space.dtype)
        elif isinstance(space, spaces.MultiDiscrete):
            actions[part.path] = spaces.MultiDiscrete(own.clip(1).reshape(part.shape), space.dtype, start=space.start)
    padded = {key for each in spec.sequences for key in each.keys}
    observed = {part.path: row_of(part, rows).space for part in spec.parts if part.in_set and part.key not in padded}
    if spec.mask_in_observation:
        observed[MASK,] = spaces.MultiBinary(int(sizes.sum()))
    return _resized(
        spec, replaced(spec.observations, observed), replaced(spec.actions, actions), [rows] * len(spec.sets)
    )


def with_rows_of(spec: Spec, other: Spec, max_rows: int | None) -> Spec:
    """Each set gets as many rows as the spaces of `other` have. If those differ in more than that, nothing changes."""
    if not spec.sets or len(other.choices) != len(spec.choices):
        return spec
    theirs, more = {part.key: part.shape for part in other.parts}, np.subtract(other.choices, spec.choices)
    rows = []
    for each in spec.sets:
        if spec.is_sequence(each):
            rows.append(max_rows or max(1, each.rows + int(min(more[list(each.choices)], default=0))))
        else:
            rows.append((theirs.get(each.arrays[0]) or (each.rows,))[0])
    for each, count in zip(spec.sets, rows, strict=True):
        more[list(each.choices)] -= count - each.rows
    resized = _resized(spec, other.observations, other.actions, rows)
    return spec if more.any() or _without_rows(resized) != _without_rows(spec) else resized


def with_rows_like(spec: Spec, other: Spec) -> Spec:
    """As `with_rows_of`, where `other` is a policy's too. It also has rows for sequences that no action counts."""
    spec = with_rows_of(spec, other, None)
    rows = {each.arrays: each.rows for each in other.sets if other.is_sequence(each)}
    counts = [each.rows if each.choices else rows.get(each.arrays, each.rows) for each in spec.sets]
    return _resized(spec, spec.observations, spec.actions, counts)


def _resized(spec: Spec, observations: Space, actions: Space, rows: list[int]) -> Spec:
    sets = tuple(dataclasses.replace(each, rows=count) for each, count in zip(spec.sets, rows, strict=True))
    return dataclasses.replace(spec, observations=observations, actions=actions, sets=sets)


def _without_rows(spec: Spec) -> tuple[Any, ...]:
    """The spaces, but for the number of each set's rows and of the values of each choice."""
    parts, tree = [row_of(part) if part.in_set and part.shape else part for part in spec.parts], spec.action_tree
    observed = [(part.key, part.shape, part.dtype, part.categorical and part.space) for part in parts]
    return observed, [part.key for part in tree.parts], [each.tolist() for each in (tree.starts, tree.low, tree.high)]
