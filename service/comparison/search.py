"""Which settings a sweep tries, and which of them it gives up early."""

import itertools
import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from stampede.errors import BadInput
from stampede.service.comparison.groups import MOST_RUNS
from stampede.service.config.schema import Config, keys
from stampede.service.config.text import FREE_FORM, parse, read_word

_RUNGS = (0.3, 0.6)  # shares of the budget
_FEWEST_RIVALS = 2


@dataclass(frozen=True)
class Search:
    """Each entry is `key=a,b`: a grid's values, or the ends of a range."""

    grid: Sequence[str] = ()
    uniform: Sequence[str] = ()
    log_uniform: Sequence[str] = ()
    samples: int = 8  # of the ranges, each of which goes with the whole grid
    seeds: int = 1

    def trials(self, config: Config) -> list[list[str]]:
        """Each trial's `key=value` words. They follow from the config's seed, and more samples only add to them."""
        grid = [[f"{key}={value}" for value in values] for key, values in map(_values, self.grid)]
        ranges = [
            (*_range(word, log), log) for log, words in enumerate((self.uniform, self.log_uniform)) for word in words
        ]
        names = [_values(word)[0] for word in (*self.grid, *self.uniform, *self.log_uniform)]
        if refused := [name for name in names if names.count(name) > 1 or name in ("seed", "run.dir")]:
            raise BadInput(
                f"{refused[0]} cannot be searched: it is given twice, or the sweep sets it. See --seeds and --dir."
            )
        samples = self.samples if ranges else 1
        if (runs := math.prod(map(len, grid)) * samples * self.seeds) > MOST_RUNS:
            raise BadInput(f"The sweep would have {runs:,} runs, but may have at most {MOST_RUNS:,}.")

        whole, chance = {key.name for key in keys(config) if key.type is int}, random.Random(config.seed)
        whole |= {key for key, ends in map(_values, (*self.uniform, *self.log_uniform)) if _written_whole(key, ends)}
        drawn = [[_draw(chance, *each, each[0] in whole) for each in ranges] for _ in range(samples)]
        trials = ((*point, *sample) for sample in drawn for point in itertools.product(*grid))
        return [list(trial) for trial in dict.fromkeys(trials)]


@dataclass
class MedianStopping:
    """After Golovin et al. 2017. At 30% and at 60% of its budget, a trial is stopped if its best score so far is below
    the median of what the others had there. Higher scores are better.
    """

    rungs: list[dict[str, float]] = field(default_factory=lambda: [{} for _ in _RUNGS])  # each trial's score there
    stopped: list[str] = field(default_factory=list)

    def hear(self, trial: str, progress: float, best: float) -> None:
        for share, scores in zip(_RUNGS, self.rungs, strict=True):
            if progress >= share and trial not in scores:
                rivals, scores[trial] = list(scores.values()), best
                poor = len(rivals) >= _FEWEST_RIVALS and best < statistics.median(rivals)
                if poor and progress < 0.9 and trial not in self.stopped:  # or else little would be saved
                    self.stopped.append(trial)


def _values(word: str) -> tuple[str, list[str]]:
    """The key, and the text of each value. `[64,64],[128,128]` and `[[64,64],[128,128]]` both hold two."""
    entry = read_word(word)
    text = f"[{entry.node.value}]"
    node: Any = parse(text, entry.key)
    if not isinstance(node, yaml.SequenceNode):
        raise BadInput(f"{word!r} is not key=a,b.")
    if len(node.value) == 1 and isinstance(node.value[0], yaml.SequenceNode):
        node = node.value[0]
    if not node.value:
        raise BadInput(f"{word!r} has no values.")
    written = (text[item.start_mark.index : item.end_mark.index] for item in node.value)
    if entry.key.startswith(FREE_FORM):  # where quotes decide the type
        return entry.key, list(written)
    return entry.key, [
        item.value if isinstance(item, yaml.ScalarNode) else own for item, own in zip(node.value, written, strict=True)
    ]


def _range(word: str, log: int) -> tuple[str, float, float]:
    key, ends = _values(word)
    try:
        low, high = map(float, ends)
        if not (0 if log else -math.inf) < low < high < math.inf:
            raise ValueError
    except ValueError:
        raise BadInput(f"{word!r} must be key=low,high with {'0 < ' * log}low < high.") from None
    return key, low, high


def _written_whole(key: str, ends: list[str]) -> bool:
    """The user's own arguments have no declared type, so the ends of the range give it."""
    return key.startswith(FREE_FORM) and all(end.lstrip("-").isdigit() for end in ends)


def _draw(chance: random.Random, key: str, low: float, high: float, log: int, whole: bool) -> str:
    share = chance.random()
    value = low * (high / low) ** share if log else low + (high - low) * share
    return f"{key}={round(value)}" if whole else f"{key}={min(max(float(f'{value:.4g}'), low), high)}"
