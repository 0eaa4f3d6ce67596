"""Files in D4RL's layout: one array for each key, one row for each step."""

import contextlib
import itertools
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.datasets.action_space import (
    SAMPLED_NUMBERS,
    barely_exceeds,
    count_outside,
    given_actions,
    logged_box,
    trained_actions,
)
from stampede.datasets.array_files import ArrayFile
from stampede.datasets.checks import Column
from stampede.datasets.config import DatasetConfig
from stampede.datasets.endings import count_as_terminated
from stampede.datasets.reader import PIECE_BYTES, DatasetReader, Steps
from stampede.envs.spaces.parts import listed_paths, parts_of
from stampede.envs.spec import OBSERVATION, Space, Spec
from stampede.errors import BadInput, nearest

log = logging.getLogger(__name__)

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = {"timeouts": "trunc|time_?out", "next_observations": "next_?(obs|state)"}  # and their misspellings
_NOTES = ("infos", "metadata")  # D4RL's own files have these, and nothing needs them
_FEWEST_BLANK_ROWS = 8
_FEWEST_TIMEOUTS = 10  # so many cannot all fall on a termination by chance


class D4RLReader(DatasetReader):
    def __init__(self, path: Path, config: DatasetConfig, files: contextlib.ExitStack, trained: Spec | None) -> None:
        self._origin, self._config, self._trained = str(path), config, trained
        self._logged_bounds = trained is not None  # whether the actions' bounds may have been taken from logs
        self._file = ArrayFile(path, files)
        found = self._file.keys
        for key in _REQUIRED:
            if key not in found:
                others = set(found) - {*_REQUIRED, *_OPTIONAL}
                raise BadInput(f"{path} has no key {key}.{nearest(key, others)} It needs {', '.join(_REQUIRED)}.")
        for key, spelling in _OPTIONAL.items():
            if key not in found and (alike := [name for name in found if re.match(spelling, name, re.IGNORECASE)]):
                raise BadInput(f"{path} has {alike[0]} but no {key}. Rename it, or it would be ignored.")
        if unknown := sorted({name.partition("/")[0] for name in found} - {*_REQUIRED, *_OPTIONAL, *_NOTES}):
            read = ", ".join([*_REQUIRED, *_OPTIONAL])
            log.warning(f"Nothing is learnt from {', '.join(unknown)}. The arrays that are read are named {read}.")
        self._stored = {key: self._file.open(key) for key in (*_REQUIRED, *_OPTIONAL) if key in found}

        lengths = {key: stored.shape[0] if stored.shape else 0 for key, stored in self._stored.items()}
        self.total_steps = lengths["observations"]
        for key, length in lengths.items():
            if length != self.total_steps:
                raise BadInput(f"{path}: {key} has {length} rows, but observations has {self.total_steps}.")
        if config.drops_blank_rows and (blank := self._blank_rows_at_end()):
            self.total_steps -= blank
            log.warning(f"The last {blank:,} rows are zeros, as in a buffer that was not filled, and are left out.")

    def spec(self, frames: int) -> Spec:
        config, stored = self._config, self._stored["observations"]
        observations: Space
        if config.observation_count:
            observations = spaces.Discrete(config.observation_count)
        elif stored.dtype == np.uint8:
            observations = spaces.Box(0, 255, stored.shape[1:], np.uint8)
        else:
            wide = stored.dtype.itemsize > (4 if stored.dtype.kind == "f" else 2)  # float32 would round its numbers
            observations = spaces.Box(-np.inf, np.inf, stored.shape[1:], np.float64 if wide else np.float32)
        return Spec(observations, self._action_space(self._stored["actions"].shape[1:] or (1,)), frames=frames)

    def _action_space(self, shape: tuple[int, ...]) -> Space:
        given = given_actions(self._config, shape)
        if self._trained and isinstance(self._trained.actions, spaces.Box):
            return trained_actions(self._trained.actions, given)
        if isinstance(given, spaces.Discrete):
            return given
        logged = self._sample_of_actions(shape)
        if given is None and (logged % 1 == 0).all():
            raise BadInput(
                f"{self._origin} does not say which actions exist, and the data may not show them all. Set env.id; "
                "or dataset.action_count; or dataset.action_low and dataset.action_high."
            )
        if given is not None and not len(logged):
            return given
        box = given if isinstance(given, spaces.Box) else None
        space = logged_box(logged, box, [f"actions[{place}]" for place in range(math.prod(shape))])
        self._logged_bounds = space is not given
        return space

    def steps(self, spec: Spec) -> Iterator[Steps]:
        if spec.masked or [part.key for part in spec.parts] != [OBSERVATION]:
            raise BadInput(f"{self._origin} has one array of observations, which cannot hold {spec}. Use Minari.")
        if listed_paths(spec.actions) != [part.path for part in parts_of(spec.actions, "action")]:
            raise BadInput(
                f"{self._origin} has one array of actions, and the keys of {spec.actions} are not sorted, "
                "so its columns could be read in two ways. Sort the keys and the columns, or use a table or Minari."
            )
        counts: Counter[str] = Counter()
        timeouts_terminate = self._timeouts_terminate()
        for block, after in itertools.pairwise(itertools.chain(self._blocks(spec), [{}])):
            observed, terminals = block["observations"], block["terminals"]
            timeouts, terminated = self._ends(block)
            counts.update(timeouts=timeouts.sum(), both=(timeouts & terminated).sum())
            terminated = terminated | (timeouts & timeouts_terminate)
            flagged = terminals | timeouts
            cut = self._jumps(block, after) & ~flagged
            finished = flagged if "timeouts" in block else flagged | cut
            ended = flagged | cut
            ended[-1] |= not after
            # A termination needs no next observation, since nothing bootstraps from it.
            blind = ended & ~terminated & ("next_observations" not in block)
            counts.update(cut=cut.sum())
            obs = {OBSERVATION: observed}, {OBSERVATION: block.get("next_observations", observed)}
            abandoned = not (after or finished[-1])
            yield Steps(*obs, block["actions"], block["rewards"], terminated, ended, finished, blind, abandoned)
        self._check_counts(counts, spec)

    def _ends(self, block: Arrays) -> tuple[Array, Array]:
        """Which rows are marked as timeouts, and which are terminated."""
        terminals = block["terminals"]
        timeouts = block.get("timeouts", np.zeros_like(terminals))
        return timeouts, terminals & ~timeouts if self._config.timeouts_win else terminals

    def _timeouts_terminate(self) -> bool:
        """Whether timeouts are learnt from as terminal, because the file lacks the observations after them."""
        if "next_observations" in self._stored or "timeouts" not in self._stored or not self.total_steps:
            return False
        checks = {"rewards": Column.numbers, "terminals": Column.flags, "timeouts": Column.flags}
        whole = {key: np.concatenate([check(each) for each in self._columns(key)]) for key, check in checks.items()}
        timeouts, terminated = self._ends(whole)
        return count_as_terminated(self._config, whole["rewards"], timeouts & ~terminated, declared=True)

    def _jumps(self, block: Arrays, after: Arrays) -> Array:
        """Where the next row does not go on from this one's `next_observations`, at the precision of the file."""
        if "next_observations" not in block:
            return np.zeros_like(block["terminals"])
        following = block["next_observations"]
        onward = np.concatenate([block["observations"][1:], after.get("observations", following[-1:])[:1]])
        types = [self._stored[key].dtype for key in ("observations", "next_observations")]
        widest = 8 if self._config.compares_float64 else 4
        size = min([widest, *(dtype.itemsize for dtype in types if dtype.kind == "f")])
        if size < following.dtype.itemsize and following.dtype.kind == "f":
            following, onward = following.astype(f"f{size}"), onward.astype(f"f{size}")
        return np.asarray((following != onward).reshape(len(onward), -1).any(1))

    def _check_counts(self, counts: Counter[str], spec: Spec) -> None:
        if 2 * counts["cut"] > self.total_steps:
            scattered = "Most rows do not go on from the row before"
            if spec.frames > 1:
                raise BadInput(f"{self._origin}: {scattered.lower()}, so env.frame_stack has no frames to stack.")
            log.warning(f"{scattered}, so each is learnt from as a single step.")
        if 0 < counts["timeouts"] == counts["both"]:
            long_episodes = _FEWEST_TIMEOUTS <= counts["timeouts"] <= self.total_steps / 10
            if long_episodes and self._config.refuses_doubts and self._config.endings != "terminated":
                raise BadInput(
                    f"{self._origin}: every timeout is also marked terminal. If `terminals` marks every ending, set "
                    "dataset.timeouts_win=true. If nothing can follow those steps, set dataset.endings=terminated."
                )
            log.warning(
                "Every timeout is also marked terminal, and is taken as terminal. If `terminals` marks every "
                "ending, set dataset.timeouts_win=true."
            )
        if not set(_OPTIONAL) & set(self._stored):
            log.warning("There are no timeouts or next_observations, so only `terminals` ends an episode.")

    def _blocks(self, spec: Spec) -> Iterator[Arrays]:
        (part,), clip = spec.parts, self._clips(spec.actions)
        checks: dict[str, Callable[[Column], Array]] = {
            "observations": lambda column: column.observations(part),
            "next_observations": lambda column: column.observations(part),
            "actions": lambda column: column.actions(spec.action_tree, clip),
            "rewards": Column.numbers,
        }
        rows = max(1, PIECE_BYTES // (math.prod(part.shape) * part.dtype.itemsize + 32))
        for columns in zip(*(self._columns(key, rows) for key in self._stored), strict=True):
            yield {column.key: checks.get(column.key, Column.flags)(column) for column in columns}

    def _columns(self, key: str, rows: int | None = None) -> Iterator[Column]:
        rows = rows or max(1, PIECE_BYTES // (8 * math.prod(self._stored[key].shape[1:]) + 32))
        for start, values in self._file.pieces(key, self.total_steps, rows):
            yield Column(self._origin, key, values, start)

    def _sample_of_actions(self, shape: tuple[int, ...]) -> Array:
        share, rng = SAMPLED_NUMBERS / max(1, self.total_steps * math.prod(shape)), np.random.default_rng(0)
        pieces = (column.numbers(shape, np.float64) for column in self._columns("actions"))
        return np.concatenate([np.empty((0, *shape)), *(piece[rng.random(len(piece)) < share] for piece in pieces)])

    def _clips(self, space: Space) -> bool:
        """Whether actions beyond their bounds are clipped, and not refused."""
        if self._config.clip_actions or not (self._logged_bounds and isinstance(space, spaces.Box)):
            return self._config.clip_actions
        logged = self._sample_of_actions(space.shape)
        if (outside := count_outside(logged, space).max()) and barely_exceeds(logged, space):
            log.warning(f"{outside / len(logged):.2%} of the actions lie outside {space}, and are clipped.")
        return barely_exceeds(logged, space)

    def _blank_rows_at_end(self) -> int:
        """How many of the last rows are zeros, flags aside. It is 0 if only a few are, or if all rows are."""
        used = 0
        for key in ("rewards", "actions", "observations", "next_observations"):
            for column in self._columns(key) if key in self._stored else ():
                filled = column.values != np.zeros((), column.values.dtype)
                for row in np.flatnonzero(filled.reshape(len(filled), -1).any(1))[-1:]:
                    used = max(used, column.first_row + int(row) + 1)
            if self.total_steps - used < _FEWEST_BLANK_ROWS:
                return 0
        return self.total_steps - used if used else 0
