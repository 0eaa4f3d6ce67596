"""A run's folder in an object store: s3fs against moto's server on loopback. Needs `moto[server]` and `s3fs`."""

import time

import fsspec
import pytest

import stampede
from stampede.errors import BadInput
from stampede.learner.worker import LearnerWorker
from stampede.service.files.storage import Storage
from tests.service.test_training import BRIEF

pytestmark = pytest.mark.thorough


@pytest.fixture
def s3(tmp_path, monkeypatch):
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    yield fsspec.filesystem("s3")
    server.stop()


def test_a_mistyped_bucket_is_named_and_not_created(s3):
    with pytest.raises(BadInput, match="no bucket or top folder named mistyped"):
        stampede.train("dqn-cartpole", BRIEF | {"run.dir": "s3://mistyped/run"})
    assert "mistyped" not in s3.ls("", refresh=True)


def test_the_end_of_a_run_waits_out_an_outage_and_the_run_resumes(s3, monkeypatch, capsys):
    s3.mkdir("runs")
    put, save, outage = type(s3)._call_s3, LearnerWorker.save, []

    async def unreliable(own, method, *args, **kwargs):
        if outage and time.monotonic() < outage[0]:
            raise ConnectionError("the store is away")
        return await put(own, method, *args, **kwargs)

    monkeypatch.setattr(type(s3), "_call_s3", unreliable)
    monkeypatch.setattr(LearnerWorker, "save", lambda own: outage.append(time.monotonic() + 3) or save(own))
    monkeypatch.setattr(LearnerWorker.save, "__name__", "save")
    summary = stampede.train("dqn-cartpole", BRIEF | {"run.dir": "s3://runs/first", "eval.every_seconds": 1e6})
    assert (summary.status, "the store is away" in capsys.readouterr().out) == ("finished", True)
    stampede.resume("s3://runs/first", {"run.updates": 25})
    assert "checkpoint at update 20" in capsys.readouterr().out


def test_a_connection_error_of_s3fs_is_explained(s3, monkeypatch):
    s3.mkdir("refusing")
    (storage := Storage("s3://refusing/first")).write("file", b"1")

    async def refused(*_, **__):
        raise pytest.importorskip("botocore.exceptions").EndpointConnectionError(endpoint_url="the store")

    monkeypatch.setattr(type(s3), "_call_s3", refused)
    with pytest.raises(BadInput, match="Cannot reach s3://refusing/first: Could not connect"):
        storage.read("file")


def test_a_folder_of_folders_is_removed(s3):
    s3.mkdir("nested")
    storage = Storage("s3://nested/run")
    for name in ("kept", "replay/index", "replay/shard-000/rows", "replay/shard-001/rows"):
        storage.write(name, b"1")
    storage.remove("replay")
    assert storage.list("") == ["kept"]
