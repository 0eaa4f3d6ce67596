"""The network's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import nn

from stampede.envs.spec import Spec
from stampede.settings import setting

T = TypeVar("T")

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU, "elu": nn.ELU}


@dataclass
class ModelConfig:
    """The network."""

    hidden: list[int] = setting([256, 256], "Widths of the layers after the encoder.", low=1, high=16_384)
    widen: bool = setting(False, "Make those layers wider if the spaces are large. Setting `hidden` turns it off.")
    activation: str = setting("relu", "After each of those layers.", choices=tuple(ACTIVATIONS))
    layer_norm: bool = setting(False, "Normalise each of those layers. Twin critics have `algorithm.layer_norm`.")
    blocks: int = setting(
        0, "Residual blocks with batch norm in place of those layers, as wide as the last of them.", low=0, high=16
    )
    encoder: str | None = setting(None, "`module:Class` of your own encoder; `null` picks by the spaces.")
    encoder_kwargs: dict[str, Any] = setting({}, "Arguments for that class, after the observation space.")
    vectors: list[str] = setting([], "Observation parts to flatten and standardise, whatever their shape.")
    images: list[str] = setting([], "Parts for convolutions, divided by their upper bound.")
    grids: list[str] = setting([], "Parts for convolutions, standardised.")
    sets: list[Any] = setting(
        [], "Sets that the spaces leave in doubt. Each is `{rows: PART, action: PART or null, flags: PART}`."
    )
    relative_goals: bool | None = setting(
        None, "Show `desired_goal` as its difference from `achieved_goal`; `null` does if goals are relabelled."
    )
    board: list[int] = setting(
        [], "Channels of convolutions that keep every cell, for each part with two sides of 3 to 25.", low=1, high=1024
    )
    image_encoder: str = setting("nature", "For parts of 36 pixels a side or more.", choices=("nature", "impala"))
    impala_width: int = setting(2, "Multiplies the Impala ResNet's 16, 32 and 32 channels.", low=1, high=16)
    bottleneck: int | None = setting(
        None, "After convolutions, a linear layer this wide with layer norm and tanh.", low=3, high=4096
    )
    memory: str = setting("none", "A recurrent core after the layers.", choices=("none", "lstm", "gru"))
    memory_size: int = setting(128, "Width of that core.", low=1, high=4096)
    distribution: str = setting("normal", "How PPO draws Box actions.", choices=("normal", "tanh_normal", "beta"))
    agents: str = setting(
        "shared",
        "In a team: one network, one that is told each agent's index, or one for each agent.",
        choices=("shared", "indexed", "separate"),
    )
    input_version: int = setting(
        3, "The rules by which inputs and rewards are read and scaled. A stored run keeps its own.", low=1, high=3
    )

    # A stored run's settings may be of a subclass from `service.legacy`, which overrides what follows.
    replacements: ClassVar[Mapping[Any, Any]] = {}
    finds_padded_sets: ClassVar[bool] = True
    policy_statistics: ClassVar[tuple[str, ...]] = ()  # the names of further `Moments` that an `ActorCritic` holds

    def part(self, present: T) -> T:
        """The class or function `present`, or the older one that a stored run was trained with."""
        return self.replacements.get(present, present)

    def tracks_statistics(self, has_dataset: bool) -> bool:
        """Whether the statistics of observations follow the steps that an off-policy run plays."""
        return True

    def copies(self, spec: Spec) -> int:
        """How many networks a team has. Agents with unequal spaces always have one each."""
        return spec.agents if self.agents == "separate" or (spec.team and spec.team.own) else 1
