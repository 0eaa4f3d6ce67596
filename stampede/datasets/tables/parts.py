"""An action that has several columns and is no Box: which column holds which element, and which mask."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from stampede.datasets.action_space import given_actions
from stampede.datasets.config import DatasetConfig
from stampede.datasets.tables.actions import Actions, mask_columns, words
from stampede.datasets.tables.cells import Cells
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spaces.columns import Columns
from stampede.envs.spec import Space
from stampede.errors import BadInput


def has_parts(config: DatasetConfig, cells: Callable[[str], Cells]) -> bool:
    """Whether the table itself shows that its action's columns are not all amounts."""
    names = config.columns
    if len(names.action) == 1:
        return False
    return bool(names.action_mask) or any(
        name in names.categories or cells(name).holds_names(codes=False) for name in names.action
    )


def logged_dict(config: DatasetConfig, cells: Callable[[str], Cells]) -> tuple[Space, list[dict[str, Any]]]:
    """A Dict with an entry for each column, which is read as if it were the whole action; and `Columns.parts`."""
    names = config.columns
    if config.action_count:
        raise BadInput("dataset.action_count is for one column. List columns of codes in dataset.columns.categories.")
    masked = {_named_in(mask, names.action) for mask in names.action_mask}
    actions = {name: Actions([cells(name)], names, None, name in masked) for name in names.action}
    numbers = [name for name in names.action if not (actions[name].names or name in (*names.categories, *masked))]
    bounds: Any = given_actions(config, (len(numbers),))
    given = {name: _box(bounds, slice(place, place + 1)) for place, name in enumerate(numbers) if bounds}
    found = {name: own.space(given.get(name)) for name, own in actions.items()}
    space = spaces.Dict(
        [(name, _box(own, 0) if isinstance(own, spaces.Box) else own) for name, (own, _) in found.items()]
    )
    elements = [part.path[0] for part in ActionTree(space).parts]
    return space, [{"element": elements.index(name), "choices": choices} for name, (_, choices) in found.items()]


def parts_in(space: Space, columns: list[str]) -> list[dict[str, Any]]:
    """`Columns.parts` for an environment's `space`. Columns go to the entries of a Dict by name, and else by order."""
    tree = ActionTree(space)
    if len(columns) != len(owners := [part for part, _ in tree.elements]):
        raise BadInput(f"dataset.columns.action lists {len(columns)} columns, but {space} has {len(owners)} elements.")
    keys = {each: [name for name in owners[each].path if isinstance(name, str)] for each in tree.listed_elements}
    elements: dict[str, int] = {}
    for column in columns:
        matches = {each: sum(len(key) for key in own if words(key) in words(column)) for each, own in keys.items()}
        best = [each for each, length in matches.items() if 0 < length == max(matches.values())]
        free = [each for each in best if each not in elements.values()]
        if free and len({tuple(keys[each]) for each in best}) == 1:
            elements[column] = free[0]
    rest = [each for each in keys if each not in elements.values()]
    others = [column for column in columns if column not in elements]
    if len(entries := list(dict.fromkeys(".".join(keys[each]) for each in rest))) > 1:
        raise BadInput(
            f"dataset.columns.action: nothing says which of {', '.join(others)} hold {' and which '.join(entries)} "
            "of the environment's action. Put each entry's key into the names of its columns."
        )
    elements |= dict(zip(others, rest, strict=True))
    return [{"element": elements[column], "choices": []} for column in columns]


def with_masks(columns: Columns, space: Space, masks: list[str]) -> list[dict[str, Any]]:
    """`columns.parts`, each with those of the `masks` that are named after it, or with all if it is the only choice."""
    elements = ActionTree(space).elements
    parts = dict(zip(columns.actions, columns.parts, strict=True))
    choices = [name for name, part in parts.items() if isinstance(elements[part["element"]][1], spaces.Discrete)]
    owners = {mask: choices[0] if len(choices) == 1 else _named_in(mask, choices) for mask in masks}
    for mask in (mask for mask, owner in owners.items() if not owner):
        raise BadInput(
            f"dataset.columns.action_mask: {mask} must have the name of the choice that it is for in its own, as "
            f"allowed_gear has. The choices are {', '.join(choices) or 'none'}."
        )

    def own_masks(name: str, part: dict[str, Any]) -> list[str]:
        names = Columns([], [], choices=part["choices"]).action_names(elements[part["element"]][1])
        return mask_columns([mask for mask in masks if owners[mask] == name], names)

    return [part | {"action_mask": own_masks(name, part)} for name, part in parts.items()]


def _named_in(mask: str, columns: list[str]) -> str | None:
    return max((column for column in columns if words(column) in words(mask)), key=len, default=None)


def _box(box: Any, index: int | slice) -> spaces.Box:
    return spaces.Box(box.low[index, ...], box.high[index, ...], dtype=box.dtype)
