"""From a table's columns to steps, and to the spaces that they imply."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.datasets.action_space import barely_exceeds, float_type, given_actions, trained_actions
from stampede.datasets.checks import Column
from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.reader import PIECE_BYTES, DatasetReader, Steps
from stampede.datasets.tables.actions import Actions, listed, mask_columns
from stampede.datasets.tables.cells import Cells
from stampede.datasets.tables.episodes import Episodes
from stampede.datasets.tables.table import Table
from stampede.envs.actions import ActionTree
from stampede.envs.columns import Columns, allowed_actions, plain
from stampede.envs.spec import MASK, OBSERVATION, Spec
from stampede.errors import BadInput, nearest

MOST_COLUMNS = 1000
_SAMPLED_ROWS = 10_000

Decode = Callable[[Any], Array]
"""Turns a column of an Arrow batch into values."""


class TableReader(DatasetReader):
    def __init__(self, config: DatasetConfig, trained: Spec | None, stack: contextlib.ExitStack) -> None:
        self._origin, self._config, names = str(config.path), config, config.columns
        self._description: list[str] = []
        self._trained = trained if trained and trained.columns else None
        wanted, known = _wanted(names, self._origin), trained and trained.columns
        if known:
            _check_same_columns(names, known)
        categories = _categories_of(names, known) if known else {}
        as_text = {*names.episode, *names.categories, *categories, *filter(None, [names.time])}
        as_text |= set(names.action_mask if len(names.action_mask) == 1 else ())
        as_text |= set(names.action if names.action_mask or (known and known.choices) else ())
        choice = names.action[0] if len(names.action) == 1 else None
        self._table = table = Table(self._origin, wanted, as_text, choice, config.interprets_keys, stack)
        self._cells = cells = functools.cache(functools.partial(Cells, table, strict=config.refuses_doubts))
        for name in wanted:
            if [name] != names.action_mask and any(sign in table.type_of(name) for sign in ("[", "STRUCT", "MAP")):
                raise BadInput(
                    f"{self._origin}: {name} holds {table.type_of(name)} values. Give each number a column of its own."
                )
        self.total_steps, self._episodes = table.rows, Episodes(table, cells, config)
        self._actions = Actions(list(map(cells, names.action)), names, known.text_choices if known else None)
        self._columns = known or self._columns_in_table()
        self._logged_bounds = self._trained is not None  # whether the actions' bounds may have been taken from logs

    def spec(self, frames: int) -> Spec:
        given = given_actions(self._config, (len(self._actions.cells),))
        if trained := self._trained:
            actions = trained_actions(trained.actions, given)
            return Spec(trained.observations, actions, self._masked, frames, columns=trained.columns)
        actions, choices = self._actions.space(given)
        self._logged_bounds = actions is not given
        columns = dataclasses.replace(self._columns, choices=choices)
        return Spec(columns.space, actions, self._masked, frames, columns=self._with_mask(columns, actions))

    def named(self, spec: Spec) -> Spec:
        columns, shapes = self._columns, [part.shape for part in spec.parts if not part.path]
        if text := [*columns.categories, *(columns.actions if columns.choices else ())]:
            raise BadInput(
                f"{self._origin}: {text[0]} holds text, and nothing says which of the environment's numbers each name "
                "stands for. Write those numbers into the table, or set env.id=null and env.factory=null."
            )
        if [(len(shape) <= 1, math.prod(shape)) for shape in shapes] != [(True, len(columns.observations))]:
            raise BadInput(
                f"dataset.columns.observations lists {len(columns.observations)} columns, but the environment is "
                f"{spec}. It must observe one flat array with a number for each column."
            )
        if not self._trained:
            columns = dataclasses.replace(columns, row_type=None)
        return dataclasses.replace(spec, columns=self._with_mask(columns, spec.actions))

    def steps(self, spec: Spec) -> Iterator[Steps]:
        """A thread prepares each piece while the caller works on the one before."""
        with contextlib.closing(self._steps(spec)) as pieces, ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(next, pieces, None)
            while steps := ahead.result():
                ahead = thread.submit(next, pieces, None)
                yield steps

    def _steps(self, spec: Spec) -> Generator[Steps]:
        columns, space, names = spec.columns, spec.actions, self._config.columns
        assert columns
        if spec.masked != self._masked:
            raise BadInput(f"Set dataset.columns.action_mask if and only if the policy has an action mask: {spec}.")
        choices, categories = columns.action_names(space), _categories_of(names, columns)
        groups = {
            OBSERVATION: [self._values(name, categories.get(name)) for name in names.observations],
            "action": [self._values(name, columns.text_choices) for name in names.action],
            MASK: self._masks(choices),
        }
        selected = {f"{key}{place}": sql for key, group in groups.items() for place, (sql, _) in enumerate(group)}
        clip, counts = self._clips(space), np.zeros(len(choices), int)
        for rows, batch in self._episodes.pieces(selected, max(1, PIECE_BYTES // (8 * len(selected) + 32))):
            values = {
                key: np.column_stack([decode(batch[f"{key}{place}"]) for place, (_, decode) in enumerate(group)])
                for key, group in groups.items()
                if group
            }
            observed = self._parts(spec, self._column(names.observations, values[OBSERVATION], rows))
            action = _encoded(self._column(names.action, values["action"], rows), columns, spec.action_tree, clip)
            if spec.masked:
                observed[MASK] = values[MASK]
                for row in rows["id"][~values[MASK][np.arange(len(action)), action]][:1]:
                    self._actions.cells[0].refuse(row, f"is not allowed by that row's {', '.join(names.action_mask)}")
            if choices:
                counts += np.bincount(action, minlength=len(choices))
            last, terminated = rows["last"], rows["terminated"]
            # A table has no row for what followed an episode's last decision.
            yield Steps(observed, observed, action, rows["reward"], terminated, last, last, last & ~terminated, False)
        self._description = [
            self._episodes.describe(),
            *(f"  {name} has {len(own):,} categories: {listed(own)}." for name, own in columns.categories.items()),
            *self._actions.describe(space, choices, counts, clip),
        ]

    def describe(self) -> list[str]:
        return self._description

    @property
    def _masked(self) -> bool:
        return bool(self._config.columns.action_mask)

    def _with_mask(self, columns: Columns, space: spaces.Space[Any]) -> Columns:
        if self._masked and not isinstance(space, spaces.Discrete):
            raise BadInput(f"dataset.columns.action_mask needs an action that is one choice, not {space}.")
        own = mask_columns(self._config.columns.action_mask, columns.action_names(space))
        return dataclasses.replace(columns, action_mask=own)

    def _columns_in_table(self) -> Columns:
        names, categories, numbers = self._config.columns, {}, []
        for cells in map(self._cells, names.observations):
            if cells.name in names.categories or cells.holds_names():
                categories[cells.name] = cells.names()
            else:
                numbers.append(cells.numbers)
        sample = self._table.sample(numbers or ["0"], _SAMPLED_ROWS)
        low, high = np.array([np.quantile(np.unique(column), [0.25, 0.75]) for column in sample.T]).T
        row_type = float_type(high - low, high).__name__
        return Columns(names.observations, names.action, categories, self._actions.names, row_type=row_type)

    def _values(self, name: str, categories: list[str] | None) -> tuple[str, Decode]:
        cells = self._cells(name)
        return (cells.column, _looked_up(cells.indices(categories))) if categories else (cells.numbers, np.asarray)

    def _masks(self, choices: list[Any]) -> list[tuple[str, Decode]]:
        names = mask_columns(self._config.columns.action_mask, choices)
        if len(names) != 1:
            return [(self._cells(name).flags(), np.asarray) for name in names]
        cells, masks = self._cells(names[0]), {}
        for (text,) in self._table.query(f"SELECT text FROM {cells.spellings}"):
            try:
                masks[text] = allowed_actions(text, choices)
            except BadInput as error:
                cells.require("text <> ?", str(error).removesuffix(".").removeprefix(f"{text!r} "), None, text)
        return [(cells.column, _looked_up(masks))]

    def _clips(self, space: spaces.Space[Any]) -> bool:
        """Whether actions beyond their bounds are clipped, and not refused."""
        if not (self._logged_bounds and isinstance(space, spaces.Box) and space.low.size == len(self._actions.cells)):
            return self._config.clip_actions
        return self._config.clip_actions or barely_exceeds(self._actions.sample.reshape(-1, *space.shape), space)

    def _parts(self, spec: Spec, observed: Column) -> Arrays:
        if not self._columns.categories:
            return {OBSERVATION: observed.observations(spec.parts[0])}
        nested = self._columns.nest(observed.values)
        return {part.key: part.pick(nested).astype(part.dtype) for part in spec.parts}

    def _column(self, names: list[str], values: Array, rows: Arrays) -> Column:
        return Column(self._origin, " and ".join(names), values, locate=lambda row: self._table.locate(rows["id"][row]))


def _encoded(logged: Column, columns: Columns, tree: ActionTree, clip: bool) -> Array:
    if not columns.choices or columns.text_choices:
        return logged.actions(tree, clip)
    choices, values = np.array(columns.choices, float), logged.values[:, 0]
    index = np.searchsorted((choices[:-1] + choices[1:]) / 2, values)
    # A stored policy's choices may have been rounded to float32, unless they are whole.
    same = np.abs(choices[index] - values) <= 1e-6 * np.abs(values) * (values % 1 != 0)
    logged.require(same, f"is not among the policy's actions, {columns.choices!s:.300}")
    return index


def _looked_up(meanings: dict[str, Any]) -> Decode:
    texts, values = pa.array(meanings, pa.string()), np.array(list(meanings.values()))
    return lambda column: values[np.asarray(pc.index_in(column, texts))]


def _categories_of(names: ColumnsConfig, columns: Columns) -> dict[str, list[str]]:
    """Each column's categories, by its name in the settings, which may be spelt otherwise than in the policy."""
    pairs = zip(names.observations, columns.observations, strict=True)
    return {name: columns.categories[own] for name, own in pairs if own in columns.categories}


def _wanted(names: ColumnsConfig, origin: str) -> list[str]:
    if unset := [key for key in ("episode", "observations", "action", "reward") if not getattr(names, key)]:
        raise BadInput(f"{origin} is a table, so say which columns hold what. Set dataset.columns.{', '.join(unset)}.")
    learnt = [*names.observations, *names.action, str(names.reward)]
    if (count := len({*learnt, *names.action_mask})) > MOST_COLUMNS:
        raise BadInput(f"dataset.columns names {count:,} columns, but may name at most {MOST_COLUMNS:,}.")
    if twice := [name for name in learnt if learnt.count(name) > 1]:
        raise BadInput(
            f"dataset.columns names {twice[0]} twice among the observations, the action and the reward. An "
            "observation must be known before the decision."
        )
    named = [*names.observations, *names.action, *names.episode]
    if others := [name for name in names.categories if name not in named]:
        raise BadInput(
            f"dataset.columns.categories names {others[0]}, which is no observation or action."
            + nearest(others[0], named)
        )
    ends = filter(None, [names.time, names.terminal, names.timeout])
    return list(dict.fromkeys([*learnt, *names.episode, *ends, *names.action_mask]))


def _check_same_columns(names: ColumnsConfig, known: Columns) -> None:
    for key, given, own in (
        ("observations", names.observations, known.observations),
        ("action", names.action, known.actions),
    ):
        if list(map(plain, given)) != list(map(plain, own)):
            raise BadInput(
                f"dataset.columns.{key} must be those of the trained policy, in its order: {', '.join(own)}."
            )
