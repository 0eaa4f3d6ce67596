"""The process that plays an environment is the one that inspects it."""

import importlib
import os
from unittest import mock

import gymnasium as gym
import pytest

import stampede
from stampede.errors import BadInput
from stampede.service.launchers.hosts import Inheritance
from stampede.service.launchers.own_files import local_modules, named_variables
from tests import simulators
from tests.end_to_end.commands import QUIET, STAMPEDE, needs_ray_start
from tests.harness import plan_for, train_briefly
from tests.simulators import sizes_made

ONLY_ONE = "ppo-vector env.vector_factory=tests.simulators:OnlyOne actors.envs=6 actors.chunk=8 learner.batch_size=16"


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").mkdir()
    yield tmp_path / "log"
    simulators.made.clear()


def train(folder, log, **settings):
    only_one = {"env__vector_factory": "tests.simulators:OnlyOne", "env__kwargs": {"log": str(log)}}
    return train_briefly(folder, "ppo-vector", env=None, actors__envs=6, run__steps=200, **only_one | settings)


def as_in_a_new_process():
    assert simulators.made.pop().closed


def test_training_a_warm_start_and_an_evaluation_with_a_video_each_make_one_batch(tmp_path, log):
    train(tmp_path / "first", log, eval__episodes=0, run__lockstep=True)
    as_in_a_new_process()
    train(tmp_path / "warm", log, eval__episodes=0, run__init_from=tmp_path / "first")
    as_in_a_new_process()
    assert stampede.evaluate(tmp_path / "warm", 3, video=tmp_path / "film.mp4").returns == [5, 5, 5]
    as_in_a_new_process()
    assert sizes_made(log) == [[6, 6, 3]]


def test_evaluation_in_the_learner_s_process_is_refused_with_the_remedy(tmp_path, log):
    with pytest.raises(BadInput, match=r"already exists.*run\.backend=ray.*eval\.episodes=0"):
        train(tmp_path / "run", log)


def test_a_refused_run_closes_its_batch(tmp_path, log):
    with pytest.raises(BadInput, match="never reaches a target"):
        train(tmp_path / "run", log, eval__episodes=0, run__target_return=1)
    as_in_a_new_process()


def test_a_batch_without_reset_is_not_made_again_for_its_first_episodes(tmp_path, log, monkeypatch):
    monkeypatch.delattr(simulators.OnlyOne, "reset")
    train(tmp_path / "run", log, eval__episodes=0)
    assert sizes_made(log) == [[6]]


def test_the_wrappers_that_are_played_keep_nothing_of_their_trials():
    def batch(num_envs, device):
        return simulators.Counting(gym.make_vec("CartPole-v1", num_envs))

    assert plan_for("ppo", env__vector_factory=batch).source.kept.batch.env.seen == 0


@pytest.mark.thorough
def test_on_ray_the_learner_and_the_evaluator_make_one_batch_each_and_the_driver_none(commands, log):
    kwargs = f"env.kwargs.log={log} env.kwargs.refuses_driver=true eval.env_kwargs.pay=2"
    commands.train(f"{ONLY_ONE} {kwargs} run.updates=5 eval.episodes=2 eval.envs=2 eval.video_seconds=0 {QUIET}")
    assert sizes_made(log) == [[2], [2], [6]]  # one more process has inspected the conditions of evaluation
    assert (log / str(commands.roles["learner"]["pid"])).read_text() == "6\n"
    assert (commands.summary["eval_return"], commands.summary["restarts"]) == (10, 0)


def test_a_cluster_is_sent_the_modules_that_a_factory_imports_only_when_it_is_called(tmp_path, monkeypatch):
    files = {"lazy_task.py": "def make():\n    import lazy_engine", "lazy_engine/core.py": "from lazy_maps import MAP"}
    for name, text in (files | {"lazy_maps.py": "", "lazy_entry.py": "", "unrelated.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("lazy_task")
    monkeypatch.setitem(gym.registry, "Lazy-v0", gym.envs.registration.EnvSpec("Lazy-v0", "lazy_entry:Task"))
    assert [path.name for path in local_modules()] == ["lazy_engine", "lazy_entry.py", "lazy_maps.py", "lazy_task.py"]


def test_only_the_variables_that_the_user_s_files_name_travel_and_a_node_keeps_its_own(tmp_path, monkeypatch):
    given = dict.fromkeys(
        ["RENT", "SIM_HOME", "SIM_PASSWORD", "SIM_TOKEN_PROD", "GITHUB_PAT", "CUDA_VISIBLE_DEVICES"], "5"
    )
    (tmp_path / "reads_variables.py").write_text(f"NAMES = {list(given)}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("reads_variables")
    with mock.patch.dict(os.environ, given | {"UNNAMED".lower(): "5"}, clear=True):
        inherited = Inheritance({}, named_variables(), [])
    with mock.patch.dict(os.environ, {"SIM_HOME": "/opt"}, clear=True):
        inherited.apply()
        assert dict(os.environ) == {"RENT": "5", "SIM_HOME": "/opt"}


SHOP = """
import os, gymnasium as gym, numpy as np

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.reset()[0], PRICE * float(os.environ.get("RENT", 0)), True, False, {}
"""


@needs_ray_start
@pytest.mark.thorough
def test_a_cluster_gets_every_trial_s_module_and_the_variables_that_they_read(commands, ray_head):
    for price, name in enumerate(("shop_a", "shop_b"), 1):
        (commands.folder / f"{name}.py").write_text(f"PRICE = {price}{SHOP}")
    words, joining = f"ppo run.steps=100 actors.total_chunk=64 actors.total_envs=2 {QUIET}", ray_head | {"RENT": "5"}
    commands.train(f"{words} env.factory=shop_a:Shop", **joining)
    assert commands.summary["eval_return"] == 5
    grid = ["--grid", "env.factory=shop_a:Shop,shop_b:Shop"]
    output = commands.run([*STAMPEDE, "sweep", *words.split(), *grid], **joining)
    assert "Best: env.factory=shop_b:Shop" in output and "finished: return 10" in output


@needs_ray_start
@pytest.mark.thorough
def test_the_driver_of_a_cluster_makes_no_environment(commands, ray_head, log):
    words = f"dqn-cartpole env.factory=tests.simulators:licensed env.kwargs.log={log} run.updates=5 {QUIET}"
    assert "Finished (run.updates)" in commands.train(words, **ray_head)
    assert "Best: " in commands.run([*STAMPEDE, "sweep", *words.split(), "--grid", "optimizer.lr=1e-3"], **ray_head)


@pytest.mark.thorough
def test_a_batch_that_hangs_in_the_learner_s_process_at_the_start_is_named(commands):
    (commands.folder / "stuck.py").write_text("import time\ndef wait_for_licence(num_envs, device): time.sleep(600)")
    output = commands.train(f"ppo-vector env.vector_factory=stuck:wait_for_licence run.patience=15 {QUIET}", status=1)
    assert "no progress" in output and "in wait_for_licence" in output
