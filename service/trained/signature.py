"""What an exported policy says of its inputs and outputs, so that a program can call it without the run's folder."""

from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.envs.spaces.parts import bounds_of
from stampede.envs.spec import AGENT, MASK, Part, Space, Spec, categories
from stampede.policies.decider import MEMORY

NOISE, STEP = "noise", "step"
_MEANINGS = {
    MEMORY: "Zeros at an episode's first step, and then the last call's next_memory.",
    NOISE: "Fresh standard normal numbers, which draw the action.",
    STEP: "The number of the episode's decisions before this one.",
    "next_memory": "The memory for the next call.",
    "log_probability": "Of the action. It is a log-density if real amounts were drawn.",
    "value": "The discounted return that the policy expects from here on.",
}


def describe_array(name: str, example: Array) -> dict[str, Any]:
    return {"name": name, "dtype": str(example.dtype), "shape": ["batch", *example.shape[1:]]}


def describe_input(name: str, part: Part | None, spec: Spec) -> dict[str, Any]:
    """`part` is the part of the observation that the input holds, if it holds just one."""
    if part is None and name == MASK and spec.columns and not spec.columns.parts:
        return {"meaning": "Nonzero where the action is allowed.", "names": spec.columns.action_names(spec.actions)}
    if part is None and name == MASK:
        discrete = (each for each in spec.action_tree.parts if not isinstance(each.space, spaces.Box))
        parts = [{"path": each.path, "flags": int(categories(each.space)[1].sum())} for each in discrete]
        meaning = "Nonzero where an action is allowed. The masks of several elements are joined."
        return {"meaning": meaning} | ({"parts": parts} if spec.action_tree.is_nested else {})
    if part is None and name == AGENT and spec.team:
        return {"meaning": "Each row's agent, as its index among the names.", "names": spec.team.agents}
    if part is None and name in _MEANINGS:
        return {"meaning": _MEANINGS[name]}
    frames = (
        f" The axis after the batch holds the last {spec.frames}, oldest first. An episode's first one stands in for "
        "those before it."
    ) * (spec.frames > 1)
    if columns := spec.columns:
        meaning = "A row with these columns, in their own units. A category is given as its index among the names."
        return {"meaning": meaning + frames, "columns": columns.observations, "names": columns.categories}
    assert part
    meaning = "The observation, or its entry at this path: before env.wrappers, or after if the origin is `wrapped`."
    return {"meaning": meaning + frames, "path": part.path} | _range(part.space)


def describe_output(name: str, part: Part | None, spec: Spec, draws: bool) -> dict[str, Any]:
    """`part` is the part of the action that the output holds, if it holds one."""
    if part is None:
        return {"meaning": _MEANINGS[name]}
    action = "drawn action" if draws else "best action"
    if part.path:
        action = f"entry of the {action} at this path"
        described = {"meaning": f"The {action}.", "path": part.path}
    elif spec.columns:
        described = {"meaning": f"The {action}, in the units of these columns.", "columns": spec.columns.actions}
    else:
        described = {"meaning": f"The {action}, as the environment's step() takes it."}
    if not (choices := logged_choices(part, spec)):
        return described | _range(part.space)
    if isinstance(choices[0], str):
        return described | {"meaning": f"The {action}, as its index among the names.", "names": choices}
    return described | {"values": choices}


def logged_choices(part: Part, spec: Spec) -> list[Any]:
    """What a table has for each value of that part of the action, unless it has the values themselves."""
    if not spec.columns:
        return []
    return spec.columns.part_choices.get(str(part.path[0]), []) if part.path else spec.columns.choices


def _range(space: Space) -> dict[str, Any]:
    """The least and the greatest value. Each is one number if all elements share it, and null if it is infinite."""
    low, high = bounds_of(space)

    def short(ends: Array) -> Any:
        values = np.where(np.isfinite(ends), ends.astype(object), np.array(None))
        return (values.ravel()[:1].reshape(()) if (ends == ends.flat[0]).all() else values).tolist()

    return {"space": type(space).__name__, "low": short(low), "high": short(high)}
