"""Noticing observations that lie far outside their Box."""

import logging

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.spec import Spec

log = logging.getLogger(__name__)


class BoundsCheck:
    """Warns once for each part of the observation that has a value far outside its Box."""

    def __init__(self, spec: Spec) -> None:
        self._limits: dict[str, tuple[Array, Array]] = {}
        for part in spec.parts:
            if isinstance(part.space, spaces.Box) and not part.in_set:  # padding may lie anywhere
                low, high = part.space.low.astype(float), part.space.high.astype(float)
                with np.errstate(over="ignore"):
                    width = np.where(high > low, high - low, 1)
                    can_exceed = part.dtype.kind == "f" or width.min(initial=255) < 255  # a picture's bytes cannot
                    if can_exceed and np.isfinite(width).any():
                        self._limits[part.key] = low - width, high + width

    @property
    def keys(self) -> list[str]:
        """The keys of the parts that are checked."""
        return list(self._limits)

    def check(self, rows: Arrays) -> None:
        """A value is far outside if it misses the Box by more than its width. Rows that are `final` do not count."""
        for key in self.keys:
            values, (low, high) = rows[key][~rows["final"]], self._limits[key]
            if (outside := values[(values < low) | (values > high)]).size:
                del self._limits[key]
                log.warning(
                    f"{key} has had the value {outside[0]:g}, far outside the Box that the environment declares for "
                    "it. Encoders and scaling are chosen from that Box, so correct its bounds.",
                    extra={"topic": f"bounds of {key}"},
                )
