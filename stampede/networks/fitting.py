"""Fitting a model's settings to a task, once, when its run begins."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from stampede.envs.bounds import LARGEST_CODE
from stampede.envs.spec import Part, Spec, categories, state_parts
from stampede.errors import BadInput, nearest
from stampede.networks.config import ModelConfig
from stampede.networks.inputs import chosen_kinds, input_for, sides_of
from stampede.tensors import Array

_WIDTH_FOR_EACH_NUMBER = 4
_MANY_WEIGHTS = 2_000_000
_WIDEST = 256


def fitted(model: ModelConfig, spec: Spec, example: Any) -> ModelConfig:
    """`example` is an observation, or None."""
    _check_chosen_kinds(model, spec)
    shown = [] if example is None else list(_with_examples(_guessed_pictures(model, spec), example))
    windows = [part.key for part, first in shown if _is_window(first)]
    pictures = set(guessed_byte_pictures(model, spec)) - set(windows)
    # A dark picture does no worse as a grid.
    codes = [part.key for part, first in shown if part.key in pictures and 0 < first.max() <= LARGEST_CODE]
    model = dataclasses.replace(model, vectors=model.vectors + windows, grids=model.grids + codes)
    if model.widen:
        least = _width_for(spec)
        model = dataclasses.replace(model, hidden=[max(least, width) for width in model.hidden], widen=False)
    return model


def is_large(policy: nn.Module, model: ModelConfig) -> bool:
    """Whether it acts sooner on a GPU. A small network is done on a CPU before a shared GPU has found time for it."""
    pictures = any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in policy.modules())
    return (
        bool(model.encoder) or pictures or sum(parameter.numel() for parameter in policy.parameters()) > _MANY_WEIGHTS
    )


def guessed_byte_pictures(model: ModelConfig, spec: Spec) -> list[str]:
    """The parts that are divided by 255 only because of their spaces."""
    inputs = {part.key: input_for(part, model) for part in _guessed_pictures(model, spec)}
    return [key for key, how in inputs.items() if how.kind == "image" and how.scale == 1 / 255]


def _guessed_pictures(model: ModelConfig, spec: Spec) -> list[Part]:
    """The parts that their spaces alone would send through convolutions."""
    if model.encoder or model.input_version == 1:
        return []
    guessed = (part for part in spec.parts if part.key not in chosen_kinds(model))
    return [part for part in guessed if input_for(part, model).kind in ("image", "grid")]


def _with_examples(parts: list[Part], example: Any) -> Iterator[tuple[Part, Array]]:
    for part in parts:
        with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):  # the actors will name the fault
            yield part, np.asarray(part.pick(example), float).reshape(part.shape)


def _is_window(first: Array) -> bool:
    """Whether it is one row of features again and again, which is how `FrameStackObservation` begins an episode."""
    return first.ndim == 2 and bool((first == first[0]).all() and np.ptp(first[0]) > 0)


def _width_for(spec: Spec) -> int:
    """The power of two that gives each number that is observed or chosen about four units."""
    numbers = sum(spec.choices) or math.prod(spec.actions.shape or ())
    for part in spec.parts:
        numbers += spec.frames * (int(categories(part.space)[1].sum()) if part.categorical else math.prod(part.shape))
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
