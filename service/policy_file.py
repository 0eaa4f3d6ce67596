"""Saved policies: safetensors files that carry their spaces, and so open without environment or pickle."""

from pathlib import Path

import safetensors
import safetensors.numpy

from actors.envs.spec import Spec
from actors.envs.spec_json import spec_from_json, spec_to_json
from actors.errors import BadInput
from actors.policies.weights import Weights

FORMAT = 1


def encode_policy(weights: Weights, spec: Spec) -> bytes:
    metadata = {"format": str(FORMAT), "version": str(weights.version), "spec": spec_to_json(spec)}
    return safetensors.numpy.save(weights.arrays, metadata)


def read_policy(path: Path) -> tuple[Weights, Spec]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if int(metadata["format"]) > FORMAT:
                raise BadInput(f"{path} has format {metadata['format']}, from a newer Stampede. Upgrade.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
        return Weights(int(metadata["version"]), arrays), spec_from_json(metadata["spec"])
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise BadInput(f"{path} is damaged or is not a Stampede policy: {error}") from None
