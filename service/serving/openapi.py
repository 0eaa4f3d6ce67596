"""The protocol as an OpenAPI description, with a policy's spaces as JSON schemas."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from stampede.arrays import Array
from stampede.envs.spaces.parts import bounds_of
from stampede.envs.spec import MASK, Space, Spec
from stampede.service.serving.messages import NAME, Act, End, Message, Reward, Start

if TYPE_CHECKING:
    from stampede.service.serving.app import Operation

Schema = dict[str, Any]

_MOST_LISTED = 64  # entries of an array, each with bounds of its own
_TEXT, _COUNT, _NUMBER = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": ["number", "null"]}


def describe(operations: Sequence["Operation"], spec: Spec, has_token: bool) -> Schema:
    schemas, paths = schemas_of(spec), dict[str, Schema]()
    decided = {"action": schemas["action"], "probability": _NUMBER, "log_probability": _NUMBER, "version": _TEXT}
    answers: dict[type[Message] | None, Schema] = {
        Start: _object({"episode": _TEXT}),
        Act: _object(decided | {"step": _COUNT}, value=_NUMBER),
        Reward: _object({"step": _COUNT}),
        End: _object({"steps": _COUNT}),
    }
    for operation in operations:
        answer = _content(answers[operation.body]) if operation.body in answers else {}
        refusal = {"description": "Why the request was refused."} | _content(_object({"error": _TEXT}))
        entry: Schema = {"summary": operation.summary}
        entry["responses"] = {"200": {"description": "The answer."} | answer, "default": refusal}
        if "{episode}" in operation.path:
            entry["parameters"] = [
                {"name": "episode", "in": "path", "required": True, "schema": _TEXT | {"pattern": NAME}}
            ]
        if operation.body:
            body = operation.body.model_json_schema()
            body["properties"] |= {name: schema for name, schema in schemas.items() if name in body["properties"]}
            entry["requestBody"] = _content(body)
        if has_token and operation.path != "/health":
            entry["security"] = [{"token": []}]
        paths.setdefault(operation.path, {})[operation.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stampede", "version": "1", "description": str(spec)},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def schemas_of(spec: Spec) -> dict[str, Schema]:
    """The schemas of the `observation` and the `action`, and of any `info` and `agent` that the policy needs."""
    limits = {id(each.part.space): each.limit for each in spec.sequences}
    schemas = {"observation": _schema(spec.observations, limits), "action": _schema(spec.actions)}
    if columns := spec.columns:
        named = {name: {"enum": names} for name, names in columns.categories.items()}
        schemas["observation"] = _object({name: named.get(name, {"type": "number"}) for name in columns.observations})
        schemas["observation"]["x-keys"] = [*columns.observations, *columns.action_mask]
        schemas["action"] = {"enum": columns.choices} if columns.choices else schemas["action"]
        for name, choices in columns.part_choices.items():
            schemas["action"]["properties"][name] = {"enum": choices}
    if spec.masked and not spec.mask_in_observation:
        schemas["info"] = _object({MASK: _schema(spaces.MultiBinary(sum(spec.choices)))})
    return schemas | ({"agent": {"enum": list(spec.team.agents)}} if spec.team else {})


def _schema(space: Space, limits: Mapping[int, int] = {}) -> Schema:
    """`x-dtype` and `x-keys` let a client in Python rebuild an action with its own types, and send only what is read.

    `limits` has the most rows of each Sequence, by its `id`.
    """
    if isinstance(space, spaces.Sequence):
        if space.stack and isinstance(space.feature_space, spaces.Dict | spaces.Tuple):
            return {"description": f"Each part of {space.feature_space}, as a list with an entry for each row."}
        return {"type": "array", "maxItems": limits[id(space)], "items": _schema(space.feature_space)}
    if isinstance(space, spaces.Dict):
        return _object({str(name): _schema(inner, limits) for name, inner in space.items()}) | {"x-keys": list(space)}
    if isinstance(space, spaces.Tuple):
        return _array(len(space), prefixItems=[_schema(inner, limits) for inner in space])
    return _bounded(*bounds_of(space)) | {"x-dtype": str(space.dtype)}


def _bounded(low: Array, high: Array) -> Schema:
    if low.ndim == 0:
        if low.dtype.kind == "b":
            return {"type": "boolean"}
        bounds = {name: end.item() for name, end in {"minimum": low, "maximum": high}.items() if np.isfinite(end)}
        return {"type": "number" if low.dtype.kind == "f" else "integer"} | bounds
    if low.size == 0:
        return {"type": "array"}
    if low.size > _MOST_LISTED or ((low == low[0]).all() and (high == high[0]).all()):
        return _array(len(low), items=_bounded(low.min(0), high.max(0)))
    return _array(len(low), prefixItems=list(map(_bounded, low, high)))


def _array(length: int, **items: Any) -> Schema:
    return {"type": "array", "minItems": length, "maxItems": length} | items


def _object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}
