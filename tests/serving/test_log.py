"""`--log`, from clients' requests to a dataset."""

import contextlib
import itertools
import re
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import stampede
from stampede.datasets.config import DatasetConfig
from stampede.errors import BadInput, RunFailure
from stampede.service.training.learnt import Learnt, sample_of
from tests.datasets.reading import read
from tests.end_to_end.commands import ROOT, STAMPEDE, Commands
from tests.envs import Masked, Sampled
from tests.harness import train_briefly
from tests.jobs import Jobs
from tests.serving.servers import call, policy_file, served


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return policy_file(tmp_path_factory.mktemp("policy"), "dqn", None, env__id="CartPole-v1")


def seen(number):
    return [0, number, 0, 0]


def play(client, env, seed):
    """The answers. Each reward is logged twice, and only after the episode's end."""
    episode, (observation, info), answers = client.start_episode(), env.reset(seed=seed), []
    while True:
        answer = client.decide(episode, observation, info)
        observation, reward, terminated, truncated, info = env.step(answer["action"])
        answers.append(answer | {"reward": reward})
        if terminated or truncated:
            break
    client.end_episode(episode, observation, terminated, info)
    for answer in answers * 2:
        client.log_returns(episode, answer["reward"], answer["step"], id=answer["step"])
    return answers


@pytest.mark.parametrize(
    ("preset", "env", "kwargs", "frames", "then"),
    [
        ("dqn", Masked, {"where": "info"}, 1, "iql"),
        ("ppo", Masked, {}, 2, "cql-cartpole"),
        ("sac", Sampled, {"observations": "nested", "actions": "lopsided"}, 1, "bc"),
        ("ppo", Masked, {"multi": True}, 1, "iql"),
        ("dqn", Jobs, {"slots": 10}, 1, "iql"),
    ],
)
def test_what_was_served_is_logged_and_a_policy_learnt_from_it_can_take_over(
    tmp_path, preset, env, kwargs, frames, then
):
    settings = {"env__factory": f"{env.__module__}:{env.__name__}", "env__kwargs": kwargs, "env__frame_stack": frames}
    file, log = policy_file(tmp_path, preset, None, **settings), tmp_path / "log"
    world = gym.wrappers.TimeLimit(env(**kwargs), 6)
    with served(file, log=log, explore=0.5) as client:
        answers = [answer for seed in range(4) for answer in play(client, world, seed)]
        spec = stampede.load_policy(file).policy.spec
        rows = sample_of(DatasetConfig(log), spec, Learnt(), 1000)
        rows = {key: column[~rows["final"]] for key, column in rows.items()}
        for key, logged in (("reward", rows["reward"]), ("probability", np.exp(rows["log_probability"]))):
            np.testing.assert_allclose(logged, [answer[key] for answer in answers], rtol=1e-5)
        actions = spec.action_tree.encode(np.array([answer["action"] for answer in answers]))
        np.testing.assert_allclose(rows["action"], actions, atol=1e-6)
        is_best = (rows["action"] == rows["served_action"]).reshape(len(answers), -1).all(1)
        assert is_best.tolist() == [answer["probability"] > 0.49 for answer in answers]

        offline = {"dataset__path": log, "env__id": None, "run__steps": None, "run__updates": 3}
        run = train_briefly(tmp_path / "run", then, None, **offline).run_dir
        assert stampede.load_policy(run).policy.spec == spec
        version = client.change_policy(run)
        assert {answer["version"] for answer in play(client, world, 9)} == {version} != {answers[0]["version"]}


def test_whatever_was_acknowledged_survives_sigkill(plain, tmp_path):
    commands, acknowledged = Commands(tmp_path), []
    server = commands.start([*STAMPEDE, "serve", str(plain), "--port", "0", "--log", "my log"])

    def work(first):
        with contextlib.suppress(RunFailure):
            for number in itertools.count(first, 8):
                episode = client.start_episode()
                client.get_action(episode, seen(number))
                client.log_returns(episode, number)
                client.end_episode(episode, terminated=True)
                acknowledged.append(number)
                if len(acknowledged) >= 200:
                    server.kill()

    try:
        client = stampede.Client(re.search(r"http://127.0.0.1:\d+", server.stdout.readline())[0], patience=0)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        server.kill()
    commands.finish(server, -signal.SIGKILL)
    rows = read(tmp_path / "my log")[1]
    assert len(acknowledged) >= 200 and set(acknowledged) <= set(rows["reward"])
    assert (rows["observation"][:, 1] == rows["reward"]).all()


def test_an_episode_may_go_from_server_to_server(plain, tmp_path):
    with served(plain, log=tmp_path) as one, served(plain, log=tmp_path) as other:
        episode = one.start_episode()
        for step, client in enumerate([one, other, other]):
            client.get_action(episode, seen(step))
            client.log_returns(episode, 10 + step, id=step)
        other.end_episode(episode, seen(3))
        one.log_returns(episode, 10, step=0, id=0)
    _, rows, dataset = read(tmp_path)
    assert (rows["observation"][:, 1].tolist(), rows["reward"].tolist(), dataset.episodes) == (
        [0, 1, 2],
        [10, 11, 12],
        1,
    )
    assert [path.suffix for path in tmp_path.iterdir()] == [".sqlite"] * 2


def test_a_request_that_cannot_be_written_is_not_acknowledged_and_can_be_repeated(plain, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with served(plain, log=tmp_path) as client:
        episode = client.start_episode()
        client.get_action(episode, seen(0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))  # as on a full disk
        try:
            status, answer = call(client.url, f"/episodes/{episode}/reward", {"reward": 5})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 503 and "has not counted" in str(answer)
        client.log_returns(episode, 5)
        client.end_episode(episode, terminated=True)
    assert read(tmp_path)[1]["reward"].tolist() == [5]


@pytest.mark.parametrize(
    ("log", "message"), [("s3://bucket/log", "on a disk"), (__file__, "Cannot write a decision log")]
)
def test_a_log_that_cannot_be_written_is_refused_at_the_start(plain, log, message):
    with pytest.raises(BadInput, match=message), served(plain, log=log):
        pass


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_warehouse_changes_to_a_better_policy(tmp_path):
    commands = Commands(shutil.copytree(ROOT / "examples" / "warehouse", tmp_path / "warehouse"))
    output, _ = commands.start([sys.executable, "serve_and_learn.py"], WANDB_MODE="disabled").communicate()
    before, after = map(float, re.search(r"Shipped (\S+) bins a shift before, and (\S+) after", output).groups())
    assert "Verdict: better" in output and after > 1.3 * before
