"""A run's rows of metrics as TensorBoard's events."""

import io
import math
import time
from collections import defaultdict
from collections.abc import Mapping

from stampede.service.dashboard.axes import place_of
from stampede.service.files.metrics_file import SEGMENT_BYTES, append_whole
from stampede.service.files.storage import Storage


class EventFile:
    """Each start of the run has a file of its own. So has each full segment, which is then not uploaded again."""

    def __init__(self, folder: Storage, axis: str) -> None:
        self._folder, self._axis = folder, axis
        self._name = _new_name()

    def append(self, row: Mapping[str, float]) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        by_step = defaultdict(list)
        for key, value in row.items():
            if math.isfinite(value):
                step = place_of(row, key, self._axis)
                by_step[int(step)].append(summary_pb2.Summary.Value(tag=key, simple_value=value))
        records = RecordWriter(data := io.BytesIO())
        for step, values in by_step.items():
            event = event_pb2.Event(wall_time=time.time(), step=step, summary=summary_pb2.Summary(value=values))
            records.write(event.SerializeToString())
        path = self._folder.local / self._name
        path.parent.mkdir(exist_ok=True)
        append_whole(path, data.getvalue())

    def upload(self) -> None:
        path = self._folder.local / self._name
        if self._folder.remote and path.exists():
            self._folder.write(self._name, path.read_bytes())
            if path.stat().st_size >= SEGMENT_BYTES:
                path.unlink()
                self._name = _new_name()


def _new_name() -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"tensorboard/events.out.tfevents.{time.time():.6f}"
