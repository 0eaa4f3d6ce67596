"""Keeping the statistics of observations and rewards up to date in off-policy learning."""

from torch import nn

from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.rewards import Scaler

_EVERY = {"observations": 64, "rewards": 32}  # updates; a rare reward must be noticed soon


def is_due(kind: str, update: int) -> bool:
    """Whether a batch is added before this update. That depends only on the count of updates."""
    return update % _EVERY[kind] == 0 or (kind == "rewards" and update < _EVERY[kind])


def normalizers_of(policy: nn.Module) -> list[ObservationNormalizer]:
    return [module for module in policy.modules() if isinstance(module, ObservationNormalizer) and module.keys]


def scalers_of(module: nn.Module) -> list[Scaler]:
    """A scaler looks after those inside it."""
    if isinstance(module, Scaler):
        return [module]
    return list(dict.fromkeys(scaler for child in module.children() for scaler in scalers_of(child)))
