"""A policy as a module with plain tensors for its inputs and outputs, which can be traced and exported."""

import copy
import functools
import inspect
import itertools
import keyword
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.parts import parts_of
from stampede.envs.spec import AGENT, MASK, OBSERVATION, Part, Spec
from stampede.errors import BadInput
from stampede.networks.distributions import Beta
from stampede.policies.decider import MEMORY, Decider
from stampede.service.trained.signature import (
    NOISE,
    STEP,
    describe_array,
    describe_input,
    describe_output,
    logged_choices,
)
from stampede.service.trained.values import AsReturn
from stampede.tensors import Tensors, to_device, torch_type


class _AsLogged(nn.Module):
    """Turns an index among a table's `choices` into the number that was logged. Names stay indices."""

    def __init__(self, choices: list[Any]) -> None:
        super().__init__()
        blurred = any(isinstance(each, float) and float(str(np.float32(each))) != each for each in choices)
        are_numbers, dtype = choices and not isinstance(choices[0], str), torch.float64 if blurred else None
        self.choices = nn.Buffer(torch.tensor(choices, dtype=dtype)) if are_numbers else None

    def forward(self, action: Tensor) -> Tensor:
        return action if self.choices is None else self.choices[action]


class Standalone(nn.Module):
    """Gives each part of the action for raw observations, and then what else is among its `outputs`."""

    def __init__(self, decider: Decider, with_value: bool = False) -> None:
        super().__init__()
        decider = self.decider = copy.deepcopy(decider).requires_grad_(False)  # tracing must not touch a live model
        spec, remembers, draws = decider.policy.spec, bool(decider.policy.memory_size), bool(decider.noise_size)
        if with_value and not decider.as_returns:
            raise BadInput("This policy has no values of its own, has learnt under limits, or has an older file.")
        if decider.sample and any(isinstance(module, Beta) for module in decider.modules()):
            raise BadInput("A file cannot draw from model.distribution=beta. Use explore.")
        self.spec, self.with_value = spec, with_value
        self.parts = {_input_name(part): part for part in spec.parts}
        self.actions = list(parts_of(spec.actions, "action"))
        self.columns = spec.columns if spec.columns and spec.columns.categories else None
        logged = [logged_choices(part, spec) for part in self.actions]
        self.logged = nn.ModuleList(_AsLogged(own) for own in logged)
        self.inputs = [
            *([OBSERVATION] if self.columns else self.parts),
            *[MASK] * spec.masked,
            *[AGENT] * bool(spec.team),
            *[MEMORY] * remembers,
            *[NOISE] * draws,
            *[STEP] * (with_value and any(cast(AsReturn, each).needs_step for each in decider.as_returns)),
        ]
        self.outputs = ["_".join(map(str, ("action", *part.path))) for part in self.actions]
        self.extras = ["next_memory"] * remembers + ["log_probability"] * draws + ["value"] * with_value
        self.outputs += self.extras
        self.own_inputs = self.inputs[1 if self.columns else len(self.parts) :]  # which are no parts of the observation
        if len(set(map(identifier, self.inputs + self.outputs))) < len(self.inputs + self.outputs):
            raise BadInput(f"Two inputs or outputs would have the same name: {self.inputs + self.outputs}.")
        # torch.export cannot give **kwargs a free batch size, so `forward` declares each input by name.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._signature = inspect.Signature([inspect.Parameter(identifier(name), kind) for name in self.inputs])
        self.forward = functools.partial(Standalone.act, self)
        self.forward.__signature__ = self._signature  # type: ignore[attr-defined]

    def act(self, /, *observation: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, self._signature.bind(*observation, **named).args, strict=True))
        if self.columns:
            inputs |= cast(Tensors, self.columns.nest(inputs[OBSERVATION]))
        obs = {part.key: inputs[name].to(torch_type(part.dtype)) for name, part in self.parts.items()}
        if self.spec.team:
            obs[AGENT] = inputs[AGENT]
        if MASK in self.inputs:
            obs[MASK] = inputs[MASK] != 0
        # At step 0 the policy would clear its memory. The caller does that instead, by passing zeros.
        count, own = inputs[self.inputs[0]].shape[0], {name: inputs[name] for name in self.own_inputs}
        obs["step"] = own.get(STEP, torch.ones(count, dtype=torch.int32))
        decided = self.decider(obs, own.get(MEMORY), own.get(NOISE, torch.zeros(count, 0)), self.with_value)
        nested = self.spec.action_tree.nest(decided["command"], _cast)
        outputs = [as_logged(part.pick(nested)) for part, as_logged in zip(self.actions, self.logged, strict=True)]
        outputs += [decided[name.removeprefix("next_")] for name in self.extras]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def example(self, count: int) -> Arrays:
        spec, rng = self.spec, np.random.default_rng(count)
        obs = random_observations(spec, count, rng)
        inputs = {name: obs[part.key].astype(part.space.dtype) for name, part in self.parts.items()}
        if columns := self.columns:
            rows = np.zeros((*inputs["categories"].shape[:-1], len(columns.observations)), np.float32)
            for name, places in cast(Arrays, columns.nest(np.arange(rows.shape[-1]))).items():
                rows[..., places] = inputs[name]
            inputs = {OBSERVATION: rows}
        if spec.columns and spec.columns.row_type:
            inputs[OBSERVATION] = inputs[OBSERVATION].astype(spec.columns.row_type)
        if spec.masked:
            inputs[MASK] = obs[MASK].astype(_mask_type(spec))
        if spec.team:
            inputs[AGENT] = obs[AGENT]
        if memory_size := self.decider.policy.memory_size:
            inputs[MEMORY] = rng.uniform(-1, 1, (count, memory_size)).astype(np.float32)
        if NOISE in self.own_inputs:
            inputs[NOISE] = rng.standard_normal((count, self.decider.noise_size), np.float32)
        if STEP in self.own_inputs:
            inputs[STEP] = obs["step"]
        return inputs

    def signature(self) -> dict[str, Any]:
        """All that a caller needs to know, for the file's metadata."""
        example, spec = self.example(2), self.spec
        by_position = list(example)[: len(as_arguments(example)[0])]
        inputs = [
            describe_array(name, array)
            | {"argument": 0 if name in by_position else identifier(name)}
            | describe_input(name, self.parts.get(name) if not self.columns else None, spec)
            for name, array in example.items()
        ]
        outputs = [
            describe_array(name, array) | describe_output(name, part, spec, bool(self.decider.noise_size))
            for name, array, part in itertools.zip_longest(self.outputs, outputs_of(self, example), self.actions)
        ]
        return {"inputs": inputs, "outputs": outputs}


def as_arguments(inputs: Arrays) -> tuple[tuple[Tensor, ...], Tensors]:
    named = {identifier(name): tensor for name, tensor in to_device(inputs, "cpu").items()}
    first, *others = named
    plain = first == OBSERVATION and set(others) <= {MASK, AGENT, MEMORY, NOISE, STEP}
    return (named.pop(OBSERVATION),) if plain else (), named


def outputs_of(module: nn.Module, inputs: Arrays) -> Sequence[Array]:
    observation, named = as_arguments(inputs)
    result = module(*observation, **named)
    return [output.numpy(force=True) for output in (result if isinstance(result, tuple) else [result])]


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor.to(torch_type(dtype))


def _input_name(part: Part) -> str:
    """`observation`, a Dict's key, or `arm_0` for `observation["arm"][0]`."""
    path = part.path if part.path and isinstance(part.path[0], str) else (OBSERVATION, *part.path)
    return "_".join(map(str, path))


def identifier(name: str) -> str:
    """An input's name as a Python argument: `joint_angles` for `joint angles`, `_in` for `in`."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name.isidentifier() and not keyword.iskeyword(name) and name != "self" else f"_{name}"


def _mask_type(spec: Spec) -> Any:
    """The type in the observation space, or the one that Gymnasium uses for masks in `info`."""
    space = spec.observations.get(MASK) if isinstance(spec.observations, spaces.Dict) else None
    return getattr(space, "dtype", None) or np.int8
