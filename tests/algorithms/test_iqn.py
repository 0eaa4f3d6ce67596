"""DQN's quantiles and Munchausen targets."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

from stampede.errors import BadInput
from tests.harness import LocalRun, learner_for, plan_for

B, N, GAMMA, TEMPERATURE = 6, 4, 0.9, 0.5


def plain_loss(dqn, batch, sample):
    """One sample's loss from the papers' formulas, one number at a time."""
    config = dqn.config
    action, allowed = int(batch["action"][sample, 0]), batch["action_mask"][sample]

    def values(network, end, fraction):
        obs = {"observation": batch["observation"][sample, end][None], "step": torch.ones(1)}
        if config.quantiles:
            return network.quantiles(obs, torch.tensor([[fraction]]))[0, 0]
        return network(obs, None)[0][0]

    def mean_values(network, end, fractions):
        return (sum(values(network, end, each) for each in fractions) / len(fractions)).tolist()

    def log_policy(q, end):
        total = sum(math.exp(value / TEMPERATURE) for value, legal in zip(q, allowed[end], strict=True) if legal)
        return {a: value / TEMPERATURE - math.log(total) for a, value in enumerate(q) if allowed[end, a]}

    own, later = batch["fractions"][sample].tolist() if config.quantiles else ([0.5], [0.5])
    midpoints, slow, targets = [(k + 0.5) / N for k in range(N)], dqn.target.network, []
    for fraction in later:
        z, reward = values(slow, 1, fraction).tolist(), float(batch["reward"][sample, 0])
        if config.munchausen is None:
            q = mean_values(dqn.policy.network, 1, midpoints)
            after = z[max((a for a in range(4) if allowed[1, a]), key=q.__getitem__)]
        else:
            log_pi = log_policy(mean_values(slow, 1, later), 1)
            after = sum(math.exp(log) * (z[a] - TEMPERATURE * log) for a, log in log_pi.items())
            log_pi_now = log_policy(mean_values(dqn.policy.network, 0, own), 0)
            reward += config.munchausen * max(-1, TEMPERATURE * log_pi_now[action])
        targets.append(reward + (0 if batch["terminated"][sample, 0] else GAMMA * after))

    total = 0
    for fraction in own:
        for target in targets:
            error = target - values(dqn.policy.network, 0, fraction)[action]
            huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
            total = total + huber * (abs(fraction - float(error < 0)) if config.quantiles else 1) / len(targets)
    return total


@pytest.mark.parametrize(("quantiles", "munchausen"), [(N, None), (N, 0.9), (None, 0.9), (None, 0)])
def test_loss_and_gradients_match_a_plain_loop(quantiles, munchausen):
    settings = {
        "quantiles": quantiles,
        "munchausen": munchausen,
        "temperature": TEMPERATURE,
        "gamma": GAMMA,
        "n_step": 1,
    }
    dqn = learner_for(plan_for(env="Masked", kwargs={"where": "info"}, algorithm=settings)).algorithm
    with torch.no_grad():
        dqn.target.weights.mul_(-3)
    action = torch.arange(B)[:, None] % 4
    mask = torch.rand(B, 2, 4) < 0.6
    mask[torch.arange(B), :, action[:, 0]] = True
    batch = {
        "observation": torch.randn(B, 2, 2),
        "step": torch.ones(B, 2),
        "action_mask": mask,
        "action": action,
        "reward": 2 * torch.randn(B, 1),
        "terminated": action == 1,
        "mask": torch.ones(B, 1, dtype=torch.bool),
        "weight": torch.rand(B),
    }
    batch |= dqn.draw_fractions(batch["weight"])

    loss, parameters = dqn.loss(batch)[0], list(dqn.policy.parameters())
    expected = sum(batch["weight"][sample] * plain_loss(dqn, batch, sample) for sample in range(B)) / B
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters) for x in (loss, expected)), rtol=1e-3, atol=1e-5)


class Lottery(gym.Env):
    """Action 0 pays 0.2, and action 1 anything from 0 to 2."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.uniform(0, 2) if action else 0.2, True, False, {}


def test_captured_it_learns_the_return_s_quantiles(device, capturing):
    settings = {"quantiles": 8, "n_step": 1, "huber": None, "normalize_rewards": False}
    more = {"replay__alpha": 0, "actors__envs": 32, "learner__batch_size": 64, "optimizer__lr": 0.005}
    plan = plan_for(env__factory=f"{__name__}:Lottery", device=device, algorithm=settings, **more)
    network = LocalRun(plan, capturing).run(20).learner.policy.network
    obs = {"observation": torch.zeros(1, dtype=torch.int64, device=device), "step": torch.zeros(1, device=device)}
    learnt = network.quantiles(obs, torch.tensor([[0.1, 0.5, 0.9]], device=device))[0].numpy(force=True)
    np.testing.assert_allclose(learnt, [[0.2, 0.2], [0.2, 1], [0.2, 1.8]], atol=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm__quantiles": 8, "model__memory": "gru"},
        {"algorithm__munchausen": 0.9, "algorithm__rescale_values": True},
        {"algorithm__quantiles": 8, "model__hidden": []},
    ],
)
def test_parts_that_do_not_go_together_are_refused(settings):
    with pytest.raises(BadInput, match=r"algorithm\.quantiles"):
        plan_for(**settings)
