"""How `env.wrappers` stand between the environment's own observations and actions, and those of the policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces, wrappers

from stampede.envs.spaces.spec_json import spec_to_json
from stampede.envs.spec import Spec
from stampede.envs.wrapping.adjustments import Place, by_place
from stampede.envs.wrapping.effects import Effect

Affine = tuple[Any, Any]  # a factor and an offset, as numbers or nested lists


@dataclass
class Conversion:
    """Wrappers that only rescale can be put into a policy. It is saved with a run, as JSON."""

    outside: list[str] = field(default_factory=list)  # the names of the wrappers that cannot
    keeps_shapes: bool = True  # whether the policy would take a raw observation for a wrapped one
    observations: list[Affine] = field(default_factory=list)  # each list in the order in which it applies
    actions: list[Affine] = field(default_factory=list)
    raw_spec: str | None = None  # if there is anything to convert
    left_out: list[str] = field(default_factory=list)  # wrappers of observations that training did without


def conversion_for(
    raw: Any, env: Any, effects: Sequence[Effect], removed: Mapping[Place, str], spec: Spec
) -> Conversion:
    """`env` is `raw` with `env.wrappers` around it. `effects` are those of all its wrappers."""
    layers = [(layer, effect, place) for (place, layer), effect in zip(by_place(env).items(), effects, strict=True)]
    first = next((index for index, (layer, _, _) in enumerate(layers) if layer.env is raw), None)
    if first is None:
        return Conversion([] if env is raw else [type(env).__name__])
    conversion, observations, actions = Conversion(), spec.observations, spec.actions
    conversion.left_out = [place[0] for _, _, place in layers[first:] if removed.get(place) == "observations"]
    for layer, effect, place in layers[first:]:
        if place in removed or (effect.observations == "same" and not effect.changes_actions) or _picks_keys(layer):
            continue
        if type(layer) in (wrappers.RescaleObservation, wrappers.DtypeObservation) and _keeps_digits(layer):
            conversion.observations.append(_affine(layer, layer.observation_space))
            observations = raw.observation_space
        elif type(layer) in (wrappers.RescaleAction, wrappers.ClipAction) and layer.action_space.dtype.kind == "f":
            conversion.actions.insert(0, _affine(layer, layer.action_space))
            actions = raw.action_space
        else:
            conversion.outside.append(place[0])
    if conversion.outside:
        shapes = {getattr(each.observation_space, "shape", None) for each in (raw, env)}
        return Conversion(conversion.outside, len(shapes) == 1, left_out=conversion.left_out)
    if conversion.observations or conversion.actions:
        conversion.raw_spec = spec_to_json(Spec(observations, actions, spec.masked, spec.frames))
    return conversion


def _picks_keys(layer: Any) -> bool:
    """Whether the wrapper only drops keys of a Dict. The policy picks its keys from the whole dictionary anyway."""
    return type(layer) is wrappers.FilterObservation and isinstance(layer.observation_space, spaces.Dict)


def _keeps_digits(layer: Any) -> bool:
    return isinstance(layer.env.observation_space, spaces.Box) and layer.observation_space.dtype.kind == "f"


def _affine(layer: Any, space: spaces.Box) -> Affine:
    """`ClipAction` counts as no change, because a converted action is clipped to the environment's bounds."""
    if not isinstance(layer, wrappers.RescaleObservation | wrappers.RescaleAction):
        return 1, 0
    at_zero, at_one = (layer.func(np.full(space.shape, value, np.float64)) for value in (0, 1))
    return (at_one - at_zero).tolist(), at_zero.tolist()
