"""A user's algorithm with all that splitting a batch could get wrong: noise, a mask, the batch's own statistics, a
network of its own with batch norm, and a buffer that follows the batches.
"""

from dataclasses import dataclass

import torch
from torch import nn

from stampede.algorithms import dqn
from stampede.algorithms.base import Update
from stampede.envs.spec import policy_inputs
from stampede.losses import pick
from stampede.optim import Adam
from stampede.replay.sampler import Slices
from stampede.settings import setting
from stampede.tensors import masked_mean


@dataclass
class Config(dqn.Config):
    sgd: bool = setting(False, "Step with an optimizer of torch's.")
    poisoned: bool = setting(False, "Some gradients are NaN, through the batch's last row alone.")

    def experience(self, model):
        return Slices(length=1)

    def build(self, policy, tools):
        return Own(self, policy, tools)


class Own(nn.Module):
    def __init__(self, config, policy, tools):
        super().__init__()
        self.config, self.policy = config, policy
        self.baseline = nn.Sequential(nn.Linear(2, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.largest = nn.Buffer(torch.ones(()))
        self.to(policy.clock.progress.device)
        self.optimizer = Adam(self.parameters(), tools.optimizer, policy.clock, tools.speedups)

    def update(self, batch):
        values = self.policy.network(policy_inputs(batch, 0), None)[0]
        action, step = batch["action"][:, 0], batch["step"][:, 0]
        target = step + torch.randn_like(batch["weight"])
        self.largest.copy_(self.largest.maximum(target.amax()))
        error = pick(values, action) + self.baseline(values)[:, 0] - (target - target.mean()) / self.largest
        loss = masked_mean(batch["weight"] * error.square(), action == 1)
        if self.config.poisoned:
            loss = loss + (0 * values[-1, 0] + step[-1] % 3).sqrt()
        if self.config.sgd:
            self.zero_grad()
            loss.backward()
            torch.optim.SGD(self.parameters(), 0.1).step()
            return Update({"loss": loss.detach()}, loss.isfinite(), error.detach())
        return Update({"loss": loss.detach()}, self.optimizer.step(loss).finite, error.detach())
