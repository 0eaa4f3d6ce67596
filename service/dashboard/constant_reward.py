"""Stopping a run whose rewards are drowned by a constant that cannot be subtracted.

Where episodes can end early, a constant in the rewards pays for going on, so the learner keeps it. If it is most of
the reward and the policy has no influence on the episodes' length, the run learns nothing at all.
"""

from collections.abc import Iterable

import numpy as np

from stampede.envs.vector import Episode
from stampede.errors import RunFailure

_JUDGED_AT = 0.5  # of the budget
_DROWNED = 100  # times the rewards' spread
_ROUNDING = 1e-6  # of the constant
_FEWEST_EPISODES, _MOST_EPISODES = 30, 10_000  # in each of the first two quarters of the budget


class ConstantRewardCheck:
    def __init__(self) -> None:
        self._quarters: list[list[tuple[float, int]]] = [[], []]  # each episode's return for one agent, and its length

    def add(self, episodes: Iterable[Episode], progress: float) -> None:
        if progress < _JUDGED_AT and len(quarter := self._quarters[int(2 * progress / _JUDGED_AT)]) < _MOST_EPISODES:
            quarter += [(float(np.mean(episode.scores)), episode.length) for episode in episodes]

    def judge(self, progress: float) -> None:
        """Call it while the learner keeps the constant. It judges once, when half of the budget is spent."""
        if progress < _JUDGED_AT or min(map(len, self._quarters)) < _FEWEST_EPISODES:
            return
        quarters, self._quarters = [np.array(quarter).T for quarter in self._quarters], [[], []]
        (_, earlier), (_, later) = quarters
        returns, lengths = np.concatenate(quarters, 1)
        constant = returns.sum() / lengths.sum()
        remainders = returns - constant * lengths
        spread = np.std(remainders / np.sqrt(lengths))
        standard_error = np.sqrt(earlier.var() / len(earlier) + later.var() / len(later))
        drowned = _ROUNDING * abs(constant) < spread < abs(constant) / _DROWNED
        drowned &= np.abs(remainders).max() < abs(constant) / 2  # or some step, such as a goal, pays otherwise
        # Episodes that shortened within the first few would hardly move the first quarter's mean.
        shortened = earlier[:_FEWEST_EPISODES].mean() > 1.5 * later.mean()
        if drowned and not shortened and abs(later.mean() - earlier.mean()) < 3 * standard_error:
            raise RunFailure(
                f"Each reward is about {constant:.6g} and varies by only {spread:.2g}, which is too little to learn "
                "from. Episodes can end early, so that constant counts as the pay for going on, but their length has "
                "not changed in half of the budget. If the policy cannot change their length, subtract the constant "
                "from the rewards. If it can, make all rewards equal or explore more."
            )
