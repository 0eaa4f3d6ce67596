"""Every kind of space goes the whole way, captured. The environments refuse an action that they did not allow."""

import copy

import gymnasium as gym
import numpy as np
import pytest

from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation
from stampede.envs.spec import Spec, categories
from stampede.errors import BadInput
from tests.envs import SPACES
from tests.harness import LocalRun, plan_for

OBSERVATIONS = sorted(set(SPACES) - {"text", "lopsided", "unbounded", "matrix"})
PARTS = [(name, part.key) for name in OBSERVATIONS for part in Spec(SPACES[name], SPACES["discrete"]).parts]
GOALS = {
    "multi_discrete": [[2, 0], [3, -1]],
    "multi_binary": [[0, 1], [0, 0]],
    "lopsided": [0.25, 20],
    "unbounded": [-1, 4, 1],
    "matrix": [[-1, 1], [0, 0.5]],
    "int16": [-3, 0, 2],
    "scalar": 0.5,
}


def train_and_evaluate(plan, speedups=None, rounds=3):
    learner = LocalRun(plan, speedups).run(rounds).learner
    assert learner.algorithm.optimizer.steps == learner.updates > 0
    return Evaluation(EvalConfig(episodes=40, envs=40), plan.source, learner.policy.cpu()).score(0)


class Cued(gym.Env):
    """One step. Each part shows one of two values, and the action must say which one `part` shows."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, observations, part):
        self.observation_space, self.part = copy.deepcopy(SPACES[observations]), part
        self.spec_ = Spec(self.observation_space, self.action_space)
        self.values = {each.key: two_values(each.space) for each in self.spec_.parts}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = {key: self.np_random.integers(2) for key in self.values}
        self.shown = self.spec_.nest({key: self.values[key][cue] for key, cue in self.cues.items()})
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.cues[self.part]), True, False, {}


class Aim(gym.Env):
    """One step, which pays for closeness to one action. Its elements differ, so a reordered or shifted one misses."""

    observation_space = gym.spaces.Discrete(1)

    def __init__(self, actions):
        self.action_space, self.goal = SPACES[actions], np.array(GOALS[actions])
        self.scale = np.array([0.1, 50]) if actions == "lopsided" else 1

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        return 0, -float(np.abs((action - self.goal) / self.scale).mean()), True, False, {}


def two_values(space):
    if isinstance(space, gym.spaces.Box):
        return space.low, space.high
    starts, sizes = (array.reshape(space.shape).astype(space.dtype) for array in categories(space))
    return starts, starts + sizes - 1


@pytest.mark.parametrize(
    ("observations", "part"),
    [pytest.param(*each, marks=() if each[0] == "nested" else pytest.mark.thorough) for each in PARTS],
)
def test_dqn_learns_from_every_part_of_an_observation(observations, part):
    settings = {"algorithm__n_step": 1, "replay__samples_per_insert": 8, "optimizer__lr": 3e-3}
    plan = plan_for(
        env__factory=f"{__name__}:Cued", env__kwargs={"observations": observations, "part": part}, **settings
    )
    assert train_and_evaluate(plan, rounds=8).return_mean == 1


@pytest.mark.parametrize(
    ("observations", "part"),
    [pytest.param(*each, marks=[pytest.mark.thorough] * (each[0] in ("nested", "gray", "volume"))) for each in PARTS],
)
def test_ppo_learns_from_every_part_of_a_stacked_observation(observations, part):
    task = {"env__factory": f"{__name__}:Cued", "env__kwargs": {"observations": observations, "part": part}}
    settings = {"env__frame_stack": 2, "algorithm__epochs": 2, "actors__envs": 16, "learner__batch_size": 64}
    assert train_and_evaluate(plan_for("ppo-cartpole", **task, **settings), rounds=10).return_mean == 1


@pytest.mark.parametrize("actions", GOALS)
def test_ppo_learns_to_hit_an_action_of_every_kind(actions, device, capturing):
    task = {"env__factory": f"{__name__}:Aim", "env__kwargs": {"actions": actions}, "optimizer__lr": 0.01}
    settings = {"algorithm__epochs": 2, "actors__envs": 32, "learner__batch_size": 128}
    assert (
        train_and_evaluate(plan_for("ppo-cartpole", device=device, **task, **settings), capturing, 30).return_mean
        > -0.1
    )


@pytest.mark.parametrize(
    ("preset", "multi", "memory", "where"),
    [
        *[("dqn", False, "none", "observation"), ("dqn", False, "gru", "info")],
        *[("ppo-cartpole", False, "none", "info"), ("ppo-cartpole", False, "gru", "observation")],
        *[("ppo-cartpole", True, "none", "observation"), ("ppo-cartpole", True, "gru", "info")],
    ],
)
def test_masks_hold_in_exploration_and_evaluation(preset, multi, memory, where, device, capturing):
    settings = {"model__memory": memory, "model__memory_size": 4, "algorithm__sequence": 2}
    plan = plan_for(preset, "Masked", {"where": where, "multi": multi}, device, **settings)
    assert train_and_evaluate(plan, capturing).return_mean == 6


def test_dqn_refuses_other_actions_by_name():
    with pytest.raises(BadInput, match=r"DQN needs discrete actions, but the action space is Box"):
        plan_for(env__id="Pendulum-v1")
