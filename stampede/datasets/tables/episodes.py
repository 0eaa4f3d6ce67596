"""A table's rows in the order of their episodes and times."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.datasets.config import DatasetConfig
from stampede.datasets.endings import count_as_terminated
from stampede.datasets.episodes import StepNumbers
from stampede.datasets.tables.cells import Cells
from stampede.datasets.tables.files import names_give_order
from stampede.datasets.tables.table import Table
from stampede.datasets.tables.times import time_values
from stampede.errors import BadInput

log = logging.getLogger(__name__)

_PRIME = 2**32 - 5


class Episodes:
    def __init__(self, table: Table, cells: Callable[[str], Cells], config: DatasetConfig) -> None:
        self._table, self._cells, self._names = table, cells, (names := config.columns)
        exact = not config.interprets_keys
        self._keys = [f"episode{place}" for place in range(len(names.episode))]
        ranks = {key: (name, cells(name).ranks(exact)) for key, name in zip(self._keys, names.episode, strict=True)}
        if names.time:
            ranks["position"] = names.time, time_values(cells(names.time), exact)
        terminal, timeout = (cells(name).flags() if name else "false" for name in (names.terminal, names.timeout))
        columns = [f"{key}_of.value AS {key}" for key in ranks]
        columns += ["time", "even_time"] if names.time else ["id AS position"]
        columns.append(" + ".join(f"{n} * {key}_of.hash" for n, key in enumerate(self._keys, 1)) + " AS episode_hash")
        joins = (f"JOIN {own} {key}_of ON {table.column(name)} = {key}_of.text" for key, (name, own) in ranks.items())
        table.query(
            f"""CREATE VIEW decisions AS SELECT cells.*, {", ".join(columns)},
                {cells(str(names.reward)).numbers}::FLOAT AS reward, {terminal} AS terminal, {timeout} AS timeout,
                terminal AND NOT (timeout AND {config.timeouts_win}) AS terminated
            FROM cells {" ".join(joins)}"""
        )
        table.query(
            f"""CREATE TABLE episodes AS SELECT count(*) AS steps, sum(reward) AS total, min(id) AS least_id,
                max(id) AS greatest_id, arg_max(id, position) AS last_id, bool_or(terminated) AS terminated
            FROM decisions GROUP BY {", ".join(self._keys)}"""
        )
        if not names.time:
            self._check_order_of_files()
        cut = "id IN (SELECT last_id FROM episodes WHERE NOT terminated)"
        reward, blind = table.arrays(f"SELECT {cells(str(names.reward)).numbers}::FLOAT, {cut} FROM cells")
        declared = bool(names.terminal or names.timeout)
        self._all_terminate = count_as_terminated(config, reward, blind, declared)

    def describe(self) -> str:
        ((count, shortest, longest, terminated, least, most),) = self._table.query(
            "SELECT count(*), min(steps), max(steps), count_if(terminated), min(total), max(total) FROM episodes"
        )
        terminated = count if self._all_terminate else terminated
        span = " to ".join(f"{length:,}" for length in sorted({shortest, longest}))
        return (
            f"The table has {self._table.rows:,} rows in {count:,} episodes of {span} steps: {terminated:,} terminated "
            f"and {count - terminated:,} truncated. Their returns range from {least:,.1f} to {most:,.1f}."
        )

    def pieces(self, columns: dict[str, str], rows: int) -> Iterator[tuple[Arrays, Any]]:
        """Each row's `id`, `labels`, `reward`, `last` and `terminated`; and an Arrow batch of the SQL `columns`."""
        own = ["id", "reward", "terminal", "timeout", "terminated", *self._keys, "episode_hash", "position"]
        own += ["time", "even_time"] * bool(self._names.time)
        steps = StepNumbers()
        selected = ", ".join([*own, *(f"{sql} AS {name}" for name, sql in columns.items())])
        query = f"SELECT {selected} FROM decisions ORDER BY {', '.join(self._keys)}, position"
        batches: Iterator[Any] = itertools.chain(self._table.stream(query, rows), [None])
        for number, (batch, after) in enumerate(itertools.pairwise(batches)):
            # Each array also has the row that follows the piece.
            ahead = (batch, batch[-1:] if after is None else after[:1])
            piece = {key: np.concatenate([np.asarray(part[key]) for part in ahead]) for key in own}
            goes_on = np.logical_and.reduce([np.diff(piece[key]) == 0 for key in self._keys])
            goes_on[-1] &= after is not None
            self._check(piece, goes_on)
            if self._names.time and not number:
                _warn_of_gaps(np.diff(piece["even_time"])[goes_on])
            terminated = ~goes_on if self._all_terminate else piece["terminated"][:-1]
            # A step's number changes if older rows are dropped, and its time if newer rows show how to read dates.
            when = np.array([steps.of(~goes_on), *([piece["time"][:-1]] if self._names.time else [])], np.float64)
            known = {"labels": _hashed(piece["episode_hash"][:-1], when), "last": ~goes_on, "terminated": terminated}
            yield known | {key: piece[key][:-1] for key in ("id", "reward")}, batch

    def _check(self, piece: Arrays, goes_on: Array) -> None:
        names, ids = self._names, piece["id"]
        for place in np.flatnonzero(goes_on & (np.diff(piece["position"]) == 0))[:1]:
            first, second = sorted(ids[place : place + 2])
            problem = f"is also the time of {self._row(first, second)} of that episode{self._spelt(first, second)}"
            self._cells(str(names.time)).refuse(second, problem)
        for key, name in (("terminal", names.terminal), ("timeout", names.timeout)):
            for place in np.flatnonzero(goes_on & piece[key][:-1])[:1]:
                row, later = ids[place : place + 2]
                self._cells(str(name)).refuse(
                    row,
                    f"ends the episode, but {self._row(later, row)} goes on with it. Only its last row may have the "
                    f"flag, and each episode needs a name of its own{self._spelt(row, later)}",
                )

    def _row(self, row: int, beside: int) -> str:
        """Names `row` in a message about the row `beside`, with its file if that is another one."""
        file, number = self._table.locate(row)
        return f"row {number}" + f" in {file}" * (file != self._table.locate(beside)[0])

    def _spelt(self, *rows: int) -> str:
        """A sentence for a message, if these rows spell their episode's name in different ways."""
        columns = ", ".join(map(self._table.column, self._names.episode))
        spellings = self._table.query(f"SELECT DISTINCT {columns} FROM cells WHERE id IN (?, ?)", *map(int, rows))
        names = " and ".join(sorted(repr(" ".join(each)) for each in spellings))
        return f". {names} name one episode. If they are two, rename one" * (len(spellings) > 1)

    def _check_order_of_files(self) -> None:
        table = self._table
        if len(table.starts) == 1 or names_give_order(table.files):
            return
        least, greatest = table.arrays("SELECT least_id, greatest_id FROM episodes")
        if (np.searchsorted(table.starts, least, "right") != np.searchsorted(table.starts, greatest, "right")).any():
            raise BadInput(
                f"{table.origin}: episodes go on from file to file, and the files' names do not show their order. "
                "Set dataset.columns.time, or name the files as in 2024-12-31.csv."
            )


def _hashed(episode: Array, when: Array) -> Array:
    """The hashes are stored with runs, so they must never change."""
    return ((episode + when.view(np.int64) % _PRIME) % _PRIME).astype(np.uint32)


def _warn_of_gaps(gaps: Array) -> None:
    if len(gaps) and (long := gaps > 1.5 * np.median(gaps)).any():
        log.warning(
            f"The times are not evenly spaced: about {long.mean():.1%} of the rows come after a longer gap. Each "
            "still counts as one step."
        )
