"""A trained policy as an ONNX or torch.export file, which runs without Stampede."""

import copy
import dataclasses
import functools
import inspect
import io
import itertools
import json
import keyword
import logging
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.arrays import Array, Arrays
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.parts import parts_of
from stampede.envs.spec import AGENT, MASK, OBSERVATION, Part, Spec
from stampede.errors import BadInput, RunFailure
from stampede.importing import import_extra
from stampede.networks.distributions import Beta
from stampede.networks.precision import consistent_tf32_flags
from stampede.policies.base import Policy
from stampede.policies.decider import MEMORY, Decider
from stampede.redaction import redacted
from stampede.service.files.lone_policy import SUFFIX, LonePolicy, files_to_carry
from stampede.service.files.storage import write_output
from stampede.service.trained.handover import Handover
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

Run = Callable[[Arrays], Sequence[Array]]


class _AsLogged(nn.Module):
    """Turns an index among a table's `choices` into the number that was logged. Names stay indices."""

    def __init__(self, choices: list[Any]) -> None:
        super().__init__()
        self.choices = nn.Buffer(torch.tensor(choices)) if choices and not isinstance(choices[0], str) else None

    def forward(self, action: Tensor) -> Tensor:
        return action if self.choices is None else self.choices[action]


class Standalone(nn.Module):
    """Gives each part of the action for raw observations, and then what else is among its `outputs`."""

    def __init__(self, policy: Policy | Decider, with_value: bool = False) -> None:
        super().__init__()
        own = copy.deepcopy(policy).requires_grad_(False)  # tracing must not touch a live model
        decider = self.decider = own if isinstance(own, Decider) else Decider(own)
        spec, remembers, draws = decider.policy.spec, bool(decider.policy.memory_size), bool(decider.noise_size)
        if with_value and not decider.as_return:
            raise BadInput("This policy has no values of its own, or its file is older and lacks their unit.")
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
            *[STEP] * (with_value and isinstance(decider.as_return, AsReturn) and decider.as_return.needs_step),
        ]
        self.outputs = ["_".join(map(str, ("action", *part.path))) for part in self.actions]
        self.extras = ["next_memory"] * remembers + ["log_probability"] * draws + ["value"] * with_value
        self.outputs += self.extras
        self.own_inputs = self.inputs[1 if self.columns else len(self.parts) :]  # which are no parts of the observation
        if len(set(map(_identifier, self.inputs + self.outputs))) < len(self.inputs + self.outputs):
            raise BadInput(f"Two inputs or outputs would have the same name: {self.inputs + self.outputs}.")
        # torch.export cannot give **kwargs a free batch size, so `forward` declares each input by name.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._signature = inspect.Signature([inspect.Parameter(_identifier(name), kind) for name in self.inputs])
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
        by_position = list(example)[: len(_arguments(example)[0])]
        inputs = [
            describe_array(name, array)
            | {"argument": 0 if name in by_position else _identifier(name)}
            | describe_input(name, self.parts.get(name) if not self.columns else None, spec)
            for name, array in example.items()
        ]
        outputs = [
            describe_array(name, array) | describe_output(name, part, spec, bool(self.decider.noise_size))
            for name, array, part in itertools.zip_longest(self.outputs, _call(self, example), self.actions)
        ]
        return {"inputs": inputs, "outputs": outputs}


def export(
    run: str | Path,
    output: str | Path,
    which: str = "best",
    wrapped: bool = False,
    explore: float = 0.0,
    sample: bool = False,
    value: bool = False,
    agent: str | None = None,
    max_rows: int | None = None,
) -> str:
    """Writes the `best` or `latest` policy of a run to a .onnx or .pt2 file. Returns its inputs and outputs.

    The file is for the environment as it is before `env.wrappers`, unless you say that yours is `wrapped` with them.
    With `explore` or `sample`, as for `load_policy`, it draws actions and gives their log-probabilities. With `value`
    it also gives values. A .safetensors file is for `load_policy` and `stampede serve`, which take these options.
    In a team with unequal spaces, `agent` gives a file for that agent alone, in its own spaces.
    With `max_rows`, each set that the policy observes has so many rows.
    """
    suffix = Path(output).suffix.lower()
    if suffix not in (".onnx", ".pt2", SUFFIX):
        raise BadInput(f"The output's name must end in .onnx or .pt2 or {SUFFIX}, unlike {output}.")
    handover = Handover(run, which, wrapped, max_rows)
    if suffix == SUFFIX:
        if wrapped or explore or sample or value or agent:
            raise BadInput(f"A {SUFFIX} file holds the policy as it is. Give the options when you serve or load it.")
        return _write_lone(handover, output)
    config = handover.config
    if not isinstance(handover.folder, LonePolicy):  # which has only the environment's name
        handover.check_code("env.")
    decider = handover.decider(explore, sample, "--wrapped, or wrapped=True in Python")
    decider = decider if agent is None else decider.of_agent(agent)
    trained_on = {"environment": config.env.name, "wrappers": config.env.wrappers, "algorithm": config.algorithm.name}
    needs_wrappers = bool(config.env.wrappers) and (wrapped or config.env.legacy)
    trained = {"wrapped": needs_wrappers, "policy": handover.which, "env_steps": handover.file.weights.env_steps}
    data, description = export_policy(decider, suffix, redacted(trained_on | trained), value)
    write_output(output, data)
    return description


def _write_lone(handover: Handover, output: str | Path) -> str:
    config = dataclasses.replace(handover.config, constraints={})  # it keeps them, or the user has asked for it anyway
    if not (run_files := files_to_carry(config, handover.conversion)):
        raise BadInput("The settings under model or algorithm hold a secret, which a policy's file must not carry.")
    updates = handover.file.weights.updates if handover.file.counts_updates else 1  # it has learnt, if it has opened
    weights = dataclasses.replace(handover.file.weights, updates=updates)
    write_output(output, dataclasses.replace(handover.file, weights=weights, run_files=run_files).to_bytes())
    return str(handover.file.spec)


def export_policy(
    policy: Policy | Decider, suffix: str, origin: dict[str, Any] | None = None, with_value: bool = False
) -> tuple[bytes, str]:
    """The file's content, checked against the policy at other batch sizes than it was traced with."""
    model = Standalone(policy, with_value)
    example = model.example(3)
    notes = json.dumps(model.signature() | {"origin": origin or {}}, indent=1, default=str)
    data, run = (_as_onnx if suffix == ".onnx" else _as_pt2)(model, example, notes)
    for inputs in map(model.example, (1, 64)):
        for name, actual, expected in zip(model.outputs, run(inputs), _call(model, inputs), strict=True):
            # Rounding may tip a close choice between discrete actions.
            if actual.shape != expected.shape or (~np.isclose(actual, expected, 1e-3, 1e-3)).mean() > 0.05:
                raise RunFailure(f"The exported policy gives another {name} than the trained one. Nothing was written.")
    shapes = ", ".join(f"{name} {array.dtype}{['batch', *array.shape[1:]]}" for name, array in example.items())
    return data, f"{shapes} -> {', '.join(model.outputs)}".replace("'batch'", "batch")


def _as_pt2(model: Standalone, example: Arrays, notes: str) -> tuple[bytes, Run]:
    torch.export.save(_trace(model, example), file := io.BytesIO(), extra_files={"stampede.json": notes})
    with warnings.catch_warnings(action="ignore"):
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda inputs: _call(loaded, inputs)


def _as_onnx(model: Standalone, example: Arrays, notes: str) -> tuple[bytes, Run]:
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    with warnings.catch_warnings(action="ignore"), consistent_tf32_flags():
        program = torch.onnx.export(
            _trace(model, example), input_names=model.inputs, output_names=model.outputs, verbose=False
        )
    assert program is not None
    program.model.metadata_props["stampede"] = notes
    data = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda inputs: session.run(None, inputs)


def _trace(model: Standalone, example: Arrays) -> torch.export.ExportedProgram:
    observation, named = _arguments(example)
    batch = torch.export.Dim("batch")
    shapes = {_identifier(name): {0: batch} for name in example}
    try:
        with consistent_tf32_flags():
            return torch.export.export(model, observation, named, dynamic_shapes=shapes)
    except Exception as error:  # torch raises many kinds, for whatever a user's encoder does
        raise BadInput(f"torch.export cannot trace the policy with a free batch size: {error}") from None


def _arguments(inputs: Arrays) -> tuple[tuple[Tensor, ...], Tensors]:
    named = {_identifier(name): tensor for name, tensor in to_device(inputs, "cpu").items()}
    first, *others = named
    plain = first == OBSERVATION and set(others) <= {MASK, AGENT, MEMORY, NOISE, STEP}
    return (named.pop(OBSERVATION),) if plain else (), named


def _call(module: nn.Module, inputs: Arrays) -> Sequence[Array]:
    observation, named = _arguments(inputs)
    result = module(*observation, **named)
    return [output.numpy(force=True) for output in (result if isinstance(result, tuple) else [result])]


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor.to(torch_type(dtype))


def _input_name(part: Part) -> str:
    """`observation`, a Dict's key, or `arm_0` for `observation["arm"][0]`."""
    path = part.path if part.path and isinstance(part.path[0], str) else (OBSERVATION, *part.path)
    return "_".join(map(str, path))


def _identifier(name: str) -> str:
    """As a Python argument: `joint_angles` for `joint angles`, `_in` for `in`."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name.isidentifier() and not keyword.iskeyword(name) and name != "self" else f"_{name}"


def _mask_type(spec: Spec) -> Any:
    """The type in the observation space, or the one that Gymnasium uses for masks in `info`."""
    space = spec.observations.get(MASK) if isinstance(spec.observations, spaces.Dict) else None
    return getattr(space, "dtype", None) or np.int8
