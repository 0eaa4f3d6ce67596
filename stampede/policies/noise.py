"""Exploration noise that lasts for several steps. It is standard normal at each step.

A policy carries it from step to step, [B, size]. `rank` [B] places each lane's environment from 0 to 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Noise:
    """Noise that is correlated in time, or else `held`, for up to `steps` steps.

    Only the last `share` of the environments have it, and the others have white noise. Until the run has taken
    `random_steps`, that noise alone decides their actions, so they still explore widely when the policy has narrowed.
    """

    steps: int = 1
    held: bool = False
    share: float = 1.0
    random_steps: int = 0

    def carried_size(self, action_size: int) -> int:
        return 0 if self.steps == 1 else action_size + self.held

    def moved_on(self, carried: Tensor, step: Tensor, rank: Tensor) -> Tensor:
        """What is carried to the next step. Its first columns are this step's noise."""
        if self.held:
            return held_noise(carried * (rank >= 1 - self.share)[:, None], self.steps)
        return correlated_noise(carried, step, self._rank_in_share(rank), self.steps)

    def acts_alone(self, rank: Tensor, env_steps: Tensor) -> Tensor:
        return (self._rank_in_share(rank) > 0) & (env_steps < self.random_steps)

    def _rank_in_share(self, rank: Tensor) -> Tensor:
        return (1 - (1 - rank) / self.share).clamp(min=0)


def correlated_noise(carried: Tensor, step: Tensor, rank: Tensor, steps: float | Tensor) -> Tensor:
    """Autoregressive noise, which begins anew with each episode.

    Its correlation lasts from 1 step at rank 0 to `steps` at rank 1, which together is close to pink noise
    (Eberhard et al. 2023).
    """
    kept = ((1 - steps**-rank) * (step > 0))[:, None]
    return kept * carried + (1 - kept.square()).sqrt() * torch.randn(carried.shape, device=carried.device)


def held_noise(carried: Tensor, longest: int) -> Tensor:
    """Noise that is held for k steps, up to `longest`, with a probability that falls as 1 / k².

    The last column is no noise, but counts the steps that are left.
    """
    odds = (torch.arange(1, longest + 1, device=carried.device) ** -2.0).cumsum(0)
    steps = 1 + (odds < odds[-1] * torch.rand_like(carried[:, -1:])).sum(-1, keepdim=True)
    fresh = torch.cat([torch.randn_like(carried[:, :-1]), steps], -1)
    held = torch.where(carried[:, -1:] > 0, carried, fresh)
    return torch.cat([held[:, :-1], held[:, -1:] - 1], -1)
