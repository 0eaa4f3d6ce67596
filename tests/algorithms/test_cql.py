import copy
import math

import pytest
import torch
from torch import nn

from stampede.replay.messages import NewSteps
from tests.algorithms.oracle_networks import Critic, Gaussian, copy_critics
from tests.envs import Lookup
from tests.harness import LocalRun, assert_same_state, learner_for, plan_for, state_of

B, N, D = 5, 3, 3


def cql_for(**config):
    """In float64, with a target that differs from the critics and weights that differ from 1."""
    overrides = {f"algorithm__{key}": value for key, value in ({"draws": N, "cloning_updates": 0} | config).items()}
    plan = plan_for("cql-pendulum", "Sampled", {"actions": "vector"}, **overrides)
    cql = learner_for(plan).algorithm
    with torch.no_grad():
        cql.target.weights.mul_(0.7)
        cql.log_alpha.fill_(-0.5)
        cql.log_multiplier.fill_(0.3)
    return cql


def passes_of(cql, batch, noise):
    acted = cql.act(batch, noise)[0]
    return acted, cql.policy_values(acted), cql.critic_values(acted), cql.critic_target(acted)


def batch_of(dtype=torch.float32):
    return {
        "observation": torch.randn(B, 2, 3, dtype=dtype),
        "step": torch.ones(B, 2),
        "action": torch.rand(B, 1, D, dtype=dtype) * 1.8 - 0.9,
        "reward": torch.randn(B, 1, dtype=dtype),
        "terminated": torch.arange(B)[:, None] == 1,
        "mask": torch.ones(B, 1, dtype=torch.bool),
        "weight": torch.ones(B, dtype=dtype),
    }


def groups_of(cql):
    return {
        "critic": list(cql.critics.parameters()),
        "policy": list(cql.policy.parameters()),
        "alpha": [cql.log_alpha],
        "multiplier": [cql.log_multiplier],
    }


def q_of(critics, twin, observation, action):
    x = torch.cat([observation, action], -1)
    for depth, layer in enumerate(critics.twins[twin]):
        if depth and critics.layer_norm:
            x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        x = layer(x.relu() if depth else x)
    return x[..., 0]


def plain_losses(cql, batch, noise, sample):
    """One sample's losses, one action and one critic at a time, with no care for where gradients go."""
    config, policy = cql.config, cql.policy
    now, after = batch["observation"][sample]
    data_action, alpha = batch["action"][sample, 0], cql.log_alpha.exp()[0]

    def gaussian(observation):
        mean, log_std = policy.head(policy.torso.layers(observation)).chunk(2)
        return torch.distributions.Normal(mean, log_std.exp())

    def log_prob(observation, action):
        return (gaussian(observation).log_prob(action.atanh()) - (1 - action**2).log()).sum()

    def draw(observation, noise):
        action = (gaussian(observation).loc + gaussian(observation).scale * noise).tanh()
        return action, log_prob(observation, action)

    next_action, next_log_prob = draw(after, noise["after"][sample, 0])
    value = min(q_of(cql.target.network, twin, after, next_action) for twin in (0, 1))
    if config.max_q_backup:
        tried = [draw(after, each)[0] for each in noise["after"][sample, 1:]]
        value = min(max(q_of(cql.target.network, twin, after, action) for action in tried) for twin in (0, 1))
    value = value - config.backup_entropy * alpha * next_log_prob
    target = batch["reward"][sample, 0] + (0 if batch["terminated"][sample] else config.gamma * value)

    critic, gaps = 0, []
    for twin in (0, 1):
        terms = []
        for k in range(N):
            terms.append(q_of(cql.critics, twin, now, noise["uniform"][sample, k]) + D * math.log(2))
            for action, density in (draw(now, noise["now"][sample, 1 + k]), draw(after, noise["after"][sample, 1 + k])):
                terms.append(q_of(cql.critics, twin, now, action) - density)
        q = q_of(cql.critics, twin, now, data_action)
        soft = config.temperature * sum((term / config.temperature).exp() for term in terms).log()
        gaps.append(config.penalty * (soft - q))
        critic = critic + (q - target) ** 2

    action, own_log_prob = draw(now, noise["now"][sample, 0])
    aim = (
        log_prob(now, data_action) if config.cloning_updates else min(q_of(cql.critics, t, now, action) for t in (0, 1))
    )
    found = {"critic": critic, "conservative": sum(gaps), "policy": alpha * own_log_prob - aim}
    found["alpha"] = -cql.log_alpha[0] * (own_log_prob - D)
    if config.gap_threshold is not None:
        multiplier = cql.log_multiplier.exp()[0]
        found["conservative"] = sum(multiplier * (gap - config.gap_threshold) for gap in gaps)
        found["multiplier"] = -multiplier * (sum(gaps) / 2 - config.gap_threshold)
    return found


VARIANTS = [
    {"penalty": 5},
    {"penalty": 2, "temperature": 0.5, "backup_entropy": True, "gap_threshold": 5},
    {"cloning_updates": 10},
]


@pytest.mark.parametrize("config", [*VARIANTS, {"layer_norm": True}, {"max_q_backup": True}])
def test_per_sample_losses_and_gradients_match_a_plain_float64_loop(config):
    cql, batch = cql_for(**config), batch_of()
    noise = cql.draw_noise(B)
    exact = copy.deepcopy(nn.ModuleList([cql.policy, cql.critics, cql.target.network])).double()
    twin = nn.Module()
    twin.config, twin.policy, twin.critics, twin.target = cql.config, exact[0], exact[1], nn.Module()
    twin.target.network = exact[2]
    twin.log_alpha, twin.log_multiplier = (nn.Parameter(p.double()) for p in (cql.log_alpha, cql.log_multiplier))
    wide = [{key: t.double() if t.is_floating_point() else t for key, t in part.items()} for part in (batch, noise)]
    samples = [plain_losses(twin, *wide, sample) for sample in range(B)]

    terms, _ = cql.losses(*passes_of(cql, batch, noise))
    assert set(terms) == set(samples[0])
    close = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    for name, term in terms.items():
        expected = torch.stack([sample[name] for sample in samples])
        torch.testing.assert_close(term, expected, **close)
        group = "critic" if name == "conservative" else name
        torch.testing.assert_close(
            torch.autograd.grad(term.mean(), groups_of(cql)[group], retain_graph=True),
            torch.autograd.grad(expected.mean(), groups_of(twin)[group], retain_graph=True),
            **close,
        )


@pytest.mark.parametrize("cloning_updates", [0, 10])
def test_each_loss_reaches_only_its_own_parameters(cloning_updates):
    cql = cql_for(gap_threshold=5, cloning_updates=cloning_updates)
    terms, _ = cql.losses(*passes_of(cql, batch_of(), cql.draw_noise(B)))
    for name, term in terms.items():
        reached = {
            group
            for group, parameters in groups_of(cql).items()
            if any(
                g.any() for g in torch.autograd.grad(term.sum(), parameters, retain_graph=True, materialize_grads=True)
            )
        }
        assert reached == {"critic" if name == "conservative" else name}


@pytest.mark.parametrize("config", VARIANTS)
def test_losses_and_gradients_match_torchrl(config, monkeypatch):
    theirs = pytest.importorskip("torchrl.objectives.cql")
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.data import Bounded
    from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import SoftUpdate

    cql, batch = cql_for(**config), batch_of()
    noise, settings = cql.draw_noise(B), cql.config

    gaussian = TensorDictModule(Gaussian(cql.policy), ["observation"], ["loc", "scale"])
    loss = theirs.CQLLoss(
        ProbabilisticActor(gaussian, ["loc", "scale"], spec=Bounded(-1, 1, (D,)), distribution_class=TanhNormal),
        ValueOperator(Critic(cql.critics), ["observation", "action"]),
        loss_function="l2",
        alpha_init=math.exp(-0.5),
        temperature=settings.temperature,
        min_q_weight=settings.penalty,
        deterministic_backup=not settings.backup_entropy,
        num_random=N,
        with_lagrange=settings.gap_threshold is not None,
        lagrange_thresh=settings.gap_threshold or 0,
        reduction="none",
        scalar_output_mode="exclude",
    )
    SoftUpdate(loss, eps=0.5)
    names = copy_critics(cql, loss)
    if settings.gap_threshold:
        loss.log_alpha_prime.data.fill_(0.3)

    # Our draws, in the order in which TorchRL asks: target, the gap's two, cloning, policy.
    draws = [noise["after"][:, 0], noise["now"][:, 1:], noise["after"][:, 1:], noise["now"][:, 0], noise["now"][:, 0]]

    def fixed_draw(distribution):
        action = (distribution.loc + distribution.scale * draws.pop(0).reshape(-1, D)).tanh()
        return action, distribution.log_prob(action)

    monkeypatch.setattr(theirs, "rsample_and_log_prob", fixed_draw)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda tensor, *_: noise["uniform"].reshape(tensor.shape))
    after = {"observation": batch["observation"][:, 1], "done": batch["terminated"]} | {
        key: batch[key] for key in ("reward", "terminated")
    }
    expected = loss(
        TensorDict({"observation": batch["observation"][:, 0], "action": batch["action"][:, 0], "next": after}, B)
    )

    critics = [loss.qvalue_network_params[name] for name in names]
    in_their_order = [
        each for both in zip(*(twin.parameters() for twin in cql.critics.twins), strict=True) for each in both
    ]
    pairs = {
        "critic": ("loss_qvalue", critics),
        "conservative": ("loss_cql", critics),
        "policy": ("loss_actor_bc" if settings.cloning_updates else "loss_actor", groups_of(cql)["policy"]),
        "alpha": ("loss_alpha", [loss.log_alpha]),
        "multiplier": ("loss_alpha_prime", [getattr(loss, "log_alpha_prime", None)]),
    }
    for name, term in cql.losses(*passes_of(cql, batch, noise))[0].items():
        key, parameters = pairs[name]
        own = in_their_order if parameters is critics else groups_of(cql)[name]
        torch.testing.assert_close(term, expected[key], rtol=1e-3, atol=1e-3)
        gradients = (
            torch.autograd.grad(x.mean(), p, retain_graph=True) for x, p in ((term, own), (expected[key], parameters))
        )
        torch.testing.assert_close(
            *(torch.cat([g.flatten() for g in each]) for each in gradients), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize(("threshold", "direction"), [(-100, 1), (100, -1)])
def test_the_multiplier_rises_while_the_gap_exceeds_its_threshold_and_falls_otherwise(threshold, direction):
    cql, batch = cql_for(gap_threshold=threshold), batch_of()
    obs = [float(cql.update(batch).metrics["multiplier"]) for _ in range(5)]
    assert torch.tensor(obs).diff().sign().tolist() == [direction] * 4


def test_layer_norm_bounds_values_far_from_the_data():
    far, actions = torch.full((1, 3), 1e6), torch.zeros(1, 1, D)
    assert cql_for(layer_norm=True).critics(far, actions).abs().max() < 10 < cql_for().critics(far, actions).abs().max()


def test_importance_weights_apply_to_each_sample():
    cql, batch = cql_for(), batch_of()
    noise, weight = cql.draw_noise(B), torch.tensor([0.0, 0, 1, 0, 0])
    expected = sum(term[2] for term in cql.losses(*passes_of(cql, batch, noise))[0].values()) / B
    acted = cql.act(batch | {"weight": weight}, noise)[0]
    torch.testing.assert_close(cql.total(acted, *cql._passes(acted))[0], expected)


def test_a_nan_in_one_loss_moves_none_of_the_optimizers():
    cql, batch = cql_for(gap_threshold=5), batch_of()
    before = state_of(cql)
    assert not cql.update(batch | {"reward": batch["reward"] * torch.nan}).finite
    assert_same_state(state_of(cql), before)


def test_cloning_ends_after_its_updates_also_when_captured(device, capturing):
    plan = plan_for("cql-pendulum", device=device, algorithm__cloning_updates=25)
    learner = LocalRun(plan, capturing).run(2).learner
    for _ in range(10):
        cloning = learner.updates < 25
        learner.take_metrics()
        learner.learn(NewSteps(0, updates=1))
        metrics = learner.take_metrics()
        maximising = -metrics["alpha"] * metrics["entropy"] - metrics["q_policy"]
        assert (metrics["policy_loss"] == pytest.approx(maximising, abs=1e-4)) != cloning
    assert 25 < learner.updates < 34


def test_the_discrete_penalty_by_hand_counts_only_legal_actions():
    dqn = learner_for(plan_for("cql-cartpole", algorithm__penalty=2, algorithm__n_step=1)).algorithm
    dqn.policy.network = dqn.target.network = Lookup([[0.0, math.log(3)]])
    batch = {
        "observation": torch.zeros(2, 2, 1),
        "action_mask": torch.tensor([[[True, True]] * 2, [[True, False]] * 2]),
        "action": torch.zeros(2, 1, dtype=torch.int64),
        "reward": torch.zeros(2, 1),
        "terminated": torch.ones(2, 1, dtype=torch.bool),
        "mask": torch.ones(2, 1, dtype=torch.bool),
        "weight": torch.tensor([0.5, 1.0]),
    }
    assert float(dqn.loss(batch)[0]) == pytest.approx(0.5 * 2 * math.log(4) / 2)
