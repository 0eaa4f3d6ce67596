"""Weights of their own for each agent of a team.

A batch mixes agents, and a graph needs static shapes. So every copy runs on all rows, and each row keeps its own
agent's result; gradients then reach that copy alone.
"""

import torch
from torch import Tensor, nn

from stampede.envs.spaces.unequal import members_of
from stampede.envs.spec import Spec
from stampede.networks.gpu_layers import linear


class Head(nn.Linear):
    """A last layer, with a block of outputs for each of `copies` agents."""

    def __init__(self, inputs: int, outputs: int, copies: int) -> None:
        super().__init__(inputs, copies * outputs)
        self.copies = copies

    def forward(self, features: Tensor, agent: Tensor | None = None) -> Tensor:
        outputs = linear(features, self.weight, self.bias)
        return outputs if self.copies == 1 else own(outputs.unflatten(-1, (self.copies, -1)), agent)


class OwnOutputs(nn.Module):
    """With unequal actions, it zeroes a distribution's inputs for the entries of the other agents.

    Those entries then have a constant log-probability and entropy, and so add no noise to the gradient.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        members = members_of(spec)
        kept = torch.zeros(len(members), spec.action_tree.width, dtype=torch.bool)
        for row, member in zip(kept, members, strict=True):
            row[member.columns] = True
        second_parameters = kept[:, sum(spec.choices) :]  # of the amounts
        self.kept = nn.Buffer(torch.cat([kept, second_parameters], 1), persistent=False)

    def forward(self, outputs: Tensor, agent: Tensor | None) -> Tensor:
        return torch.where(self.kept[agent], outputs, 0) if len(self.kept) else outputs


def own(results: Tensor, agent: Tensor | None) -> Tensor:
    """results [..., copies, F], agent [...] -> [..., F]."""
    assert agent is not None
    return torch.where(is_agent(agent, results.shape[-2])[..., None], results, 0).sum(-2)


def is_agent(agent: Tensor, agents: int) -> Tensor:
    """One-hot: [...] -> [..., agents]."""
    return agent[..., None] == torch.arange(agents, device=agent.device)
