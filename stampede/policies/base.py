"""What every policy offers."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import Spec
from stampede.networks.actions import ActionDecoder
from stampede.networks.config import ModelConfig
from stampede.networks.normalizer import ObservationNormalizer
from stampede.tensors import Tensors

EXPLORATION = "exploration"


class Clock(nn.Module):
    """How far the run is. Schedules read it on the device, so a captured graph sees it move."""

    def __init__(self) -> None:
        super().__init__()
        self.env_steps = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.progress = nn.Buffer(torch.zeros(()))

    def set(self, env_steps: int, progress: float) -> None:
        self.env_steps.fill_(env_steps)
        self.progress.fill_(progress)

    def anneal(self, start: float, end: float | None) -> Tensor:
        """Goes linearly from `start` to `end` as the run's budget is spent. Without an `end`, it stays at `start`."""
        return start + (0 if end is None else end - start) * self.progress


class Decision(NamedTuple):
    stored: Tensors  # [B, ...], kept with the step: `action`, and what else the learner needs
    reported: Tensors  # [B], averaged into the run's metrics
    memory: Tensor | None
    exploration: Tensor | None = None  # [B, exploration_size], for the next step


class Policy(nn.Module, ABC):
    """A network that can sample actions to explore, and give its best ones.

    All that decides an action is in `state_dict()`: weights, normalisers and the clock. The methods are
    pure tensor functions of a batch of observations and of the recurrent state, with no host reads.
    """

    critic_prefixes: ClassVar[tuple[str, ...]] = ()  # begin the names in `state_dict()` that decide no action
    evaluation_rank: ClassVar[float] = 0  # the `rank` for evaluations that sample

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.clock = Clock()
        self.memory_size = 0
        self.exploration_size = 0  # numbers that `sample` carries from step to step, in `obs[EXPLORATION]`
        self.draw_size = 0  # numbers of noise that `draw` takes; 0 if the policy has no distribution of its own
        self.has_value = False  # whether it has a `state_value`

    @abstractmethod
    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        """Actions to learn from. `rank` [B] places each lane's environment among all of the run's, from 0 to 1."""

    @abstractmethod
    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The best known actions, and the next recurrent state."""

    @abstractmethod
    def command(self, action: Tensor) -> Tensor:
        """A batch of stored actions as commands, in the environment's units. See `stampede.envs.spaces.actions`."""

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The actions that standard normal `noise` [B, draw_size] gives, their log-probs, and the next recurrent state.

        The density of amounts is in the environment's units, and is from before any clipping or rounding.
        """
        raise NotImplementedError

    def state_value(self, obs: Tensors, memory: Tensor | None) -> Tensor:
        """The value of each observation, [B], in the scaled rewards that the policy has learnt from."""
        raise NotImplementedError

    def calibrate(self, rows: Tensors) -> None:
        """Is given each piece of a dataset before training, to take statistics from it."""

    def exploration(self, obs: Tensors) -> Tensor:
        """What `sample` has carried to this step: zeros where an episode begins."""
        carried = obs.get(EXPLORATION, self.clock.progress.new_zeros(1, self.exploration_size))
        return torch.where(obs["step"][:, None] == 0, 0, carried)

    @torch.no_grad()
    def shake_weights(self) -> None:
        """Adds noise as large as trained weights, for an audit. A layer near zero would hide the layers before it."""
        for parameter in self.parameters():
            scale = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.add_(torch.randn_like(parameter), alpha=scale)

    def blank_memory(self, count: int) -> Tensor | None:
        return self.clock.progress.new_zeros(count, self.memory_size) if self.memory_size else None


class ModelPolicy(Policy):
    """The base of the built-in policies, which follow the settings under `model` and give encoded actions."""

    def __init__(self, spec: Spec, model: ModelConfig, normalize: bool) -> None:
        super().__init__(spec)
        self.model, self.action_tree = model, model.part(ActionTree)(spec.actions)
        self.action_decoder = ActionDecoder(self.action_tree)
        # A log-density of encoded amounts is this much above the one in the environment's units.
        self.log_radius = sum(math.log(radius) for radius in self.action_tree.radius if radius > 0)
        self.observations = model.part(ObservationNormalizer)(spec, normalize, model)

    def command(self, action: Tensor) -> Tensor:
        return self.action_decoder(action)

    def calibrate(self, rows: Tensors) -> None:
        self.observations.calibrate(rows)

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        """For a policy that can copy logged actions: how far it is from giving each encoded `action`, [B]."""
        raise NotImplementedError
