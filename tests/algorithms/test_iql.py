"""IQL and behaviour cloning, which share their policies and their cloning loss."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from stampede.errors import BadInput
from stampede.player import Player
from stampede.policies.decider import Decider
from tests.algorithms.oracle_networks import Critic, copy_critics
from tests.harness import (
    LocalRun,
    assert_captured_offline_updates_equal_eager_ones,
    assert_same_state,
    learner_for,
    plan_for,
    state_of,
)
from tests.logs import clean_log, saved

B = 12
SPACES = {True: {"dataset__action_count": 2}, False: {"dataset__action_low": -2, "dataset__action_high": 2}}
either_space = pytest.mark.parametrize("discrete", [True, False])
either_preset = pytest.mark.parametrize("preset", ["iql", "bc"])


def plan_on(folder, preset, discrete, log=None, **settings):
    path = saved(folder, log or clean_log([30, 20], ["timeouts", "terminals"], discrete=discrete))
    return plan_for(preset, dataset__path=path, model__widen=False, **SPACES[discrete] | settings)


def iql_and_batch(folder, discrete, version=3, **config):
    settings = {"normalize_observations": False, "normalize_advantages": False} | config
    settings = {f"algorithm__{key}": value for key, value in settings.items()}
    plan = plan_on(folder, "iql", discrete, model__input_version=version, **settings)
    iql = learner_for(plan).algorithm
    iql.target.weights.mul_(0.7)
    return iql, {
        "observation": torch.randn(B, 2, 3 + discrete),
        "step": torch.ones(B, 2),
        "action": torch.randint(2, (B, 1)) if discrete else torch.rand(B, 1, 1) * 1.8 - 0.9,
        "reward": torch.randn(B, 1),
        "terminated": torch.arange(B)[:, None] % 3 == 1,
        "mask": torch.ones(B, 1, dtype=torch.bool),
        "weight": torch.ones(B),
    }


class UnitGaussian(nn.Module):
    """Around our best action. Its log-probability is minus our cloning loss, but for a constant."""

    def __init__(self, policy):
        super().__init__()
        self.layers, self.head = policy.torso.layers, policy.head

    def forward(self, observation):
        mean = self.head(self.layers(observation)).chunk(2, -1)[0].tanh()
        return mean, torch.full_like(mean, (2 * torch.pi) ** -0.5)


@either_space
def test_losses_match_torchrl(tmp_path, discrete):
    objectives = pytest.importorskip("torchrl.objectives")
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import IndependentNormal, OneHotCategorical, ProbabilisticActor, ValueOperator

    iql, batch = iql_and_batch(tmp_path, discrete, version=2, expectile=0.8, beta=2)  # without a mixture
    if discrete:
        network, keys, kind = nn.Sequential(iql.policy.torso.layers, iql.policy.actor), ["logits"], OneHotCategorical
    else:
        network, keys, kind = UnitGaussian(iql.policy), ["loc", "scale"], IndependentNormal
    loss = objectives.IQLLoss(
        ProbabilisticActor(TensorDictModule(network, ["observation"], keys), keys, distribution_class=kind),
        ValueOperator(Critic(iql.critics, layer_norm=True), ["observation", "action"]),
        ValueOperator(copy.deepcopy(nn.Sequential(iql.value["torso"].layers, iql.value["head"])), ["observation"]),
        loss_function="l2",
        temperature=2,
        expectile=0.8,
        reduction="none",
        scalar_output_mode="exclude",
    )
    objectives.SoftUpdate(loss, eps=0.5)
    copy_critics(iql, loss)
    action = nn.functional.one_hot(batch["action"][:, 0]).float() if discrete else batch["action"][:, 0]
    after = {"observation": batch["observation"][:, 1], "done": batch["terminated"]}
    after |= {key: batch[key] for key in ("reward", "terminated")}
    expected = loss(TensorDict({"observation": batch["observation"][:, 0], "action": action, "next": after}, B))

    terms, _ = iql.losses(batch)
    torch.testing.assert_close(terms["critic"], expected["loss_qvalue"])
    torch.testing.assert_close(terms["value"], expected["loss_value"])
    # With that spread the constant is 0, and the squared distance counts 2 pi times.
    torch.testing.assert_close(terms["policy"] * (1 if discrete else 2 * torch.pi), expected["loss_actor"])


@either_space
def test_each_loss_reaches_only_its_own_parameters(tmp_path, discrete):
    iql, batch = iql_and_batch(tmp_path, discrete)
    groups = {"critic": iql.critics, "value": iql.value, "policy": iql.policy}
    for name, term in iql.losses(batch)[0].items():
        iql.zero_grad()
        term.sum().backward(retain_graph=True)
        moved = {
            key for key, part in groups.items() if any(p.grad is not None and p.grad.any() for p in part.parameters())
        }
        assert moved == {name}


def test_one_glitch_leaves_the_weights_of_the_other_actions(tmp_path):
    iql, batch = iql_and_batch(tmp_path, False, normalize_advantages=True, beta=1)
    clean = iql.losses(batch)[1]["advantage_weight"][1:].log()
    batch["observation"][0] = 1e6
    weights = iql.losses(batch)[1]["advantage_weight"][1:].log()
    assert 0.3 < weights.std() / clean.std() < 1.5


@either_space
@pytest.mark.parametrize("unit", [1e-3, 1e5])
def test_in_any_units_iql_takes_the_better_action_and_cloning_the_usual_one(tmp_path, discrete, unit):
    """One decision in four is the high action. It pays where the first number is positive, and costs elsewhere."""
    rng, count = np.random.default_rng(0), 400
    sign, high = rng.choice([-1, 1], count), rng.random(count) < 0.25
    log = {
        "observations": (unit * (sign + 5.0))[:, None],
        "actions": high.astype(int) if discrete else 2.0 * high[:, None] - 1,
        "rewards": unit * (3 + sign * high),
        "terminals": np.ones(count, bool),
    }
    played = {}
    for preset in ("iql", "bc"):
        settings = {"run__updates": 250, "optimizer__lr": 0.01, "learner__batch_size": 64}
        run = LocalRun(plan_on(tmp_path, preset, discrete, log, **settings))
        run.learn()
        played[preset] = (Player(Decider(run.learner.policy)).act(unit * np.array([[4.0], [6.0]])).ravel() > 0).tolist()
    assert played == {"iql": [False, True], "bc": [False, False]}


def test_on_small_logs_in_which_no_state_recurs_iql_does_not_just_copy_each_action(tmp_path):
    rng, count = np.random.default_rng(0), 200
    observations, actions = rng.normal(size=(count, 8)), rng.integers(2, size=count)
    log = {"observations": observations, "actions": actions, "terminals": np.ones(count, bool)}
    log["rewards"] = (actions == (observations[:, 0] > 0)) + rng.normal(0, 0.5, count)
    settings = {"run__updates": 600, "optimizer__lr": 0.02, "learner__batch_size": 128, "model__hidden": [64]}
    run = LocalRun(plan_on(tmp_path, "iql", True, log, **settings))
    run.learn()
    new = rng.normal(size=(1000, 8))
    assert (Player(Decider(run.learner.policy)).act(new) == (new[:, 0] > 0)).mean() > 0.8


@either_preset
@either_space
def test_captured_updates_equal_eager_ones(tmp_path, preset, discrete, device, capturing):
    plan = plan_on(tmp_path, preset, discrete, device=device)
    assert_captured_offline_updates_equal_eager_ones(plan, capturing)


@pytest.mark.gpu
@either_preset
@either_space
def test_compiled_updates_pass_the_audit_and_train(tmp_path, preset, discrete):
    torch.compiler.reset()
    run = LocalRun(plan_on(tmp_path, preset, discrete, device="cuda", run__updates=64))
    run.learn()
    assert run.learner.algorithm.optimizer.steps == 64


@either_preset
def test_a_checkpoint_brings_back_all_of_the_learner(tmp_path, preset):
    run = LocalRun(plan := plan_on(tmp_path, preset, False, run__updates=40))
    run.learn()
    resumed = LocalRun(plan, saved=run.save()).learner
    assert_same_state(state_of(resumed.algorithm), state_of(run.learner.algorithm))
    assert resumed.algorithm.optimizer.steps == 40


@either_preset
def test_without_a_dataset_they_are_refused(preset):
    with pytest.raises(BadInput, match=r"learns from logged data. Set dataset.path"):
        plan_for(preset, env__id="CartPole-v1")


def test_with_box_actions_iql_goes_online_after_the_logs(tmp_path):
    path = saved(tmp_path, clean_log([30, 20], ["timeouts", "terminals"]))
    run = LocalRun(plan_for("iql", env__id="Pendulum-v1", dataset__path=path, dataset__offline_updates=8))
    run.learn()
    run.run(2)
    assert (run.learner.updates > 8, run.learner.skipped, run.metrics["dataset_share"]) == (True, 0, 0.5)
