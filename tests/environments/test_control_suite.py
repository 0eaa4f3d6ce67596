"""DeepMind Control's tasks by their names."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.suites import control_suite
from stampede.errors import BadInput
from tests.harness import train_briefly

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.fixture
def suite():
    try:
        control_suite.look_up("cartpole-swingup", pixels=False)
    except BadInput:
        pytest.skip("needs the dm-control extra")


def test_forces_without_bounds_are_not_drawn_from_mujoco_s_huge_range(suite):
    assert EnvSource(EnvConfig("lqr-lqr_2_1")).probe().action_tree.radius == 1


def played(env, actions):
    env.reset(seed=3)
    steps = [env.step(np.array([action])) for action in actions]
    return steps[-1][0]["position"].tolist(), sum(step[1] for step in steps)


@pytest.mark.parametrize(
    "name", ["cartpole-swingup", "dm_control/cartpole-swingup", "shimmy:dm_control/cartpole-swingup-v0"]
)
def test_each_form_of_the_name_gives_shimmy_s_task(suite, name):
    theirs = gym.make("dm_control/cartpole-swingup-v0")
    assert played(EnvSource(EnvConfig(name)).make(), [1, -0.5]) == played(theirs, [1, -0.5])


def test_every_task_of_the_suite_has_its_short_name(suite):
    from dm_control.suite import ALL_TASKS

    names = [name for task in ALL_TASKS if f"dm_control/{(name := '-'.join(task))}-v0" in gym.registry]
    assert len(names) > 40 and all(control_suite.look_up(name, pixels=False) for name in names)


def test_a_repeated_action_earns_the_rewards_of_all_its_steps(suite):
    source = EnvSource(EnvConfig("cartpole-swingup", kwargs={"action_repeat": 3}))
    position, total = played(EnvSource(EnvConfig("cartpole-swingup")).make(), [1, 1, 1, -1, -1, -1])
    assert played(source.make(), [1, -1]) == (position, pytest.approx(total))
    assert "3 steps of the simulator" in source.notices[0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig("cheetah-rum"), "cheetah-run"),
        (EnvConfig("cheetah-run", kwargs={"action_repeat": 0}), "action_repeat must be"),
    ],
)
def test_a_mistake_is_named(suite, config, message):
    with pytest.raises(BadInput, match=message):
        EnvSource(config)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(BadInput, match=r"stampede-rl\[dm-control\]"):
        EnvSource(EnvConfig("cheetah-run"))


@pytest.mark.parametrize("name", ["my-task", "my-task-v2", "tests.envs:my-task", "CartPole-v1"])
def test_a_registered_id_is_never_taken_for_a_task(name, monkeypatch):
    monkeypatch.setitem(gym.registry, "my-task-v2", gym.spec("CartPole-v1"))
    assert control_suite.look_up(name, pixels=False) is None


def test_a_run_trains_and_scores_whole_episodes(suite, tmp_path):
    kwargs = {"action_repeat": 5, "task_kwargs": {"time_limit": 0.5}}  # 50 steps that each pay 1 at most
    task = {"env": None, "env__id": "cartpole-balance", "env__kwargs": kwargs, "env__check_seeding": False}
    summary = train_briefly(tmp_path / "run", "sac", run__steps=100, eval__episodes=2, **task)
    assert summary.updates > 0 and 20 < summary.eval_return < 50


@pytest.mark.thorough
@pytest.mark.parametrize(("backend", "printed"), [("egl", "(84, 84, 3) 4 True"), ("disable", "needs OpenGL")])
def test_pictures_move_and_take_two_steps_each_or_the_lack_of_opengl_is_named(suite, backend, printed):
    """In a new process, since MuJoCo chooses how to render when it is imported."""
    script = """
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
env = EnvSource(EnvConfig("cartpole-swingup", pixels=True, kwargs={"task_kwargs": {"time_limit": 0.1}})).make()
first, steps = env.reset()[0], [env.step([1.0]) for _ in range(5)]
print(first.shape, [step[3] for step in steps].index(True), (first != steps[-1][0]).any())
"""
    variables = os.environ | {"MUJOCO_GL": backend}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert printed in done.stdout + done.stderr
