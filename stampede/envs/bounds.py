"""Noticing observations that lie far outside their Box."""

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.spec import Spec


class BoundsCheck:
    """`warnings` has at most one for each part."""

    def __init__(self, spec: Spec) -> None:
        self.warnings: dict[str, str] = {}
        self._limits: dict[str, tuple[Array, Array]] = {}
        for part in spec.parts:
            if isinstance(part.space, spaces.Box):
                low, high = part.space.low.astype(float), part.space.high.astype(float)
                with np.errstate(over="ignore"):
                    width = np.where(high > low, high - low, 1)
                    can_exceed = part.dtype.kind == "f" or width.min(initial=255) < 255  # a picture's bytes cannot
                    if can_exceed and np.isfinite(width).any():
                        self._limits[part.key] = low - width, high + width

    def check_limits(self, obs: Arrays, playing: Array) -> None:
        """Takes the observations of any number of steps. Far outside a Box is by more than its width."""
        for key, (low, high) in self._limits.items():
            if key in self.warnings or (obs[key].min() >= low.max() and obs[key].max() <= high.min()):
                continue  # which spares a copy of all the pictures in a chunk
            values = obs[key][playing]
            if (outside := values[(values < low) | (values > high)]).size:
                self.warnings[key] = (
                    f"Warning: {key} has had the value {outside[0]:g}, far outside the Box that the environment "
                    "declares for it. Encoders and scaling are chosen from that Box, so correct its bounds."
                )
