"""What a policy that learnt from a table keeps of it: the names of its columns, and of their categories."""

import contextlib
import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spaces.names import FLAGS, FLAGS_AND_DIGITS, by_name, find_column, index_of, name_key
from stampede.errors import BadInput, nearest

log = logging.getLogger(__name__)

_MOST_UNKNOWN = 5


@dataclass(frozen=True)
class Columns:
    """A row is an array in the order of `observations`, with each category's index in place of its name."""

    observations: list[str]
    actions: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)  # the names in each column of text
    choices: list[Any] = field(default_factory=list)  # each Discrete action's logged value, unless they are equal
    action_mask: list[str] = field(default_factory=list)  # a column that lists the allowed actions, or flags for each
    row_type: str | None = None  # the type of an exported policy's rows; None is that of the observation space
    # Unless the action is one Discrete or Box, each of its columns has an `element`, `choices` and an `action_mask`.
    parts: list[dict[str, Any]] = field(default_factory=list)

    def split(self, actions: spaces.Space[Any]) -> list[tuple["Columns", spaces.Space[Any]]]:
        """The action as Discrete or Box actions of their own, in the order of its elements."""
        if not self.parts:
            return [(self, actions)]
        named = sorted(zip(self.actions, self.parts, strict=True), key=lambda pair: pair[1]["element"])
        return [
            (Columns(self.observations, [name], choices=part["choices"], action_mask=part["action_mask"]), space)
            for (name, part), (_, space) in zip(named, ActionTree(actions).elements, strict=True)
        ]

    @property
    def part_choices(self) -> dict[str, list[Any]]:
        """`choices` for each column of an action with several, if it has any."""
        return {name: part["choices"] for name, part in zip(self.actions, self.parts, strict=False) if part["choices"]}

    def as_logged(self, action: Any) -> Any:
        """A nested action or a batch of them, with each choice as the table writes it."""
        if named := self.part_choices:
            return action | {name: np.array(choices, object)[action[name]] for name, choices in named.items()}
        return np.array(self.choices, object)[action] if self.choices else action

    @property
    def text_choices(self) -> list[str]:
        return [choice for choice in self.choices if isinstance(choice, str)]

    @property
    def space(self) -> spaces.Space[Any]:
        """Categories are a part of their own, so that they are one-hot and not standardised."""
        numbers = spaces.Box(-np.inf, np.inf, (len(self._places(text=False)),), np.float64)
        if not self.categories:
            return numbers
        sizes = [len(self.categories[self.observations[place]]) for place in self._places(text=True)]
        return spaces.Dict(
            {"categories": spaces.MultiDiscrete(sizes)} | ({"numbers": numbers} if numbers.shape[0] else {})
        )

    def action_names(self, actions: spaces.Space[Any]) -> list[Any]:
        """What each of the Discrete `actions` stands for. Other spaces have no names."""
        if self.choices or not isinstance(actions, spaces.Discrete):
            return self.choices
        return list(range(actions.start, actions.start + actions.n))

    def nest(self, rows: Any) -> Any:
        """Rows, [..., columns], as an observation of `space`."""
        if not self.categories:
            return rows
        places = {"categories": self._places(text=True), "numbers": self._places(text=False)}
        return {name: rows[..., own] for name, own in places.items() if own}

    def encode(self, given: Any) -> Array:
        """The numbers of a row or a batch of rows, which is given by column name or in the columns' order."""
        if _lists_named_rows(given := by_name(given)):
            return np.stack([self.encode(row) for row in given])
        if named := isinstance(given, dict):
            columns = [np.asarray(_cells(given, name), object) for name in self.observations]
        else:
            rows = np.atleast_1d(np.asarray(given, object))
            if rows.shape[-1] != len(self.observations):
                raise BadInput(f"A row has the columns {', '.join(self.observations)}, but this has {rows.shape[-1]}.")
            columns = [rows[..., place] for place in range(rows.shape[-1])]
        if len({column.shape for column in columns}) > 1:
            raise BadInput("The columns must be single values, or lists of one length.")
        return np.stack([self._numbers(*each, named) for each in zip(self.observations, columns, strict=True)], -1)

    def mask(self, given: Any, actions: spaces.Space[Any]) -> Array:
        """[..., action] from the `action_mask` columns of a row or a batch of rows, given by column name."""
        if _lists_named_rows(given := by_name(given)):
            return np.stack([self.mask(row, actions) for row in given])
        if not isinstance(given, dict):
            raise BadInput(
                f"Give a row by names with {', '.join(self.action_mask)}, or the mask in info['action_mask']."
            )
        if self.parts:
            own = [(each, space) for each, space in self.split(actions) if isinstance(space, spaces.Discrete)]
            masks = [each.mask(given, space) if each.action_mask else np.ones(space.n, bool) for each, space in own]
            rows = max(mask.shape[:-1] for mask in masks)
            return np.concatenate([np.broadcast_to(mask, (*rows, mask.shape[-1])) for mask in masks], -1)
        names, cells = self.action_names(actions), [_cells(given, name) for name in self.action_mask]
        if len(cells) > 1:
            columns = zip(self.action_mask, cells, strict=True)
            return np.stack([_as_numbers(name, np.asarray(column, object)) != 0 for name, column in columns], -1)
        if np.ndim(_cells(given, self.observations[0])):
            return np.stack([allowed_actions(cell, names) for cell in cells[0]])
        return allowed_actions(cells[0], names)

    def _places(self, text: bool) -> list[int]:
        return [place for place, name in enumerate(self.observations) if (name in self.categories) == text]

    def _numbers(self, name: str, cells: Array, named: bool) -> Array:
        """In an array, a number stands for the category with that index, unless the categories are numbers."""
        if not (names := self.categories.get(name)):
            return _as_numbers(name, cells)
        find = index_of(tuple(names))
        takes_indices = not (named or all(re.fullmatch(r"-?[\d.]+", each) for each in names))

        def number(value: Any) -> float:
            index = find(value)
            if takes_indices and not isinstance(value, str) and value in range(len(names)):
                if index not in (None, value):
                    raise BadInput(
                        f"{name} is {value!r}, which is one category's name and another's index. Give it as text."
                    )
                return value
            if index is None:
                hint = nearest(str(value).strip(), names)
                raise BadInput(f"{name} is {value!r}, but the logs had only {', '.join(names):.300}.{hint}")
            return index

        return np.vectorize(number, otypes=[float])(cells)


def allowed_actions(cell: Any, names: Sequence[Any]) -> Array:
    """The mask for a list of actions, or for a flag for each. As text, `buy|sell`, `[0, 50]` and `1 0 1` will do."""
    find = index_of(tuple(names))
    if isinstance(cell, str) or not np.iterable(cell):
        text = str(cell).strip("[](){} ")
        items = [text] if find(text) is not None else _items_in(text)
        if find(text) is None and len(text) == len(names) > 2 and set(text) <= set("01"):
            items = list(text)
    else:
        items = list(map(str, cell))
    items = [name_key(item.strip(" '\"")) for item in items]
    flags = [FLAGS_AND_DIGITS.get(item.removesuffix(".")) for item in items]
    listed = [index for item in items if (index := find(item)) is not None]
    if len(items) == len(names) and None not in flags and sorted(listed) != list(range(len(names))):
        if len(names) == 2 and len(listed) == 2:
            raise BadInput(f"{cell!r} may be two flags or a list of actions. Give each action a column of flags.")
        return np.array(flags, bool)
    if len(listed) < len(items):
        _warn_of_misspellings({item for item in items if find(item) is None}, tuple(names))
    return np.isin(np.arange(len(names)), listed)


def _items_in(text: str) -> list[str]:
    """A list that Python or numpy has printed may have spaces within its quotes, and its items' types around them."""
    text = re.sub(r"\bnp\.(?:\w+\(([^()]*)\)?|(True|False)_)", r"\1\2", text)
    if re.search("[|;,]", text):
        return re.split("[|;,]", text)
    return re.findall(r"""'[^']*'|"[^"]*"|\S+""", text)


def _warn_of_misspellings(unknown: set[str], names: tuple[Any, ...]) -> None:
    """A mask may list any number of actions that were never logged, so it looks at only the first few of those."""
    seen = _unknown_beside(names)
    for item in sorted(unknown - seen)[: _MOST_UNKNOWN - len(seen)]:
        seen.add(item)
        if similar := nearest(item, (name for name in names if isinstance(name, str))):
            log.warning(f"An action mask lists {item!r:.60}, which the policy does not know or choose.{similar}")


@functools.lru_cache(64)
def _unknown_beside(names: tuple[Any, ...]) -> set[str]:
    return set()


def _lists_named_rows(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(by_name(given[0]), dict)


def _cells(row: dict[Any, Any], name: str) -> Any:
    return row[name if name in row else find_column(name, list(row), "The row")]


def _as_numbers(name: str, cells: Array) -> Array:
    """Only a column with flags in words, or with a mistake, is read cell by cell."""
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(numbers := cells.astype(float)).all():
            return numbers
    return np.vectorize(_as_number, otypes=[float])(name, cells)


def _as_number(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(number := float(FLAGS.get(str(value).strip().lower(), value))):
            return number
    raise BadInput(f"{name} must be a number, not {value!r}.")
