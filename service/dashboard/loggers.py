"""Where rows of metrics go. wandb's logger has a module of its own."""

from collections import deque
from collections.abc import Mapping
from typing import Protocol

from stampede.service.dashboard.curve import Curve
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.folder import RunFolder


class Logger(Protocol):
    """Neither method may hold up training."""

    def log(self, row: Mapping[str, float]) -> None: ...

    def flush(self) -> None:
        """Is called with each checkpoint, and at the end."""


class RowFile(Protocol):
    def append(self, row: Mapping[str, float]) -> None: ...

    def upload(self) -> None:
        """If the run's folder is remote."""


class FileLogger:
    """Writes from a thread of its own, so that a checkpoint delays no row."""

    def __init__(self, name: str, file: RowFile) -> None:
        self._name, self._file, self._writer = name, file, AsyncWriter()
        self._rows: deque[Mapping[str, float]] = deque()

    def log(self, row: Mapping[str, float]) -> None:
        self._rows.append(row)
        self._writer.write(self._name, self._append_rows)

    def flush(self) -> None:
        self._writer.write(f"the copy of {self._name}", self._upload)

    def close(self, patience: float) -> None:
        self._writer.close()
        self._writer.wait(patience)

    def check(self) -> None:
        self._writer.check()

    def _append_rows(self) -> None:
        while self._rows:
            self._file.append(self._rows[0])
            self._rows.popleft()

    def _upload(self) -> None:
        self._append_rows()
        self._file.upload()


class CurveLogger:
    """curve.png, which is drawn again when there are new rows."""

    def __init__(self, curve: Curve, folder: RunFolder, writer: AsyncWriter) -> None:
        self._curve, self._folder, self._writer = curve, folder, writer
        self._outdated = False

    def log(self, row: Mapping[str, float]) -> None:
        self._curve.add(row)
        self._outdated = True

    def flush(self) -> None:
        if self._outdated:
            self._outdated = False
            self._writer.write(
                "the learning curve", lambda: self._folder.write("curve.png", self._curve.png()), dispensable=True
            )
