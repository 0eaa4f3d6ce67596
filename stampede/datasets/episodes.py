"""Whole episodes of a dataset, few enough to be kept in memory and sent to another process."""

import numpy as np

from stampede.datasets.dataset import Dataset
from stampede.datasets.reader import Reader
from stampede.envs.spec import Spec
from stampede.tensors import Arrays

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, in step with no pattern of the data
_MOST_BYTES = 200_000_000
FEWEST_EPISODES = 10  # that an estimate needs for a verdict


class EpisodeSample:
    """Is shown all pieces of a dataset of `total_steps`, and keeps about `most_steps` of them.

    Its first ten episodes are among those, and so that they fit, each is cut after a tenth of `most_steps`.
    """

    def __init__(self, total_steps: int, most_steps: int) -> None:
        self._total, self._most = max(1, total_steps), most_steps
        self._kept: list[Arrays] = []
        self._episodes = 0

    def add(self, piece: Arrays) -> None:
        most = min(self._most, _MOST_BYTES // sum(column[0].nbytes for column in piece.values()))
        number = self._episodes + np.cumsum(piece["step"][:, 0] == 0) - 1
        self._episodes = int(number[-1]) + 1
        wanted = (number < FEWEST_EPISODES) | (number * _GOLDEN % 1 < most / self._total)
        longest = most // FEWEST_EPISODES
        chosen = np.flatnonzero(wanted & (piece["step"][:, 0] <= longest))
        self._kept.append(kept := {key: column[chosen, 0] for key, column in piece.items()})
        for key, value in (("final", True), ("terminated", False), ("truncated", False)):
            kept[key][kept["step"] == longest] = value

    @property
    def rows(self) -> Arrays:
        """[row, ...], as `stampede.replay.chunks` describes them."""
        rows = {key: np.concatenate([kept[key] for kept in self._kept]) for key in self._kept[0]}
        rows["final"][-1] = True
        return rows


def sample_episodes(reader: Reader, spec: Spec, most_steps: int) -> Arrays:
    """Keeps nothing else of the data. Rewards are as they were logged, even if training clips them."""
    sample = EpisodeSample(reader.total_steps, most_steps)
    for piece in Dataset(reader, spec, False, lazy=True).unread:
        sample.add(piece)
    return sample.rows
