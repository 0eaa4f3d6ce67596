"""The parts of FlashSAC, each against torch's own layers or a plain loop."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import stampede
from stampede.networks.precision import in_bf16
from stampede.networks.residual import ResidualLayers
from stampede.policies.noise import Noise, held_noise
from tests.algorithms.test_cql import B, D, batch_of
from tests.algorithms.test_sac import losses_of, sac_for
from tests.harness import LocalRun, plan_for, train_briefly


class Reference(nn.Module):
    """One copy of `layers`, from torch's modules."""

    def __init__(self, layers, copy):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(*weight.shape[:0:-1], bias=False) for weight in layers.weights)
        self.norms = nn.ModuleList(nn.BatchNorm1d(size, momentum=0.1) for size in layers.normalized)
        self.last, self.head = nn.RMSNorm(layers.gain.shape[-1], 1e-6), nn.Linear(*layers.head.shape[:0:-1])
        for linear, weight in zip(self.linears, layers.weights, strict=True):
            linear.weight.data = weight[copy].clone()
        self.linears[0].weight.data = layers.weights[0][copy, :, : layers.normalized[0]]
        running = layers.running[:, copy, 0].split(layers.normalized, -1)
        for norm, affine, moments in zip(self.norms, layers.affines, running, strict=True):
            norm.weight.data, norm.bias.data = affine[copy, 0].clone().chunk(2)
            norm.running_mean, norm.running_var = moments.clone()
        self.last.weight.data = layers.gain[copy, 0]
        self.head.weight.data, self.head.bias.data = layers.head[copy, : layers.bias.shape[-1]], layers.bias[copy, 0]

    def forward(self, x):
        x = self.linears[0](self.norms[0](x))
        for index in range(1, len(self.linears), 2):
            wide = self.norms[index](self.linears[index](x)).relu()
            x = x + self.norms[index + 1](self.linears[index + 1](wide)).relu()
        return self.head(self.last(x))


def test_each_copy_computes_what_torch_s_layers_do_in_both_modes():
    layers, x = ResidualLayers(5, 8, 2, copies=2, outputs=3), 2 + 3 * torch.randn(4000, 5)
    for parameter in layers.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    layers.settle(torch.tensor(False))
    references = [Reference(layers, copy) for copy in range(2)]
    for training in (True, False):
        expected = torch.stack([reference.train(training)(x) for reference in references])
        torch.testing.assert_close(layers.train(training)(x), expected, atol=1e-3, rtol=1e-3)
        layers.settle(torch.tensor(training))


def test_the_losses_match_a_plain_loop_over_samples_and_atoms():
    sac, batch, noise = sac_for("flash-sac", atoms=11, gamma=0.9), batch_of(), torch.randn(B, 2, D)
    sac.log_alpha.data.fill_(-1)
    terms, atoms, alpha = losses_of(sac, batch, noise), np.linspace(-5, 5, 11), math.exp(-1)

    mean, log_std = sac.policy(batch)
    drawn = torch.distributions.Normal(mean, log_std.exp())
    action = (unsquashed := mean + log_std.exp() * noise).tanh()
    log_prob = (drawn.log_prob(unsquashed) - (1 - unsquashed.double().tanh() ** 2).log()).sum(-1).detach()
    obs = sac.policy.observations(batch)["observation"].flatten(2)
    pairs = torch.cat([obs, torch.stack([batch["action"][:, 0], action[:, 1]], 1)], -1).transpose(0, 1).flatten(0, 1)
    own = torch.cat([obs[:, 0], action[:, 0]], -1)

    def probabilities(critics, inputs, training):
        outputs = [Reference(critics.twins, copy).train(training)(inputs) for copy in range(2)]
        return torch.stack(outputs).softmax(-1).numpy(force=True)

    now, after = probabilities(sac.critics, pairs, True)[:, :B], probabilities(sac.target.network, pairs, True)[:, B:]
    expected = np.zeros(B)
    for row in range(B):
        discount = 0 if batch["terminated"][row, 0] else 0.9
        for atom, share in zip(atoms, min(after[:, row], key=lambda each: each @ atoms), strict=True):
            place = np.clip(float(batch["reward"][row, 0] + discount * (atom - alpha * log_prob[row, 1])), -5, 5) + 5
            below = min(int(place), 9)
            log_now = np.log(now[:, row]).sum(0)
            expected[row] -= share * ((below + 1 - place) * log_now[below] + (place - below) * log_now[below + 1])
    np.testing.assert_allclose(terms["critic"].detach(), expected, rtol=1e-3)
    of_policy = alpha * log_prob[:, 0].numpy() - (probabilities(sac.critics, own, False) @ atoms).min(0)
    np.testing.assert_allclose(terms["policy"].detach(), of_policy, atol=1e-3)


def test_noise_is_standard_normal_and_held_for_k_steps_with_odds_of_one_over_k_squared():
    noise = first = held_noise(torch.zeros(20_000, D + 1), 16)
    held = torch.ones(20_000)
    for _ in range(17):
        noise = held_noise(noise, 16)
        held += (noise[:, :D] == first[:, :D]).all(1)
    odds = np.arange(1, 17) ** -2.0
    np.testing.assert_allclose(held.long().bincount()[1:] / 20_000, odds / odds.sum(), atol=0.01)
    assert noise[:, :D].std().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("held", [False, True])
def test_only_the_noise_s_share_of_the_environments_has_lasting_noise(held):
    noise, rank, step = Noise(16, held, share=0.25), torch.linspace(0, 1, 20_000), torch.ones(20_000)
    first = noise.moved_on(torch.zeros(20_000, noise.carried_size(1)), 0 * step, rank)
    products = first[:, 0] * noise.moved_on(first, step, rank)[:, 0]
    assert products[:15_000].mean().abs() < 0.03 and products[15_000:].mean() > 0.3


@pytest.mark.parametrize("mirror", [True, False])
def test_the_largest_return_within_an_episode_is_scaled_to_4(mirror):
    settings = {"env__factory": "tests.algorithms.test_ppo:Counted", "algorithm__gamma": 0.5, "replay__mirror": mirror}
    wrapper = [{"tests.algorithms.test_flash_sac:boxed": {}}]
    run = LocalRun(plan_for("flash-sac", env__wrappers=wrapper, **settings)).run(3)
    assert run.learner.algorithm.rewards.scale.item() == pytest.approx((2 - 0.5**4) / 4)


def boxed(env):

    return gym.wrappers.TransformAction(env, lambda _: 0, gym.spaces.Box(-1, 1, (1,)))


@pytest.mark.parametrize("preset", ["flash-sac", "dqn"])
def test_weights_keep_their_length_and_actors_get_the_running_statistics(preset, device, speedups):
    task = {"env__factory": "tests.learner.test_untuned:Gauge", "env__kwargs": {"box": preset != "dqn"}}
    settings = {"model__blocks": 1, "optimizer__lr": 0.01, "learner__batch_size": 64, "replay__samples_per_insert": 16}
    run = LocalRun(plan_for(preset, device=device, **task | settings), speedups).run(6)
    run.collect()
    policies = run.learner.policy, run.collectors[0].inference.policy
    learnt, played = (next(m for m in each.modules() if isinstance(m, ResidualLayers)) for each in policies)
    assert run.learner.updates > 30 and run.learner.skipped == 0
    for weight in learnt.weights:
        torch.testing.assert_close(weight.norm(dim=-1), torch.ones_like(weight[..., 0]))
    assert learnt.running[0].abs().max() > 0.01 and torch.equal(learnt.running, played.running)


def test_it_learns_resumes_and_exports(tmp_path):
    task = {"env": None, "env__factory": "tests.learner.test_untuned:Gauge", "env__kwargs": {"box": True}}
    settings = {"optimizer__lr": 0.01, "learner__batch_size": 64, "replay__samples_per_insert": 16}
    run = train_briefly(tmp_path / "run", "flash-sac", run__steps=300, **task | settings).run_dir
    assert stampede.resume(run, {"run.steps": 600, "eval.episodes": 30}).eval_return > 0.99
    stampede.export(run, tmp_path / "policy.pt2", "latest")
    windows = 1000 + torch.tensor([0.0, 10.0], dtype=torch.float64)[:, None, None].expand(2, 8, 5).contiguous()
    assert (torch.export.load(tmp_path / "policy.pt2").module()(windows) > 500).tolist() == [False, True]


@pytest.mark.parametrize("every", [1, 3])
def test_the_policy_and_its_entropy_weight_move_once_in_so_many_updates(every, device, speedups):
    settings = {"algorithm__policy_every": every, "device": device}
    run = LocalRun(plan_for("flash-sac", "Sampled", {"actions": "vector"}, **settings), speedups).run(3)
    sac, updates = run.learner.algorithm, run.learner.updates
    assert sac.optimizer.steps == updates > 20
    assert sac.policy_optimizer.steps == sac.alpha_optimizer.steps == math.ceil(updates / every)


def test_an_update_of_the_critics_alone_repeats_the_policy_s_latest_value():
    sac = sac_for("flash-sac")
    whole, partial = sac.update(batch_of()).metrics, sac.update_critics(batch_of()).metrics
    assert list(whole) == list(partial) and whole["q_policy"] == partial["q_policy"] != 0


def test_an_update_of_the_critics_alone_moves_them_as_a_whole_update_does():
    batch, states = batch_of(), []
    for method in ("update", "update_critics"):
        sac = sac_for("flash-sac")
        getattr(sac, method)(batch)
        states.append([sac.optimizer.mean, sac.target.weights])
    torch.testing.assert_close(*states)


def test_weights_that_are_cast_together_give_what_autocast_gives(monkeypatch):
    layers, x, results = ResidualLayers(5, 8, 1, copies=2, outputs=3), torch.randn(32, 5), []
    for _ in range(2):
        with in_bf16(x.device, True):
            outputs = layers(x)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), [*layers.parameters()])])
        monkeypatch.setattr("stampede.networks.residual.cast_together", list)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("paid", "narrows"), [(0, False), (1, True)])
def test_the_policy_narrows_only_once_a_reward_has_been_found(paid, narrows):
    wrappers = [{"tests.algorithms.test_flash_sac:paying": {"amount": paid}}]
    settings = {"optimizer__lr": 0.02, "algorithm__atoms": 11, "replay__samples_per_insert": 8}
    run = LocalRun(plan_for("flash-sac", env__id="Pendulum-v1", env__wrappers=wrappers, **settings)).run(8)
    assert (run.metrics["entropy"] < 0.5) == narrows and (run.metrics["alpha"] == pytest.approx(0.01)) != narrows


def paying(env, amount):
    class Paying(gym.Wrapper):
        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, amount * float(action[0]), *rest

    return Paying(env)
