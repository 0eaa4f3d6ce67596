"""Saved policies. They carry their spaces, and so open without the environment."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stampede.arrays import Arrays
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


def reward_statistics(state: Arrays) -> dict[str, Any]:
    """What a learner's `state` says of how rewards were scaled, and so of the units of the policy's values.

    Each entry is a number, or a list of them if each agent was scaled on its own.
    """
    scaler = scaler_in_use(state)
    if f"{scaler}ends.earliest" not in state:
        return {}
    keys = {"scale": "scale", "offset": "offset", "prize": "prize", "end_offset": "ends.offset"}
    found = {name: state[scaler + key] for name, key in keys.items() if scaler + key in state}
    found["earliest_end"] = np.where(*(state[f"{scaler}ends.{key}"] for key in ("at_limit", "longest", "earliest")))
    return {name: values.squeeze().tolist() for name, values in found.items()}


def scaler_in_use(state: Arrays) -> str:
    """The prefix of its names in a learner's `state`."""
    if "rewards.apart" not in state:
        return "rewards."
    return "rewards.own." if state["rewards.apart"] else "rewards.team."
