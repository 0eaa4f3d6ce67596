"""Files in D4RL's layout: one array for each key, one row for each step."""

import contextlib
import itertools
import math
import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from gymnasium import spaces

from stampede.datasets.checks import Column, given_actions
from stampede.datasets.config import DatasetConfig
from stampede.datasets.reader import PIECE_BYTES, Reader, Steps
from stampede.envs.spec import OBSERVATION, Space, Spec
from stampede.errors import BadInput, nearest
from stampede.importing import import_extra
from stampede.tensors import Array, Arrays

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = {"timeouts": "trunc|time_?out", "next_observations": "next_?(obs|state)"}  # with other spellings
_NOTES = ("infos", "metadata")  # which D4RL's own files have
_FEWEST_BLANK_ROWS = 8


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], Array]  # rows from start to stop, asked for in order


class D4RLReader(Reader):
    def __init__(self, path: Path, config: DatasetConfig, files: contextlib.ExitStack) -> None:
        self._origin, self._config = str(path), config
        with self._readable("the list of keys"):
            found = self._open_npz(path, files) if path.suffix.lower() == ".npz" else self._open_hdf5(path, files)
        for key in _REQUIRED:
            if key not in found:
                others = set(found) - {*_REQUIRED, *_OPTIONAL}
                raise BadInput(f"{path} has no key {key}.{nearest(key, others)} It needs {', '.join(_REQUIRED)}.")
        for key, spelling in _OPTIONAL.items():
            if key not in found and (alike := [name for name in found if re.match(spelling, name, re.IGNORECASE)]):
                raise BadInput(f"{path} has {alike[0]} but no {key}. Rename it, or it would be ignored.")
        self.notices: list[str] = []
        if unknown := sorted({name.partition("/")[0] for name in found} - {*_REQUIRED, *_OPTIONAL, *_NOTES}):
            self.notices.append(
                f"Warning: nothing is learnt from {', '.join(unknown)}. The arrays that are read are named "
                f"{', '.join([*_REQUIRED, *_OPTIONAL])}."
            )
        self._stored: dict[str, _Stored] = {}
        for key in (key for key in (*_REQUIRED, *_OPTIONAL) if key in found):
            with self._readable(key):
                self._stored[key] = found[key]()

        lengths = {key: stored.shape[0] if stored.shape else 0 for key, stored in self._stored.items()}
        self.total_steps = lengths["observations"]
        for key, length in lengths.items():
            if length != self.total_steps:
                raise BadInput(f"{path}: {key} has {length} rows, but observations has {self.total_steps}.")

    def spec(self, frames: int) -> Spec:
        config, stored = self._config, self._stored["observations"]
        observations: Space
        if config.observation_count:
            observations = spaces.Discrete(config.observation_count)
        elif stored.dtype == np.uint8:
            observations = spaces.Box(0, 255, stored.shape[1:], np.uint8)
        else:
            observations = spaces.Box(-np.inf, np.inf, stored.shape[1:])
        if (actions := given_actions(config, self._stored["actions"].shape[1:] or (1,))) is None:
            raise BadInput(
                f"{self._origin} does not say which actions exist, and the data may not show them all. Set env.id; "
                "or dataset.action_count; or dataset.action_low and dataset.action_high."
            )
        return Spec(observations, actions, frames=frames)

    def steps(self, spec: Spec) -> Iterator[Steps]:
        if spec.masked or [part.key for part in spec.parts] != [OBSERVATION]:
            raise BadInput(f"{self._origin} has one array of observations, which cannot hold {spec}. Use Minari.")
        counts: Counter[str] = Counter()
        for block, after in itertools.pairwise(itertools.chain(self._blocks(spec), [{}])):
            observed, terminals = block["observations"], block["terminals"]
            timeouts = block.get("timeouts", np.zeros_like(terminals))
            terminated = terminals & ~timeouts if self._config.timeouts_win else terminals
            flagged = terminals | timeouts
            cut = self._jumps(block, after) & ~flagged
            finished = flagged if "timeouts" in block else flagged | cut
            ended = flagged | cut
            ended[-1] |= not after
            # After a termination the observation is never bootstrapped from, so any will do.
            blind = ended & ~terminated & ("next_observations" not in block)
            counts.update(cut=cut.sum(), timeouts=timeouts.sum(), both=(timeouts & terminated).sum())
            counts["blank"] = _blank_rows_at_end(block, counts["blank"])
            obs = {OBSERVATION: observed}, {OBSERVATION: block.get("next_observations", observed)}
            abandoned = not (after or finished[-1])
            yield Steps(*obs, block["actions"], block["rewards"], terminated, ended, finished, blind, abandoned)
        self._take_notice(counts, spec)

    def _jumps(self, block: Arrays, after: Arrays) -> Array:
        """Where the next row does not go on from this one's `next_observations`, at the precision of the file."""
        if "next_observations" not in block:
            return np.zeros_like(block["terminals"])
        following = block["next_observations"]
        onward = np.concatenate([block["observations"][1:], after.get("observations", following[-1:])[:1]])
        if any(self._stored[key].dtype == np.float16 for key in ("observations", "next_observations")):
            following, onward = following.astype(np.float16), onward.astype(np.float16)
        return np.asarray((following != onward).reshape(len(onward), -1).any(1))

    def _take_notice(self, counts: Counter[str], spec: Spec) -> None:
        if 2 * counts["cut"] > self.total_steps:
            scattered = "Most rows do not go on from the row before"
            if spec.frames > 1:
                raise BadInput(f"{self._origin}: {scattered.lower()}, so env.frame_stack has no frames to stack.")
            self.notices.append(f"{scattered}, so each is learnt from as a single step.")
        if counts["blank"] >= _FEWEST_BLANK_ROWS:
            self.notices.append(
                f"Warning: the last {counts['blank']:,} rows are zeros, as in a buffer that was not "
                f"filled. They are learnt from too, so save only the first {self.total_steps - counts['blank']:,}."
            )
        if 0 < counts["timeouts"] == counts["both"]:
            self.notices.append(
                "Every timeout is also marked terminal, and is taken as terminal. If `terminals` marks every "
                "ending, set dataset.timeouts_win=true."
            )
        if not set(_OPTIONAL) & set(self._stored):
            self.notices.append("There are no timeouts or next_observations, so only `terminals` ends an episode.")

    def _blocks(self, spec: Spec) -> Iterator[Arrays]:
        (part,) = spec.parts
        checks: dict[str, Callable[[Column], Array]] = {
            "observations": lambda column: column.observations(part),
            "next_observations": lambda column: column.observations(part),
            "actions": lambda column: column.actions(spec.actions, self._config.clip_actions),
            "rewards": Column.numbers,
        }
        rows = max(1, PIECE_BYTES // (math.prod(part.shape) * part.dtype.itemsize + 32))
        for start in range(0, self.total_steps, rows):
            block = {}
            for key, stored in self._stored.items():
                with self._readable(f"{key}, from row {start}"):
                    values = stored.read(start, min(start + rows, self.total_steps))
                block[key] = checks.get(key, Column.flags)(Column(self._origin, key, values, start))
            yield block

    @contextlib.contextmanager
    def _readable(self, what: str) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            EOFError,
            ValueError,
            KeyError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
            tokenize.TokenError,
        ) as error:
            raise BadInput(f"{self._origin} is cut off or damaged, at {what}: {error}") from None

    def _open_npz(self, path: Path, files: contextlib.ExitStack) -> dict[str, Callable[[], _Stored]]:
        archive = files.enter_context(zipfile.ZipFile(path))

        def opener(name: str) -> Callable[[], _Stored]:
            return lambda: self._stream_npy(files.enter_context(archive.open(name)), name.removesuffix(".npy"))

        return {name.removesuffix(".npy"): opener(name) for name in archive.namelist()}

    def _stream_npy(self, file: IO[bytes], key: str) -> _Stored:
        """`np.load` would read the whole array at once."""
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
        if dtype.hasobject:
            raise BadInput(f"{self._origin}: {key} holds pickled Python objects, which are never loaded. Save numbers.")
        if by_columns:  # no row is complete before the end
            whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return _Stored(shape, dtype, lambda start, stop: whole[start:stop])

        def read(start: int, stop: int) -> Array:
            data = file.read((stop - start) * math.prod(shape[1:]) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

        return _Stored(shape, dtype, read)

    def _open_hdf5(self, path: Path, files: contextlib.ExitStack) -> dict[str, Callable[[], _Stored]]:
        h5py = import_extra("h5py", "data")
        file = files.enter_context(h5py.File(path, "r"))

        def opener(key: str) -> Callable[[], _Stored]:
            return lambda: _Stored(file[key].shape, file[key].dtype, lambda start, stop: file[key][start:stop])

        return {key: opener(key) for key in file if isinstance(file[key], h5py.Dataset)}


def _blank_rows_at_end(block: Arrays, before: int) -> int:
    """`before` ended the block before. Scaled actions do not count, nor a flag that marks the buffer's last row."""
    columns = (block[key] for key in ("observations", "next_observations", "rewards") if key in block)
    used = np.any([values.reshape(len(values), -1).any(1) for values in columns], 0)
    return int(used[::-1].argmax()) if used.any() else before + len(used)
