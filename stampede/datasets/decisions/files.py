"""A decision log is a folder with an SQLite file for each start of each server process, so writers never wait."""

import contextlib
import dataclasses
import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput
from stampede.working_folder import located

_FORMAT = 1
_FILES = "decisions-*.sqlite"
_EVENTS = """
CREATE TABLE events (
    kind TEXT, time REAL, episode TEXT, agent INTEGER, step INTEGER, observation BLOB,
    action TEXT, best_action TEXT, log_probability REAL, version TEXT, reward REAL, reward_id TEXT, terminated INTEGER
)"""


class Row(NamedTuple):
    """A row of the table `events`. A client may use an episode's name again, and an abandoned episode has no `end`.

    The rewards of one step add up, but those with the same `episode` and `reward_id` count once.
    """

    kind: str  # `decision`, `reward` or `end`
    time: float
    episode: str
    agent: int
    step: int  # a reward has that of its decision, and an end has the number of the episode's decisions
    observation: bytes | None = None  # one record of `frame_type`
    action: str | None = None  # the command, as JSON
    best_action: str | None = None  # the one that it would have been without exploration
    log_probability: float | None = None
    version: str | None = None
    reward: float | None = None
    reward_id: str | None = None
    terminated: bool | None = None


class LogFile:
    """A new file in the log. What `append` has returned from survives the process and a loss of power."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        if is_decision_log(folder) and not _same_spaces(logged := logged_spec(folder), spec):
            raise BadInput(f"{folder} is the log of {logged}, but this policy has {spec}. Log to another folder.")
        path = folder / _FILES.replace("*", f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(partial := path.with_suffix(".partial"))) as new, new:
                new.executescript(f"PRAGMA user_version={_FORMAT}; CREATE TABLE spaces (json TEXT); {_EVENTS}")
                new.execute("INSERT INTO spaces VALUES (?)", [spec_to_json(spec)])
            self._database = sqlite3.connect(partial.rename(path), check_same_thread=False)
            # With a write-ahead log, a reader does not hold up the server. The query creates that log, which a reader
            # in a read-only folder could not.
            self._database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; SELECT * FROM events")
        except (OSError, sqlite3.Error) as error:
            raise BadInput(f"Cannot write a decision log to {folder}: {error}") from None

    def append(self, events: Sequence[Row]) -> None:
        try:
            with self._database:
                self._database.executemany(f"INSERT INTO events VALUES ({','.join('?' * len(Row._fields))})", events)
        except sqlite3.Error as error:
            raise OSError(f"The decision log cannot be written: {error}") from error

    def close(self) -> None:
        """Without a write-ahead log, the file can be read from a read-only folder too."""
        with contextlib.closing(self._database), contextlib.suppress(sqlite3.OperationalError):
            self._database.execute("PRAGMA journal_mode=DELETE")


def frame_type(spec: Spec) -> np.dtype[np.void]:
    """The record type of one unstacked observation with its mask."""
    fields = [(part.key, part.dtype, part.shape) for part in spec.parts]
    return np.dtype([*fields, (MASK, np.dtype(bool), (sum(spec.choices),))] if spec.masked else fields)


def is_decision_log(path: str | Path | None) -> bool:
    return bool(path and _files(path))


def logged_spec(folder: str | Path, counts: Sequence[str] = ()) -> Spec:
    """The spaces of the policy that was served last. All files, or all that have `counts`, must agree with them."""
    specs = {}
    for path in _counted(folder, counts) or _files(folder):
        with _reading(path) as file:
            specs[path] = newest = spec_from_json(file.execute("SELECT json FROM spaces").fetchone()[0])
    for path, spec in specs.items():
        if not _same_spaces(spec, newest):
            raise BadInput(f"{path} is the log of {spec}, but a later file there has {newest}. Move one of them.")
    return newest


def count_events(folder: str | Path | None) -> list[str]:
    """How many events each file has by now, as `NAME:COUNT`. A file only grows, so these fix what the log holds."""
    counts = []
    for path in _files(folder) if folder else ():
        with _reading(path) as file:
            (count,) = file.execute("SELECT coalesce(max(rowid), 0) FROM events").fetchone()
        counts.append(f"{path.name}:{count}")
    return counts


@contextlib.contextmanager
def merged(folder: Path, counts: Sequence[str]) -> Iterator[sqlite3.Connection]:
    """A temporary database with that many events of each file."""
    with contextlib.closing(sqlite3.connect("", uri=True, isolation_level=None, check_same_thread=False)) as database:
        database.execute(_EVENTS)
        for path, count in _counted(folder, counts).items():
            with _readable(path):
                database.execute("ATTACH ? AS file", [_read_only(path)])
                copy = database.execute("INSERT INTO main.events SELECT * FROM file.events WHERE rowid <= ?", [count])
                database.execute("DETACH file")
            if copy.rowcount != count:
                raise BadInput(f"{path} has {copy.rowcount:,} events, but it had {count:,} when the run began.")
        yield database


def _counted(folder: str | Path, counts: Sequence[str]) -> dict[Path, int]:
    files, counted = {path.name: path for path in _files(folder)}, {}
    for entry in counts:
        name, _, count = entry.rpartition(":")
        if name not in files or not count.isdecimal():
            raise BadInput(f"dataset.log_events has {entry:.200}, but {folder} has no such file. Put it back.")
        counted[files[name]] = int(count)
    return counted


def _files(folder: str | Path) -> list[Path]:
    return sorted(located(folder).glob(_FILES))


def _same_spaces(one: Spec, other: Spec) -> bool:
    return frame_type(one) == frame_type(other) and dataclasses.replace(one, frames=other.frames).fits(other)


def _read_only(path: Path) -> str:
    return f"{path.absolute().as_uri()}?mode=ro"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    with _readable(path), contextlib.closing(sqlite3.connect(_read_only(path), uri=True)) as file:
        if file.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
            raise BadInput(f"{path} was written by a newer release of Stampede. Upgrade to read it.")
        yield file


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise BadInput(f"The decision log {path} cannot be read: {error}.") from None
