import json
import shutil
import threading
import uuid
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stampede.service.dashboard.loggers import FileLogger, TensorBoardFile
from stampede.service.files import metrics_file
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsFile


@pytest.fixture(params=["disk", "uri"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return RunFolder(tmp_path if request.param == "disk" else f"memory://{uuid.uuid4().hex}/run[1]")


@pytest.fixture
def small(monkeypatch):
    for name, value in {"SEGMENT_BYTES": 500, "_TAIL_BYTES": 400, "_SAMPLES": 10, "_SAMPLE_BYTES": 50}.items():
        monkeypatch.setattr(metrics_file, name, value)


def add(folder, numbers):
    file = MetricsFile(folder)
    for number in numbers:
        file.append({"updates": number})
        file.upload()
    return file


def stored(folder):
    names = ["metrics.jsonl", *folder.sizes("metrics")]
    return [json.loads(line)["updates"] for name in names for line in folder.read(name).splitlines()]


@pytest.mark.parametrize("ending", [b'{"updates": 2}\n{"upd', b'{"updates": 2}', b'{"updates": 2}\r\n'])
def test_metrics_go_on_after_a_torn_line(folder, ending):
    folder.write("metrics.jsonl", b'{"updates": 1}\n' + ending)
    assert list(MetricsFile(folder).tail()) == [{"updates": 1}, {"updates": 2}]
    add(folder, [3])
    assert stored(folder) == [1, 2, 3]


def test_no_row_is_lost_and_an_old_run_costs_no_more_to_upload_or_to_resume(folder, small):
    with mock.patch.object(folder, "write", wraps=folder.write) as write:
        for start in range(0, 900, 100):
            add(folder, range(start, start + 100))
            shutil.rmtree(folder.cache, ignore_errors=True)  # the next start is on another machine
    assert stored(folder) == list(range(900))
    assert all(len(call.args[1]) < 520 for call in write.call_args_list)

    file = MetricsFile(folder)
    sample, tail = ([row["updates"] for row in rows] for rows in (file.sample(), file.tail()))
    assert tail == list(range(877, 900))
    assert {number // 100 for number in sample} >= set(range(8)) and len(sample) < 40


def test_a_large_file_from_an_earlier_release_is_left_as_it_is_in_an_object_store(folder, small):
    rows = b"".join(b'{"updates": %d}\n' % number for number in range(100))
    folder.write("metrics.jsonl", rows)
    add(folder, [100])
    assert stored(folder) == list(range(101))
    assert (folder.read("metrics.jsonl") == rows) == folder.remote


def test_rows_that_a_kill_kept_from_being_uploaded_follow_with_the_next_start(folder):
    add(folder, [0]).append({"updates": 1})
    add(folder, [2])
    assert stored(folder) == [0, 1, 2]


def test_rows_wait_for_a_stalled_or_full_disk_without_holding_up_the_caller(folder, monkeypatch):
    file, released, errors = MetricsFile(folder), threading.Event(), [OSError("No space left")]
    logger, append = FileLogger("metrics.jsonl", file), file.append

    def troubled(row):
        assert released.wait(5)
        if errors:
            raise errors.pop()
        append(row)

    monkeypatch.setattr(file, "append", troubled)
    for updates in range(3):
        logger.log({"updates": updates})
        logger.flush()
    released.set()
    logger.close(10)
    assert stored(folder) == [0, 1, 2]


def test_tensorboard_s_events_all_arrive_though_full_files_are_not_sent_again(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("stampede.service.dashboard.loggers.SEGMENT_BYTES", 200)
    logger = FileLogger("events", TensorBoardFile(folder, "updates"))
    for updates in range(8):
        logger.log({"updates": updates})
        logger.flush()
        logger.writer.wait(10)
    logger.close(10)
    (copy := tmp_path / "copy").mkdir()
    for name in (names := folder.list("tensorboard")):
        (copy / name).write_bytes(folder.read(f"tensorboard/{name}"))
    assert [event.step for event in EventAccumulator(str(copy)).Reload().Scalars("updates")] == list(range(8))
    assert (len(names) > 1) == folder.remote


def test_a_stray_file_is_no_segment(folder):
    add(folder, [0])
    folder.write("metrics/.DS_Store", b"")
    add(folder, [1])
    assert stored(folder) == [0, 1] and len(folder.read("metrics.jsonl").splitlines()) == 2
