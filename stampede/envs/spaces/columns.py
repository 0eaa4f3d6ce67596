"""What a policy that learnt from a table keeps of it: the names of its columns, and of their categories."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spaces.names import FLAGS, allowed_actions, find_column, index_of
from stampede.errors import BadInput, nearest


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
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            return np.stack([self.encode(row) for row in given])
        if named := hasattr(given, "keys"):  # as a pandas Series and a DataFrame have too
            keys = list(given.keys())
            columns = [np.asarray(given[find_column(name, keys, "The row")], object) for name in self.observations]
        else:
            rows = np.atleast_1d(np.asarray(given, object))
            if rows.shape[-1] != len(self.observations):
                raise BadInput(f"A row has the columns {', '.join(self.observations)}, but this has {rows.shape[-1]}.")
            columns = [rows[..., place] for place in range(rows.shape[-1])]
        if len({column.shape for column in columns}) > 1:
            raise BadInput("The columns must be single values, or lists of one length.")
        number = np.vectorize(self._number, otypes=[float])
        return np.stack(
            [number(name, column, named) for name, column in zip(self.observations, columns, strict=True)], -1
        )

    def mask(self, given: Any, actions: spaces.Space[Any]) -> Array:
        """[..., action] from the `action_mask` columns of a row or a batch of rows, given by column name."""
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            return np.stack([self.mask(row, actions) for row in given])
        if not hasattr(given, "keys"):
            raise BadInput(
                f"Give a row by names with {', '.join(self.action_mask)}, or the mask in info['action_mask']."
            )
        if self.parts:
            own = [(each, space) for each, space in self.split(actions) if isinstance(space, spaces.Discrete)]
            masks = [each.mask(given, space) if each.action_mask else np.ones(space.n, bool) for each, space in own]
            rows = max(mask.shape[:-1] for mask in masks)
            return np.concatenate([np.broadcast_to(mask, (*rows, mask.shape[-1])) for mask in masks], -1)
        keys, names = list(given.keys()), self.action_names(actions)
        cells = [given[find_column(name, keys, "The row")] for name in self.action_mask]
        if len(cells) > 1:
            flag = np.vectorize(_as_number, otypes=[bool])
            columns = zip(self.action_mask, cells, strict=True)
            return np.stack([flag(name, np.asarray(column, object)) for name, column in columns], -1)
        if np.ndim(given[find_column(self.observations[0], keys, "The row")]):
            return np.stack([allowed_actions(cell, names) for cell in cells[0]])
        return allowed_actions(cells[0], names)

    def _places(self, text: bool) -> list[int]:
        return [place for place, name in enumerate(self.observations) if (name in self.categories) == text]

    def _number(self, name: str, value: Any, named: bool) -> float:
        """In an array, a number stands for the category with that index, unless the categories are numbers."""
        if not (names := self.categories.get(name)):
            return _as_number(name, value)
        index = index_of(tuple(names))(value)
        by_index = not (named or isinstance(value, str)) and value in range(len(names))
        if by_index and not all(re.fullmatch(r"-?[\d.]+", each) for each in names):
            if index not in (None, value):
                raise BadInput(
                    f"{name} is {value!r}, which is one category's name and another's index. Give it as text."
                )
            return value
        if index is None:
            hint = nearest(str(value).strip(), names)
            raise BadInput(f"{name} is {value!r}, but the logs had only {', '.join(names):.300}.{hint}")
        return index


def _as_number(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(number := float(FLAGS.get(str(value).strip().lower(), value))):
            return number
    raise BadInput(f"{name} must be a number, not {value!r}.")
