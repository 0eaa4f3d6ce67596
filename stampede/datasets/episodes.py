"""Whole episodes of a dataset, few enough to be kept in memory and sent to another process."""

import numpy as np

from stampede.tensors import Arrays

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, in step with no pattern of the data
_MOST_BYTES = 200_000_000


class EpisodeSample:
    """Is shown all pieces of a dataset of `total_steps`, and keeps about `most_steps` of them."""

    def __init__(self, total_steps: int, most_steps: int) -> None:
        self._total, self._most = max(1, total_steps), most_steps
        self._kept: list[Arrays] = []
        self._episodes = self._rows = 0

    def add(self, piece: Arrays) -> None:
        most = min(self._most, _MOST_BYTES // sum(column[0].nbytes for column in piece.values()))
        number = self._episodes + np.cumsum(piece["step"][:, 0] == 0) - 1
        self._episodes = int(number[-1]) + 1
        chosen = np.flatnonzero(number * _GOLDEN % 1 < most / self._total)
        chosen = chosen[: 3 * most - self._rows]  # which only cuts an episode that is itself too long
        self._rows += len(chosen)
        self._kept.append({key: column[chosen, 0] for key, column in piece.items()})

    @property
    def rows(self) -> Arrays:
        """[row, ...], as `stampede.replay.chunks` describes them."""
        rows = {key: np.concatenate([kept[key] for kept in self._kept]) for key in self._kept[0]}
        rows["final"][-1] = True
        return rows
