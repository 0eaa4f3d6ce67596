"""An action space as a tree of parts, and the forms that an action takes between a policy and its environment.

An action's elements are put in one order: first the *choices*, which are the elements of its Discrete, MultiDiscrete
and MultiBinary parts, and then the *amounts*, which are the elements of its Box parts.

    encoded   What networks give and replay stores: [..., elements], with each choice as an index from 0, and each
              amount scaled so that its bounds are -1 and 1. A lone Discrete action may lack the last axis.
    command   One array in the environment's units. For a Dict or a Tuple it is [..., elements]. For any other space
              it has that space's shape, and so is the environment's own action.
    nested    What the environment's `step` takes.

A mask has one flag for each value of each choice, [..., sum(choices)].
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.envs.spaces.parts import Part, Path, Space, categories, listed_paths, nested_like, parts_of
from stampede.errors import BadInput

_LARGEST_INTEGER = 2**53  # float64 holds all integers up to this one


class ActionTree:
    """`choices` and `starts` give each choice's number of values and its first value. The other arrays have an entry
    for each amount: its bounds, whether it has both, whether it is an integer, and the `centre` and `radius` that
    decode it as centre + radius * encoded.

    An amount that is `one_sided`, such as a quantity to order, grows exponentially once it is encoded beyond
    `linear_reach`. A policy moves by about its noise in each iteration, and would otherwise never come near a thousand.
    One without any bound stays linear, since robots' simulators declare their joints so, and scale them themselves.
    """

    linear_reach: ClassVar[float] = 3.0

    def __init__(self, space: Space) -> None:
        self.space, self.is_nested = space, isinstance(space, spaces.Dict | spaces.Tuple)
        parts = list(parts_of(space, "action"))
        discrete = [part for part in parts if not isinstance(part.space, spaces.Box)]
        boxes = [part.space for part in parts if isinstance(part.space, spaces.Box)]
        self.parts = discrete + [part for part in parts if isinstance(part.space, spaces.Box)]
        if not parts or not all(part.size for part in parts):
            raise BadInput(f"The action space {space} has no elements, or a part without any, to decide on.")

        self.starts = _joined((categories(part.space)[0] for part in discrete), np.int64)
        self.choices = tuple(int(size) for part in discrete for size in categories(part.space)[1])
        self.amounts = sum(box.low.size for box in boxes)
        self.bounded = _joined(map(self.has_both_bounds, boxes), bool)
        self.one_sided = _joined((np.logical_xor(*_has_bounds(box)) for box in boxes), bool)
        self.integer = _joined((np.full(box.shape, box.low.dtype.kind != "f") for box in boxes), bool)
        largest = np.where(self.integer, _LARGEST_INTEGER, np.inf)
        self.low = _joined((box.low for box in boxes), np.float64).clip(min=-largest)
        self.high = _joined((box.high for box in boxes), np.float64).clip(max=largest)
        # An amount that lacks a bound is explored in steps of 1, around 0 or around the bound that is nearest to 0.
        origin = np.clip(0, self.low, self.high)
        low, high = np.where(self.bounded, [self.low, self.high], [origin - 1, origin + 1])
        self.centre, self.radius = (low + high) / 2, (high - low) / 2

        # The shape and the type of one command.
        self.shape = (len(self.choices) + self.amounts,) if self.is_nested else parts[0].shape
        self.dtype = np.dtype(np.float64 if self.is_nested else space.dtype)
        self._parts = {part.path: part for part in parts}
        self._in_command = _slices({part.path: part.size for part in self.parts})
        self._in_mask = _mask_slices(discrete)
        self.spans = list(itertools.pairwise(itertools.accumulate(self.choices, initial=0)))  # of each choice in a mask
        # Where a mask has those values of each choice that can stand for the rows of a set: all but negative ones.
        starts = self.starts.tolist()
        self.row_values = [
            range(begin - min(0, start), end) for (begin, end), start in zip(self.spans, starts, strict=True)
        ]
        self.choice_keys = {  # the Discrete parts and the elements of MultiDiscrete ones, with their places
            f"{part.key}.{index}" if part.shape else part.key: self._in_command[part.path].start + index
            for part in discrete
            for index in range(part.size * part.categorical)
        }

    @staticmethod
    def has_both_bounds(box: spaces.Box) -> Array:
        return np.logical_and(*_has_bounds(box))

    @property
    def width(self) -> int:
        """The length of an action whose choices are one-hot."""
        return sum(self.choices) + self.amounts

    @property
    def elements(self) -> list[tuple[Part, Space]]:
        """For each element of a command, its part and a space that holds that element alone."""
        choices = [spaces.Discrete(size, start=start) for size, start in zip(self.choices, self.starts, strict=True)]
        boxes = [part.space for part in self.parts if isinstance(part.space, spaces.Box)]
        ends = [(low, high) for box in boxes for low, high in zip(box.low.flat, box.high.flat, strict=True)]
        amounts = [spaces.Box(low[None], high[None], dtype=low.dtype) for low, high in ends]
        owners = [part for part in self.parts for _ in range(part.size)]
        return list(zip(owners, [*choices, *amounts], strict=True))

    @property
    def listed_elements(self) -> list[int]:
        """The elements of a command in the order in which the space lists its parts."""
        spans = [self._in_command[path] for path in listed_paths(self.space)]
        return [element for span in spans for element in range(span.start, span.stop)]

    def allows(self, mask: Array, encoded: Array) -> Array:
        """Whether each choice of a batch of encoded actions is allowed by its row of the mask, [B, choice]."""
        indices = encoded.reshape(len(encoded), -1)[:, : len(self.choices)].astype(np.int64)
        return np.take_along_axis(mask, indices + np.array(self.spans, np.int64)[:, 0], 1)

    def nest(self, commands: Any, cast: Callable[[Any, Any], Any] = np.array) -> Any:
        """One command, or a batch of them, as the environment takes it. `cast` gives an array a numpy type."""
        if not self.is_nested:
            return cast(commands, self.dtype)[()]

        def value_at(path: Path) -> Any:
            part, values = self._parts[path], commands[..., self._in_command[path]]
            return cast(values.reshape((*values.shape[:-1], *part.shape)), part.space.dtype)[()]

        return nested_like(self.space, value_at)

    def encode(self, commands: Array) -> Array:
        """A batch of commands as replay stores it. Amounts must have both bounds, and are not clipped to them."""
        choices, amounts = self._split(commands)
        indices = (choices - self.starts).astype(np.int64)
        if not self.amounts:
            return indices[:, 0] if isinstance(self.space, spaces.Discrete) else indices
        scaled = (2 * amounts - self.high - self.low) / np.where(self.high > self.low, self.high - self.low, 1)
        return np.concatenate([indices, scaled], 1, dtype=np.float32)

    @property
    def reach(self) -> Array:
        """How far from the centre uniform amounts lie. Rounding then gives the bounds as often as other integers."""
        return self.radius + self.integer / 2

    def sample(self, count: int, rng: np.random.Generator, mask: Array | None = None) -> Array:
        """`count` commands, drawn uniformly from those that `mask` allows."""
        odds = (1 + rng.random((count, sum(self.choices)))) * (1 if mask is None else mask)
        indices = [own.argmax(1) for own in np.split(odds, np.cumsum(self.choices), 1)[:-1]]
        amounts = rng.uniform(self.centre - self.reach, self.centre + self.reach, (count, self.amounts))
        return self._commands(np.reshape(indices, (-1, count)).T + self.starts, amounts)

    def add_noise(self, commands: Array, std: float, rng: np.random.Generator) -> Array:
        """Adds Gaussian noise to the amounts of a batch of commands. `std` is in encoded units."""
        choices, amounts = self._split(commands)
        return self._commands(choices, amounts + std * self.radius * rng.standard_normal(amounts.shape))

    def flat_mask(self, mask: Any) -> Any:
        """The mask of one action or of a batch, from flat flags or from the nested form that Gymnasium's `sample`
        takes. A part whose mask is None or left out allows all its values. Raises ValueError if the mask does not fit.
        """
        if not (self.is_nested and _is_branch(mask)):
            return mask if self.is_nested else _of_one_part(mask, self.parts[0])
        given = dict(self._masks_by_path(mask, ()))
        batch = next((flags.shape[:-1] for flags in given.values()), ())
        flat = np.ones((*batch, sum(self.choices)), bool)
        for path, flags in given.items():
            room = flat[..., self._in_mask[path]]
            if flags.shape != room.shape:
                raise ValueError(f"the mask of {self._parts[path].key} has shape {flags.shape} instead of {room.shape}")
            room[...] = flags
        return flat

    def mask_at(self, mask: Array, path: Path) -> Array:
        """The flags of a flat `mask` that the nested form has at `path`."""
        return mask[..., self._in_mask[path]]

    def _masks_by_path(self, mask: Any, path: Path) -> Iterator[tuple[Path, Array]]:
        if path in self._parts and path in self._in_mask:
            yield path, np.asarray(_of_one_part(mask, self._parts[path]))
        elif not _is_branch(mask):
            raise ValueError(f"there is a mask for {Part(path, self.space, 'action').key}, which is no discrete part")
        else:
            for name, inner in mask.items() if isinstance(mask, Mapping) else enumerate(mask):
                # Beside each KEY of an info, a vector environment has _KEY, which says which of its copies gave it.
                if inner is not None and not (isinstance(name, str) and name.startswith("_") and name[1:] in mask):
                    yield from self._masks_by_path(inner, (*path, name))

    def _split(self, commands: Array) -> list[Array]:
        return np.split(commands.reshape(len(commands), len(self.choices) + self.amounts), [len(self.choices)], 1)

    def _commands(self, choices: Array, amounts: Array) -> Array:
        amounts = np.where(self.integer, amounts.round(), amounts).clip(self.low, self.high)
        return np.concatenate([choices, amounts], 1).reshape(-1, *self.shape).astype(self.dtype)


def _has_bounds(box: spaces.Box) -> tuple[Array, Array]:
    """Below and above. Some environments write the largest float for "no bound", and Gymnasium writes the last value
    of an integer type. The last value of a short type, such as 255, may be meant.
    """
    dtype = box.low.dtype
    infinite = np.iinfo(dtype.name).max if dtype.kind != "f" and dtype.itemsize > 2 else 1e30
    return box.low.astype(float) > -infinite, box.high.astype(float) < infinite


def _joined(arrays: Iterable[Array], dtype: type) -> Array:
    return np.array([value for array in arrays for value in array.flat], dtype)


def _slices(sizes: Mapping[Path, int]) -> dict[Path, slice]:
    """Where each entry lies if all are put one after another."""
    ends = itertools.accumulate(sizes.values())
    return {path: slice(end - size, end) for (path, size), end in zip(sizes.items(), ends, strict=True)}


def _mask_slices(discrete: list[Part]) -> dict[Path, slice]:
    """Where a flat mask has the flags of the whole action, of each discrete part, and of each element of those."""
    sizes = {part.path: categories(part.space)[1].tolist() for part in discrete}
    of_parts = {path: sum(own) for path, own in sizes.items()}
    of_elements = {(*path, index): size for path, own in sizes.items() for index, size in enumerate(own)}
    return {(): slice(None)} | _slices(of_parts) | _slices(of_elements)


def _is_branch(mask: Any) -> bool:
    """Whether it holds further masks, and not flags."""
    return isinstance(mask, Mapping) or (isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)))


def _of_one_part(mask: Any, part: Part) -> Any:
    """Gymnasium masks each element of a MultiDiscrete space with an array, and each of a MultiBinary with a number."""
    if isinstance(part.space, spaces.MultiBinary) and np.shape(mask)[-len(part.shape) :] == part.shape:
        forced = np.reshape(mask, (*np.shape(mask)[: -len(part.shape)], part.size))
        if (forced == 1).any() and not (forced == 2).any():
            raise ValueError(
                f"the mask of {part.key} would fix all its bits, since Gymnasium takes 0 and 1 for a bit's value and 2 "
                "for a free bit. Write 2 for each bit that may be set, or give each bit two flags"
            )
        return np.stack([forced != 1, forced != 0], -1).reshape(*forced.shape[:-1], -1)
    return _joined_masks(mask)


def _joined_masks(mask: Any) -> Any:
    nested = isinstance(mask, tuple | list) and any(isinstance(each, tuple | list) or np.ndim(each) for each in mask)
    return np.concatenate([_joined_masks(each) for each in mask], axis=-1) if nested else mask
