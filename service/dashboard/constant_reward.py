"""Stops a run whose rewards are drowned by a constant that cannot be subtracted.

Where episodes can end early, a constant in the rewards pays for going on, so the learner keeps it. If it is most of
the reward and the policy has no influence on the episodes' length, the run learns nothing at all.
"""

from collections.abc import Mapping

import numpy as np

from stampede.actors.report import Total
from stampede.arrays import Array
from stampede.errors import RunFailure

_JUDGED_AT = 0.5  # share of the budget
_DROWNED = 100  # the constant's size, as a multiple of the rewards' spread
_ROUNDING = 1e-6  # a spread below this share of the constant is a rounding error
# These three limits hold for each of the first two quarters of the budget.
_FEWEST_EPISODES, _FEWEST_REPORTS, _MOST_REPORTS = 30, 8, 10_000


class ConstantRewardCheck:
    def __init__(self, agents: int = 1) -> None:
        self._agents = agents
        # For each report with finished episodes: their number, their steps, and their rewards for one agent.
        self._quarters: list[list[tuple[float, float, float]]] = [[], []]

    def add(self, totals: Mapping[str, Total], progress: float) -> None:
        if progress < _JUDGED_AT and "train/return" in totals:
            quarter = self._quarters[int(2 * progress / _JUDGED_AT)]
            rewards, episodes = totals["train/return"]
            if len(quarter) < _MOST_REPORTS:
                quarter.append((episodes, episodes * totals["train/length"].mean, rewards / self._agents))

    def judge(self, progress: float) -> None:
        """Call it while the learner keeps the constant. It judges once, when half of the budget is spent."""
        if progress < _JUDGED_AT or min(map(len, self._quarters)) < _FEWEST_REPORTS:
            return
        earlier, later = (np.array(quarter).T for quarter in self._quarters)
        self._quarters = [[], []]
        if min(earlier[0].sum(), later[0].sum()) < _FEWEST_EPISODES or _length_has_changed(earlier, later):
            return
        _, steps, rewards = np.concatenate([earlier, later], 1)
        constant = rewards.sum() / steps.sum()
        remainders = rewards - constant * steps
        spread = np.std(remainders / np.sqrt(steps))
        has_special_steps = np.abs(remainders).max() >= abs(constant) / 2  # such as a goal that pays a bonus
        if _ROUNDING * abs(constant) < spread < abs(constant) / _DROWNED and not has_special_steps:
            raise RunFailure(
                f"Each reward is about {constant:.6g} and varies by only {spread:.2g}, which is too little to learn "
                "from. Episodes can end early, so that constant counts as the pay for going on, but their length has "
                "not changed in half of the budget. If the policy cannot change their length, subtract the constant "
                "from the rewards. If it can, make all rewards equal or explore more."
            )


def _length_has_changed(earlier: Array, later: Array) -> bool:
    """Each quarter's array is [(episodes, steps, rewards), report]."""
    (before, error_before), (after, error_after) = _mean_length(earlier), _mean_length(later)
    # Episodes that became shorter at the very start would hardly move the first quarter's mean.
    first_reports = np.searchsorted(earlier[0].cumsum(), _FEWEST_EPISODES) + 1
    at_first, _ = _mean_length(earlier[:, :first_reports])
    return at_first > 1.5 * after or abs(after - before) >= 3 * np.hypot(error_before, error_after)


def _mean_length(reports: Array) -> tuple[float, float]:
    """The mean length of the reports' episodes, and its standard error."""
    episodes, steps, _ = reports
    mean = steps.sum() / episodes.sum()
    return mean, np.linalg.norm(steps - mean * episodes) / episodes.sum()
