"""A table's action columns: whether they hold choices or amounts, and which choices each row allowed."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.datasets.action_space import SAMPLED_NUMBERS, count_outside, float_type, logged_box
from stampede.datasets.config import ColumnsConfig
from stampede.datasets.tables.cells import MOST_CATEGORIES, Cells
from stampede.envs.spaces.names import name_key
from stampede.envs.spec import Space
from stampede.errors import BadInput

_MOST_CHOICES = 32  # up to so many different numbers are choices, however they are spaced
_USES_OF_A_CHOICE = 10  # fractions are choices only if each occurs this often on average
_MOST_SHOWN = 32


class Actions:
    """A column of choices, or columns of amounts."""

    def __init__(self, cells: list[Cells], config: ColumnsConfig, known: list[str] | None, masked: bool) -> None:
        """`known` lists a trained policy's text actions. It is empty if they are numbers, and None if there is none."""
        self.cells, self._table = cells, cells[0].table
        self._are_codes = any(each.name in config.categories for each in cells)
        self._are_choices = self._are_codes or masked
        self.names = self._names() if known is None else known

    @cached_property
    def sample(self) -> Array:
        """The logged numbers of some rows, [row, column]."""
        return self._table.sample([each.numbers for each in self.cells], SAMPLED_NUMBERS // len(self.cells))

    def space(self, given: Space | None) -> tuple[Space, list[Any]]:
        """The action space, and the logged value of each choice. That list is empty if the space has those values."""
        if self.names:
            if given:
                raise BadInput(f"{self.cells[0].name} holds text, so dataset.action_count and the bounds do not apply.")
            return spaces.Discrete(len(self.names)), self.names
        if isinstance(given, spaces.Discrete):
            return given, []
        if given is None and len(self.cells) == 1 and (values := self._choices()):
            if all(isinstance(value, int) for value in values) and values[-1] - values[0] == len(values) - 1:
                return spaces.Discrete(len(values), start=values[0]), []
            return spaces.Discrete(len(values)), values
        box = given if isinstance(given, spaces.Box) else None
        return logged_box(self.sample, box, [each.name for each in self.cells]), []

    def describe(self, space: Space, names: list[Any], counts: Array, clipped: bool) -> Iterator[str]:
        """Lines for the user. `counts` says how often each of the choices with those `names` was logged."""
        if not isinstance(space, spaces.Box):
            shares = [f"{name} {count / counts.sum():.1%}" for name, count in zip(names, counts, strict=True) if count]
            yield f"  {self.cells[0].name} is one of {len(names)} actions, with these shares: {listed(shares)}."
            return
        outside = count_outside(self.sample.reshape(-1, *space.shape), space) / len(self.sample)
        for place, (cells, values) in enumerate(zip(self.cells, self.sample.T, strict=True)):
            numbers = [*np.quantile(values, [0, 0.25, 0.5, 0.75, 1]), space.low.flat[place], space.high.flat[place]]
            digits = 6 if float_type(np.ptp(values), values.max()) == np.float32 else 14
            low, *quartiles, high, least, most = (f"{number:.{digits}g}" for number in numbers)
            yield (
                f"  {cells.name} is an amount, logged from {low} to {high}, with the quartiles {', '.join(quartiles)}."
                + f" {outside[place]:.2%} of the rows are clipped to {least} to {most}."
                * bool(clipped and outside[place])
            )

    def _names(self) -> list[str]:
        first, *others = self.cells
        if others:
            return []
        if first.name in self._table.numbers or first.all(r"regexp_full_match(text, '-?(0|[1-9]\d{0,14})(\.0+)?')"):
            return []
        long_or_padded = r"regexp_full_match(text, '0\d+|\d{16,}')"
        is_code = first.any(long_or_padded) and first.all(r"regexp_full_match(text, '\d+(\.0+)?')")
        return first.names() if self._are_codes or is_code or first.holds_names() else []

    def _choices(self) -> list[Any]:
        """The column's numbers if they are choices: a few that recur, or unevenly spaced integers that recur."""
        (cells,) = self.cells
        if cells.name in self._table.numbers:
            return []
        values, counts = np.unique(self.sample, return_counts=True)
        whole = bool((values % 1 == 0).all())
        few = len(values) <= _MOST_CHOICES and (whole or counts.mean() >= _USES_OF_A_CHOICE)
        if not (self._are_choices or few or (whole and np.median(counts) >= 3 and _are_scattered(values))):
            return []
        cells.refuse_rounded_codes()
        # Sums such as 0.1 + 0.2 leave noise in the last digits.
        value = f"if({cells.numbers} % 1 = 0, {cells.numbers}, printf('%.14g', {cells.numbers})::DOUBLE)"
        source = f"(SELECT text AS {cells.column} FROM {cells.spellings})"
        found = self._table.query(
            f"SELECT {value}, list({cells.column}) FROM {source} GROUP BY 1 ORDER BY 1 LIMIT {MOST_CATEGORIES + 1}"
        )
        if len(found) > MOST_CATEGORIES:
            raise BadInput(
                f"{self._table.origin}: {cells.name} seems to hold codes, and a policy can choose among only "
                f"{MOST_CATEGORIES:,}. Group them. If they are amounts, set dataset.action_low and dataset.action_high."
            )
        for _, texts in found:
            short, *longer = sorted(texts, key=len)
            if re.fullmatch(r"\d+\.[1-9]", short) and f"{short}0" in longer:
                problem = (
                    f"may be the number {short} or another code. Write them alike, or list the column in "
                    "dataset.columns.categories"
                )
                cells.require("text <> ?", problem, None, f"{short}0")
        whole = all(value % 1 == 0 and abs(value) < 2**53 for value, _ in found)
        return [int(value) if whole else value for value, _ in found]


def mask_columns(columns: list[str], names: list[Any]) -> list[str]:
    """For each action, its column of flags: the one that is named after it, or else the one in its place."""
    if len(columns) <= 1:
        return columns

    named = [min((each for each in columns if words(name) in words(each)), key=len, default="") for name in names]
    if all(named) and len(set(named)) == len(named):
        return named
    if len(columns) != len(names):
        raise BadInput(
            f"dataset.columns.action_mask has {len(columns)} columns, but there are {len(names)} actions: "
            f"{listed(list(map(str, names)))}. Name a column of flags after each, or give one column that lists them."
        )
    return columns


def words(name: Any) -> str:
    """With a space around each word, so that `in` tells whether one name has all the words of another."""
    return f" {' '.join(re.findall(r'[0-9]+(?:[.][0-9]+)?|[^0-9_ .:-]+', name_key(str(name))))} "


def listed(items: list[str]) -> str:
    return ", ".join(items[:_MOST_SHOWN]) + ", ..." * (len(items) > _MOST_SHOWN)


def _are_scattered(values: Array) -> bool:
    """Whether sorted `values` are unevenly spaced. Amounts come in steps, so most of their gaps are equal."""
    _, repeats = np.unique(np.diff(values), return_counts=True)
    return bool(repeats.max() < len(values) / 4)
