"""Finding the values of a step that must not be trained on, for numpy and torch alike."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stampede.arrays import Array, Arrays, Batch, library_of
from stampede.envs.spec import MASK, Spec, categories
from stampede.envs.steps.costs import COST
from stampede.envs.steps.observed import Misfit
from stampede.errors import RunFailure

_LARGEST = float(np.finfo(np.float32).max)  # a float64 beyond it is infinite in a network
_FIRST_STEPS, _LARGE_REWARD = 100, 1e4


class Checks:
    def __init__(self, spec: Spec, to_device: Callable[[Array], Any] = np.asarray) -> None:
        self._numbers = {part.key for part in spec.all_parts if part.dtype.kind == "f"} | {"reward", COST}
        self._categories = {
            part.key: (str(part.space), to_device(np.stack(categories(part.space))))
            for part in spec.all_parts
            if part.categorical
        }
        self._choices = spec.action_tree.spans

    def passed(self, arrays: Batch) -> Iterator[tuple[str, Any]]:
        """Yields each problem that the arrays could have, with flags [lanes, n] that are all set where they do not."""
        for key, values in arrays.items():
            if key in self._numbers:
                yield f"{key} is NaN or infinite", abs(values.reshape(len(values), -1)) <= _LARGEST
            elif key in self._categories:
                space, (start, size) = self._categories[key]
                index = values.reshape(len(values), -1) - start
                yield f"{key} is outside {space}", (index >= 0) & (index < size)
            elif key == MASK:
                allowed = [values[:, begin:end].any(1) for begin, end in self._choices]
                yield f"{MASK} is missing or allows no action", library_of(values).stack(allowed, 1)

    def require(self, arrays: Arrays, lanes: Array | None = None) -> None:
        """Raises `Misfit` for the first problem in the mask `lanes`, or in any lane."""
        for problem, passed in self.passed(arrays):
            if not passed.all() and (failed := ~passed.all(1) & (True if lanes is None else lanes)).any():
                raise Misfit(int(failed.argmax()), problem)

    def with_legal_action(self, observed: Batch, ended: Any) -> Batch:
        """An episode that has `ended` need not offer an action. If it offers none, it is given all."""
        if MASK not in observed:
            return observed
        parts = [observed[MASK][:, begin:end] for begin, end in self._choices]
        parts = [part | (ended & ~part.any(1))[:, None] for part in parts]
        return observed | {MASK: library_of(ended).concatenate(parts, 1)}


class PrecisionCheck:
    """Refuses rewards with a constant so large that float32, in which they are stored, would lose their differences."""

    def __init__(self, name: str) -> None:
        self._name, self._first = name, list[Array]()

    @property
    def done(self) -> bool:
        return len(self._first) >= _FIRST_STEPS

    def add(self, rewards: Array) -> None:
        self._first.append(rewards)
        if not self.done or not len(rewards := np.concatenate(self._first)):
            return
        size, width = np.abs(rewards).max(), np.ptp(rewards)
        if size > _LARGE_REWARD and size * 1e-13 < width < size * 1e-6:  # less is the rounding of float64 itself
            raise RunFailure(
                f"The rewards of {self._name} stay near {rewards[0]:.6g} and differ by only {width:.2g}, which float32 "
                "cannot hold. Subtract that constant from them."
            )
