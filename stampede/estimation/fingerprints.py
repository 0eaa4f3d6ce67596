"""Recognising the rows that a policy learnt from, in any logs that hold them or some of them.

A row of continuous values is recognised by those values. In logs with few different rows, equal ones occur by chance,
so a row is then recognised by its episode and time, or by a window of consecutive rows that is long enough to be
unique.
"""

from typing import NamedTuple

import numpy as np

from stampede.arrays import Array, Arrays
from stampede.datasets.episodes import acted
from stampede.envs.spec import is_observation

_MOST_REPEATS = 0.02  # the share of windows that may equal another one by chance
_LONGEST_WINDOW = 512
_CACHED = 1 << 15  # numbers that fit in the processor's cache
_MOST_COPIES = 4  # a window that occurs more often than this identifies nothing
_ABOVE_CHANCE = 5  # an episode was learnt from if this many times more of its rows match than chance explains
_SAME_LABELS = 0.9  # the share of rows with the same label that must be equal, or else the logs only reuse the names


class Fingerprints(NamedTuple):
    """Hashes of the rows that have an action, in their order."""

    codes: Array  # [2, row] uint32: a hash of the observation and the action, and one that includes the reward
    first: Array  # whether the row begins an episode
    labels: Array | None = None  # as in `Steps`

    @classmethod
    def of(cls, piece: Arrays) -> "Fingerprints":
        """The hashes are stored with runs, so they must never change."""
        real, keys = acted(piece)[:, 0], [*sorted(filter(is_observation, piece)), "action", "reward"]
        numbers = np.concatenate([piece[key].reshape(len(real), -1) for key in keys], 1, dtype=np.float32)
        numbers += 0  # -0.0 + 0.0 is 0.0
        words = numbers.view(np.uint32)
        factors = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        decision = np.einsum("rw,w->r", words[:, :-1], factors[:-1])
        codes = _mixed(np.stack([decision, decision + words[:, -1] * factors[-1:]]))
        return cls(codes.astype(np.uint32).compress(real, 1), piece["step"][real, 0] == 0)


class TrainingRows(NamedTuple):
    """A dataset that a policy was trained on."""

    codes: Array  # as in `Fingerprints`
    learnt: Array  # false for the rows that were held out
    labels: Array | None = None

    def episodes_in(self, logs: Fingerprints) -> Array:
        """For each episode of `logs`, whether it has rows that were learnt here."""
        episode = logs.first.cumsum() - 1
        known = self.learnt if np.array_equal(self.codes[0], logs.codes[0]) else np.zeros_like(logs.first)
        found, lengths = known[logs.first], np.bincount(episode)
        for own, theirs in zip(self.codes, logs.codes, strict=True):
            width, chance = _window_for(own)
            windows = _windows(own, width)
            others = windows if np.array_equal(own, theirs) else _windows(theirs, width)
            matches = np.bincount(episode[self._matches(windows, others, width, ~known)], minlength=len(lengths))
            found |= matches > _ABOVE_CHANCE * chance * lengths + (lengths > 2)
            if width == 1:  # the first hash tells the rows apart, so the one with rewards is not needed
                break
        if self.labels is not None and logs.labels is not None and not known.any():
            for own, theirs in zip(self.labels, logs.labels, strict=False):
                found[episode[self._learnt_by_label(own, theirs, logs.codes[0])]] = True
        return found

    def _learnt_by_label(self, own_labels: Array, labels: Array, codes: Array) -> Array:
        """Which rows have the label, the observation and the action of a learnt row."""
        own, theirs = own_labels.astype(np.uint64) << 32 | self.codes[0], labels.astype(np.uint64) << 32 | codes
        same_rows = np.isin(theirs, own).sum() >= _SAME_LABELS * np.isin(labels, own_labels).sum()
        return np.isin(theirs, own[self.learnt]) & same_rows

    def _matches(self, own: Array, theirs: Array, width: int, asked: Array) -> Array:
        """Which of the `asked` rows begin or end a window that a learnt row begins or ends."""
        matches, ordered = np.zeros_like(asked), np.sort(own)
        for place in {0, width - 1}:
            index = np.flatnonzero(asked[place : place + len(theirs)])
            index = index[theirs[index].argsort()]  # searching is several times quicker in order
            copies = _copies(ordered, theirs[index])
            held_out = _copies(np.sort(own[~self.learnt[place : place + len(own)]]), theirs[index])
            matches[place + index] |= (copies > held_out) & (copies <= _MOST_COPIES)
        return matches


def _window_for(codes: Array) -> tuple[int, float]:
    """The width at which windows identify rows, and the share of them that equal another one by chance.

    Equal windows do not count as chance if the windows after them are equal too, since they are then copies.
    """
    width, windows = 1, codes
    while width < _LONGEST_WINDOW:
        chance = 1 - _distinct(windows) / max(1, len(windows))
        if chance > _MOST_REPEATS:
            chance = 1 - _distinct(windows[:-width]) / _distinct(_doubled(windows, width))
        if chance <= _MOST_REPEATS:
            # Single rows are found in any order. Windows are doubled once more, so that none matches by chance.
            return (1, chance) if width == 1 else (2 * width, 0)
        width, windows = 2 * width, _doubled(windows, width)
    return width, 0


def _windows(codes: Array, width: int) -> Array:
    """The hash of each window of `width` rows, which is a power of two."""
    return codes if width == 1 else _doubled(_windows(codes, width // 2), width // 2)


def _doubled(windows: Array, width: int) -> Array:
    """From the hash of each window of `width` rows, that of each window of twice as many."""
    return _mixed(windows[:-width]) + windows[width:]


def _distinct(values: Array) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(values))))


def _copies(ordered: Array, values: Array) -> Array:
    return ordered.searchsorted(values, "right") - ordered.searchsorted(values, "left")


def _mixed(x: Array) -> Array:
    """The output function of SplitMix64 (Steele et al. 2014)."""
    mixed = x.astype(np.uint64).ravel()
    for part in np.array_split(mixed, 1 + len(mixed) // _CACHED):
        part ^= part >> np.uint64(30)
        part *= np.uint64(0xBF58476D1CE4E5B9)
        part ^= part >> np.uint64(27)
        part *= np.uint64(0x94D049BB133111EB)
        part ^= part >> np.uint64(31)
    return mixed.reshape(x.shape)
