"""Writes rows of metrics to metrics.jsonl or to TensorBoard's events, without holding up training."""

import math
import shutil
from collections import deque
from collections.abc import Mapping
from typing import Any

from stampede.service.dashboard.axes import place_of
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.metrics_file import SEGMENT_BYTES, MetricsFile
from stampede.service.files.storage import Storage


class TensorBoardFile:
    def __init__(self, folder: Storage, axis: str) -> None:
        self._folder, self._axis = folder, axis
        self._writer: Any = None
        if folder.remote:  # the staged files of earlier starts must not be uploaded again
            shutil.rmtree(folder.local / "tensorboard", ignore_errors=True)

    def append(self, row: Mapping[str, float]) -> None:
        """After a failure the writer is useless, so the next try begins a new file."""
        from torch.utils.tensorboard import SummaryWriter

        writer, self._writer = self._writer or SummaryWriter(self._folder.local / "tensorboard"), None
        for key, value in row.items():
            writer.add_scalar(key, value, int(place_of(row, key, self._axis)))
        writer.flush()
        self._writer = writer

    def upload(self) -> None:
        """A full file is sent for the last time, and later rows go to a new one."""
        for path in sorted(self._folder.local.glob("tensorboard/*")) if self._folder.remote else ():
            self._folder.write(f"tensorboard/{path.name}", path.read_bytes())
            if path.stat().st_size >= SEGMENT_BYTES:
                self.close()
                path.unlink()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


class FileLogger:
    """Writes from a thread of its own, so that a checkpoint delays no row. Numbers that are not finite are left out."""

    def __init__(self, name: str, file: MetricsFile | TensorBoardFile) -> None:
        self._name, self._file, self.writer = name, file, AsyncWriter()
        self._rows: deque[Mapping[str, float]] = deque()

    def log(self, row: Mapping[str, float]) -> None:
        self._rows.append({key: value for key, value in row.items() if math.isfinite(value)})
        self.writer.write(self._name, self._append_rows)

    def flush(self) -> None:
        """Uploads the rows so far, if the run's folder is remote."""
        self.writer.write(f"the copy of {self._name}", self._upload)

    def close(self, patience: float) -> None:
        self.writer.close()
        self.writer.wait(patience)
        if isinstance(self._file, TensorBoardFile):
            self._file.close()

    def _append_rows(self) -> None:
        while self._rows:
            self._file.append(self._rows[0])
            self._rows.popleft()

    def _upload(self) -> None:
        self._append_rows()
        self._file.upload()
