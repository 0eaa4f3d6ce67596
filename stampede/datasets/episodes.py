"""Choosing whole episodes of a dataset: those that training must not see, and samples that fit in memory."""

import numpy as np

from stampede.arrays import Array, Arrays

_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples spread evenly, and repeat no period in the data
_MOST_BYTES = 200_000_000
_FIRST_EPISODES = 10
_WANTED_EPISODES = 6  # at least so many are held out from logs with ten episodes or more
MOST_JUDGED_STEPS = 50_000  # by an estimate


def acted(rows: Arrays) -> Array:
    """The rows that have an action and a reward, which includes a cut episode's last."""
    return ~rows["final"] | rows["truncated"]


def rows_where(piece: Arrays, chosen: Array) -> Arrays:
    return piece if chosen.all() else {key: column[chosen] for key, column in piece.items()}


class EpisodeNumbers:
    """Gives each row the number of its episode. `of` takes the pieces of a dataset in their order."""

    def __init__(self) -> None:
        self.count = 0

    def of(self, piece: Arrays) -> Array:
        first = piece["step"][:, 0] == 0
        before, self.count = self.count, self.count + int(first.sum())
        return before + first.cumsum() - 1


class StepNumbers:
    """Gives each step its number within its episode. `of` takes the steps of a dataset in their order."""

    def __init__(self) -> None:
        self._next = 0

    def of(self, ended: Array) -> Array:
        index = np.arange(len(ended))
        step = index - np.maximum.accumulate(np.where(np.r_[False, ended[:-1]], index, -self._next))
        self._next = 0 if ended[-1] else int(step[-1]) + 1
        return step


class Holdout:
    """Picks about `share` of a dataset's episodes to hold out. `of` takes all its pieces in their order.

    It picks no more steps than an estimate takes, and a larger share of few episodes. The choice depends on neither
    the seed nor the pieces' sizes, so every start of every run on these logs makes the same one.
    """

    def __init__(self, share: float, total_steps: int) -> None:
        self._share, self._total = min(share, MOST_JUDGED_STEPS / max(1, total_steps)), total_steps
        self._numbers, self._steps, self._holding = EpisodeNumbers(), 0, False
        self.episodes = 0  # how many it has picked

    @property
    def expected_steps(self) -> int:
        return round(self._share * self._total)

    def of(self, piece: Arrays) -> Array:
        """Whether each row is held out."""
        first, real, number = piece["step"][:, 0] == 0, acted(piece)[:, 0], self._numbers.of(piece)
        before = self._steps + real.cumsum() - real
        episodes = number[first] * self._total / np.maximum(1, before[first])  # an estimate of their total
        least = np.where(episodes >= _FIRST_EPISODES, _WANTED_EPISODES / np.maximum(episodes, 2 * _WANTED_EPISODES), 0)
        share = np.maximum(self._share, least) if self._share else 0
        held = np.r_[self._holding, (number[first] * _GOLDEN % 1 > 1 - share) & real[first]][first.cumsum()]
        self._steps, self._holding = self._steps + int(real.sum()), bool(held[-1])
        self.episodes += int(held[first].sum())
        return held


class EpisodeSample:
    """Keeps about `most_steps` of the `total_steps` that it is given, by choosing episodes.

    It always keeps the first ten episodes. So that these fit, every episode is cut after a tenth of `most_steps`.
    """

    def __init__(self, total_steps: int, most_steps: int) -> None:
        self._total, self._most = max(1, total_steps), most_steps
        self._kept: list[Arrays] = []
        self._numbers = EpisodeNumbers()

    def add(self, piece: Arrays) -> None:
        most = min(self._most, _MOST_BYTES // max(1, sum(column[:1].nbytes for column in piece.values())))
        number = self._numbers.of(piece)
        wanted = (number < _FIRST_EPISODES) | (number * _GOLDEN % 1 < most / self._total)
        longest = most // _FIRST_EPISODES
        chosen = np.flatnonzero(wanted & (piece["step"][:, 0] <= longest))
        self._kept.append(kept := {key: column[chosen, 0] for key, column in piece.items()})
        for key, value in (("final", True), ("terminated", False), ("truncated", False)):
            kept[key][kept["step"] == longest] = value

    @property
    def rows(self) -> Arrays:
        """[row, ...], as `stampede.replay.chunks` describes them."""
        return {key: np.concatenate([kept[key] for kept in self._kept]) for key in self._kept[0]}


class SplitSample:
    """A sample of the episodes that a policy learnt from, and one of the others. Each has about `most_steps`."""

    def __init__(self, learnt_steps: int, other_steps: int, most_steps: int) -> None:
        self._learnt, self._others = EpisodeSample(learnt_steps, most_steps), EpisodeSample(other_steps, most_steps)
        self._numbers = EpisodeNumbers()

    def add(self, piece: Arrays, learnt: Array) -> None:
        """`learnt` has a flag for each row."""
        piece = piece | {"episode": self._numbers.of(piece)[:, None]}
        self._learnt.add(rows_where(piece, learnt))
        self._others.add(rows_where(piece, ~learnt))

    def rows(self, learnt: Array) -> Arrays:
        """The rows of both samples, with a column `learnt`. The argument has that flag for each episode."""
        parts = self._learnt.rows, self._others.rows
        real = [rows_where(part, part["episode"] < len(learnt)) for part in parts]  # without the closing row
        rows = {key: np.concatenate([part[key] for part in real]) for key in real[0]}
        rows["learnt"] = learnt[rows.pop("episode")]
        return rows
