"""Our actor and critics in the form that TorchRL's losses take, for SAC, CQL and IQL alike."""

import copy

import torch
from torch import nn


class Gaussian(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.layers, self.head = policy.torso.layers, policy.head

    def forward(self, observation):
        mean, log_std = self.head(self.layers(observation)).chunk(2, -1)
        return mean, log_std.exp()


class Critic(nn.Module):
    def __init__(self, critics, layer_norm=False):
        super().__init__()
        self.layers, self.layer_norm = copy.deepcopy(critics.twins[0]), layer_norm

    def forward(self, observation, action):
        x = self.layers[0](torch.cat([observation, action], -1))
        if self.layer_norm:
            x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return self.layers[1](x.relu())


def copy_critics(algorithm, loss):
    """Gives TorchRL's stacked critics and targets our weights. Returns their names for them."""
    names = [("module", "layers", *name.split(".")) for name, _ in algorithm.critics.twins[0].named_parameters()]
    for stacked, ours in (
        (loss.qvalue_network_params, algorithm.critics),
        (loss.target_qvalue_network_params, algorithm.target.network),
    ):
        for name, *twins in zip(names, *(twin.parameters() for twin in ours.twins), strict=True):
            stacked[name].data.copy_(torch.stack(twins))
    return names
