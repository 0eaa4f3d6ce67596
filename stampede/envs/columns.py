"""What a policy that learnt from a table keeps of it: the names of its columns, and of their categories."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces

from stampede.errors import BadInput, nearest
from stampede.tensors import Array

Rows = TypeVar("Rows", Array, torch.Tensor)
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}


@dataclass(frozen=True)
class Columns:
    """A row is an array in the order of `observations`, with each category's index in place of its name."""

    observations: list[str]
    actions: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)  # of each column of text
    choices: list[Any] = field(default_factory=list)  # what Discrete actions stand for, unless for themselves

    @property
    def text_choices(self) -> list[str]:
        return [choice for choice in self.choices if isinstance(choice, str)]

    @property
    def space(self) -> spaces.Space[Any]:
        """Categories are a part of their own, so that they are one-hot and not standardised."""
        numbers = spaces.Box(-np.inf, np.inf, (len(self._places(text=False)),))
        if not self.categories:
            return numbers
        sizes = [len(self.categories[self.observations[place]]) for place in self._places(text=True)]
        return spaces.Dict(
            {"categories": spaces.MultiDiscrete(sizes)} | ({"numbers": numbers} if numbers.shape[0] else {})
        )

    def nest(self, rows: Rows) -> Rows | dict[str, Rows]:
        """[..., columns], as `space` has them."""
        if not self.categories:
            return rows
        places = {"categories": self._places(text=True), "numbers": self._places(text=False)}
        return {name: rows[..., own] for name, own in places.items() if own}

    def encode(self, given: Any) -> Array:
        """A row or a batch of rows, by column name or in the columns' order. Other columns are left out."""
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

    def _places(self, text: bool) -> list[int]:
        return [place for place, name in enumerate(self.observations) if (name in self.categories) == text]

    def _number(self, name: str, value: Any, named: bool) -> float:
        """Only in an array does a number stand for the category with that index."""
        text = str(value).strip()
        if names := self.categories.get(name):
            if not (named or isinstance(value, str)) and value in range(len(names)):
                return value
            if text in names:
                return names.index(text)
            raise BadInput(f"{name} is {value!r}, but the logs had only {', '.join(names):.300}.{nearest(text, names)}")
        with contextlib.suppress(TypeError, ValueError):
            if np.isfinite(number := float(FLAGS.get(text.lower(), value))):
                return number
        raise BadInput(f"{name} must be a number, not {value!r}.")


def plain(name: Any) -> str:
    """A column's name without the differences that nobody means."""
    return re.sub(r"[\s_]+", "", str(name).casefold())


def find_column(name: str, header: list[Any], where: str) -> Any:
    """The entry of `header` that is `name` exactly, or else but for its letter case and spaces."""
    found = [key for key in header if key == name] or [key for key in header if plain(key) == plain(name)]
    if len(found) > 1:
        raise BadInput(f"{where} has {len(found)} columns that could be {name}: {', '.join(map(repr, found))}.")
    if not found:
        known = [str(key).strip() for key in header]
        hint = " A list is written as [a, b]." if "," in name else nearest(name, known)
        raise BadInput(f"{where} has no column {name}.{hint} Its columns are {', '.join(known):.500}.")
    return found[0]
