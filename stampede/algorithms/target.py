"""A slowly following copy of a network."""

import copy

import torch
from torch import Tensor, nn

from stampede.capture.graph import Speedups
from stampede.optim import Adam, flat_order, share_one_buffer


class Target(nn.Module):
    """`network` moves `tau` of the way to `online` after each `every` steps of `optimizer`, which trains `online`."""

    def __init__(self, online: nn.Module, optimizer: Adam, every: int, tau: float, speedups: Speedups) -> None:
        super().__init__()
        self.online, self.optimizer, self.every, self.tau = online, optimizer, every, tau
        self.network = copy.deepcopy(online).eval()
        trained = flat_order(parameter for parameter in self.network.parameters() if parameter.requires_grad)
        self.weights = nn.Buffer(share_one_buffer(trained), persistent=False)
        self.network.requires_grad_(False)
        self.follow = speedups.compile(self.move)

    def move(self, stepped: Tensor) -> None:
        """`follow` for code that is itself compiled."""
        due = stepped & (self.optimizer.steps % self.every == 0)
        self.weights.lerp_(self.optimizer.weights, due * self.tau)
        for own, theirs in zip(self.network.buffers(), self.online.buffers(), strict=True):
            own.copy_(torch.where(due, theirs, own))
