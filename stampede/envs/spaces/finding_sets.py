"""Which parts of an observation are sets, and which choice of the action picks a row of each.

A set hides its rows' places, and forbids choosing an absent row. Rows are therefore a set only if nothing can refer to
their places, but for one choice that surely picks a row. All other rows keep their order, which is never wrong.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.sets import PRESENT, RowSet
from stampede.envs.spec import MASK, Part, Spec

_PRESENT_NAME = r".*(presen|exist)"  # unlike a row that is masked or not valid, an absent one says nothing
_MASK_NAME = r"(?!.*pad).*(mask|presen|exist|(?<!in)valid)"
_FLAGS_NAME = _MASK_NAME + r"|.*((?<!in)active|alive|flag)"
_FILLERS = {"id", "index", "idx", "choice", "chosen", "choose", "pick", "select", "next", "which"}  # in an action's key
_MOST_MOVES = 9  # eight directions and staying; so few values may equal a number of rows by chance
_FEWEST_ROWS = 32  # the least limit that is derived for a Sequence whose rows are not chosen
_LONGEST_LOOK = 8  # rounds of play, in which a Sequence may get long enough to end a doubt

Look = Callable[[int], Arrays]
"""Gives what is observed in that round of random play, [step, ...]. It is empty if there is no environment."""


def candidates(spec: Spec) -> list[RowSet]:
    """All that might be a set, each with all choices that might pick its rows."""
    counts = {choice: len(spec.action_tree.row_values[choice]) for choice in spec.action_tree.choice_keys.values()}
    found = [RowSet(tuple(each.keys[:-1]), each.keys[-1], each.limit, tuple(counts)) for each in spec.sequences]
    parts = [part for part in spec.parts if not any(part.key in each.keys for each in found)]
    for flags in filter(_may_be_flags, parts):
        beside = [part for part in parts if part is not flags and part.path[: len(flags.path) - 1] == flags.path[:-1]]
        arrays = [part for part in beside if part.shape[:1] == flags.shape]
        choices = tuple(choice for choice, count in counts.items() if count >= flags.size)
        if any(choices or len(part.shape) > 1 for part in arrays):
            found.append(RowSet(tuple(part.key for part in arrays), flags.key, flags.size, choices))
    for choice, count in counts.items() if spec.masked and spec.frames == 1 and not spec.sequences else ():
        for rows in sorted({part.shape[0] for part in parts if len(part.shape) == 2} & {count, count - 1}):
            found.append(RowSet(tuple(part.key for part in parts if part.shape[:1] == (rows,)), MASK, rows, (choice,)))
    return found


def with_sets(
    spec: Spec, listed: list[RowSet], max_rows: int | None, plain: Collection[str], look: Look, finds_padded: bool
) -> Spec:
    """`spec` with the sets that are `listed`, and those that are found. The `plain` parts keep their order."""
    open_ = [
        replace(each, ordered=bool({*each.keys} & {*plain}))
        for each in candidates(spec)
        if not {*each.arrays} & _keys(listed)
        and (spec.is_sequence(each) or (finds_padded and not {*each.keys} & {*plain}))
    ]
    seen = look(0) if open_ or (spec.sequences and not max_rows) else {}
    for round_ in range(1, _LONGEST_LOOK + 1):
        sets = listed + _Trial(spec, seen, max_rows).sets_among(open_, listed)
        if not seen or round_ == _LONGEST_LOOK or not any(each.ordered for each in sets):
            break
        seen = {key: np.concatenate([seen[key], more]) for key, more in look(round_).items()}
    return replace(spec, sets=tuple(map(_Trial(spec, seen, max_rows).limited, sets)))


class _Trial:
    """What the spaces and the observations that were `seen` in random play say about candidates."""

    def __init__(self, spec: Spec, seen: Arrays, max_rows: int | None) -> None:
        self.spec, self.seen, self.max_rows, self.tree = spec, seen, max_rows, spec.action_tree
        self.counts = {choice: len(self.tree.row_values[choice]) for choice in self.tree.choice_keys.values()}

    def sets_among(self, open_: list[RowSet], listed: list[RowSet]) -> list[RowSet]:
        real: list[RowSet] = []
        for each in (each if self.spec.is_sequence(each) else self._padded(each) for each in open_):
            if each.arrays and not {*each.keys} & _keys(real):
                real.append(each)
        owners = {choice: self._owner(choice, real) for choice in self.counts}
        owners |= {choice: each for each in listed for choice in each.choices}
        free, sets = [choice for choice, owner in owners.items() if owner is None], list[RowSet]()
        for each in real:
            chosen = tuple(choice for choice, owner in owners.items() if owner is each)
            rows = self._reach(each, chosen[0]) if chosen and self.spec.is_sequence(each) else each.rows
            found = replace(each, choices=chosen, rows=rows)
            is_free = not each.ordered and len(chosen) < 2 and not self._needs_places(found, free)
            if self.spec.is_sequence(each):
                sets.append(found if is_free else replace(each, choices=(), ordered=True))
            elif is_free and (chosen or self._come_and_go(each)):
                sets.append(found)
        # Another array with an axis of the same length may refer to the places of padded rows.
        held = _keys(sets + listed)
        sides = {side for part in self.spec.parts for side in part.shape[part.key in held :]}
        lengths = [each.rows for each in sets]
        sides |= {each.rows for each in sets if not each.choices and lengths.count(each.rows) > 1}
        return [each for each in sets if self.spec.is_sequence(each) or each.rows not in sides]

    def limited(self, each: RowSet) -> RowSet:
        """A Sequence takes as many rows as can be chosen, or else a power of two that leaves room above those seen."""
        if not self.spec.is_sequence(each):
            return each
        room = [_FEWEST_ROWS, 1 << (3 * self._longest(each) // 2).bit_length(), *[*self.counts.values()] * each.ordered]
        rows = min(self.counts[choice] for choice in each.choices) if each.choices else max(room)
        return replace(each, rows=self.max_rows or min(rows, each.rows))

    def _padded(self, each: RowSet) -> RowSet:
        """With only the arrays that the flags are for: those whose absent rows are all alike, or all by the name."""
        is_named = _is_like(_FLAGS_NAME, each.flags)
        by_name = [key for key in each.keys if _is_like(_MASK_NAME, key)] == [each.flags] != [MASK]
        if not self.seen:
            return replace(each, arrays=each.arrays * by_name)
        seen, present = self.seen, self.spec.present(each, self.seen)
        absent = ~present & present.any(1, keepdims=True)
        by_name &= not absent.any() or _is_like(_PRESENT_NAME, each.flags)
        blank = tuple(key for key in each.arrays if absent.any() and not _varies(seen[key][absent]))
        tables = [key for key in each.arrays if seen[key].ndim > 2] or each.arrays
        informative = {key for key in tables if _varies(seen[key][present])}
        are_flags = np.isin(seen[str(each.flags)], (0, 1)).all() and (is_named or _come_first(present))
        arrays = blank if informative & {*blank} else each.arrays * bool(by_name and informative)
        return replace(each, arrays=arrays if are_flags else ())

    def _owner(self, choice: int, sets: list[RowSet]) -> RowSet | None:
        """The one set whose rows the choice surely picks. Its mask shows that, or else its size and name do."""
        count, values = self.counts[choice], self.tree.row_values[choice]
        fitting = []
        for each in (each for each in sets if choice in each.choices and count >= self._longest(each)):
            is_named, longest = self._is_named_after(choice, each), self._longest(each)
            # A value for which no row is known may mean waiting, unless a negative value does.
            is_whole = count == self.max_rows or (is_named and values.start > self.tree.spans[choice][0])
            if self._is_masked(choice) and not self.spec.present(each, self.seen)[:, :count].all():
                fitting += [each] * (self._reach(each, choice) >= longest > 0)
            elif (count == longest or (is_whole and self.spec.is_sequence(each))) and (is_named or count > _MOST_MOVES):
                fitting.append(each)
        fitting = [each for each in fitting if self._is_named_after(choice, each)] or fitting
        return fitting[0] if len(fitting) == 1 else None

    def _needs_places(self, each: RowSet, free: list[int]) -> bool:
        """Whether one of the `free` choices may pick a row, or a part of the action has an element for each."""
        if each.choices:
            counts = [self.counts[choice] for choice in free]
            return bool({each.rows, each.rows + 1} & {*counts}) or any(each.rows in p.shape for p in self.tree.parts)
        longest = self._longest(each)
        may_pick = (self.counts[choice] >= longest or self._is_named_after(choice, each) for choice in free)
        return any(may_pick) or any(part.size >= max(2, longest) for part in self.tree.parts)

    def _come_and_go(self, each: RowSet) -> bool:
        """Whether present rows come first, unlike fixed sensors, and sometimes fall to several, unlike a history."""
        present = self.spec.present(each, self.seen) if self.seen else np.zeros((0, 1), bool)
        count = present.sum(1)
        return _come_first(present) and bool(((count[1:] < count[:-1]) & (count[1:] > 1)).any())

    def _is_named_after(self, choice: int, each: RowSet) -> bool:
        key = next(key for key, own in self.tree.choice_keys.items() if own == choice)
        name = str(each.flags).removesuffix(PRESENT) if self.spec.is_sequence(each) else each.arrays[0]
        return set() < _words(key) - _FILLERS <= _words(name)

    def _longest(self, each: RowSet) -> int:
        if not self.spec.is_sequence(each):
            return each.rows
        return int(self.spec.present(each, self.seen).sum(1).max()) if self.seen else 0

    def _is_masked(self, choice: int) -> bool:
        return MASK in self.seen and not self.seen[MASK][:, self.tree.row_values[choice]].all()

    def _reach(self, each: RowSet, choice: int) -> int:
        """How many of a choice's values may stand for rows: those before the first that is allowed without its row."""
        count = self.counts[choice]
        if not self._is_masked(choice):
            return count
        present = np.pad(self.spec.present(each, self.seen), ((0, 0), (0, count)))[:, :count]
        without_row = (self.seen[MASK][:, self.tree.row_values[choice]] & ~present)[present.any(1)].any(0)
        return int(np.append(without_row, True).argmax())


def _may_be_flags(part: Part) -> bool:
    space = part.space
    two_values = isinstance(space, spaces.Box) and (space.low == 0).all() and (space.high == 1).all()
    two_values = two_values or (isinstance(space, spaces.MultiDiscrete) and (space.start + space.nvec == 2).all())
    return len(part.shape) == 1 and part.size > 1 and bool(two_values or isinstance(space, spaces.MultiBinary))


def _keys(sets: Sequence[RowSet]) -> set[str]:
    return {key for each in sets for key in each.keys}


def _is_like(pattern: str, key: str | None) -> bool:
    return bool(re.match(pattern, str(key).rpartition(".")[2].lower()))


def _varies(rows: Array) -> bool:
    return bool((rows != rows[:1]).any())


def _come_first(present: Array) -> bool:
    return bool((present[:, :-1] >= present[:, 1:]).all())


def _words(key: str) -> set[str]:
    """The words of a key after its root, in the singular."""
    return {word.removesuffix("s") for word in re.findall("[a-z]+", key.partition(".")[2].lower())}
