"""Scaling rewards, so that what is learnt depends neither on their unit, nor on a constant in them, nor on a glitch."""

from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.networks.rewards.goals import GoalScaler
from stampede.networks.rewards.returns import LARGEST_RETURN, ReturnScaler, RolloutScaler
from stampede.networks.rewards.scaler import RewardScaler, Scaler, Unscaled
from stampede.networks.rewards.team import TeamScaler, for_agents

__all__ = ["LARGEST_RETURN", "ReturnScaler", "RewardScaler", "Scaler", "TeamScaler", "reward_scaler", "rollout_scaler"]


def reward_scaler(enabled: bool, spec: Spec, model: ModelConfig, gamma: float) -> Scaler | Unscaled:
    """For an algorithm that learns from replay. The learner keeps a `Scaler`'s statistics up to date."""
    if not enabled:
        return Unscaled()
    return GoalScaler(gamma) if spec.hindsight else model.part(for_agents)(RewardScaler, spec.agents)


def rollout_scaler(spec: Spec, gamma: float, lanes: int) -> Scaler:
    """For an on-policy algorithm, which adds each iteration's steps itself."""
    return for_agents(lambda columns: RolloutScaler(gamma, lanes, columns), spec.agents)
