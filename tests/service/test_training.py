"""A start of a run as a whole, on the local backend: what survives its faults."""

import errno
import re
import signal
import time
from pathlib import Path

import pytest

import stampede
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from stampede.learner.learner import Learner
from stampede.service import signals
from stampede.service.files import checkpoint_manager
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.files.storage import Storage
from stampede.service.files.stored import stored_request
from tests.harness import SMALL

BRIEF = SMALL | {"run.backend": "local", "run.updates": 20, "eval.episodes": 2, "wandb.mode": "disabled"}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return lambda **more: stampede.train("dqn-cartpole", BRIEF | {"run.dir": str(tmp_path / "run")} | more)


def test_a_resume_that_fails_at_once_leaves_the_settings_as_they_were(train, capsys):
    run = train().run_dir
    before = Path(run, "config.yaml").read_text()
    with pytest.raises(RunFailure):
        stampede.resume(run, {"optimizer.lr": 1e30, "run.updates": 5000})
    assert "likely to diverge with optimizer.lr=1e+30" in capsys.readouterr().out
    assert Path(run, "config.yaml").read_text() == before
    assert stampede.resume(run, {"run.updates": 40}).updates == 40
    assert stored_request(RunFolder(run)).config().run.updates == 40


def test_a_run_goes_on_from_its_best_policy(train, capsys):
    run = train(**{"env.factory": "tests.envs:Fading"}).run_dir
    stampede.resume(run, {"run.updates": 60})
    stampede.resume(run, checkpoint="best")
    assert re.findall(r"from the checkpoint at update (\d+)", capsys.readouterr().out) == ["20", "20"]
    Path(run, "checkpoints", "learner-best.safetensors").unlink()
    with pytest.raises(BadInput, match=r"There is no .*learner-best"):
        stampede.resume(run, checkpoint="best")
    stampede.resume(run, {"run.updates": 80})  # as for a run of an earlier release
    assert Checkpoints(RunFolder(run), 2, print).read_best().counters.updates == 60


def test_settings_that_fail_an_actor_at_once_are_not_kept_either(train, monkeypatch):
    run = train().run_dir
    monkeypatch.setattr(Envs, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stampede.resume(run, {"run.updates": 5000, "checkpoint.replay": False})
    assert stored_request(RunFolder(run)).config().run.updates == 20


def test_weights_that_the_folder_will_not_take_are_kept_on_this_machine(train, tmp_path, monkeypatch, capsys):
    write = Storage.write

    def full(storage, name, data):
        if storage.local == tmp_path / "run" and name.endswith("safetensors"):
            raise OSError(errno.ENOSPC, "No space left")
        write(storage, name, data)

    monkeypatch.setattr(Storage, "write", full)
    monkeypatch.setattr(checkpoint_manager, "_SECONDS_OF_OUTAGE", 0)
    with pytest.raises(RunFailure, match="No space left"):
        train()
    assert RunFolder(tmp_path / "run").read_json("summary.json")["best_eval_return"] is None
    refuge = re.search(r"They are in (.+), which", capsys.readouterr().out)[1]
    assert stampede.evaluate(refuge, episodes=1).episodes == 1
    stampede.resume(refuge, {"run.updates": 21})
    assert "checkpoint at update 20" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_and_its_echo_stop_the_run_with_a_checkpoint(train, monkeypatch, name):
    learn, sent = Learner.learn, []

    def signalled(learner, message):
        while learner.updates and len(sent) < 2:
            sent.append(signal.raise_signal(signal.Signals[name]))
        return learn(learner, message)

    monkeypatch.setattr(Learner, "learn", signalled)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    summary = train(**{"run.updates": None})
    assert signal.signal(signal.SIGHUP, before) is signal.SIG_DFL
    assert (summary.status, summary.reason) == ("stopped", name)
    assert Path(summary.run_dir, "checkpoints", "learner-000001.safetensors").exists()


def test_a_later_signal_does_not_wait(monkeypatch):
    monkeypatch.setattr(signals, "_SECONDS_OF_ECHO", 0)
    with signals.stop_requests(), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("methods", [["reset"], ["close"], ["reset", "close"]])
def test_an_environment_that_hangs_at_the_start_is_named(train, methods):
    settings = {"env.factory": "tests.envs:Hanging", "env.kwargs.methods": methods, "run.patience": 0.5}
    with pytest.raises(
        RunFailure, match=rf"(?s)no progress for run\.patience=0\.5 seconds.*envs\.py.* in {methods[0]}"
    ):
        train(**settings)


def test_a_read_from_a_stalled_disk_is_bounded(train, monkeypatch):
    run, read = train().run_dir, Storage.read
    monkeypatch.setattr(
        Storage, "read", lambda own, name, *span: time.sleep(60 * ("rows" in name)) or read(own, name, *span)
    )
    with pytest.raises(RunFailure, match="Reading replay has made no progress"):
        stampede.resume(run, {"run.updates": 40, "run.patience": 3})
