"""Noticing observations that lie far outside the Box that their environment declares."""

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Spec
from stampede.tensors import Array, Arrays


class BoundsCheck:
    """Far is by more than the Box's width. `warnings` has one for each part that has been so."""

    def __init__(self, spec: Spec) -> None:
        self.warnings: dict[str, str] = {}
        self._limits: dict[str, tuple[Array, Array]] = {}
        for part in spec.parts:
            if isinstance(part.space, spaces.Box):
                low, high = part.space.low.astype(float), part.space.high.astype(float)
                with np.errstate(over="ignore"):
                    width = np.where(high > low, high - low, 1)
                    if part.dtype.kind == "f" or width.min(initial=255) < 255:  # a picture's bytes cannot be
                        self._limits[part.key] = low - width, high + width

    def check(self, obs: Arrays, playing: Array) -> None:
        for key, (low, high) in self._limits.items():
            values = obs[key][playing]
            if key not in self.warnings and (outside := values[(values < low) | (values > high)]).size:
                self.warnings[key] = (
                    f"Warning: {key} has had the value {outside[0]:g}, far outside the Box that the environment "
                    "declares for it. Encoders and scaling are chosen from that Box, so correct its bounds."
                )
