import copy

import pytest
import torch
from torch import nn

from stampede.capture.graph import Speedups
from stampede.optim import Adam, OptimizerConfig
from stampede.policies.base import Clock
from tests.harness import assert_same_state, state_of


def network_and_optimizer(**config):
    network = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))
    return network, Adam(network.parameters(), OptimizerConfig(**config), Clock(), Speedups("learner"))


def test_it_matches_torchs_adam_with_clipping_and_a_schedule():
    network, optimizer = network_and_optimizer(lr=0.01, lr_end=0.002, eps=1e-5, max_grad_norm=0.5)
    twin = copy.deepcopy(network)
    reference = torch.optim.Adam(twin.parameters(), eps=1e-5)
    for step in range(30):
        x = torch.randn(8, 3) * (1 + step % 3)
        optimizer.clock.set(0, step / 30)
        optimizer.step(network(x).square().mean())
        reference.param_groups[0]["lr"] = 0.01 - 0.008 * step / 30
        reference.zero_grad()
        twin(x).square().mean().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        reference.step()
    assert_same_state(state_of(network), state_of(twin), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("case", ["nan loss", "nan gradient", "unwanted"])
def test_a_skipped_step_changes_nothing(case):
    network, optimizer = network_and_optimizer()
    optimizer.step(network(torch.ones(3)).sum())
    before = state_of(optimizer)
    loss = network(torch.ones(3)).sum()
    spoilt = {"nan loss": loss + torch.nan, "nan gradient": loss + (0 * network[2].bias).abs().sqrt().sum()}
    descent = optimizer.step(spoilt.get(case, loss), wanted=torch.tensor(case != "unwanted"))
    assert bool(descent.finite) == (case == "unwanted")
    assert_same_state(state_of(optimizer), before)
