"""Saved policies. They carry their spaces, and so open without the environment."""

from dataclasses import dataclass

from stampede.envs.spec import Spec
from stampede.envs.spec_json import spec_from_json, spec_to_json
from stampede.policies.weights import Weights
from stampede.service.files.storage import Storage
from stampede.service.files.tensor_file import read_tensors, write_tensors


@dataclass(frozen=True)
class PolicyFile:
    weights: Weights
    spec: Spec
    eval_return: float | None = None

    @staticmethod
    def name(which: str) -> str:
        """`which` is `best` or `latest`."""
        return f"checkpoints/policy-{which}.safetensors"

    @classmethod
    def read(cls, storage: Storage, which: str) -> "PolicyFile":
        arrays, notes = read_tensors(storage, cls.name(which))
        return cls(Weights(notes["version"], arrays), spec_from_json(notes["spec"]), notes["eval_return"])

    def write(self, storage: Storage, which: str) -> None:
        notes = {"version": self.weights.version, "spec": spec_to_json(self.spec), "eval_return": self.eval_return}
        write_tensors(storage, self.name(which), self.weights.arrays, notes)
