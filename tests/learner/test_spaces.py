"""Every kind of space goes the whole way, captured. The environments refuse an action that they did not allow."""

import pytest

from actors.errors import BadInput
from actors.evaluation import EvalConfig, Evaluation
from tests.bench import Bench, plan_for
from tests.envs import SPACES

OBSERVATIONS = sorted(set(SPACES) - {"text", "lopsided", "unbounded", "matrix"})


def train_and_evaluate(plan, speedups=None):
    learner = Bench(plan, speedups).run(3).learner
    assert learner.algorithm.optimizer.steps == learner.updates > 0
    return Evaluation(EvalConfig(episodes=4), plan.source, learner.policy.cpu()).score(0)


@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_dqn_observations(observations):
    plan = plan_for(env="Sampled", kwargs={"observations": observations}, replay__samples_per_insert=1)
    assert train_and_evaluate(plan).return_mean > 0


@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_ppo_observations_stacked(observations):
    plan = plan_for("ppo-cartpole", "Sampled", {"observations": observations}, env__frame_stack=2, algorithm__epochs=1)
    assert train_and_evaluate(plan).return_mean > 0


@pytest.mark.parametrize(
    "actions", ["multi_discrete", "multi_binary", "lopsided", "unbounded", "matrix", "int16", "scalar"]
)
def test_ppo_actions(actions, device, capturing):
    kwargs = {"observations": "nested", "actions": actions}
    plan = plan_for("ppo-cartpole", "Sampled", kwargs, device, algorithm__epochs=1)
    assert train_and_evaluate(plan, capturing).return_mean > 0


@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize(
    ("preset", "multi"), [("dqn-cartpole", False), ("ppo-cartpole", False), ("ppo-cartpole", True)]
)
def test_masks_hold_in_exploration_and_evaluation(preset, multi, memory, where, device, capturing):
    settings = {"model__memory": memory, "model__memory_size": 4, "algorithm__sequence": 2}
    plan = plan_for(preset, "Masked", {"where": where, "multi": multi}, device, **settings)
    assert train_and_evaluate(plan, capturing).return_mean == 6


def test_dqn_refuses_other_actions_by_name():
    with pytest.raises(BadInput, match=r"DQN needs Discrete actions, but the action space is Box"):
        plan_for(env__id="Pendulum-v1")
