"""A start of a run as a whole, on the local backend: what survives its faults."""

import contextlib
import dataclasses
import errno
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import stampede
from stampede import signals
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from stampede.learner.learner import Learner
from stampede.service.files import checkpoint_manager
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.files.policy_file import PolicyFile
from stampede.service.files.storage import Storage
from stampede.service.files.stored import stored_request
from stampede.service.training import rescue, watchdog
from stampede.service.training.watchdog import Watchdog
from tests.envs import Constant, Dial
from tests.harness import SMALL, logged, train_briefly
from tests.logs import clean_log, saved

BRIEF = SMALL | {"run.backend": "local", "run.updates": 20, "eval.episodes": 2, "wandb.mode": "disabled"}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    settings = BRIEF | {"run.dir": str(tmp_path / "run")}
    return lambda *callbacks, **more: stampede.train("dqn-cartpole", settings | more, *callbacks)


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
    assert Checkpoints(RunFolder(run), 2).read_best().counters.updates == 60


def test_a_resume_that_is_interrupted_before_a_checkpoint_leaves_the_settings_as_they_were(train):
    class Interrupting(stampede.Callback):
        def on_start(self, run):
            signal.raise_signal(signal.SIGINT)

    run = train().run_dir
    assert stampede.resume(run, {"optimizer.lr": 1e4, "run.updates": 99}, callbacks=[Interrupting()]).interrupted
    assert stored_request(RunFolder(run)).config().optimizer.lr < 1


def test_a_ruined_policy_that_ties_does_not_displace_the_best_checkpoint(train):
    run = train(**{"env.factory": "tests.envs:Constant"}).run_dir
    assert stampede.resume(run, {"optimizer.lr": 30, "run.updates": 40}).latest.updates == 40
    assert Checkpoints(RunFolder(run), 2).read_best().counters.updates == 20


def test_without_evaluations_the_last_checkpoint_before_new_settings_is_kept(tmp_path):
    data = {"dataset.path": saved(tmp_path, clean_log(discrete=True)), "dataset.action_count": 2, "dataset.holdout": 0}
    run = stampede.train("bc", BRIEF | data | {"run.dir": tmp_path / "run"}).run_dir
    for settings in ({"run.updates": 40}, {"run.updates": 60, "optimizer.lr": 30}, {"run.updates": 80}):
        stampede.resume(run, settings)
    assert Checkpoints(RunFolder(run), 2).read_best().counters.updates == 40


def test_settings_that_fail_an_actor_at_once_are_not_kept_either(train, monkeypatch):
    run = train().run_dir
    monkeypatch.setattr(Envs, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stampede.resume(run, {"run.updates": 5000, "checkpoint.replay": False})
    assert stored_request(RunFolder(run)).config().run.updates == 20


@pytest.fixture
def no_space_for(tmp_path, monkeypatch):
    """Makes the run's folder refuse the files that have this text in their names."""
    refused = []

    def full(storage, name, data, private=False, write=Storage.write):
        if storage.local == tmp_path / "run" and any(text in name for text in refused):
            raise OSError(errno.ENOSPC, "No space left")
        write(storage, name, data, private)

    monkeypatch.setattr(Storage, "write", full)
    monkeypatch.setattr(checkpoint_manager, "_SECONDS_OF_OUTAGE", 0)
    return refused.append


def test_weights_that_the_folder_will_not_take_are_kept_on_this_machine(train, tmp_path, no_space_for, capsys):
    no_space_for("safetensors")
    with pytest.raises(RunFailure, match="No space left"):
        train()
    assert RunFolder(tmp_path / "run").read_json("summary.json")["best_eval_return"] is None
    refuge = re.search(r"They are in (.+), which", capsys.readouterr().out)[1]
    assert stampede.evaluate(refuge, episodes=1).episodes == 1
    stampede.resume(refuge, {"run.updates": 21})
    assert "checkpoint at update 20" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["policy-latest", "policy-best", "summary"])
def test_a_run_that_cannot_write_one_file_of_its_result_has_failed(train, no_space_for, capsys, name):
    no_space_for(name)
    with pytest.raises(RunFailure, match="No space left"):
        train()
    assert ("They are in" in capsys.readouterr().out) == name.startswith("policy")


def test_a_run_that_cannot_write_its_metrics_has_failed(train, tmp_path, monkeypatch):
    monkeypatch.setattr(MetricsFile, "append", mock.Mock(side_effect=OSError("No space left")))
    with pytest.raises(RunFailure, match=r"could not save metrics\.jsonl"):
        train()
    assert RunFolder(tmp_path / "run").read_summary().status == "failed"


def test_a_run_that_ends_before_its_first_update_has_no_policy_until_it_is_resumed(train, tmp_path):
    run, long_warmup = tmp_path / "run", {"replay.warmup": 200_000, "replay.capacity": 300_000, "run.steps": None}
    with pytest.raises(RunFailure, match="before its first update"):
        train(**long_warmup | {"run.seconds": 0.2, "eval.every_seconds": 0.01, "run.target_return": 1})
    assert RunFolder(run).read_summary().best is None
    for use in (stampede.load_policy, stampede.evaluate, lambda run: stampede.export(run, tmp_path / "policy.pt2")):
        with pytest.raises(BadInput, match="has had no update"):
            use(run)
    assert stampede.resume(run, {"run.seconds": None, "replay.warmup": 50}).best.updates > 0


def test_a_warm_start_has_a_policy_before_its_first_update(train, tmp_path):
    settings = {"run.init_from": train().run_dir, "run.dir": tmp_path / "warm", "run.seconds": 1e-9}
    assert train(**settings).best.updates == 0
    assert stampede.evaluate(tmp_path / "warm", 1).policy == "best"


def test_a_random_network_that_an_earlier_release_called_the_best_is_passed_over(train):
    folder = RunFolder(train().run_dir)
    file = PolicyFile.read(folder, "best")
    result = dataclasses.replace(file.result, objective=1e9, updates=0)
    dataclasses.replace(file, weights=dataclasses.replace(file.weights, updates=0), result=result).write(folder, "best")
    assert stampede.evaluate(folder.name, 1).policy == "latest"
    assert stampede.resume(folder.name, {"run.updates": 30}).best.updates == 30


def test_a_secret_lies_only_in_the_private_config_and_may_change_at_a_resume(train, tmp_path, capsys):
    def simulator(password, url, prices):
        return gym.make("CartPole-v1")

    kwargs = {"password": "made-up-1", "url": "db://me:made-up-2@db", "prices": "db:prices@20240101"}
    settings = {"env.factory": simulator, "env.kwargs": kwargs, "eval.env_kwargs.password": "made-up-3"}
    run = Path(train(**settings).run_dir)
    with pytest.raises(BadInput, match=r"env\.kwargs cannot change") as refusal:
        stampede.resume(run, {"env.kwargs.prices": "db:prices@20250101"})
    stampede.resume(run, {"run.updates": 30, "env.kwargs.password": "made-up-4"})
    assert "made-up" not in f"{refusal.value} {stampede.evaluate(run, 1)} {capsys.readouterr()}"
    holders = [path for path in run.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o777) for path in holders] == [("config.yaml", 0o600)]


def test_a_rescue_that_fails_after_a_signal_is_tried_again_at_the_end(train, no_space_for, monkeypatch, capsys):
    class Stopping(stampede.Callback):
        def on_metrics(self, run, row):
            if row["updates"] and not sent:
                sent.append(signal.raise_signal(signal.SIGTERM))

    def once_broken(*arguments):
        monkeypatch.setattr(rescue.Rescue, "_copy_to", copy_to)
        raise BadInput("no room")

    sent, copy_to, wrapper = [], rescue.Rescue._copy_to, "gymnasium.wrappers:RecordEpisodeStatistics"
    no_space_for("safetensors")
    monkeypatch.setattr(rescue.Rescue, "_copy_to", once_broken)
    monkeypatch.setattr(rescue, "SECONDS_IN_A_HURRY", 0)
    monkeypatch.setattr(checkpoint_manager, "SECONDS_IN_A_HURRY", 1)
    with pytest.raises(RunFailure, match="No space left"):
        train([Stopping()], **{"run.updates": None, "run.log_seconds": 0.1, "env.wrappers": [wrapper]})
    refuge = re.search(r"(?s)no room.*They are in (.*?), which", capsys.readouterr().out)[1]
    assert stampede.load_policy(refuge).act([0, 0, 0, 0]) in (0, 1)


def test_after_a_signal_weights_are_rescued_while_the_disk_still_stalls(train, tmp_path, monkeypatch):
    rescued, in_time = threading.Event(), []

    def stalled(storage, name, data, private=False, write=Storage.write):
        if storage.local == tmp_path / "run" and name.endswith("safetensors") and not in_time:
            in_time.append(rescued.wait(20))
        write(storage, name, data, private)
        if storage.local != tmp_path / "run" and "policy-latest" in name:
            rescued.set()

    def signalled(learner, message, learn=Learner.start_block):
        if learner.updates and not sent:
            sent.append(signal.raise_signal(signal.SIGTERM))
        return learn(learner, message)

    sent = []
    monkeypatch.setattr(Storage, "write", stalled)
    monkeypatch.setattr(Learner, "start_block", signalled)
    monkeypatch.setattr(rescue, "SECONDS_IN_A_HURRY", 0.3)
    assert train(**{"run.updates": None}).interrupted and set(in_time) == {True}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_and_its_echo_stop_the_run_with_a_checkpoint(train, monkeypatch, name):
    learn, sent = Learner.start_block, []

    def signalled(learner, message):
        while learner.updates and len(sent) < 2:
            sent.append(signal.raise_signal(signal.Signals[name]))
        return learn(learner, message)

    monkeypatch.setattr(Learner, "start_block", signalled)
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


def test_a_hang_is_bounded_in_another_thread_too(train):
    settings = {"env.factory": "tests.envs:Hanging", "env.kwargs.methods": ["reset"], "run.patience": 0.5}
    with ThreadPoolExecutor() as pool, pytest.raises(RunFailure, match=r"(?s)no progress.*envs\.py.* in reset"):
        pool.submit(train, **settings).result(20)


def test_a_thread_that_cannot_be_interrupted_is_known_to_be_stuck():
    def blocked():
        with pytest.raises(RunFailure), Watchdog(0.1, "A test"):
            lock.acquire(timeout=20)
            time.sleep(0)

    with (lock := threading.Lock()):
        (thread := threading.Thread(target=blocked)).start()
        while thread.is_alive() and thread not in watchdog.stuck:
            time.sleep(0.05)
        assert "in blocked" in watchdog.stuck[thread]
    thread.join()
    assert thread not in watchdog.stuck


def test_a_thread_that_answers_each_interruption_is_not_stuck():
    def stubborn():
        with Watchdog(0.1, "A test"):
            for _ in range(4):
                with contextlib.suppress(BaseException):
                    wait()
            return threading.current_thread() in watchdog.stuck

    def wait():
        while True:
            time.sleep(0.01)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(stubborn).result(20) is False


def test_an_environment_that_hangs_later_on_the_local_backend_is_named(train):
    class Tiring(Constant):
        steps = 0

        def step(self, action):
            self.steps += 1
            time.sleep(60 * (self.steps > 5))
            return super().step(action)

    with pytest.raises(RunFailure, match=r"(?s)no progress for run\.patience=2 seconds.* in step"):
        train(**{"env.factory": Tiring, "run.patience": 2})


def test_the_first_read_of_a_resume_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(Storage, "exists", lambda *_: time.sleep(60))
    with pytest.raises(RunFailure, match="Reading the run has made no progress"):
        stampede.resume(tmp_path, {"run.patience": 0.3})


def test_a_read_from_a_stalled_disk_is_bounded(train, monkeypatch):
    run, read = train().run_dir, Storage.read
    monkeypatch.setattr(
        Storage, "read", lambda own, name, *span: time.sleep(60 * ("rows" in name)) or read(own, name, *span)
    )
    with pytest.raises(RunFailure, match="Reading replay has made no progress"):
        stampede.resume(run, {"run.updates": 40, "run.patience": 3})


def with_a_window():
    space = gym.spaces.Dict(rows=gym.spaces.Box(0, 16, (16,)), other=gym.spaces.Box(0, 1, (2,)))
    shown = {"rows": np.arange(16, dtype=np.float32), "other": np.zeros(2, np.float32)}
    return gym.wrappers.FrameStackObservation(gym.wrappers.TransformObservation(Dial(), lambda _: shown, space), 16)


def test_the_same_command_resumes_an_older_run_that_has_added_to_the_user_s_list_of_vectors(tmp_path):
    settings = {"env__factory": with_a_window, "model__vectors": ["observation.other"], "run__resume": True}
    fitted = {"model__vectors": ["observation.other", "observation.rows"], "model__input_version": 2}
    train_briefly(tmp_path, run__steps=64, **settings | fitted)
    assert train_briefly(tmp_path, run__steps=128, **settings).env_steps >= 128


def test_without_evaluation_a_run_has_no_evaluator_and_hands_out_its_latest_policy(tmp_path):
    summary = train_briefly(tmp_path, eval__episodes=0)
    assert (summary.status, summary.eval_return, logged(tmp_path, "eval/return")) == ("finished", None, [])
    assert "evaluator" not in (tmp_path / "roles.json").read_text()
    assert stampede.evaluate(tmp_path, 2).policy == "latest"
    with pytest.raises(BadInput, match="at least 1 episode"):
        stampede.evaluate(tmp_path, 0)
    with pytest.raises(BadInput, match="never reaches a target"):
        stampede.resume(tmp_path, {"run.steps": 900, "run.target_return": 5})
