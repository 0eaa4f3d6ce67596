import pickle

import numpy as np
import pytest

import stampede
from stampede.errors import BadInput
from stampede.service.files.folder import RunFolder
from stampede.service.files.storage import Outages, Storage, mounted
from stampede.service.files.tensor_file import Damaged, read_tensors, write_tensors
from tests.flaky_store import FlakyStore
from tests.harness import train_briefly


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(FlakyStore, "away_until", 0)
    return f"flaky://bucket/{tmp_path.name}"


@pytest.mark.parametrize("method", ["exists", "list", "size", "sizes", "read", "remove"])
def test_a_store_s_own_errors_are_explained_and_are_os_errors(uri, method):
    (storage := Storage(uri)).write("file", b"1")
    FlakyStore.go_away(60)
    with pytest.raises(BadInput, match=f"Cannot reach {uri}: the store is away") as raised:
        getattr(storage, method)("file")
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), OSError)


def test_a_checkpoint_that_cannot_be_reached_is_not_taken_for_damaged(uri):
    write_tensors(storage := Storage(uri), "file", {"a": np.ones(1)}, {})
    FlakyStore.go_away(60)
    with pytest.raises(BadInput) as raised:
        read_tensors(storage, "file")
    assert not isinstance(raised.value, Damaged)


def test_a_short_outage_is_waited_out_and_a_long_one_delays_only_once(uri, monkeypatch, caplog):
    monkeypatch.setattr("stampede.service.files.storage._SECONDS_TO_RETRY", 0.01)
    storage = Storage(uri, Outages(0.3))
    FlakyStore.go_away(0.05)
    storage.write("file", b"1")
    assert storage.read("file") == b"1" and len(caplog.messages) == 1
    FlakyStore.go_away(60)
    for _ in range(2):
        with pytest.raises(OSError, match="away"):
            storage.read("file")
        monkeypatch.setattr("time.sleep", pytest.fail)


def test_a_run_in_a_mounted_folder_arrives_whole_at_the_other_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    served = Storage(tmp_path / "driver")
    with mounted("elsewhere/run", lambda method, *args, **kwargs: getattr(served, method)(*args, **kwargs)):
        summary = train_briefly("elsewhere/run")
    assert not (tmp_path / "elsewhere").exists()
    assert (RunFolder(tmp_path / "driver").read_summary().best, summary.run_dir) == (summary.best, "elsewhere/run")
    assert "last eval/return" in stampede.compare(tmp_path / "driver")
