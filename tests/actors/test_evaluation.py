import gymnasium as gym
import pytest

from actors.evaluation import EvalConfig, Evaluation
from tests.bench import assert_same_state, plan_for, state_of
from tests.envs import Echo


def evaluation_of(plan, **config):
    return Evaluation(EvalConfig(**config), plan.source, plan.learner.make_policy())


def uneven():
    return Echo(length=2 if Echo.made % 2 else 20)


def test_short_episodes_are_not_favoured():
    score = evaluation_of(plan_for(env__factory=f"{__name__}:uneven"), episodes=8, envs=4).score(0)
    assert (score.return_mean, score.return_std, score.episodes) == (11, 9, 8)


def test_exactly_the_wanted_number_of_episodes_is_played():
    assert evaluation_of(plan_for(env="Echo"), episodes=7, envs=3).score(0).episodes == 7


def test_an_environment_without_a_time_limit_is_cut():
    assert gym.spec("CliffWalking-v1").max_episode_steps is None
    score = evaluation_of(plan_for(env__id="CliffWalking-v1"), episodes=2, max_steps=30).score(0)
    assert (score.cut_episodes, score.length_mean) == (2, 30)
    assert score.return_mean <= -30


def test_scores_are_whole_even_if_training_rewards_are_clipped():
    plan = plan_for(env="Echo", kwargs={"reward": 7.0}, env__clip_reward=True)
    assert evaluation_of(plan).score(0).return_mean == pytest.approx(35)


def test_evaluation_is_repeatable_and_changes_no_statistics():
    evaluation = evaluation_of(plan_for("ppo-pendulum"), episodes=2)
    before = state_of(evaluation.policy)
    assert evaluation.score(1) == evaluation.score(1) != evaluation.score(2)
    assert_same_state(state_of(evaluation.policy), before)
