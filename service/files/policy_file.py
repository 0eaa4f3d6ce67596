"""Saved policies. They carry their spaces, and so open without the environment."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.spec import Spec
from stampede.policies.weights import Weights
from stampede.service.files.storage import Storage
from stampede.service.files.tensor_file import read_tensors, tensors_to_bytes
from stampede.service.objective import Result


@dataclass(frozen=True)
class PolicyFile:
    """The best policy's file also has its evaluation. A file of format 1 has only the mean return, and no updates."""

    weights: Weights
    spec: Spec
    result: Result | None = None
    criteria: dict[str, Any] | None = None  # see `Objective`
    counts_updates: bool = True
    run_files: dict[str, str] = field(default_factory=dict)  # see `LonePolicy`
    rewards: dict[str, Any] = field(default_factory=dict)  # see `reward_statistics`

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
        spec, carried = spec_from_json(notes["spec"]), (notes.get("run_files", {}), notes.get("rewards", {}))
        return cls(weights, spec, result, notes.get("criteria"), "updates" in notes, *carried)

    def write(self, storage: Storage, which: str) -> None:
        storage.write(self.name(which), self.to_bytes())

    def to_bytes(self) -> bytes:
        notes = {
            "version": self.weights.version,
            "updates": self.weights.updates,
            "spec": spec_to_json(self.spec),
            "eval_return": self.result and self.result.return_mean,
            "result": self.result and dataclasses.asdict(self.result),
            "criteria": self.criteria,
            "run_files": self.run_files,
            "rewards": self.rewards,
        }
        return tensors_to_bytes(self.weights.arrays, notes)
