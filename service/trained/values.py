"""A policy's values in the units of the rewards, which its learner had centred and scaled."""

import math
from dataclasses import dataclass

from torch import Tensor

from stampede import losses
from stampede.actors.estimation import discount_of
from stampede.algorithms.base import AlgorithmConfig
from stampede.service.files.policy_file import PolicyFile


@dataclass(frozen=True)
class AsReturn:
    gamma: float
    squashed: bool
    scale: float = 1
    offset: float = 0  # of each reward. It is 0 if episodes terminate at different lengths.
    earliest_end: float = math.inf  # and otherwise this is the length at which they all do
    end_offset: float = 0  # of the last step's reward
    prize: float = 0  # that a `GoalScaler` has taken off all values

    @classmethod
    def of(cls, algorithm: AlgorithmConfig, file: PolicyFile) -> list["AsReturn"]:
        """One for all agents, or one for each.

        There is none if the file does not say how rewards were scaled, or if the price of costs was taken off them.
        """
        if file.spec.costs or (not file.rewards and getattr(algorithm, "normalize_rewards", True)):
            return []
        gamma, squashed = discount_of(algorithm), getattr(algorithm, "rescale_values", False)
        if not isinstance(file.rewards.get("scale"), list):
            return [cls(gamma, squashed, **file.rewards)]
        by_agent = zip(*file.rewards.values(), strict=True)
        return [cls(gamma, squashed, **dict(zip(file.rewards, own, strict=True))) for own in by_agent]

    @property
    def needs_step(self) -> bool:
        return bool(self.offset or self.end_offset) and math.isfinite(self.earliest_end)

    def __call__(self, value: Tensor, step: Tensor) -> Tensor:
        value = self.scale * (losses.unsquash(value) if self.squashed else value) + self.prize
        if not self.needs_step:
            return value + self.offset / (1 - self.gamma) if self.offset and self.gamma < 1 else value
        left = (self.earliest_end - step.float()).clamp(min=1)
        value = value + self.end_offset * self.gamma ** (left - 1)
        return value + self.offset * (left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma))
