"""Noticing observations whose range does not suit their Box, and rewards whose differences will be drowned."""

from collections.abc import Collection

import numpy as np
from gymnasium import spaces

from stampede.envs.spec import Spec
from stampede.tensors import Array, Arrays

LARGEST_CODE = 31
"""Bytes that stay this small are codes, as in MiniGrid, and not brightness."""

_LOOKS = 16  # at the observations, after which their range is judged
_FEWEST_LEVELS = 32  # that rounding must leave of a number's range
_LEAST_EXPONENT, _EXPONENTS = -150, 300  # of two, in a float32
_FEWEST_REWARDS = 20
_DOUBLINGS = 12  # by which a reward must exceed 99% of the others
_RECENT_STEPS = 1000
_LARGEST_OFFSET = 10  # standard deviations of the rewards


class BoundsCheck:
    """`warnings` has at most one for each part, and two for rewards. `pictures` are the parts divided by 255."""

    def __init__(self, spec: Spec, pictures: Collection[str] = ()) -> None:
        self.warnings: dict[str, str] = {}
        self._pictures, self._looks = pictures, 0
        self._rounded = [part.key for part in spec.parts if not np.can_cast(str(part.space.dtype), part.dtype)]
        self._seen: dict[str, Array] = {}  # the least and the greatest value of each number
        self._reward_sizes = np.zeros(_EXPONENTS, int)  # how many have had each exponent
        self._largest_reward = 0.0
        self._recent: Array | None = np.zeros(0)  # rewards, until their offset is judged
        self._limits: dict[str, tuple[Array, Array]] = {}
        for part in spec.parts:
            if isinstance(part.space, spaces.Box):
                low, high = part.space.low.astype(float), part.space.high.astype(float)
                with np.errstate(over="ignore"):
                    width = np.where(high > low, high - low, 1)
                    can_exceed = part.dtype.kind == "f" or width.min(initial=255) < 255  # a picture's bytes cannot
                    if can_exceed and np.isfinite(width).any():
                        self._limits[part.key] = low - width, high + width

    @property
    def judged(self) -> bool:
        """Whether it has looked often enough to know the observations' range."""
        return self._looks >= _LOOKS

    def check_range(self, obs: Arrays, playing: Array) -> None:
        """Takes one step's observations, of which it needs only a few."""
        if not self.judged and playing.any():
            self._look(obs, playing)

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

    def check_rewards(self, rows: Arrays) -> None:
        """`rows` have `reward`, `terminated`, `truncated` and `final`."""
        rewards = rows["reward"][~rows["final"]]
        self._check_largest(rewards)
        if self._recent is None or rows["terminated"].any():  # a constant is then the pay for going on
            self._recent = None
            return
        recent = self._recent = np.concatenate([self._recent, rewards])[-_RECENT_STEPS:]
        if len(recent) == _RECENT_STEPS and rows["truncated"].any():
            self._recent = None
            if np.ptp(recent) and abs(recent.mean()) > _LARGEST_OFFSET * recent.std():
                self.warnings["reward offset"] = (
                    f"Warning: rewards stay near {recent.mean():.4g} and vary by only {recent.std():.2g}, which makes "
                    "them hard to learn from. Unless the policy can end an episode early, subtract that constant."
                )

    def _check_largest(self, rewards: Array) -> None:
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

    def _look(self, obs: Arrays, playing: Array) -> None:
        self._looks += 1
        for key in {*self._pictures, *self._rounded}:
            values = obs[key][playing].reshape(playing.sum(), -1)
            values = np.concatenate([values, self._seen.pop(key, values)])
            low, high = values.min(0), values.max(0)
            if not self.judged:
                self._seen[key] = np.stack([low, high])
            elif key in self._pictures and 0 < high.max() <= LARGEST_CODE:
                self.warnings[key] = (
                    f"Warning: {key} is taken for a picture and divided by 255, but has not exceeded {high.max():g}. "
                    f"If it holds codes, start a new run with model.grids={key}."
                )
            elif key in self._rounded and (warning := rounding_warning(key, low, high)):
                self.warnings[key] = warning


def rounding_warning(name: str, low: Array, high: Array) -> str | None:
    """For numbers, such as timestamps, that are so large beside their range that float32 blurs their changes."""
    step = np.spacing(np.abs(high, dtype=np.float32))
    if not (blurred := (step > 1) & (high - low < _FEWEST_LEVELS * step)).any():
        return None
    return (
        f"Warning: a value of {name} stays near {high[blurred][0]:.4g}, where it is rounded to multiples of "
        f"{step[blurred][0]:g}. If smaller changes matter, subtract that offset."
    )
