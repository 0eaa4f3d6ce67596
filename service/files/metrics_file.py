"""A run's rows of metrics, stored so that neither a resume nor an upload gets slower as the run goes on.

On a disk, metrics.jsonl has every row. An object store cannot append, so there the rows are split into segments:
metrics.jsonl, metrics/000001.jsonl and so on. The last segment is staged on this disk, and only it is uploaded again.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from stampede.service.files.folder import METRICS
from stampede.service.files.storage import Storage

SEGMENT_BYTES = 4_000_000
_SEGMENTS = "metrics"
_TAIL_BYTES = 4_000_000
_SAMPLES, _SAMPLE_BYTES = 128, 32_000


class MetricsReader:
    def __init__(self, folder: Storage) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}
        self._segment = 0
        if folder.exists(METRICS):
            self._sizes[METRICS] = folder.size(METRICS)
            for name, size in folder.sizes(_SEGMENTS).items():
                if number := re.fullmatch(rf"{_SEGMENTS}/(\d{{6}})\.jsonl", name):
                    self._sizes[name], self._segment = size, int(number[1])

    def rows_with(self, key: str) -> Iterator[dict[str, float]]:
        """Every row that has `key`. Other rows are not parsed."""
        quoted = json.dumps(key).encode()
        for name, size in self._sizes.items():
            rest = b""
            for start in range(0, size, SEGMENT_BYTES):
                *lines, rest = (rest + self._folder.read(name, start, min(size, start + SEGMENT_BYTES))).split(b"\n")
                yield from _parsed(b"\n".join(line for line in lines if quoted in line))

    def sample(self) -> Iterator[dict[str, float]]:
        """Enough rows to draw a curve, from evenly spaced places before those of `tail`."""
        before = max(0, sum(self._sizes.values()) - _TAIL_BYTES)
        if before <= _SAMPLES * _SAMPLE_BYTES:
            yield from self._rows(0, before)
        else:
            for start in range(0, before - _SAMPLE_BYTES, before // _SAMPLES):
                yield from self._rows(start, start + _SAMPLE_BYTES)

    def tail(self) -> Iterator[dict[str, float]]:
        """The last few megabytes of rows."""
        size = sum(self._sizes.values())
        return self._rows(max(0, size - _TAIL_BYTES), size)

    def _rows(self, start: int, end: int) -> Iterator[dict[str, float]]:
        """The rows that lie wholly between two byte offsets, counted through all segments."""
        for name, size in self._sizes.items():
            if max(0, start) < min(size, end):
                yield from _parsed(self._folder.read(name, max(0, start), min(size, end)))
            start, end = start - size, end - size


class MetricsFile(MetricsReader):
    def __init__(self, folder: Storage) -> None:
        super().__init__(folder)
        if folder.remote:
            self._stage()
        self._mend_last_line()

    def append(self, row: Mapping[str, float]) -> None:
        """Writes the whole row, or else nothing."""
        line = json.dumps(row).encode() + b"\n"
        with self._path.open("ab", buffering=0) as file:
            end = file.tell()
            if file.write(line) < len(line):
                file.truncate(end)
                raise OSError("there is no room for a row")

    def upload(self) -> None:
        if self._folder.remote and self._path.exists():
            rows = self._path.read_bytes()
            self._folder.write(self._name, rows)
            if len(rows) >= SEGMENT_BYTES:
                self._path.unlink()
                self._segment += 1

    @property
    def _name(self) -> str:
        return f"{_SEGMENTS}/{self._segment:06}.jsonl" if self._segment else METRICS

    @property
    def _path(self) -> Path:
        return self._folder.local / self._name

    def _stage(self) -> None:
        """Downloads the last segment, unless a killed run has left it on this disk with more rows."""
        staged = self._folder.local / _SEGMENTS
        staged.mkdir(parents=True, exist_ok=True)
        if not self._sizes:  # any staged files belong to a run that was deleted
            for path in [self._path, *staged.iterdir()]:
                path.unlink(missing_ok=True)
        elif self._sizes[self._name] >= SEGMENT_BYTES:
            self._segment += 1
        else:
            uploaded = self._folder.read(self._name)
            if not (self._path.exists() and self._path.read_bytes().startswith(uploaded)):
                self._path.write_bytes(uploaded)

    def _mend_last_line(self) -> None:
        """Cuts off a last row that a crash left half written."""
        with contextlib.suppress(FileNotFoundError), self._path.open("r+b") as file:
            file.seek(max(0, self._path.stat().st_size - _TAIL_BYTES))
            last = file.read().rpartition(b"\n")[2]
            if list(_parsed(last)):
                file.write(b"\n")
            else:
                file.truncate(file.tell() - len(last))


def _parsed(lines: bytes) -> Iterator[dict[str, float]]:
    for line in lines.splitlines():
        with contextlib.suppress(ValueError):
            if line.startswith(b"{"):
                yield json.loads(line)
