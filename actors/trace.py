"""Keeping each step of an evaluation as a row of named values, and writing those rows as a CSV file."""

import csv
import functools
import io
import itertools
import logging
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from stampede.actors.collector import Act, Collector
from stampede.arrays import Array, Batch, to_numpy
from stampede.envs.spaces.parts import parts_of
from stampede.envs.spaces.unequal import members_of
from stampede.envs.spec import MASK, OBSERVATION, Spec
from stampede.envs.steps.info import is_numeric_array, named_entries
from stampede.envs.vector import Envs
from stampede.errors import BadInput

log = logging.getLogger(__name__)

MOST_NUMBERS = 1000  # of one array; a larger one, such as a picture, is left out
MOST_ROWS, MOST_COLUMNS, MOST_CELLS = 2**20 - 1, 2**14, 10_000_000  # a spreadsheet opens no more rows or columns
# What a spreadsheet may take for a formula, an error or a flag. Numbers, dates and sums of money are written in too
# many ways to list, but each has a digit, and none has an underscore as `player_1` does.
_NOT_TAKEN_AS_TEXT = re.compile(
    r"\s*[=+\-@#\uff1d\uff0b\uff0d\uff20]|[\t\r']|\s*(true|false)\s*\Z|(?=\D*\d)[^_]*\Z", re.IGNORECASE
)

Row = dict[str, Any]


class Trace:
    """A row has what an agent saw and did, and the reward, ends and info that followed."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._cells, self._left_out = 0, set[str]()

    def collector(self, envs: Envs, act: Act, first: int, playing: Array) -> Collector:
        """It traces the environments while they are in the mask `playing`, as the episodes from number `first` on."""
        self._envs, self._first, self._playing, self._begun = envs, first, playing, dict[int, Row]()
        self._members = members_of(envs.spec)

        def act_and_tell(obs: Batch, group: int, acting: Array | None) -> Callable[[], Batch]:
            decided = act(obs, group, acting)()
            return lambda: decided | {"given": decided["command"]}

        return Collector([envs], act_and_tell, self)

    def begin_rows(self, group: int, rows: Batch, acting: Array | None) -> None:
        envs, rows = self._envs, {key: to_numpy(values) for key, values in rows.items()}
        moving = self._playing.repeat(envs.spec.agents) & ~to_numpy(envs.state["final"])
        for lane in np.flatnonzero(moving if acting is None else moving & acting).tolist():
            env, agent = divmod(lane, envs.spec.agents)
            row: Row = {"episode": self._first + env, "step": int(rows["step"][lane])}
            row |= {"agent": envs.spec.team.agents[agent]} if envs.spec.team else {}
            row |= {"by_opponent": int(rows["by_opponent"][lane])} if "by_opponent" in rows else {}
            spec, seen, command = envs.spec, rows, rows["given"][lane]
            if member := self._members[agent] if self._members else None:
                spec, seen, command = member.spec, member.views(rows), member.command(command)
            self._begun[lane] = row | self._decision(spec, seen, lane, command)
            self._rows.append(self._begun[lane])

    def end_rows(self, group: int, outcome: Batch, ready: Array | None) -> None:
        ends = {"reward": self._envs.latest["score"]} | {key: outcome[key] for key in ("terminated", "truncated")}
        ends = {key: to_numpy(values) for key, values in ends.items()}
        for lane in [lane for lane in self._begun if ready is None or ready[lane]]:
            row = self._begun.pop(lane)
            infos = ((f"info/{name}", value) for name, value, _ in named_entries(self._envs.batch.info(lane)))
            for name, value in (*((key, values[lane]) for key, values in ends.items()), *infos):
                row.update(self._cells_of(name, value))
            self._cells += len(row)
        if len(self._rows) > MOST_ROWS or self._cells > MOST_CELLS:
            raise BadInput(f"A trace holds at most {MOST_ROWS:,} rows and {MOST_CELLS:,} values. Play fewer episodes.")

    def as_csv(self) -> bytes:
        """Episodes come one after another. Text is quoted, and begins with ' if a spreadsheet would change it."""
        kinds = ["episode", "step", "agent", "by_opponent", "observation", MASK, "action", "reward"]
        kinds += ["terminated", "truncated", "info"]
        names = list(dict.fromkeys(itertools.chain.from_iterable(self._rows)))
        names.sort(key=lambda name: kinds.index(re.split("[./]", name)[0]))
        if len(names) > MOST_COLUMNS:
            raise BadInput(f"A trace holds at most {MOST_COLUMNS:,} columns, but this one has {len(names):,}.")
        if self._left_out:
            log.warning(f"The trace leaves out arrays of over {MOST_NUMBERS:,} numbers: {', '.join(self._left_out)}.")
        writer = csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        columns = self._envs.spec.columns  # of a table that the policy has learnt from
        logged = enumerate(columns.observations if columns else ())
        renamed = {f"{OBSERVATION}.{place}": f"{OBSERVATION}.{name}" for place, name in logged}
        writer.writerow(renamed.get(name, name) for name in names)
        for row in sorted(self._rows, key=lambda row: row["episode"]):
            writer.writerow(_inert(row.get(name, "")) for name in names)
        text = file.getvalue()
        return text.encode("utf-8" if text.isascii() else "utf-8-sig", "replace")  # Excel needs the mark to read UTF-8

    def _decision(self, spec: Spec, seen: Batch, lane: int, command: Array) -> Row:
        action, row = spec.action_tree.nest(command), Row()
        for key in [part.key for part in spec.parts] + [MASK] * spec.masked:
            row |= self._cells_of(key, seen[key][lane])
        for *keys, flags in (each.keys for each in spec.sequences):
            for key in keys:  # the environment never gave the padding
                names = _names(key, seen[key].shape[1:])
                padding = names[round(len(names) * float(seen[flags][lane].mean())) :]
                row |= {name: "" for name in padding if name in row}
        for part in parts_of(spec.actions, "action"):
            row |= self._cells_of(part.key, part.pick(action))
        return row

    def _cells_of(self, name: str, value: Any) -> Row:
        """An array or a list has a cell for each element, with its indices in the name. Flags are 0 or 1."""
        if is_numeric_array(value):
            if (values := to_numpy(value)).size <= MOST_NUMBERS:
                # By way of text, a float32 keeps its own few digits.
                values = values.astype(str).astype(float) if values.dtype.kind == "f" else 0 + values
                return dict(zip(_names(name, values.shape), values.ravel().tolist(), strict=True))
        elif not isinstance(value := value.tolist() if hasattr(value, "dtype") else value, list | tuple):
            return {name: 0 + value if isinstance(value, int | float) else "" if value is None else str(value)}
        elif len(value) <= MOST_NUMBERS:
            each = (self._cells_of(f"{name}.{index}", element) for index, element in enumerate(value))
            return {key: cell for cells in each for key, cell in cells.items()}
        self._left_out.add(name)
        return {}


@functools.lru_cache(MOST_COLUMNS)
def _names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [".".join(map(str, (name, *index))) for index in np.ndindex(shape)]


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _NOT_TAKEN_AS_TEXT.match(value) else value
