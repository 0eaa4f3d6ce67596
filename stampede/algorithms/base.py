"""What an algorithm is. A module that defines a `Config` like this one can be named as `algorithm.name`."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from stampede.capture.graph import Speedups
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.optim import OptimizerConfig
from stampede.policies.base import Policy
from stampede.replay.rollout import RolloutBuffer, Rollouts
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting
from stampede.tensors import Tensors

UNUSED_OFFLINE = {"model.distribution": "it is PPO's", "env.critic_keys": "only PPO and SAC have such a critic"}
"""Settings that CQL, IQL and behaviour cloning have no use for."""


class Update(NamedTuple):
    metrics: Tensors  # scalars
    finite: Tensor  # whether loss and gradients were finite; if not, the update must have changed nothing
    errors: Tensor | None = None  # [B], from which the slices' priorities are made


class Algorithm(Protocol):
    """An `nn.Module` that holds all its state, the policy included, in parameters and buffers."""

    def update(self, batch: Tensors) -> Update:
        """One step of learning. It is captured: static shapes, no host reads, state changed in place."""


@runtime_checkable
class DelayedPolicyAlgorithm(Algorithm, Protocol):
    """Of each `policy_every` updates, only the first is `update`. The others are a second, shorter graph."""

    policy_every: int

    def update_critics(self, batch: Tensors) -> Update:
        """An update that leaves the policy alone. It gives the same metrics, in the same order."""


@runtime_checkable
class OnPolicyAlgorithm(Algorithm, Protocol):
    """One whose experience is `Rollouts`. `prepare` and `conclude` frame an iteration, and are captured too."""

    columns: tuple[str, ...]

    def prepare(self, rollout: RolloutBuffer) -> tuple[Tensors, Tensors]:
        """The `columns`, [time, lane] each, that its batches will also have; and scalar notes."""

    def conclude(self, rollout: RolloutBuffer) -> None: ...

    def review(self, notes: dict[str, float]) -> dict[str, float]:
        """Turns the notes into metrics, before the iteration's weights are published. May raise `RunFailure`."""


@dataclass(frozen=True)
class Tools:
    """What the learner gives an algorithm to build itself with."""

    optimizer: OptimizerConfig
    speedups: Speedups
    bf16: bool
    lanes: int  # in the whole run
    minibatches: int = 1  # how many a chunk from every actor fills


@dataclass
class AlgorithmConfig(ABC):
    """An algorithm's settings, and the three things that follow from them."""

    name: str = setting("dqn", "A built-in algorithm, or the name of your own module.")

    needs_dataset: ClassVar[bool] = False  # true if it can learn nothing from its own play

    @abstractmethod
    def policy(self, spec: Spec, model: ModelConfig) -> Policy:
        """A new policy. Raises `BadInput` for spaces that the algorithm cannot take."""

    @abstractmethod
    def experience(self, model: ModelConfig) -> Slices | Rollouts:
        """What a batch is made of."""

    @abstractmethod
    def build(self, policy: Policy, tools: Tools) -> Algorithm:
        """The algorithm that trains `policy`, which is already on the learner's device."""

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        """The settings that have no effect with these spaces and this model. A user who gives one is warned."""
        return {}

    def skip_early_exploration(self, given: Collection[str]) -> None:  # noqa: B027
        """Turns early exploration off, for a run that starts from a trained policy. The keys in `given` stay."""

    def suit_hindsight(self, model: ModelConfig, given: Collection[str]) -> None:  # noqa: B027
        """Changes the settings of a new run that relabels goals. The keys in `given` stay."""


def check_single_agent_without_memory(name: str, spec: Spec, model: ModelConfig) -> None:
    """Refuses teams and recurrent models on behalf of the algorithm `name`."""
    if spec.team:
        raise BadInput(f"{name} does not take a team of agents. Use PPO or DQN.")
    if model.memory != "none":
        raise BadInput(f"{name} does not take model.memory. For a short history, use env.frame_stack.")
