"""Fitting a model's settings to a task, once, when its run begins."""

import dataclasses
import math

from torch import nn

from stampede.envs.spaces.finding_sets import Look, with_sets
from stampede.envs.spaces.listed_sets import listed_sets
from stampede.envs.spec import Spec, state_parts
from stampede.errors import BadInput, nearest
from stampede.networks.config import ModelConfig
from stampede.networks.inputs import chosen_kinds, sides_of

_WIDTH_FOR_EACH_NUMBER = 4
_MANY_WEIGHTS = 2_000_000
_WIDEST = 256


def fitted(model: ModelConfig, spec: Spec) -> ModelConfig:
    _check_chosen_kinds(model, spec)
    if model.widen:
        least = _width_for(spec)
        model = dataclasses.replace(model, hidden=[max(least, width) for width in model.hidden], widen=False)
    return model


def fitted_sets(model: ModelConfig, spec: Spec, max_rows: int | None, look: Look) -> Spec:
    """`spec` with its sets. Padded arrays that a user's encoder gets are a set only if `model.sets` says so."""
    if spec.team and spec.team.own:
        if spec.sequences or model.sets:
            raise BadInput("Agents with unequal spaces cannot observe a Sequence, or have model.sets.")
        return spec
    if spec.sets and not (model.sets or model.vectors):  # as the policy that wrote a decision log had them
        return spec
    plain = model.vectors + model.images + model.grids
    if both := [key for each in spec.sequences for key in each.keys if key in model.images + model.grids]:
        raise BadInput(f"{both[0]} belongs to a Sequence, so it cannot be in model.images or model.grids.")
    listed = listed_sets(spec, model.sets, plain)
    spec = with_sets(spec, listed, max_rows, plain, look, model.finds_padded_sets and not model.encoder)
    if max_rows and not spec.sequences:
        raise BadInput(
            "env.max_rows is for a Sequence, and the observation has none. Padded arrays have their own size."
        )
    return spec


def is_large(policy: nn.Module, model: ModelConfig) -> bool:
    """Whether the policy acts faster on a GPU. A CPU runs a small network before a shared GPU gets round to it."""
    pictures = any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in policy.modules())
    return (
        bool(model.encoder) or pictures or sum(parameter.numel() for parameter in policy.parameters()) > _MANY_WEIGHTS
    )


def _width_for(spec: Spec) -> int:
    """The power of two that gives each number that is observed or chosen about four units.

    Agents with unequal spaces have a network each, which sees only that agent's numbers.
    """
    numbers = max(each.action_tree.width + each.input_width for each in (spec.team and spec.team.own) or [spec])
    return min(_WIDEST, 2 ** round(math.log2(_WIDTH_FOR_EACH_NUMBER * numbers)))


def _check_chosen_kinds(model: ModelConfig, spec: Spec) -> None:
    of_state = state_parts(spec.team.state) if spec.team and spec.team.state else spec.state_parts
    parts = {part.key: part for part in spec.parts + of_state if not part.categorical}
    listed = model.vectors + model.images + model.grids
    for key, kind in chosen_kinds(model).items():
        if key not in parts:
            known = ", ".join(parts) or "none"
            raise BadInput(f"model.{kind}s: {key} is not among the arrays observed: {known}.{nearest(key, parts)}")
        if listed.count(key) > 1:
            raise BadInput(f"{key} is listed more than once in model.vectors, model.images and model.grids.")
        if kind != "vector" and len(sides_of(parts[key])) not in (2, 3):
            raise BadInput(f"model.{kind}s: {key} has the shape {parts[key].shape}, but needs two or three sides.")
