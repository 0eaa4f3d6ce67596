"""A policy's state on its way from the learner to an actor or a file."""

from collections.abc import Callable
from dataclasses import dataclass

from stampede.arrays import Arrays
from stampede.policies.base import Policy
from stampede.tensors import start_to_host, to_device


@dataclass(frozen=True)
class Weights:
    """Every parameter and buffer of a policy. `version` counts the learner's publications from 0."""

    version: int
    arrays: Arrays
    updates: int = 0  # that the learner had made by then

    @classmethod
    def of(cls, policy: Policy, version: int, updates: int = 0) -> "Weights":
        return cls.start_reading(policy, version, updates)()

    @classmethod
    def start_reading(cls, policy: Policy, version: int, updates: int) -> Callable[[], "Weights"]:
        """Queues the copy behind the GPU's work so far. The result waits for it."""
        read = start_to_host(policy.state_dict())
        return lambda: cls(version, read(), updates)

    def copy_into(self, policy: Policy) -> None:
        """In place, because a captured graph reads the addresses that it was recorded with."""
        policy.load_state_dict(to_device(self.arrays, policy.clock.progress.device))

    @property
    def env_steps(self) -> int:
        return int(self.arrays["clock.env_steps"])
