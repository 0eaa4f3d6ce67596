import copy
import os

import gymnasium as gym
import numpy as np
import psutil
import pytest

from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation
from stampede.service.dashboard.readouts import describe_score
from tests.envs import Echo
from tests.harness import assert_same_state, plan_for, state_of


def evaluation_of(plan, **config):
    return Evaluation(EvalConfig(**config), plan.source, plan.learner.make_policy())


def uneven():
    return Echo(length=2 if Echo.made % 2 else 20)


def test_short_episodes_are_not_favoured():
    score = evaluation_of(plan_for(env__factory=f"{__name__}:uneven"), episodes=8, envs=4).score(0)
    assert (score.return_mean, score.return_std, score.episodes) == (11, 9, 8)


def test_an_environment_whose_episode_has_ended_is_not_stepped_again(monkeypatch):
    evaluation, steps = evaluation_of(plan_for(env__factory=f"{__name__}:uneven"), episodes=8, envs=4), []
    monkeypatch.setattr(Echo, "step", lambda env, action, step=Echo.step: steps.append(1) or step(env, action))
    assert evaluation.score(0).length_mean * 8 == len(steps)


@pytest.mark.parametrize(("kwargs", "threads"), [({}, min(3, os.cpu_count())), ({"num_threads": 1}, 1)])
def test_atari_games_are_evaluated_side_by_side_unless_the_user_has_set_the_threads(kwargs, threads):
    plan = plan_for(env__id="ALE/Pong-v5", env__kwargs=kwargs)
    before = {thread.id for thread in psutil.Process().threads()}
    evaluation = evaluation_of(plan, episodes=3)
    assert len({thread.id for thread in psutil.Process().threads()} - before) == threads
    evaluation.close()


def test_exactly_the_wanted_number_of_episodes_is_played():
    assert evaluation_of(plan_for(env="Echo"), episodes=7, envs=3).score(0).episodes == 7


def test_an_environment_without_a_time_limit_is_cut():
    assert gym.spec("CliffWalking-v1").max_episode_steps is None
    score = evaluation_of(plan_for(env__id="CliffWalking-v1"), episodes=2, max_steps=30).score(0)
    assert (score.cut_episodes, score.length_mean) == (2, 30)
    assert score.return_mean <= -30


class Rally(gym.Env):
    """Pays at every third step. Every other copy ends at step 30, and the rest stop paying after step 6."""

    observation_space, action_space, made = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def __init__(self):
        Rally.made += 1
        self.endless = Rally.made % 2

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        pays = self.steps % 3 == 0 and not (self.endless and self.steps > 6)
        return np.zeros(1, np.float32), -float(pays), self.steps == 30 and not self.endless, False, {}


@pytest.mark.parametrize(("idle", "cut_at"), [(3, 9), (40, 46), (None, 100)])
def test_an_episode_without_rewards_is_cut_and_holds_up_no_evaluation(idle, cut_at):
    plan = plan_for(env__factory=f"{__name__}:Rally")
    evaluation = evaluation_of(plan, episodes=4, envs=4, max_steps=100, max_idle_steps=idle)
    score = evaluation.score(0)
    assert (score.cut_episodes, score.return_mean, score.length_mean) == (2, (-10 - 2) / 2, (30 + cut_at) / 2)
    assert len(list(evaluation.play(0))) <= max(30, cut_at)


def test_scores_are_whole_even_if_training_rewards_are_clipped():
    plan = plan_for(env="Echo", kwargs={"reward": 7.0}, env__clip_reward=True)
    assert evaluation_of(plan).score(0).return_mean == pytest.approx(35)


def test_evaluation_is_repeatable_and_changes_no_statistics():
    evaluation = evaluation_of(plan_for("ppo-pendulum"), episodes=2)
    before = state_of(evaluation.policy)
    assert evaluation.score(1) == evaluation.score(1) != evaluation.score(2)
    assert_same_state(state_of(evaluation.policy), before)


@pytest.mark.parametrize("sample", [False, True])
def test_actions_are_drawn_only_on_request_and_the_seed_repeats_them(sample, device):
    plan = plan_for("ppo-cartpole", env__factory="tests.fixtures.tasks:Masks")
    config = EvalConfig(sample=sample, episodes=2, device=device.type)
    evaluation = Evaluation(config, plan.source, plan.policy, capture=True)
    best = Evaluation(EvalConfig(episodes=2), plan.source, copy.deepcopy(plan.policy).cpu()).score(0)
    assert evaluation.score(0) == evaluation.score(0)
    assert (evaluation.score(0) == best) != sample


@pytest.mark.parametrize("preset", ["ppo", "sac"])
def test_drawn_actions_have_white_noise_though_training_s_is_correlated(preset):
    kwargs = {"length": 200, "box": preset == "sac"}
    plan = plan_for(preset, "Swerves", kwargs, algorithm__noise_steps=30)
    assert evaluation_of(plan, sample=True).score(0).return_mean == pytest.approx(100, abs=10)


def test_drawn_actions_have_the_ladder_s_lowest_epsilon():
    epsilon = {"kind": "ladder", "steps": 0, "base": 0.5, "spread": 20}
    plan = plan_for(env="Swerves", kwargs={"length": 200}, algorithm__epsilon=epsilon)
    assert evaluation_of(plan, sample=True).score(0).return_mean <= 1


def test_stacked_frames_are_played_while_other_episodes_have_ended():
    plan = plan_for(env__factory=f"{__name__}:uneven", env__frame_stack=3)
    assert evaluation_of(plan, episodes=2, envs=2).score(0).length_mean == 11


class Dock(gym.Env):
    """One start in two can dock, and the others drift for ever."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.easy = self.np_random.random() < 0.5
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"is_success": self.easy} | ({"docked": True} if self.easy else {})
        return np.zeros(1, np.float32), float(self.easy), self.easy, False, info


def docks(num_envs, device):
    return gym.vector.SyncVectorEnv([Dock] * num_envs)


@pytest.mark.parametrize("env", [{"env__factory": Dock}, {"env__vector_factory": docks}])
@pytest.mark.parametrize("limit", ["max_steps", "max_idle_steps"])
def test_a_cut_episode_counts_in_the_measures_and_a_measure_that_it_lacks_has_no_mean(env, limit):
    score = evaluation_of(plan_for("ppo", **env), episodes=12, **{limit: 3}).score(0)
    assert 0 < score.value_of("info/is_success") == score.return_mean < 1
    assert score.value_of("info/docked") is None and "docked" not in score.info
    assert "with a finite value" in list(describe_score(score))[-1]


def test_a_flag_that_episodes_at_their_time_limit_lack_has_no_mean():
    score = evaluation_of(plan_for("ppo", env__factory=lambda: gym.wrappers.TimeLimit(Dock(), 3)), episodes=12).score(0)
    assert 0 < score.info["is_success"] < 1 and "docked" not in score.info
