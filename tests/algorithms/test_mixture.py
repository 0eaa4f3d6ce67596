"""The Box policy of IQL and behaviour cloning, on logged actions with one mode and with several."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from stampede.algorithms.bc import cloning_policy
from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.policies.decider import Decider
from stampede.policies.mixture import MixturePolicy, fitted_weights
from stampede.policies.squashed import SquashedPolicy
from stampede.policies.weights import Weights
from stampede.service.legacy.algorithms import MeanCloningPolicy
from stampede.service.legacy.versions import ModelV2
from stampede.service.trained.export import export_policy

SPEC = Spec(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (5,)))
MODEL = ModelConfig(hidden=[16])


def observations(count):
    return {"observation": torch.rand(count, 1) * 2 - 1, "step": torch.ones(count)}


def logged_actions(obs):
    """Two elements go left or right together, and one goes right in 70%. Then one mode, and one on a bound."""
    x = obs["observation"][:, 0]
    side, usual = (torch.where(torch.rand_like(x) < share, 1, -1) for share in (0.5, 0.7))
    modes = torch.stack([0.7 * side, -0.4 * side, 0.6 * usual, 0.4 * x, 2 + 0 * x], 1)
    return (modes + torch.randn_like(modes) * torch.tensor([0.05, 0.05, 0.05, 0.25, 0])).clamp(-1, 1)


@pytest.fixture(scope="module")
def policy():
    torch.manual_seed(0)
    policy, updates = cloning_policy("Cloning", SPEC, MODEL, False), 400
    optimizer = torch.optim.Adam(policy.parameters(), 0.02)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - update / updates)
        optimizer.zero_grad()
        policy.cloning_loss(obs := observations(256), logged_actions(obs)).mean().backward()
        optimizer.step()
    return policy.requires_grad_(False)


def test_the_best_action_lies_in_one_mode_and_is_the_mean_where_there_is_only_one(policy):
    best = policy.mode(obs := observations(200), None)[0]
    side = best[:, 0].sign()
    expected = torch.stack([0.7 * side, -0.4 * side, 0.6 + 0 * side, 0.4 * obs["observation"][:, 0], side.abs()], 1)
    assert (best - expected).abs().max() < 0.12
    assert torch.equal(best[:, 3], policy(obs)[0].tanh()[:, 3])


def test_exploration_draws_each_mode_as_often_as_the_logs(policy):
    drawn = policy.sample(observations(2000), None, torch.zeros(2000)).stored["action"]
    assert (drawn[:, :3] > 0).float().mean(0).tolist() == pytest.approx([0.5, 0.5, 0.7], abs=0.06)
    assert (drawn[:, 0] * drawn[:, 1] < -0.15).float().mean() > 0.95
    assert drawn.abs().max() <= 1


def test_a_warm_start_keeps_the_mean_action_in_both_directions(policy):
    obs, squashed, mixture = observations(20), SquashedPolicy(SPEC, MODEL, False), MixturePolicy(SPEC, MODEL, False)
    for earlier, later in ((policy, squashed), (squashed, mixture)):
        Weights(0, fitted_weights(Weights.of(earlier, 0).arrays, Weights.of(later, 0).arrays)).copy_into(later)
        np.testing.assert_allclose(later.mode(obs, None)[0].detach(), policy(obs)[0].tanh(), atol=1e-6)


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.thorough)])
def test_the_export_gives_the_same_actions(policy, suffix):
    """`export_policy` compares the two."""
    assert export_policy(Decider(policy), suffix)[1].endswith("-> action")


def test_stored_runs_keep_their_policy():
    assert type(cloning_policy("Cloning", SPEC, ModelV2(), False)) is MeanCloningPolicy
