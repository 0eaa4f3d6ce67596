"""A trained policy as an ONNX or torch.export file, which runs without Stampede."""

import dataclasses
import io
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stampede.arrays import Array, Arrays
from stampede.errors import BadInput, RunFailure
from stampede.importing import import_extra
from stampede.networks.precision import consistent_tf32_flags
from stampede.policies.decider import Decider
from stampede.redaction import redacted
from stampede.service.files.lone_policy import SUFFIX, LonePolicy, files_to_carry
from stampede.service.files.storage import write_output
from stampede.service.trained.handover import Handover
from stampede.service.trained.standalone import Standalone, as_arguments, identifier, outputs_of
from stampede.working_folder import as_command

Run = Callable[[Arrays], Sequence[Array]]


@as_command()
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
    config = dataclasses.replace(handover.config, constraints={})  # `Handover` has already checked the limits
    if not (run_files := files_to_carry(config, handover.conversion)):
        raise BadInput("The settings under model or algorithm hold a secret, which a policy's file must not carry.")
    # A file of format 1 has no count of updates, and 0 would mark the policy as untrained.
    updates = handover.file.weights.updates if handover.file.counts_updates else 1
    weights = dataclasses.replace(handover.file.weights, updates=updates)
    file = dataclasses.replace(handover.file, weights=weights, run_files=run_files, criteria=None)
    write_output(output, file.to_bytes())
    return str(handover.file.spec)


def export_policy(
    decider: Decider, suffix: str, origin: dict[str, Any] | None = None, with_value: bool = False
) -> tuple[bytes, str]:
    """The file's content, checked against the policy at other batch sizes than it was traced with."""
    model = Standalone(decider, with_value)
    example = model.example(3)
    notes = json.dumps(model.signature() | {"origin": origin or {}}, indent=1, default=str)
    data, run = (_as_onnx if suffix == ".onnx" else _as_pt2)(model, example, notes)
    for inputs in map(model.example, (1, 64)):
        for name, actual, expected in zip(model.outputs, run(inputs), outputs_of(model, inputs), strict=True):
            # Rounding may tip a close choice between discrete actions.
            if actual.shape != expected.shape or (~np.isclose(actual, expected, 1e-3, 1e-3)).mean() > 0.05:
                raise RunFailure(f"The exported policy gives another {name} than the trained one. Nothing was written.")
    shapes = ", ".join(f"{name} {array.dtype}{['batch', *array.shape[1:]]}" for name, array in example.items())
    return data, f"{shapes} -> {', '.join(model.outputs)}".replace("'batch'", "batch")


def _as_pt2(model: Standalone, example: Arrays, notes: str) -> tuple[bytes, Run]:
    torch.export.save(_trace(model, example), file := io.BytesIO(), extra_files={"stampede.json": notes})
    with warnings.catch_warnings(action="ignore"):
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda inputs: outputs_of(loaded, inputs)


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
    observation, named = as_arguments(example)
    batch = torch.export.Dim("batch")
    shapes = {identifier(name): {0: batch} for name in example}
    try:
        with consistent_tf32_flags():
            program = torch.export.export(model, observation, named, dynamic_shapes=shapes)
    except Exception as error:  # torch raises many kinds, for whatever a user's encoder does
        raise BadInput(f"torch.export cannot trace the policy with a free batch size: {error}") from None
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # the file would hand on this machine's paths, and lines of source
    return program
