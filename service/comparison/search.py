"""The settings that a sweep tries: a grid, and draws from Ray Tune's search spaces."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from stampede.errors import BadInput
from stampede.importing import import_extra
from stampede.service.comparison.groups import MOST_RUNS
from stampede.service.config.schema import Config, keys
from stampede.service.config.text import FREE_FORM, parse, read_word


@dataclass(frozen=True)
class Search:
    """Each word is `key=a,b`, with a grid's values or the ends of a range."""

    grid: Sequence[str] = ()
    uniform: Sequence[str] = ()
    log_uniform: Sequence[str] = ()
    samples: int = 8  # draws from the ranges, each of which is tried with the whole grid
    seeds: int = 1

    def trials(self, config: Config) -> list[list[str]]:
        """Each trial's `key=value` words. They follow from the config's seed, and more samples only add to them."""
        grid = [[f"{key}={value}" for value in values] for key, values in map(_values, self.grid)]
        ranges = [_Range(word, config, log=False) for word in self.uniform]
        ranges += [_Range(word, config, log=True) for word in self.log_uniform]
        names = [read_word(word).key for word in (*self.grid, *self.uniform, *self.log_uniform)]
        if refused := [name for name in names if names.count(name) > 1 or name in ("seed", "run.dir")]:
            raise BadInput(
                f"{refused[0]} cannot be searched: it is given twice, or the sweep sets it. See --seeds and --dir."
            )
        samples = self.samples if ranges else 1
        if (runs := math.prod(map(len, grid)) * samples * self.seeds) > MOST_RUNS:
            raise BadInput(f"The sweep would have {runs:,} runs, but may have at most {MOST_RUNS:,}.")

        # A sweep that goes on must draw its stored trials again, so this seeding must not change.
        high, low = divmod(config.seed, 2**32)
        generator = np.random.RandomState([low, high] if high else [low])
        drawn = [[each.draw(generator) for each in ranges] for _ in range(samples)]
        trials = ((*point, *sample) for sample in drawn for point in itertools.product(*grid))
        return [list(trial) for trial in dict.fromkeys(trials)]


class _Range:
    def __init__(self, word: str, config: Config, log: bool) -> None:
        self._key, ends = _values(word)
        try:
            low, high = map(float, ends)
            if not (0 if log else -math.inf) < low < high < math.inf:
                raise ValueError
        except ValueError:
            raise BadInput(f"{word!r} must be key=low,high with {'0 < ' * log}low < high.") from None
        tune = import_extra("ray.tune", "sweep")
        self._space = tune.loguniform(low, high) if log else tune.uniform(low, high)
        if self._key.startswith(FREE_FORM):  # the user's own arguments declare no type, so the ends give it
            self._whole = all(end.lstrip("-").isdigit() for end in ends)
        else:
            self._whole = any(key.name == self._key and key.type is int for key in keys(config))

    def draw(self, generator: np.random.RandomState) -> str:
        """A `key=value` word, with a whole number or with four digits."""
        value = self._space.sample(random_state=generator)
        short = min(max(float(f"{value:.4g}"), self._space.lower), self._space.upper)
        return f"{self._key}={round(value) if self._whole else short}"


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
    if entry.key.startswith(FREE_FORM):  # the quotes are kept, because they decide the type
        return entry.key, list(written)
    return entry.key, [
        item.value if isinstance(item, yaml.ScalarNode) else own for item, own in zip(node.value, written, strict=True)
    ]
