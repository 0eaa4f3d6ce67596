"""Runs that learn from their clients."""

import contextlib
import logging
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.errors import BadInput, RunFailure
from stampede.policies.weights import Weights
from stampede.service.config.load import load_config
from stampede.service.serving.external.gateway import Gateway
from stampede.tensors import to_device
from tests import envs
from tests.end_to_end.commands import Commands
from tests.harness import collector_for, logged, mean_of, plan_for, train_briefly
from tests.jobs import Jobs
from tests.serving.servers import wait_until

HERE = "tests.serving.test_external"
COUNTER = SimpleNamespace(observation_space=spaces.Box(0, 1e6, (2,)), action_space=spaces.Discrete(3, start=5))
MASKED = SimpleNamespace(
    observation_space=spaces.Box(0, 1, (2,)), action_space=spaces.Discrete(4, start=2), action_masks=True
)


@pytest.fixture(autouse=True)
def short_farewell(monkeypatch):
    """Also lets `env.external` import this module."""
    monkeypatch.setitem(sys.modules, HERE, sys.modules[__name__])
    monkeypatch.delenv("STAMPEDE_TOKEN", raising=False)
    monkeypatch.setattr("stampede.service.serving.external.gateway._SECONDS_OF_FAREWELL", 0.2)


def silent_after(seconds):
    return mock.patch.object(Gateway, "_silent_since", lambda *_: time.monotonic() - seconds)


class Run:
    """A gateway and the collector behind it, which plays in a thread."""

    def __init__(self, stack, preset, **overrides):
        self.plan = plan_for(preset, env__external=f"{HERE}:COUNTER", env__port=0, **overrides)
        self.gateway = stack.enter_context(Gateway(self.plan).open("127.0.0.1"))
        self.client = stampede.Client(re.search(r"http\S+\d", self.plan.source.notices[0])[0], patience=0, timeout=20)
        self.collector, self.chunks, self.lock = collector_for(self.plan), [], threading.Lock()
        self.collector.load(Weights.of(self.plan.policy, 0))
        stack.callback(self.collector.close)
        stack.callback(
            stack.enter_context(ThreadPoolExecutor(1)).submit(self._collect, stop := threading.Event()).result
        )
        stack.callback(stop.set)

    def _collect(self, stop):
        while not stop.wait(0.0005):
            with self.lock:
                self.chunks += filter(None, [self.collector.collect(0)])

    def play(self, name, steps, episode=None, first=0, terminated=None):
        """Observes the episode's number and its step. Each action pays 100 times itself, and then the step."""
        episode = episode or self.client.start_episode()
        for step in range(first, first + steps):
            action = self.client.get_action(episode, [name, step])
            self.client.log_returns(episode, 100 * action)
            for _ in range(2):
                self.client.log_returns(episode, step, id=step)
        if terminated is not None:
            self.client.end_episode(episode, [name, first + steps], terminated)
        return episode

    def rows_of(self, name):
        """Plays on until those of a flat chunk that came before have been handed in."""
        count = len(self.chunks)
        while len(self.chunks) < count + 2:
            self.play(0, 8, terminated=True)
        rows = {key: np.concatenate([chunk.rows[key] for chunk in self.chunks]) for key in self.chunks[0].rows}
        own = (rows["observation"][:, 0] == name) & ~(rows["final"] & (rows["step"] == 0))
        return {key: values[own] for key, values in rows.items()}


@pytest.fixture
def opened():
    with silent_after(60), contextlib.ExitStack() as stack:
        yield lambda preset, **overrides: Run(stack, preset, **overrides)


def test_each_row_has_the_rewards_that_followed_its_action_and_episodes_end_as_their_clients_say(opened):
    run = opened("dqn", actors__chunk=4)
    with ThreadPoolExecutor(6) as threads:  # more clients than lanes
        list(threads.map(lambda name: run.play(name, 3 + name, terminated=name % 2), range(1, 7)))
    for name in range(1, 7):
        rows, steps = run.rows_of(name), np.arange(3 + name)
        assert rows["observation"][:, 1].tolist() == rows["step"].tolist() == [*steps, len(steps)]
        assert rows["final"].tolist() == [False] * len(steps) + [True]
        assert (rows["reward"][:-1] == 100 * (rows["action"][:-1] + 5) + steps).all()
        assert (rows["terminated"].sum(), rows["truncated"].sum()) == (name % 2, 1 - name % 2)
        assert rows["terminated" if name % 2 else "truncated"][-2]


def test_an_episode_reaches_the_learner_whole_long_before_its_lane_is_used_again(opened):
    run = opened("dqn", actors__envs=32, actors__chunk=4)
    run.play(1, 3, terminated=False)
    assert run.rows_of(1)["final"].tolist() == [False, False, False, True]


def test_a_silent_client_gives_up_its_lane_only_if_that_is_needed_and_can_then_go_on(opened):
    run = opened("dqn", actors__envs=1, actors__chunk=4)
    stalled = run.play(1, 2)
    with silent_after(0):
        time.sleep(0.3)
        run.play(1, 1, stalled, first=2)
        run.play(2, 1, terminated=True)
    run.play(1, 3, stalled, first=3, terminated=True)
    wait_until(lambda: run.collector.groups[0].state["over"].all())
    with run.lock:
        totals = run.collector.take_totals()
    rows = run.rows_of(1)
    played = ~rows["final"]
    assert rows["observation"][played, 1].tolist() == [0, 1, 3, 4, 5] and rows["step"][played].tolist() == [
        0,
        1,
        0,
        1,
        2,
    ]
    assert rows["final"][2] and rows["step"][2] == 2 and not rows["terminated"][:3].any()
    assert totals["train/return"].terms == 2 and totals["train/return"].sum >= 7 * 500  # each episode once, and whole
    assert mean_of("train/lost_share", totals) == pytest.approx(1 / 3)
    with pytest.raises(BadInput, match="not running"):
        run.client.log_returns(stalled, 1)


def test_a_client_that_never_ends_its_episodes_still_gets_lanes():
    with contextlib.ExitStack() as stack:
        run = Run(stack, "dqn", actors__chunk=4)
        assert len({run.play(name, 3) for name in range(6)}) == 6 > run.plan.config.actors.envs


def test_an_episode_outlives_its_actor(opened):
    run = opened("dqn", actors__chunk=4)
    episode = run.play(1, 2)
    with run.lock:
        run.collector.start_over()
        run.chunks.clear()
    run.play(1, 3, episode, first=2, terminated=True)
    assert run.rows_of(1)["step"].tolist() == [0, 1, 2, 3]


def test_only_a_caller_with_the_secret_gets_lanes(opened):
    run = opened("dqn", actors__chunk=4)
    episode = run.play(1, 2)
    with socket.create_connection(run.plan.source.link[:2]) as stranger:
        stranger.sendall(bytes(32))
        assert stranger.recv(1) == b""
    run.play(1, 1, episode, first=2, terminated=True)
    assert run.rows_of(1)["step"].tolist() == [0, 1, 2, 3]


def test_a_stalled_step_keeps_the_log_prob_of_the_weights_that_chose_it(opened):
    run = opened("ppo-cartpole", actors__chunk=8, algorithm__normalize_observations=False)
    episode, policy = run.play(1, 1), run.plan.policy
    obs = to_device({"observation": np.float32([[1, 0]]), "step": np.int32([0])}, "cpu")
    before = policy.actor_outputs(obs, None)[0].log_softmax(-1)[0].tolist()
    with run.lock, torch.no_grad():
        policy.actor.bias += torch.tensor([0.0, 2, 5])
        run.collector.load(Weights.of(policy, 1))
    while not run.chunks:
        run.play(0, 4, terminated=True)
    run.play(1, 1, episode, first=1, terminated=True)
    while len(run.chunks) < 3:
        run.play(0, 4, terminated=True)
    found = []
    for rows in (chunk.rows for chunk in run.chunks):
        own = (rows["observation"][:-1, :, 0] == 1) & ~rows["final"]
        found += zip(*(rows[key][own].ravel() for key in ("version", "action", "log_prob", "reward")), strict=True)
    (version, action, log_prob, reward), second = found
    assert (version, second[0], reward) == (0, 1, 100 * (action + 5)) and log_prob == pytest.approx(before[action])


def test_an_evaluation_takes_whole_new_episodes_and_replaces_those_that_are_abandoned(opened):
    run = opened("dqn", eval__episodes=2, eval__max_steps=6, actors__chunk=4)
    earlier = run.play(1, 2)
    result = run.gateway.evaluate(Weights.of(run.plan.policy, 1), is_last=False)
    assert run.client.decide(earlier, [1, 2])["version"] == "training"
    assert run.client.decide(run.client.start_episode(), [2, 0])["version"] == "evaluation"
    slow = run.play(3, 1)
    run.play(4, 1, terminated=True)  # it begins too late to count, though it is the first to end
    run.play(3, 2, slow, first=1, terminated=True)
    with silent_after(0):
        wait_until(lambda: not run.gateway._trial.playing)
    run.play(5, 8)
    score = result.result(5)
    assert (score.episodes, score.cut_episodes, score.length_mean) == (2, 1, 4.5)
    assert [total % 100 for total in score.returns] == [sum(range(3)), sum(range(6))]
    assert [len(run.rows_of(name)["step"]) for name in (2, 3, 4)] == [0, 0, 2]


def test_the_last_evaluation_is_given_up_if_no_client_comes(opened):
    run = opened("dqn")
    with silent_after(0.1):
        assert run.gateway.evaluate(Weights.of(run.plan.policy, 1), is_last=True).result(5) is None


def play_until_the_end(url, env, client=None):
    client = client or stampede.Client(url)
    with pytest.raises(RunFailure, match=r"has ended|Cannot reach"):
        while True:
            (observation, info), episode, ended = env.reset(), client.start_episode(), False
            while not ended:
                action = client.get_action(episode, observation, info)
                observation, reward, terminated, truncated, info = env.step(action)
                client.log_returns(episode, np.ravel(action)[0] if isinstance(env, envs.Constant) else reward)
                ended = terminated or truncated
            client.end_episode(episode, observation, terminated, info)


@contextlib.contextmanager
def clients(make_env, count=3):
    """They start once a run says where it listens."""

    def start(record):
        if url := re.search(r"clients call (\S+)\.", record.getMessage()):
            own = [stampede.Client(url[1], patience=0) for _ in range(count)]
            playing.extend(threads.submit(play_until_the_end, url[1], make_env(), client) for client in own)
        return True

    playing, logger = [], logging.getLogger("stampede.service.training.start")
    logger.addFilter(start)
    try:
        with ThreadPoolExecutor(count) as threads:
            yield
    finally:
        logger.removeFilter(start)
    assert [each.result() for each in playing] == [None] * count


@pytest.mark.parametrize(("preset", "box"), [("ppo-cartpole", False), ("dqn-cartpole", False), ("sac", True)])
def test_a_run_learns_from_its_clients_and_is_evaluated_by_them(tmp_path, preset, box):
    """The client pays the action itself."""
    settings = {"env__external": "tests.envs:Constant", "env__kwargs": {"box": box}, "env__port": 0}
    with clients(lambda: envs.Constant(box=box)):
        summary = train_briefly(tmp_path, preset, None, optimizer__lr=0.01, algorithm__gamma=0.5, **settings)
    assert summary.status == "finished" and summary.latest.env_steps == summary.env_steps and summary.eval_return > 3
    assert set(logged(tmp_path, "train/length")) == {4} and stampede.load_policy(tmp_path).act([1]) > 0.75


def test_masks_memory_frames_and_a_resume(tmp_path):
    settings = {"env__external": f"{HERE}:MASKED", "env__port": 0, "env__frame_stack": 2, "run__steps": 100}
    with clients(lambda: envs.Masked("info")):
        first = train_briefly(tmp_path, "ppo", None, model__memory="gru", algorithm__sequence=4, **settings)
    with clients(lambda: envs.Masked("info")):
        assert stampede.resume(tmp_path, {"run.steps": 200, "env.host": "localhost"}).updates > first.updates
    assert max(logged(tmp_path, "learner/log_prob_error")) < 1e-4
    with pytest.raises(BadInput, match="learnt from its clients"):
        stampede.evaluate(tmp_path)
    elsewhere = {"env.factory": "tests.envs:Masked", "env.kwargs": {"where": "info"}}
    assert stampede.evaluate(tmp_path, 2, overrides=elsewhere).return_mean == 6


def test_clients_meet_the_very_policy_that_a_run_starts_from(tmp_path):
    train_briefly(tmp_path / "earlier", "ppo", "Sampled", run__steps=100, eval__episodes=0)
    settings = {"env__external": "tests.envs:Sampled", "env__port": 0, "run__init_from": str(tmp_path / "earlier")}
    with clients(envs.Sampled):
        train_briefly(tmp_path / "later", "ppo", None, run__steps=100, optimizer__lr=1e-12, **settings)
    players = [stampede.load_policy(tmp_path / name, "latest") for name in ("earlier", "later")]
    moments = [player.policy.observations.moments[0] for player in players]
    assert moments[1].count > moments[0].count + 50 > 100
    assert torch.allclose(players[0].policy.actor.weight, players[1].policy.actor.weight)
    with pytest.raises(BadInput, match="no play to imitate"):
        train_briefly(tmp_path / "other", "dqn", None, **settings)


def test_sets_of_rows_and_an_action_with_several_parts(tmp_path):
    settings = {"env__external": "tests.jobs:Jobs", "env__kwargs": {"form": "records", "mixed": True}, "env__port": 0}
    settings |= {"model__sets": [{"rows": "observation.jobs", "action": "action.job"}], "run__steps": 100}
    with clients(lambda: Jobs("records", mixed=True)):  # which refuses an absent row
        assert train_briefly(tmp_path, "ppo", None, **settings).updates > 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env__external": "tests.envs:Relay"}, "observation_space and an action_space"),
        ({"env__external": "tests.envs:Dail"}, "Did you mean Dial"),
        ({"env__host": "0.0.0.0"}, "set STAMPEDE_TOKEN"),
        ({"env__wrappers": ["gymnasium.wrappers:ClipAction"]}, "env.wrappers does not go with"),
        ({"actors__count": 2}, "actors.count does not go with"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, words):
    with pytest.raises(BadInput, match=words):
        train_briefly(tmp_path, env=None, **{"env__external": "tests.envs:Dial", "env__port": 0} | settings)


def test_a_preset_has_lanes_for_sixteen_clients_and_short_evaluations():
    sac, ppo = (load_config(preset, ["env.external=a:B"]) for preset in ("sac", "ppo-cartpole"))
    assert (sac.actors.total_envs, sac.actors.envs, ppo.eval.episodes, ppo.run.target_return) == (None, 16, 10, None)


@pytest.mark.thorough
def test_on_ray_the_clients_outlive_a_killed_actor_and_a_signal_ends_the_run(tmp_path):
    commands = Commands(tmp_path)
    words = (
        "ppo-cartpole env.external=tests.envs:Constant env.port=0 actors.envs=4 actors.chunk=32 learner.batch_size=32"
    )
    trainer = commands.start(commands.train_command(f"{words} wandb.mode=disabled run.log_seconds=0.2"))
    with ThreadPoolExecutor(2) as threads:
        try:
            url = next(found[1] for line in trainer.stdout if (found := re.search(r"clients call (\S+)\.", line)))
            playing = [threads.submit(play_until_the_end, url, envs.Constant()) for _ in range(2)]
            commands.wait_for_more(trainer)
            psutil.Process(commands.roles["actor 0"]["pid"]).kill()
            commands.wait_until(trainer, lambda: commands.column("restarts/actors")[-1])
            commands.wait_for_more(trainer)
            assert not any(each.done() for each in playing)
        finally:
            trainer.send_signal(signal.SIGTERM)
        commands.finish(trainer)
    assert [each.result() for each in playing] == [None] * 2 and commands.summary["status"] == "stopped"
