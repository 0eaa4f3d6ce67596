"""Which parts of an observation are sets, and which choices of the action pick their rows.

The spaces give the candidates. A few random steps then tell padding from flags with another meaning, and show how long
a Sequence gets. A set hides its rows' places and forbids the values of absent rows, so a wrong guess would take
something away. Where doubt is left, padded arrays therefore stay plain arrays, and a Sequence is refused.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.sets import MOST_ROWS, PRESENT, RowSet
from stampede.envs.spec import MASK, Part, Spec
from stampede.errors import BadInput, nearest

_SURE_NAME, _LIKELY_NAME = r"(?!.*pad).*(mask|presen|(?<!in)valid|exist)", r".*((?<!in)active|alive|flag)"
_ABSENCE_NAME = r".*(presen|exist)"  # unlike a row that is masked or not valid, an absent one says nothing
_FILLERS = {"id", "index", "idx", "choice", "chosen", "choose", "pick", "select", "next", "which"}  # in an action's key
_FEWEST_ROWS = 32  # the least limit that is derived for a Sequence whose rows are not chosen
_MOST_MOVES = 9  # eight directions and staying; so few values may equal a number of rows by chance
_LONGEST_LOOK = 8  # rounds of play, before a doubt about a Sequence is final

Look = Callable[[int], Arrays]
"""Gives what is observed in that round of random play, [step, ...]. It is empty if there is no environment."""


class _Doubt(Exception):
    """The action may or may not refer to the places of a set's rows."""


def candidates(spec: Spec) -> list[RowSet]:
    """All that might be a set, each with all choices that might pick its rows."""
    tree, sequences = spec.action_tree, {each.keys[-1] for each in spec.sequences}
    reach = {choice: len(tree.row_values[choice]) for choice in tree.choice_keys.values()}
    found = []
    for flags in filter(_may_be_flags, spec.parts):
        is_sequence = flags.key in sequences
        beside = [
            part for part in spec.parts if part is not flags and part.path[: len(flags.path) - 1] == flags.path[:-1]
        ]
        arrays = [part for part in beside if part.shape[:1] == flags.shape]
        in_sequence = any(flags.key in each.keys for each in spec.sequences)
        choices = tuple(choice for choice, count in reach.items() if is_sequence or count >= flags.size)
        if is_sequence or (not in_sequence and any(choices or len(part.shape) > 1 for part in arrays)):
            found.append(RowSet(tuple(part.key for part in arrays), flags.key, flags.size, choices))
    if spec.masked and spec.frames == 1 and not sequences:
        for choice, count in reach.items():
            for rows in sorted({part.shape[0] for part in spec.parts if len(part.shape) == 2} & {count, count - 1}):
                keys = tuple(part.key for part in spec.parts if part.shape[:1] == (rows,))
                found.append(RowSet(keys, MASK, rows, (choice,)))
    return found


def with_sets(
    spec: Spec, listed: Sequence[Any], max_rows: int | None, plain: Collection[str], look: Look, finds_padded: bool
) -> Spec:
    """`spec` with the sets that are `listed` in `model.sets`, and those that are found. No `plain` part is in one."""
    given = [_given(spec, entry) for entry in listed]
    taken = {key for each in given for key in (*each.arrays, each.flags)}
    if len([key for each in given for key in each.arrays]) > len({key for each in given for key in each.arrays}):
        raise BadInput("model.sets has a part in two sets.")
    if len(chosen := [choice for each in given for choice in each.choices]) > len(set(chosen)):
        raise BadInput("model.sets has an action that chooses from two sets.")
    if both := [key for key in plain if key in taken]:
        raise BadInput(f"{both[0]} is in model.sets, and also in model.vectors, model.images or model.grids.")
    open_ = [
        dataclasses.replace(each, choices=tuple(choice for choice in each.choices if choice not in chosen))
        for each in candidates(spec)
        if not taken & set(each.arrays)
        and (spec.is_sequence(each) or (finds_padded and not {*each.arrays, each.flags} & {*plain}))
    ]
    unlimited = max_rows is None and any(spec.is_sequence(each) and not each.choices for each in given)
    seen = look(0) if open_ or unlimited else {}
    for round_ in range(1, _LONGEST_LOOK + 1):
        try:
            found = _with_choices(spec, _real(spec, open_, taken, seen), max_rows, seen)
            break
        except _Doubt as doubt:
            if round_ == _LONGEST_LOOK or not seen:
                raise BadInput(str(doubt)) from None
            seen = {key: np.concatenate([seen[key], more]) for key, more in look(round_).items()}
    sets = [_limited(spec, each, max_rows, seen) if spec.is_sequence(each) else each for each in given + found]
    return dataclasses.replace(spec, sets=tuple(sets))


def _may_be_flags(part: Part) -> bool:
    space = part.space
    two_values = isinstance(space, spaces.Box) and (space.low == 0).all() and (space.high == 1).all()
    two_values = two_values or (isinstance(space, spaces.MultiDiscrete) and (space.start + space.nvec == 2).all())
    return len(part.shape) == 1 and part.size > 1 and bool(two_values or isinstance(space, spaces.MultiBinary))


def _real(spec: Spec, open_: list[RowSet], taken: Collection[str | None], seen: Arrays) -> list[RowSet]:
    """The candidates that are sets. A padded one must hold every part that has an axis as long as its rows."""
    shapes, sets = {part.key: part.shape for part in spec.parts}, list[RowSet]()
    for each in open_:
        arrays = each.arrays if spec.is_sequence(each) else _padded_arrays(spec, each, seen)
        used = {key for other in sets for key in (*other.arrays, other.flags)}
        if arrays and not used & {*arrays, each.flags}:
            sets.append(dataclasses.replace(each, arrays=arrays))
    held = {key for each in sets for key in (*each.arrays, each.flags)} | set(taken)
    others = {side for key, shape in shapes.items() if key not in held for side in shape}
    return [
        each
        for each in sets
        if spec.is_sequence(each) or each.rows not in others | {side for key in each.arrays for side in shapes[key][1:]}
    ]


def _padded_arrays(spec: Spec, each: RowSet, seen: Arrays) -> tuple[str, ...]:
    """Those of a candidate's arrays that its flags are for: by the flags' name, or since absent rows are all alike."""
    is_named = each.flags != MASK and _is_like(_SURE_NAME, each.flags)
    by_name = each.arrays if is_named and not any(_is_like(_SURE_NAME, key) for key in each.arrays) else ()
    if not seen:
        return by_name
    present = spec.present(each, seen)
    if each.flags != MASK and not np.isin(seen[str(each.flags)], (0, 1)).all():
        return ()
    absent = ~present & present.any(1, keepdims=True)
    padded = tuple(key for key in each.arrays if absent.any() and not _varies(seen[key][absent]))
    at_end = (present[:, :-1] >= present[:, 1:]).all()
    tables = [key for key in each.arrays if seen[key].ndim > 2] or each.arrays
    if any(key in padded and _varies(seen[key][present]) for key in tables):
        return padded if at_end or is_named or each.flags == MASK or _is_like(_LIKELY_NAME, each.flags) else ()
    hides_nothing = not absent.any() or _is_like(_ABSENCE_NAME, each.flags)
    return by_name if hides_nothing and any(_varies(seen[key][present]) for key in tables) else ()


def _is_like(pattern: str, key: str | None) -> bool:
    return bool(re.match(pattern, str(key).rpartition(".")[2].lower()))


def _varies(rows: Array) -> bool:
    return bool((rows != rows[:1]).any())


def _with_choices(spec: Spec, sets: list[RowSet], max_rows: int | None, seen: Arrays) -> list[RowSet]:
    """Keeps the choices that surely pick a row. Padded arrays need one, or else rows that come and go."""
    verdicts = {(each, c): _verdict(spec, each, c, max_rows, seen) for each in sets for c in each.choices}
    sure = [pair for pair, verdict in verdicts.items() if verdict == "sure"]
    fitting = [pair for pair, verdict in verdicts.items() if verdict == "fits" and not _overlaps(pair, sure)]
    sure += [pair for pair in fitting if not _overlaps(pair, [other for other in fitting if other != pair])]
    sure = [pair for pair in sure if sum(choice == pair[1] for _, choice in sure) == 1]
    kept, plain_lengths, tree = [], set(), spec.action_tree
    for each in sets:
        choices, longest = tuple(choice for own, choice in sure if own == each), _longest(spec, each, seen)
        rows = min((_reach(spec, each, choice, seen) for choice in choices), default=each.rows)
        rows = rows if spec.is_sequence(each) else each.rows
        # Any other part of the action that may refer to a row needs the rows' places.
        doubts = [
            key
            for key, choice in tree.choice_keys.items()
            if verdicts.get((each, choice), "no") != "no"
            and choice not in [taken for _, taken in sure]
            and (not choices or len(tree.row_values[choice]) in (rows, rows + 1))
        ]
        doubts += [part.key for part in tree.parts if (rows in part.shape if choices else part.size >= max(2, longest))]
        is_alone = [other.rows for other in sets].count(each.rows) == 1  # or else row k may belong to another's row k
        if not doubts and (choices or spec.is_sequence(each) or (is_alone and _come_and_go(spec, each, seen))):
            kept.append(dataclasses.replace(each, choices=choices, rows=rows))
        elif spec.is_sequence(each):
            raise _Doubt(_question(spec, str(each.flags).removesuffix(f".{PRESENT}"), doubts[0], longest))
        else:
            plain_lengths.add(each.rows)
    return [each for each in kept if spec.is_sequence(each) or each.rows not in plain_lengths]


def _come_and_go(spec: Spec, each: RowSet, seen: Arrays) -> bool:
    """Whether the present rows come first, unlike fixed sensors, and sometimes fall to several, unlike a history."""
    if not seen:
        return False
    present = spec.present(each, seen)
    before, after = present[:-1].sum(1), present[1:].sum(1)
    return bool((present[:, :-1] >= present[:, 1:]).all() and ((after < before) & (after > 1)).any())


def _question(spec: Spec, name: str, action: str, longest: int) -> str:
    """Says what is in doubt about a Sequence, with the settings for each answer."""
    tree = spec.action_tree
    unrelated = f"If it does not refer to the rows, set 'model.sets=[{{rows: {name}, action: null}}]'."
    if action not in tree.choice_keys:
        return f"{action} may have an element for each row of {name}. If so, pad the rows. {unrelated}"
    last = len(tree.row_values[tree.choice_keys[action]]) - 1
    return (
        f"{action} may choose one of the rows of {name}, which had up to {longest} in a trial. If value k chooses row "
        f"k, set 'model.sets=[{{rows: {name}, action: {action}}}]'. Add env.max_rows={last} if value {last} means "
        f"something else, such as waiting. If the first value does, make it -1 with Discrete's start. {unrelated}"
    )


def _overlaps(pair: tuple[RowSet, int], others: list[tuple[RowSet, int]]) -> bool:
    return any(each == pair[0] or choice == pair[1] for each, choice in others)


def _verdict(spec: Spec, each: RowSet, choice: int, max_rows: int | None, seen: Arrays) -> str:
    """Whether the choice picks a row: `no`, `sure` by its mask or its name, `fits` by its size, or `doubt`."""
    tree = spec.action_tree
    values, longest = tree.row_values[choice], _longest(spec, each, seen)
    key = next(key for key, own in tree.choice_keys.items() if own == choice)
    name = str(each.flags).rpartition(".")[0] if spec.is_sequence(each) else each.arrays[0]
    is_named = set() < _words(key) - _FILLERS <= _words(name)
    if len(values) < longest:
        return "doubt" if is_named else "no"
    if _is_masked(spec, choice, seen) and not spec.present(each, seen)[:, : len(values)].all():
        return "sure" if _reach(spec, each, choice, seen) >= longest > 0 else "doubt"
    # A value for which no row is known may mean waiting, unless a negative value does.
    has_negative = values.start > tree.spans[choice][0]
    if len(values) == longest or (spec.is_sequence(each) and (len(values) == max_rows or (is_named and has_negative))):
        return "sure" if is_named else "fits" if len(values) > _MOST_MOVES else "doubt"
    return "doubt"


def _words(key: str) -> set[str]:
    """The words of a key after its root, in the singular."""
    return {word.removesuffix("s") for word in re.findall("[a-z]+", key.partition(".")[2].lower())}


def _longest(spec: Spec, each: RowSet, seen: Arrays) -> int:
    if not spec.is_sequence(each):
        return each.rows
    return int(spec.present(each, seen).sum(1).max()) if seen else 0


def _is_masked(spec: Spec, choice: int, seen: Arrays) -> bool:
    return MASK in seen and not seen[MASK][:, spec.action_tree.row_values[choice]].all()


def _reach(spec: Spec, each: RowSet, choice: int, seen: Arrays) -> int:
    """How many of a choice's values may stand for rows: those before the first that is allowed without its row."""
    values = spec.action_tree.row_values[choice]
    if not _is_masked(spec, choice, seen):
        return len(values)
    present = np.pad(spec.present(each, seen), ((0, 0), (0, len(values))))[:, : len(values)]
    without_row = (seen[MASK][:, values] & ~present)[present.any(1)].any(0)
    return int(np.append(without_row, True).argmax())


def _limited(spec: Spec, each: RowSet, max_rows: int | None, seen: Arrays) -> RowSet:
    """A Sequence takes as many rows as can be chosen, or else a power of two that leaves room above those seen."""
    if each.choices:
        derived = min(each.rows, *(len(spec.action_tree.row_values[choice]) for choice in each.choices))
    else:
        derived = max(_FEWEST_ROWS, 1 << (3 * _longest(spec, each, seen) // 2).bit_length())
    return dataclasses.replace(each, rows=max_rows or min(MOST_ROWS, derived))


def _given(spec: Spec, entry: Any) -> RowSet:
    if not (isinstance(entry, dict) and {"rows", "action"} <= entry.keys() <= {"rows", "action", "flags"}):
        raise BadInput(
            "Each of model.sets names its rows, the action that chooses one or null, and any flags, as in "
            f"{{rows: observation.jobs, action: action.job, flags: observation.present}}, unlike {entry!r:.200}."
        )
    tree, parts, flags = spec.action_tree, {part.key: part for part in spec.parts}, entry.get("flags")
    names, actions = ([str(name) for name in _as_list(entry[key])] for key in ("rows", "action"))
    prefixes = sorted({key[:end] for key in parts for end in range(len(key) + 1) if key[end : end + 1] in ("", ".")})
    _require_known(names or ["null"], prefixes, "the observed parts")
    _require_known(actions, list(tree.choice_keys), "the Discrete actions")
    choices = tuple(tree.choice_keys[key] for key in actions)
    for sequence in (each.part.key for each in spec.sequences):
        if any(f"{name}.".startswith(f"{sequence}.") or sequence.startswith(f"{name}.") for name in names):
            if names != [sequence] or flags:
                raise BadInput(f"model.sets: {sequence} is a Sequence, so name it alone, and without flags.")
            flags = f"{sequence}.{PRESENT}"
    _require_known([str(flags)] if flags else [], [*parts, *[MASK] * spec.masked], "the observed parts")
    arrays = [part for key, part in parts.items() if key != flags and any(f"{key}.".startswith(f"{n}.") for n in names)]
    sides = {part.shape[:1] for part in arrays} | ({parts[flags].shape} if flags in parts else set())
    if not arrays or len(sides) > 1 or () in sides:
        raise BadInput(f"model.sets: {', '.join(names)} and any flags must have the same number of rows: {spec}.")
    each = RowSet(tuple(part.key for part in arrays), flags, arrays[0].shape[0], choices)
    if not spec.is_sequence(each) and any(len(tree.row_values[choice]) < each.rows for choice in choices):
        raise BadInput(f"model.sets: {', '.join(actions)} has fewer values than {names[0]} has rows, {each.rows}.")
    if flags == MASK and (not choices or spec.frames > 1):
        raise BadInput(f"model.sets: the {MASK} serves as flags only with an action, and without env.frame_stack.")
    return each


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _require_known(names: list[str], known: list[str], what: str) -> None:
    for name in (name for name in names if name not in known):
        raise BadInput(f"model.sets: {name} is not among {what}: {', '.join(known) or 'none'}.{nearest(name, known)}")
