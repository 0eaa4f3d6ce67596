import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from stampede.envs.spec import Spec, policy_inputs
from stampede.errors import BadInput
from tests.algorithms.oracle_networks import Critic, Gaussian, copy_critics
from tests.algorithms.test_cql import B, D, batch_of
from tests.harness import LocalRun, assert_same_state, learner_for, plan_for, state_of


def sac_for(preset="sac", actions="vector", **config):
    """With a target that differs from the critics, and a policy that differs from its first one."""
    overrides = {f"algorithm__{key}": value for key, value in ({"n_step": 1} | config).items()}
    sac = learner_for(plan_for(preset, "Sampled", {"actions": actions}, **overrides)).algorithm
    with torch.no_grad():
        sac.target.weights.mul_(0.7)
        sac.policy.head.weight.mul_(50)
    return sac


def losses_of(sac, batch, noise):
    acted = sac.act(batch, noise)[0]
    return sac.losses(acted, sac.policy_values(acted), sac.critic_outputs(acted), sac.critic_target(acted))[0]


def groups_of(sac):
    return {"critic": [*sac.critics.parameters()], "policy": [*sac.policy.parameters()], "alpha": [sac.log_alpha]}


@pytest.mark.parametrize("layer_norm", [False, True])
def test_losses_and_gradients_match_torchrl(layer_norm, monkeypatch):
    theirs = pytest.importorskip("torchrl.objectives.sac")
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.data import Bounded
    from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import SoftUpdate

    sac, batch, noise = sac_for(layer_norm=layer_norm, atoms=None, initial_alpha=0.1), batch_of(), torch.randn(B, 2, D)

    gaussian = TensorDictModule(Gaussian(sac.policy), ["observation"], ["loc", "scale"])
    loss = theirs.SACLoss(
        ProbabilisticActor(gaussian, ["loc", "scale"], spec=Bounded(-1, 1, (D,)), distribution_class=TanhNormal),
        ValueOperator(Critic(sac.critics, layer_norm), ["observation", "action"]),
        loss_function="l2",
        alpha_init=0.1,
        target_entropy=-D / 2,
    )
    SoftUpdate(loss, eps=0.5)
    names = copy_critics(sac, loss)

    draws = [noise[:, 1], noise[:, 0]]  # TorchRL draws for the target first

    def fixed_draw(distribution):
        action = (distribution.loc + distribution.scale * draws.pop(0)).tanh()
        return action, distribution.log_prob(action)

    monkeypatch.setattr(theirs, "rsample_and_log_prob", fixed_draw)
    after = {"observation": batch["observation"][:, 1], "done": batch["terminated"]}
    after |= {key: batch[key] for key in ("reward", "terminated")}
    expected = loss(
        TensorDict({"observation": batch["observation"][:, 0], "action": batch["action"][:, 0], "next": after}, B)
    )

    in_their_order = [
        each for both in zip(*(twin.parameters() for twin in sac.critics.twins), strict=True) for each in both
    ]
    pairs = {
        "critic": ("loss_qvalue", in_their_order, [loss.qvalue_network_params[name] for name in names]),
        "policy": ("loss_actor", groups_of(sac)["policy"], groups_of(sac)["policy"]),
        "alpha": ("loss_alpha", [sac.log_alpha], [loss.log_alpha]),
    }
    for name, term in losses_of(sac, batch, noise).items():
        key, own, others = pairs[name]
        torch.testing.assert_close(term.mean(), expected[key], rtol=1e-3, atol=1e-3)
        gradients = (
            torch.autograd.grad(x, p, retain_graph=True) for x, p in ((term.mean(), own), (expected[key], others))
        )
        torch.testing.assert_close(
            *(torch.cat([g.flatten() for g in each]) for each in gradients), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("preset", ["sac", "flash-sac"])
def test_each_loss_reaches_only_its_own_parameters(preset):
    sac = sac_for(preset)
    for name, term in losses_of(sac, batch_of(), torch.randn(B, 2, D)).items():
        for group, parameters in groups_of(sac).items():
            gradients = torch.autograd.grad(term.sum(), parameters, retain_graph=True, materialize_grads=True)
            assert any(gradient.any() for gradient in gradients) == (group == name)


@pytest.mark.parametrize(("wanted", "direction"), [(-100, -1), (100, 1)])
def test_the_entropy_s_weight_moves_toward_its_target(wanted, direction):
    sac, batch = sac_for(target_entropy=wanted), batch_of()
    for _ in range(3):
        sac.update(batch)
    assert (sac.log_alpha - math.log(sac.config.initial_alpha)).sign() == direction


def test_the_entropy_s_target_falls_for_each_dimension_as_the_budget_is_spent():
    falling, fixed = sac_for(target_entropy=1, entropy_fall=2), sac_for(target_entropy=1 - D / 2, entropy_fall=0)
    fixed.load_state_dict(falling.state_dict())
    falling.policy.clock.set(0, 0.25)
    batch, noise = batch_of(), torch.randn(B, 2, D)
    torch.testing.assert_close(losses_of(falling, batch, noise)["alpha"], losses_of(fixed, batch, noise)["alpha"])


def test_a_return_ends_before_an_action_that_is_far_from_the_policy_s_own():
    """Three-step slices. A later action is off by the same amount in each dimension, for a distance of 0.9 or 1.1."""
    sac = sac_for(n_step=3, cut_traces=1, gamma=0.5, atoms=None, normalize_rewards=False)
    off = torch.tensor([[1.1, 0.9, 0.9], [0, 1.1, 0], [0, 0, 1.1], [0, 1.1, 1.1], [0, 0, 1.1]])[..., None] / D**0.5
    batch = batch_of() | {"observation": torch.randn(B, 4, 3), "step": torch.ones(B, 4), "reward": torch.ones(B, 3)}
    batch["action"] = sac.policy.mode(policy_inputs(batch, slice(0, 3)), None)[0].detach() + off
    batch["mask"] = torch.arange(3) < torch.tensor([3, 3, 3, 3, 1])[:, None]
    batch["terminated"] = torch.arange(3) == torch.tensor([3, 3, 3, 1, 3])[:, None]
    steps = torch.tensor([3, 1, 2, 1, 3])  # the last slice's observations are all its final one, from the second on
    batch["observation"][4, 2:] = batch["observation"][4, 1]

    acted = sac._acted(batch)[0]
    with torch.no_grad():
        for critic in sac.target.network.twins:
            critic[-1].weight.zero_()
            critic[-1].bias.fill_(8)
        sac.log_alpha.fill_(-100)
    assert sac.critic_target(acted).flatten().tolist() == pytest.approx([1.75 + 1, 1 + 4, 1.5 + 2, 1 + 4, 1 + 4])
    bootstrapped = sac.policy.observations(batch)["observation"][torch.arange(B), steps]
    torch.testing.assert_close(acted["observation"][:, 1], bootstrapped)


def test_rewards_that_are_left_as_they_are_may_exceed_the_atoms():
    sac, batch = sac_for(normalize_rewards=False), batch_of()
    acted = sac.act(batch | {"reward": torch.full_like(batch["reward"], 1000)}, torch.randn(B, 2, D))[0]
    assert sac.values.mean(sac.critic_target(acted)).min() > 900


@pytest.mark.parametrize("preset", ["sac", "flash-sac"])
def test_a_nan_moves_nothing(preset):
    sac, batch = sac_for(preset), batch_of()
    before = state_of(sac)
    assert not sac.update(batch | {"reward": batch["reward"] * torch.nan}).finite
    assert_same_state(state_of(sac), before)


def test_an_amount_whose_lower_bound_is_zero_can_be_exactly_zero():
    space = spaces.Box(np.float32([0, 0, -400]), np.float32([400, 400, 400]))
    config = plan_for("sac", "Sampled", {"actions": "vector"}).config
    policy = config.algorithm.policy(Spec(spaces.Box(-1, 1, (3,)), space), config.model)
    with torch.no_grad():
        policy.head.weight.zero_()
        policy.head.bias.copy_(torch.tensor([-0.95, 0.05, -0.95, 0, 0, 0]).atanh() - 20 * (torch.arange(6) > 2))
    obs = {"observation": torch.zeros(1, 3), "step": torch.zeros(1)}
    best, drawn = policy.mode(obs, None)[0], policy.draw(obs, None, torch.zeros(1, 3))[0]
    assert policy.command(best)[0].tolist() == pytest.approx([0, 200, -380])
    torch.testing.assert_close(drawn, best)
    sampled = policy.sample(obs, None, torch.zeros(1)).stored["action"]
    torch.testing.assert_close(sampled, best, atol=0.03, rtol=0)


def test_the_critics_judge_the_amounts_that_the_policy_plays():
    sac, batch = sac_for(actions="sensors", zero_margin=0.3), batch_of()
    acted = sac.act(batch, torch.zeros(B, 2, D))[0]
    torch.testing.assert_close(acted["own"], sac.policy.mode(policy_inputs(batch, 0), None)[0])


def test_an_action_without_elements_is_refused():
    with pytest.raises(BadInput, match="has no elements"):
        Spec(spaces.Discrete(2), spaces.Box(0, 1, (0,)))


def test_it_explores_the_whole_range_at_first_however_large_the_observations():
    run = LocalRun(plan_for("sac", "Sampled", {"observations": "sensors", "actions": "vector"}, actors__chunk=200))
    actions = torch.tensor(run.collectors[0].collect().rows["action"])
    assert [actions.mean().item(), actions.std().item()] == pytest.approx([0, 0.63], abs=0.05)


@pytest.mark.parametrize(
    ("env", "kwargs", "settings", "message"),
    [
        ("Sampled", {}, {}, "SAC needs Box actions"),
        ("Sampled", {"actions": "unbounded"}, {}, "Only PPO takes infinite action bounds"),
        ("Sampled", {"actions": "vector"}, {"model__memory": "gru"}, r"does not take model\.memory"),
        ("Relay", {"continuous": True}, {}, "does not take a team"),
    ],
)
def test_what_it_cannot_take_is_refused(env, kwargs, settings, message):
    with pytest.raises(BadInput, match=message):
        plan_for("sac", env, kwargs, **settings)
