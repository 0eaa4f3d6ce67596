"""Saved policies. They carry their spaces, and so open without the environment."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from stampede.envs.spec import Spec
from stampede.envs.spec_json import spec_from_json, spec_to_json
from stampede.policies.weights import Weights
from stampede.redaction import redacted
from stampede.service.files.storage import Storage
from stampede.service.files.tensor_file import read_tensors, write_tensors
from stampede.service.objective import Result


@dataclass(frozen=True)
class PolicyFile:
    """The best policy's file also has its evaluation. A file of format 1 has only the mean return, and no updates."""

    weights: Weights
    spec: Spec
    eval_return: float | None = None
    result: Result | None = None
    criteria: dict[str, Any] | None = None  # see `Objective`
    counts_updates: bool = True

    @staticmethod
    def name(which: str) -> str:
        """`which` is `best` or `latest`."""
        return f"checkpoints/policy-{which}.safetensors"

    @classmethod
    def read(cls, storage: Storage, which: str) -> "PolicyFile":
        arrays, notes = read_tensors(storage, cls.name(which))
        weights, score = Weights(notes["version"], arrays, notes.get("updates", 0)), notes["eval_return"]
        result = Result(**notes["result"]) if notes.get("result") else None
        if result is None and score is not None:
            result = Result(score, score, env_steps=weights.env_steps)
        return cls(weights, spec_from_json(notes["spec"]), score, result, notes.get("criteria"), "updates" in notes)

    def write(self, storage: Storage, which: str) -> None:
        notes = {
            "version": self.weights.version,
            "updates": self.weights.updates,
            "spec": spec_to_json(self.spec),
            "eval_return": self.eval_return,
            "result": self.result and dataclasses.asdict(self.result),
            "criteria": redacted(self.criteria, ()),
        }
        write_tensors(storage, self.name(which), self.weights.arrays, notes)
