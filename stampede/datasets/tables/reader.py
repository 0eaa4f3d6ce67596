"""From a table's columns to steps, and to the spaces that they imply."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.datasets.action_space import barely_exceeds, float_type, given_actions, trained_actions
from stampede.datasets.checks import Column, joined_actions
from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.reader import PIECE_BYTES, DatasetReader, Steps
from stampede.datasets.tables.actions import Actions, listed, mask_columns
from stampede.datasets.tables.cells import Cells
from stampede.datasets.tables.episodes import Episodes
from stampede.datasets.tables.parts import has_parts, logged_dict, parts_in, with_masks
from stampede.datasets.tables.table import Table
from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spaces.columns import Columns, allowed_actions
from stampede.envs.spaces.names import plain
from stampede.envs.spec import MASK, OBSERVATION, Spec
from stampede.errors import BadInput, nearest

MOST_COLUMNS = 1000
_SAMPLED_ROWS = 10_000

Decode = Callable[[Any], Array]
"""Turns a column of an Arrow batch into values."""


class _ActionPart(NamedTuple):
    """A Discrete or Box action, or one column of any other."""

    actions: Actions
    columns: Columns
    space: spaces.Space[Any]
    names: list[Any]  # of its choices
    counts: Array  # how often each has been read
    clip: bool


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
        may_list = names.action_mask if len(names.action_mask) == 1 or len(names.action) > 1 else []  # allowed actions
        has_choices = names.action_mask or (known and (known.choices or known.part_choices))
        as_text |= {*may_list, *(names.action if has_choices else ())}
        self._table = table = Table(self._origin, wanted, as_text, names.action, config.interprets_keys, stack)
        self._cells = cells = functools.cache(functools.partial(Cells, table, strict=config.refuses_doubts))
        for name in wanted:
            if name not in may_list and any(sign in table.type_of(name) for sign in ("[", "STRUCT", "MAP")):
                raise BadInput(
                    f"{self._origin}: {name} holds {table.type_of(name)} values. Give each number a column of its own."
                )
        self.total_steps, self._episodes = table.rows, Episodes(table, cells, config)
        self._actions = Actions(
            list(map(cells, names.action)), names, known.text_choices if known else None, self._masked
        )
        self._columns = known or self._columns_in_table()
        self._logged_bounds = self._trained is not None  # whether the actions' bounds may have been taken from logs

    def spec(self, frames: int) -> Spec:
        config, shape = self._config, (len(self._actions.cells),)
        if trained := self._trained:
            has_own = trained.columns and trained.columns.parts
            actions = trained.actions if has_own else trained_actions(trained.actions, given_actions(config, shape))
            return Spec(trained.observations, actions, self._masked, frames, columns=trained.columns)
        if has_parts(config, self._cells):
            actions, parts = logged_dict(config, self._cells)
            self._logged_bounds, columns = not config.action_low, dataclasses.replace(self._columns, parts=parts)
        else:
            actions, choices = self._actions.space(given := given_actions(config, shape))
            self._logged_bounds, columns = actions is not given, dataclasses.replace(self._columns, choices=choices)
        return Spec(columns.space, actions, self._masked, frames, columns=self._with_mask(columns, actions))

    def named(self, spec: Spec) -> Spec:
        columns, shapes = self._columns, [part.shape for part in spec.parts if not part.path]
        in_parts = [each.name for each in self._actions.cells if len(columns.actions) > 1 and each.holds_names(False)]
        if text := [*columns.categories, *(columns.actions if columns.choices else ()), *in_parts]:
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
        if not isinstance(spec.actions, spaces.Discrete | spaces.Box):
            columns = dataclasses.replace(columns, parts=parts_in(spec.actions, columns.actions))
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
        categories, parts = _categories_of(names, columns), self._action_parts(columns, space)
        groups = {OBSERVATION: [self._values(name, categories.get(name)) for name in names.observations]}
        for place, part in enumerate(parts):
            groups[f"action{place}_"] = [self._values(name, part.columns.text_choices) for name in part.columns.actions]
            groups[f"{MASK}{place}_"] = self._masks(part.columns.action_mask, part.names)
        selected = {f"{key}{place}": sql for key, group in groups.items() for place, (sql, _) in enumerate(group)}
        for rows, batch in self._episodes.pieces(selected, max(1, PIECE_BYTES // (8 * len(selected) + 32))):
            values = {
                key: np.column_stack([decode(batch[f"{key}{place}"]) for place, (_, decode) in enumerate(group)])
                for key, group in groups.items()
                if group
            }
            observed = self._parts(spec, self._column(names.observations, values[OBSERVATION], rows))
            read = [
                self._read(part, values[f"action{place}_"], values.get(f"{MASK}{place}_"), rows)
                for place, part in enumerate(parts)
            ]
            action = joined_actions(spec.action_tree, [own for own, _ in read])
            if spec.masked:
                observed[MASK] = np.concatenate([mask for _, mask in read], 1)
            last, terminated = rows["last"], rows["terminated"]
            # A table has no row for what followed an episode's last decision.
            ends = terminated, last, last, last & ~terminated
            yield Steps(observed, observed, action, rows["reward"], *ends, abandoned=False, labels=rows["labels"])
        self._description = [
            self._episodes.describe(),
            *(f"  {name} has {len(own):,} categories: {listed(own)}." for name, own in columns.categories.items()),
            *(line for part in parts for line in part.actions.describe(part.space, part.names, part.counts, part.clip)),
        ]

    def _action_parts(self, columns: Columns, space: spaces.Space[Any]) -> list[_ActionPart]:
        """The columns are those of the settings, which may be spelt otherwise than in the policy."""
        names, parts = self._config.columns, []
        for own, own_space in self._with_mask(dataclasses.replace(columns, actions=names.action), space).split(space):
            actions = Actions(list(map(self._cells, own.actions)), names, own.text_choices, bool(own.action_mask))
            choices, clip = own.action_names(own_space), self._clips(actions, own_space)
            parts.append(_ActionPart(actions, own, own_space, choices, np.zeros(len(choices), int), clip))
        return parts

    def _read(self, part: _ActionPart, values: Array, mask: Array | None, rows: Arrays) -> tuple[Array, Array]:
        """The `part`'s columns of the encoded actions, and its flags in their masks."""
        logged = self._column(part.columns.actions, values, rows)
        action = _encoded(logged, part.columns, ActionTree(part.space), part.clip)
        if part.names:
            part.counts[:] += np.bincount(action, minlength=len(part.names))
        if mask is None:
            return action, np.ones((len(action), len(part.names) * self._masked), bool)
        for row in rows["id"][~mask[np.arange(len(action)), action]][:1]:
            part.actions.cells[0].refuse(row, f"is not allowed by that row's {', '.join(part.columns.action_mask)}")
        return action, mask

    def describe(self) -> list[str]:
        return self._description

    @property
    def _masked(self) -> bool:
        return bool(self._config.columns.action_mask)

    def _with_mask(self, columns: Columns, space: spaces.Space[Any]) -> Columns:
        masks = self._config.columns.action_mask
        if columns.parts:
            return dataclasses.replace(columns, action_mask=masks, parts=with_masks(columns, space, masks))
        if self._masked and not isinstance(space, spaces.Discrete):
            raise BadInput(f"dataset.columns.action_mask needs an action with a choice, not {space}.")
        return dataclasses.replace(columns, action_mask=mask_columns(masks, columns.action_names(space)))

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

    def _masks(self, names: list[str], choices: list[Any]) -> list[tuple[str, Decode]]:
        if len(names) != 1:
            return [(self._cells(name).flags(), np.asarray) for name in names]
        cells, masks = self._cells(names[0]), {}
        for (text,) in self._table.query(f"SELECT text FROM {cells.spellings}"):
            try:
                masks[text] = allowed_actions(text, choices)
            except BadInput as error:
                cells.require("text <> ?", str(error).removesuffix(".").removeprefix(f"{text!r} "), None, text)
        return [(cells.column, _looked_up(masks))]

    def _clips(self, actions: Actions, space: spaces.Space[Any]) -> bool:
        """Whether actions beyond their bounds are clipped, and not refused."""
        if not (self._logged_bounds and isinstance(space, spaces.Box) and space.low.size == len(actions.cells)):
            return self._config.clip_actions
        return self._config.clip_actions or barely_exceeds(actions.sample.reshape(-1, *space.shape), space)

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
