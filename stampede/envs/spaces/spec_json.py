"""A `Spec` as JSON, so that a saved policy opens without its environment and without pickle."""

import dataclasses
import json
from typing import Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.envs.spaces.columns import Columns
from stampede.envs.spaces.sets import RowSet
from stampede.envs.spec import Space, Spec, Team


def spec_to_json(spec: Spec) -> str:
    described: dict[str, Any] = {"observations": _describe(spec.observations), "actions": _describe(spec.actions)}
    if team := spec.team:
        described["team"] = {
            "agents": team.agents,
            "state": team.state and _describe(team.state),
            "critic": team.critic,
            "turns": team.turns,
            "own": [spec_to_json(own) for own in team.own],
        }
    if spec.privileged:
        described["privileged"] = _describe(spec.privileged)
    if spec.columns:
        described["columns"] = dataclasses.asdict(spec.columns)
    if spec.hindsight:
        described["hindsight"] = spec.hindsight
    if spec.costs:
        described["costs"] = list(spec.costs)
    if spec.sets:
        described["sets"] = [dataclasses.astuple(each) for each in spec.sets]
    return json.dumps(described | {"masked": spec.masked, "frames": spec.frames})


def spec_from_json(text: str) -> Spec:
    saved = json.loads(text)
    if team := saved.get("team"):
        state, own = team["state"] and _build(team["state"]), tuple(map(spec_from_json, team.get("own", ())))
        team = Team(tuple(team["agents"]), state, team["critic"], turns=team.get("turns", False), own=own)
    observations, actions = _build(saved["observations"]), _build(saved["actions"])
    privileged = _build(saved["privileged"]) if "privileged" in saved else None
    columns = Columns(**saved["columns"]) if "columns" in saved else None
    costs = tuple(saved.get("costs", ()))
    stored = saved.get("sets", ())
    sets = tuple(RowSet(tuple(keys), flags, rows, tuple(picks), *more) for keys, flags, rows, picks, *more in stored)
    masked, frames, hindsight = saved["masked"], saved["frames"], saved.get("hindsight", 0)
    return Spec(observations, actions, masked, frames, team, privileged, columns, costs, sets, hindsight)


def _describe(space: Space) -> dict[str, Any]:
    dtype = str(space.dtype)
    match space:
        case spaces.Dict():
            return {"dict": [[name, _describe(inner)] for name, inner in space.spaces.items()]}
        case spaces.Tuple():
            return {"tuple": [_describe(inner) for inner in space.spaces]}
        case spaces.Sequence():
            return {"sequence": _describe(space.feature_space), "stack": space.stack}
        case spaces.Box():
            return {"box": space.shape, "low": _short(space.low), "high": _short(space.high), "dtype": dtype}
        case spaces.Discrete():
            return {"discrete": int(space.n), "start": int(space.start), "dtype": dtype}
        case spaces.MultiDiscrete():
            return {"multi_discrete": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
        case spaces.MultiBinary():
            return {"multi_binary": space.n}
    raise TypeError(f"Cannot describe {space}")


def _build(saved: dict[str, Any]) -> Space:
    match saved:
        case {"dict": entries}:
            return spaces.Dict([(name, _build(inner)) for name, inner in entries])
        case {"tuple": entries}:
            return spaces.Tuple([_build(inner) for inner in entries])
        case {"sequence": row, "stack": stack}:
            return spaces.Sequence(_build(row), stack=stack)
        case {"box": shape, "low": low, "high": high, "dtype": dtype}:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)
        case {"discrete": size, "start": start, "dtype": dtype}:
            return spaces.Discrete(size, start=start, dtype=dtype)
        case {"multi_discrete": sizes, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(sizes, dtype, start=start)
        case {"multi_binary": shape}:
            return spaces.MultiBinary(shape)
    raise ValueError(f"not a space: {saved}")


def _short(bound: Array) -> Any:
    """One number if all elements share it, as an image's do."""
    first = bound.flat[0].item() if bound.size else 0
    return first if (bound == first).all() else bound.tolist()
