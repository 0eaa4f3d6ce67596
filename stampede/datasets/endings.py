"""What becomes of an episode's last step if the data does not say which observation followed it.

If the episode was truncated there, the step has nothing to bootstrap from, and cannot be trained on. That is a small
loss in long episodes. It is not when those steps are much of the data, or hold the episodes' outcomes.
"""

import logging

import numpy as np

from stampede.arrays import Array
from stampede.datasets.config import DatasetConfig
from stampede.errors import BadInput

log = logging.getLogger(__name__)

_MOST_STEPS_LOST = 0.2
_MOST_REWARD_LOST = 0.1
_FEWEST_STEPS = 10  # no conclusion is drawn from fewer


def count_as_terminated(config: DatasetConfig, reward: Array, blind: Array, declared: bool) -> bool:
    """Whether the `blind` steps are learnt from as terminal. `declared` says that the data calls them truncated."""
    if config.endings or not blind.any():
        return config.endings == "terminated"
    if _hold_outcomes(reward[blind], reward[~blind]):
        reason = "hold much of the reward"
    elif blind.sum() >= _FEWEST_STEPS and blind.mean() > _MOST_STEPS_LOST:
        reason = f"are {blind.mean():.0%} of the data"
        if declared:
            raise BadInput(
                f"dataset.path: the last steps of truncated episodes {reason}, and cannot be trained on without the "
                "observation that followed. Do the episodes end there? If so, set dataset.endings=terminated. If they "
                "go on, log longer episodes, or set dataset.endings=truncated to train on the other steps alone."
            )
    else:
        return False
    log.warning(
        f"The episodes' last steps {reason}, so they are learnt from as terminal. If the episodes really went on, "
        "dataset.endings=truncated trains without those steps."
    )
    return True


def _hold_outcomes(last: Array, others: Array) -> bool:
    """Whether the rewards of the `last` steps hold much of the rewards' variation.

    Variation is the capped distance from the median, so that the unit, the offset and a glitch do not matter.
    """
    if len(others) < _FEWEST_STEPS:
        return False
    usual = np.median(others)
    last, others = np.abs(last - usual), np.abs(others - usual)
    if (count := np.count_nonzero(last)) < _FEWEST_STEPS:
        return bool(count > np.count_nonzero(others) * 2)
    rank = 2 + count // 100
    cap = np.partition(np.concatenate([last, others]), -rank)[-rank]
    lost, kept = (np.minimum(distances, cap).sum(dtype=float) for distances in (last, others))
    return bool(lost > _MOST_REWARD_LOST * (lost + kept) and lost / len(last) > 2 * kept / len(others))
