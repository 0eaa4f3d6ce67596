"""The learner's settings, and all that it is built from."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from stampede.algorithms.base import AlgorithmConfig
from stampede.learner.budget import Budget
from stampede.learner.experience import Experience
from stampede.optim import OptimizerConfig
from stampede.policies.base import Policy
from stampede.policies.weights import Weights
from stampede.settings import DEVICES, setting


@dataclass
class LearnerConfig:
    """The process that learns."""

    device: str = setting("auto", "Where updates run; `auto` takes a GPU if there is one.", choices=DEVICES)
    batch_size: int = setting(
        128, "Transitions in each update; off-policy with memory, sequences.", low=1, high=1 << 20
    )
    count: int = setting(
        1, "Processes (ranks) over which each batch is split. Each should have a GPU of its own.", low=1, high=64
    )
    compile: bool | None = setting(
        None, "Compile the update on a GPU at the start; `null` does later, if the run is long enough to gain."
    )
    capture: bool = setting(True, "Replay the update as a recorded graph.")
    autotune: bool | None = setting(
        None, "Compiling also times matrix kernels and takes the fastest; `null` does if a long run compiles later."
    )
    bf16: bool = setting(False, "Run the encoder and the dense layers in bfloat16 on a GPU.")
    tf32: bool = setting(False, "Multiply an update's float32 matrices on a GPU's tensor cores, to three digits.")
    publish_every: int | None = setting(
        32, "Updates between new weights for the actors; `null` is 256 on a GPU, else 32. PPO: each iteration.", low=1
    )
    max_skipped: int = setting(20, "This many non-finite updates in a row stop the run.", low=1)

    @property
    def compiles_at_start(self) -> bool:
        """Ranks must all record their graphs at the same moment, and without a graph there is no pause to make."""
        return bool(self.count > 1 or self.autotune or not self.capture) if self.compile is None else self.compile

    @property
    def uses_tf32(self) -> bool:
        return self.tf32 and self.device == "cuda"

    @property
    def updates_per_version(self) -> int:
        return self.publish_every or (256 if self.device == "cuda" else 32)


@dataclass(frozen=True)
class LearnerPlan:
    config: LearnerConfig
    optimizer: OptimizerConfig
    algorithm: AlgorithmConfig
    make_policy: Callable[[], Policy]
    initial: Weights
    experience: Experience
    budget: Budget
    seed: int
    lockstep: bool
    draws_statistics: bool  # whether the policy's normalisers learn from drawn batches
    limits: dict[str, float] = dataclasses.field(default_factory=dict)
    threads: int = 1  # the most that an update may use
