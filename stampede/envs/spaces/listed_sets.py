"""The sets that `model.sets` lists."""

from collections.abc import Collection, Sequence
from typing import Any

from stampede.envs.spaces.sets import PRESENT, RowSet
from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput, nearest


def listed_sets(spec: Spec, entries: Sequence[Any], plain: Collection[str]) -> list[RowSet]:
    """The parts that are `plain` may be in none."""
    sets = [_listed(spec, entry) for entry in entries]
    if len(arrays := [key for each in sets for key in each.arrays]) > len(set(arrays)):
        raise BadInput("model.sets has a part in two sets.")
    if len(choices := [choice for each in sets for choice in each.choices]) > len(set(choices)):
        raise BadInput("model.sets has an action that chooses from two sets.")
    if both := [key for each in sets for key in each.keys if key in plain]:
        raise BadInput(f"{both[0]} is in model.sets, and also in model.vectors, model.images or model.grids.")
    return sets


def _listed(spec: Spec, entry: Any) -> RowSet:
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
