"""Observation statistics for off-policy learning, and noticing outliers."""

from torch import Tensor, nn

from stampede.networks.normalizer import ObservationNormalizer
from stampede.tensors import Tensors

EVERY = 64
"""Updates between two batches that are added. A count, so that the statistics do not depend on the machine."""

OUTLIER = "outlier/"
_OUTLIER_DISTANCE = 1e4  # standard deviations


def normalizers_of(policy: nn.Module) -> list[ObservationNormalizer]:
    return [module for module in policy.modules() if isinstance(module, ObservationNormalizer) and module.keys]


def add_batch(normalizer: ObservationNormalizer, batch: Tensors) -> None:
    """Adds the newest frame of each slice's first observation."""
    frames = {}
    for part, _ in normalizer.parts:
        first = batch[part.key][:, 0]
        frames[part.key] = first[:, -1] if first.ndim > 1 + len(part.shape) else first
    normalizer.add(frames, batch["mask"].any(1))


def distances(normalizers: list[ObservationNormalizer]) -> dict[str, Tensor]:
    return {OUTLIER + key: far for each in normalizers for key, far in zip(each.keys, each.farthest, strict=True)}


def take_outliers(notes: dict[str, float]) -> dict[str, float]:
    """Removes the `distances` from `notes`, and returns those that are worth a warning."""
    found = {name: notes.pop(name) for name in list(notes) if name.startswith(OUTLIER)}
    return {name: distance for name, distance in found.items() if distance > _OUTLIER_DISTANCE}
