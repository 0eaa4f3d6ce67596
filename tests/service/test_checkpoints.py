"""Checkpoint files: pruning, damage, a full disk and URIs."""

import errno
import itertools
import os
import shutil
import threading
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from stampede.errors import BadInput, RunFailure
from stampede.learner.saved import Counters, Saved
from stampede.policies.weights import Weights
from stampede.service.config.schema import CheckpointConfig
from stampede.service.files import async_writer, tensor_file
from stampede.service.files.checkpoint_manager import CheckpointManager
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.files.policy_file import PolicyFile
from stampede.service.objective import Result
from tests.harness import plan_for


@pytest.fixture(params=["disk", "uri"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return RunFolder(tmp_path / "run [1] é*" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/run[1]")


def learner_at(updates):
    return Saved(Counters(updates=updates), Weights(updates, {"w": np.full(3, updates)}), {"m": np.zeros(100)})


def table(stamp):
    return iter([{"head": np.array([stamp])}, {"rows": np.full(100, stamp)}, {"rows": np.full(100, stamp)}])


def written(folder, count):
    checkpoints = Checkpoints(folder, keep=2)
    for number in range(1, count + 1):
        checkpoints.write_learner(learner_at(number))
        checkpoints.write_replay(table(number))
    return checkpoints


def stamps(checkpoints):
    return [piece and int(next(iter(piece.values()))[0]) for piece in checkpoints.read_replay()]


def test_the_newest_are_kept_and_read(folder):
    checkpoints = written(folder, 5)
    learners, replays = [f"learner-00000{n}.safetensors" for n in (4, 5)], ["replay-000004", "replay-000005"]
    assert folder.list("checkpoints") == learners + replays
    assert checkpoints.read_learner().counters.updates == 5
    assert stamps(checkpoints) == [5, 5, 5, None]


def test_old_and_unfinished_checkpoints_of_shards_are_removed(folder):
    checkpoints = Checkpoints(folder, keep=1)
    folder.write("checkpoints/replay-000007/shard-000/rows-000001.safetensors", b"cut short by a kill")
    for number in (1, 2):
        checkpoints.write_replay(table(number), table(number))
    assert folder.list("checkpoints") == ["replay-000002"]


def test_pruning_follows_no_link(tmp_path):
    checkpoints = written(RunFolder(tmp_path / "run"), 2)
    RunFolder(tmp_path).write("other/file", b"")
    (tmp_path / "run/checkpoints/replay-000001/link").symlink_to(tmp_path / "other")
    checkpoints.write_replay(table(3))
    assert (tmp_path / "other/file").exists() and not (tmp_path / "run/checkpoints/replay-000001").exists()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-40] + b"!" + data[-39:], lambda _: b""])
def test_a_damaged_one_falls_back_with_a_warning_and_does_not_push_out_the_good_one(folder, damage, caplog):
    checkpoints = written(folder, 2)
    for name in ("checkpoints/learner-000002.safetensors", "checkpoints/replay-000002/rows-000002.safetensors"):
        folder.write(name, damage(folder.read(name)))
    assert checkpoints.read_learner().counters.updates == 1
    assert stamps(checkpoints) == [2, 2, 1, 1, 1, None]
    assert ["learner-000002" in caplog.messages[0], "replay-000002" in caplog.messages[1]] == [True, True]
    checkpoints.write_learner(learner_at(3))
    assert folder.list("checkpoints")[:2] == ["learner-000001.safetensors", "learner-000003.safetensors"]


def test_nothing_whole_or_a_newer_format_is_refused_and_left_alone(folder, monkeypatch):
    checkpoints = written(folder, 1)
    folder.write("checkpoints/learner-000001.safetensors", b"")
    with pytest.raises(BadInput, match=r"Every checkpoint .* is damaged"):
        checkpoints.read_learner()
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "FORMAT", 99)
        checkpoints.write_learner(learner_at(2))
    with pytest.raises(BadInput, match="format 99"):
        checkpoints.read_learner()


def test_a_table_that_was_cut_short_by_a_kill_is_no_checkpoint(folder, caplog):
    def killed():
        yield from itertools.islice(table(2), 2)
        raise KeyboardInterrupt

    checkpoints = written(folder, 1)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.write_replay(killed())
    assert (stamps(checkpoints), caplog.messages) == ([1, 1, 1, None], [])
    checkpoints.write_replay(table(3))
    assert stamps(checkpoints) == [3, 3, 3, None]


def test_a_full_disk_keeps_the_last_good_ones_and_fails_only_the_end(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = RunFolder(tmp_path)
    written(folder, 1).write_best(learner_at(1))
    before = sorted(tmp_path.rglob("*"))
    manager = CheckpointManager(folder, CheckpointConfig(keep=1), plan_for().spec)
    monkeypatch.setattr(os, "fsync", full)
    manager.save_learner(learner_at(2))
    manager.save_replay(table(2))
    with pytest.raises(RunFailure, match="No space left"):
        manager.finish(1)
    assert sorted(tmp_path.rglob("*")) == before
    assert Checkpoints(RunFolder(tmp_path), 1).read_learner().counters.updates == 1
    assert manager.saved.counters.updates == 2  # a replaced learner still gets the newest
    assert all("No space left" in line for line in caplog.messages) and len(caplog.messages) == 3
    manager.close(10)


def test_a_disk_that_hangs_holds_up_nothing_and_is_named_at_the_end(tmp_path, monkeypatch, caplog):
    manager, released = (
        CheckpointManager(RunFolder(tmp_path), CheckpointConfig(), plan_for().spec),
        threading.Event(),
    )
    monkeypatch.setattr(os, "fsync", lambda _: released.wait())
    for updates in range(1, 50):
        manager.save_learner(learner_at(updates))
    with pytest.raises(RunFailure, match=r"has not ended within run\.patience"):
        manager.finish(0.1)
    released.set()
    manager.finish(10)
    assert Checkpoints(RunFolder(tmp_path), 1).read_learner().counters.updates == 49
    assert not (tmp_path / "checkpoints" / "learner-000003.safetensors").exists()  # those between were dropped


def test_the_best_policy_stays_the_best_across_starts(folder):
    spec = plan_for().spec
    for scores in ([1, 5, 3], [4]):
        manager = CheckpointManager(folder, CheckpointConfig(), spec)
        for score in scores:
            manager.save_if_best(learner_at(score), Result(score, score))
        manager.close(10)
    assert (PolicyFile.read(folder, "best").weights.version, manager.best.objective) == (5, 5)
    assert CheckpointManager(folder, CheckpointConfig(), spec, start_from="best").saved.counters.updates == 5


def test_a_best_policy_that_a_full_disk_refused_is_written_later_and_not_claimed_until_then(tmp_path, monkeypatch):
    monkeypatch.setattr(async_writer, "_SECONDS_TO_RETRY", 0.05)
    manager = CheckpointManager(RunFolder(tmp_path), CheckpointConfig(), plan_for().spec)
    manager.save_if_best(learner_at(1), Result(1, 1))
    manager.finish(10)
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        manager.save_if_best(learner_at(2), Result(2, 2))
        manager.writer.wait(10)
        assert (manager.best_on_disk.objective, manager.unwritten) == (1, True)
    manager.finish(10)
    assert PolicyFile.read(RunFolder(tmp_path), "best").result.return_mean == manager.best_on_disk.objective == 2


def test_a_folder_that_is_renamed_is_followed_and_one_that_is_deleted_is_not_made_again(tmp_path):
    folder = RunFolder(tmp_path / "first")
    with folder.locked():
        written(folder, 1)
        (tmp_path / "first").rename(tmp_path / "second")
        written(folder, 1)
        MetricsFile(folder).append({"updates": 1})
        assert (list(tmp_path.iterdir()), folder.name) == ([tmp_path / "second"], str(tmp_path / "second"))
        assert (tmp_path / "second" / "checkpoints" / "learner-000002.safetensors").exists()
        shutil.rmtree(tmp_path / "second")
        with pytest.raises(FileNotFoundError):
            written(folder, 1)
    assert not list(tmp_path.iterdir())


def test_a_second_driver_is_kept_out(folder):
    with folder.locked(), pytest.raises(BadInput, match="still running"), RunFolder(folder.name).locked():
        pass


def test_a_failing_disk_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    checkpoints, stat = written(RunFolder(tmp_path), 2), os.stat

    def failing(path, **options):
        if "checkpoints" in Path(path).parts:
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", failing)
    with pytest.raises(BadInput, match="Input/output error"):
        checkpoints.read_learner()


def test_one_thread_writes_until_the_run_ends(tmp_path):
    manager, threads = CheckpointManager(RunFolder(tmp_path), CheckpointConfig(), None), []
    for _ in range(3):
        manager.writer.write("a picture", lambda: threads.append(threading.current_thread()))
        manager.finish(10)
    assert threads == [threads[0]] * 3
    manager.close(10)
    threads[0].join(10)
    assert not threads[0].is_alive()


def test_a_folder_that_refuses_deletions_still_takes_checkpoints(folder, monkeypatch, caplog):
    monkeypatch.setattr(folder, "remove", mock.Mock(side_effect=PermissionError("Access Denied")))
    assert written(folder, 4).read_learner().counters.updates == 4
    assert len(caplog.messages) == 1 and "cannot remove old checkpoints" in caplog.messages[0]


def test_going_back_to_the_best_outlasts_a_kill(folder):
    written(folder, 3).write_best(learner_at(1))
    manager = CheckpointManager(folder, CheckpointConfig(), plan_for().spec, start_from="best")
    manager.secure_start()
    manager.close(10)
    assert Checkpoints(folder, 2).read_learner().counters.updates == 1
