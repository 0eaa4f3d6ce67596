"""From a table's columns to episodes, and to the spaces that they imply."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.datasets.checks import Column, given_actions
from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.reader import PIECE_BYTES, Reader, Steps
from stampede.datasets.tables.cells import Cells
from stampede.datasets.tables.files import read_columns
from stampede.envs.columns import Columns, plain
from stampede.envs.spec import OBSERVATION, Space, Spec
from stampede.errors import BadInput
from stampede.tensors import Array, Arrays

MOST_COLUMNS = 1000
_MOST_CHOICES = 32  # different numbers in a column of actions; with more, it is a range
_USES_OF_A_CHOICE = 10  # on average, unless they are whole numbers
_MOST_CLIPPED = 0.02  # of the rows
_MOST_SHOWN = 32


class TableReader(Reader):
    """Holds the wanted columns, sorted by episode and time."""

    def __init__(self, path: Path, config: DatasetConfig, trained: Spec | None = None) -> None:
        self._origin, self._config, names = str(path), config, config.columns
        self.notices: list[str] = []
        self._trained = trained if trained and trained.columns else None
        wanted, known = _wanted(names, path), trained and trained.columns
        if known:
            _check_same_columns(names, known)
        cells = read_columns(path, wanted)
        order, self._last = self._sorted(cells)
        self._rows, self.total_steps = cells[names.action[0]].rows[order], len(order)
        self._reward = cells[str(names.reward)].numbers()[order].astype(np.float32)
        terminal, timeout = (self._ends(cells.get(name or ""), order) for name in (names.terminal, names.timeout))
        self._terminated = terminal & ~timeout if config.timeouts_win else terminal

        self._columns = columns = known or _columns_in(cells, names)
        self._observed = np.empty((len(order), len(names.observations)), np.float32)
        for place, (name, own) in enumerate(zip(names.observations, columns.observations, strict=True)):
            values = _values(cells[name], columns.categories.get(own, []))
            self._observed[:, place] = values[order]
        actions = np.stack([_values(cells[name], columns.text_choices)[order] for name in names.action], 1)
        self._actions = actions.astype(np.float64 if (actions % 1 == 0).all() else np.float32)  # codes stay exact

    def spec(self, frames: int) -> Spec:
        actions = given_actions(self._config, self._actions.shape[1:])
        if trained := self._trained:
            if actions not in (None, trained.actions):
                raise BadInput(f"The trained policy has the actions {trained.actions}, but dataset.* gives {actions}.")
            return Spec(trained.observations, trained.actions, frames=frames, columns=trained.columns)
        columns, choices = self._columns, self._columns.choices
        if choices and actions:
            raise BadInput(f"{columns.actions[0]} holds text, so dataset.action_count and the bounds do not apply.")
        if not actions:
            actions, choices = (spaces.Discrete(len(choices)), choices) if choices else _actions_in(self._actions)
        columns = Columns(columns.observations, columns.actions, columns.categories, choices)
        return Spec(columns.space, actions, frames=frames, columns=columns)

    def named(self, spec: Spec) -> Spec:
        columns, shapes = self._columns, [part.shape for part in spec.parts if not part.path]
        if text := [*columns.categories, *(columns.actions if columns.choices else ())]:
            raise BadInput(
                f"{self._origin}: {text[0]} holds text, and nothing says which of the environment's numbers each name "
                "stands for. Write those numbers into the table, or set env.id=null and env.factory=null."
            )
        if spec.masked or [(len(shape) <= 1, math.prod(shape)) for shape in shapes] != [
            (True, len(columns.observations))
        ]:
            raise BadInput(
                f"dataset.columns.observations lists {len(columns.observations)} columns, but the environment is "
                f"{spec}. It must observe one flat array with a number for each column, and have no action mask."
            )
        return spec.with_columns(columns)

    def steps(self, spec: Spec) -> Iterator[Steps]:
        assert spec.columns
        actions: Array = self._actions
        if spec.columns.choices and not spec.columns.text_choices:
            choices, logged = np.array(spec.columns.choices, actions.dtype), self._column(spec.columns.actions, actions)
            logged.require(np.isin(actions, choices), f"is not among the policy's actions, {spec.columns.choices}")
            actions = np.searchsorted(choices, actions)
        self.notices += self._describe(spec.columns, spec.actions)
        clip = self._config.clip_actions or self._barely_exceeds(spec.actions)
        length = max(1, PIECE_BYTES // (self._observed[0].nbytes + 32))
        for start in range(0, self.total_steps, length):
            rows = slice(start, start + length)
            observed, last, terminated = self._parts(spec, rows), self._last[rows], self._terminated[rows]
            action = self._column(spec.columns.actions, actions, rows).actions(spec.actions, clip)
            # A table has no row for what followed an episode's last decision.
            yield Steps(
                observed,
                observed,
                action,
                self._reward[rows],
                terminated,
                ended=last,
                finished=last,
                blind=last & ~terminated,
                abandoned=False,
            )

    def _barely_exceeds(self, space: Space) -> bool:
        """A trained policy's bounds may be the extremes of one table, which a few rows of another are bound to pass."""
        if not (self._trained and isinstance(space, spaces.Box)):
            return False
        outside = (self._actions < space.low.ravel()) | (self._actions > space.high.ravel())
        return bool(outside.any(1).mean() <= _MOST_CLIPPED)

    def _parts(self, spec: Spec, rows: slice) -> Arrays:
        if not self._columns.categories:
            return {
                OBSERVATION: self._column(self._columns.observations, self._observed, rows).observations(spec.parts[0])
            }
        nested = self._columns.nest(self._observed[rows])
        return {part.key: part.pick(nested).astype(part.dtype) for part in spec.parts}

    def _column(self, names: list[str], values: Array, rows: slice = slice(None)) -> Column:
        return Column(self._origin, " and ".join(names), values[rows], places=self._rows[rows])

    def _sorted(self, cells: dict[str, Cells]) -> tuple[Array, Array]:
        """The order of the rows, and which of them in that order are an episode's last."""
        names = self._config.columns
        episodes = [cells[name].codes(None)[0] for name in names.episode]
        time = cells[names.time].times() if names.time else None
        order = np.lexsort([*([] if time is None else [time]), *episodes[::-1]])
        goes_on = np.logical_and.reduce([np.diff(codes[order]) == 0 for codes in episodes])
        if time is not None and names.time:
            column, gaps = cells[names.time], np.diff(time[order])
            for place in np.flatnonzero(goes_on & (gaps == 0))[:1]:
                column.refuse(order[place + 1], f"is also the time of row {column.rows[order[place]]} of that episode")
            if goes_on.any() and (long := goes_on & (gaps > 1.5 * np.median(gaps[goes_on]))).any():
                self.notices.append(
                    f"The times are not evenly spaced: {long.sum():,} rows, such as row "
                    f"{column.rows[order[long.argmax() + 1]]}, come after a longer gap. Each still counts as one step."
                )
        return order, np.append(~goes_on, True)

    def _ends(self, column: Cells | None, order: Array) -> Array:
        if column is None:
            return np.zeros_like(self._last)
        flags = column.flags()[order]
        for place in np.flatnonzero(flags & ~self._last)[:1]:
            column.refuse(
                order[place],
                f"ends the episode, but row {self._rows[place + 1]} goes on with it. Only its last row may have the "
                "flag, and each episode needs a name of its own",
            )
        return flags

    def _describe(self, columns: Columns, space: Space) -> Iterator[str]:
        starts = np.flatnonzero(np.append(True, self._last[:-1]))
        lengths, returns = np.diff(starts, append=self.total_steps), np.add.reduceat(self._reward, starts, dtype=float)
        terminated = int(self._terminated.sum())
        span = " to ".join(f"{length:,}" for length in sorted({lengths.min(), lengths.max()}))
        yield (
            f"The table has {self.total_steps:,} rows in {len(starts):,} episodes of {span} "
            f"steps: {terminated:,} terminated and {len(starts) - terminated:,} truncated. Their returns "
            f"range from {returns.min():,.1f} to {returns.max():,.1f}."
        )
        for name, names in columns.categories.items():
            yield f"  {name} has {len(names):,} categories: {_listed(names)}."
        if isinstance(space, spaces.Discrete):
            values, counts = np.unique(self._actions, return_counts=True)
            names = [
                columns.choices[int(value)] if columns.text_choices else np.format_float_positional(value, trim="-")
                for value in values
            ]
            shares = [f"{name} {count / self.total_steps:.1%}" for name, count in zip(names, counts, strict=True)]
            yield f"  {columns.actions[0]} is one of {space.n} actions, with these shares: {_listed(shares)}."
            return
        for name, values in zip(columns.actions, self._actions.T, strict=True):
            low, *quartiles, high = (f"{value:.4g}" for value in np.quantile(values, [0, 0.25, 0.5, 0.75, 1]))
            yield f"  {name} is an amount, logged from {low} to {high}, with the quartiles {', '.join(quartiles)}."


def _wanted(names: ColumnsConfig, path: Path) -> list[str]:
    if unset := [key for key in ("episode", "observations", "action", "reward") if not getattr(names, key)]:
        raise BadInput(f"{path} is a table, so say which columns hold what. Set dataset.columns.{', '.join(unset)}.")
    learnt = [*names.observations, *names.action, str(names.reward)]
    if len(learnt) > MOST_COLUMNS:
        raise BadInput(f"dataset.columns names {len(learnt):,} columns, but may name at most {MOST_COLUMNS:,}.")
    if twice := [name for name in learnt if learnt.count(name) > 1]:
        raise BadInput(
            f"dataset.columns names {twice[0]} twice among the observations, the action and the reward. An "
            "observation must be known before the decision."
        )
    others = filter(None, [names.time, names.terminal, names.timeout])
    return list(dict.fromkeys([*learnt, *names.episode, *others]))


def _columns_in(cells: dict[str, Cells], names: ColumnsConfig) -> Columns:
    categories, choices = (
        {name: cells[name].codes()[1].to_pylist() for name in group if cells[name].is_text()}
        for group in (names.observations, names.action)
    )
    if choices and len(names.action) > 1:
        text = cells[min(choices)]
        raise BadInput(f"{text.origin}: an action of several columns must be numbers, but {text.name} holds text.")
    return Columns(names.observations, names.action, categories, choices.get(names.action[0], []))


def _values(cells: Cells, categories: list[str]) -> Array:
    return cells.codes_among(categories) if categories else cells.numbers()


def _check_same_columns(names: ColumnsConfig, known: Columns) -> None:
    for key, given, own in (
        ("observations", names.observations, known.observations),
        ("action", names.action, known.actions),
    ):
        if list(map(plain, given)) != list(map(plain, own)):
            raise BadInput(
                f"dataset.columns.{key} must be those of the trained policy, in its order: {', '.join(own)}."
            )


def _actions_in(logged: Array) -> tuple[Space, list[Any]]:
    """A few numbers that recur are choices, and any others a range. Only what was logged can be chosen."""
    values = np.unique(logged)
    whole = bool((values == values.round()).all())
    few = len(values) <= _MOST_CHOICES and (whole or len(logged) >= _USES_OF_A_CHOICE * len(values))
    if logged.shape[1] > 1 or not few:
        return spaces.Box(logged.min(0).astype(np.float32), logged.max(0).astype(np.float32)), []
    if whole and values[-1] - values[0] == len(values) - 1:
        return spaces.Discrete(len(values), start=int(values[0])), []
    return spaces.Discrete(len(values)), [int(value) if whole else float(str(value)) for value in values]


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_MOST_SHOWN]) + ", ..." * (len(items) > _MOST_SHOWN)
