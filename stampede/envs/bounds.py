"""Noticing observations far outside the Box that their environment declares, and rewards far beyond all others."""

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Spec
from stampede.tensors import Array, Arrays

_LEAST_EXPONENT, _EXPONENTS = -150, 300  # of two, in a float32
_FEWEST_REWARDS = 20
_DOUBLINGS = 12  # by which a reward must exceed 99% of the others


class BoundsCheck:
    """Far is by more than the Box's width. `warnings` has one for each part that has been so, and one for rewards."""

    def __init__(self, spec: Spec) -> None:
        self.warnings: dict[str, str] = {}
        self._reward_sizes = np.zeros(_EXPONENTS, int)  # how many have had each exponent
        self._largest_reward = 0.0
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

    def check_rewards(self, rewards: Array) -> None:
        sizes = np.abs(rewards[rewards != 0], dtype=np.float32)
        added = np.bincount(np.frexp(sizes)[1] - _LEAST_EXPONENT, minlength=_EXPONENTS)
        self._reward_sizes = self._reward_sizes + added  # not in place: what Ray has sent is read-only
        self._largest_reward = max(self._largest_reward, sizes.max(initial=0))
        counts = self._reward_sizes.cumsum()
        usual = 2.0 ** (np.searchsorted(counts, int(0.99 * counts[-1])) + _LEAST_EXPONENT)
        if counts[-1] >= _FEWEST_REWARDS and self._largest_reward > usual * 2**_DOUBLINGS:
            self.warnings.setdefault(
                "reward",
                f"Warning: a reward has had the size {self._largest_reward:.3g}, while 99% of the others are below "
                f"{usual:.3g}. Beside it they may be too small to learn from. Check the environment for a placeholder "
                "or an overflow, make that reward smaller, or set env.clip_reward=true.",
            )
