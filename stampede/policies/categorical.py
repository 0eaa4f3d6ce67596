"""A policy over Discrete actions that has no values of its own."""

from torch import Tensor

from stampede.envs.spec import Spec
from stampede.networks.config import ModelConfig
from stampede.networks.distributions import Categorical
from stampede.networks.sets import ActionHead
from stampede.networks.torso import Torso
from stampede.policies.base import Decision, ModelPolicy
from stampede.tensors import Tensors


class CategoricalPolicy(ModelPolicy):
    """Its layers have the same names as those of `ActorCritic`, so that PPO can start from it."""

    def __init__(self, spec: Spec, model: ModelConfig, normalize: bool) -> None:
        super().__init__(spec, model, normalize)
        self.distribution = Categorical(spec.choices)
        self.torso = Torso(spec, model)
        self.actor = ActionHead(spec, model, self.torso.width, self.distribution.width)
        self.draw_size = self.distribution.width

    def forward(self, obs: Tensors, bf16: bool = False) -> Tensor:
        return self.actor.outputs(self.torso(obs := self.observations(obs), None, bf16)[0], obs)

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        return Decision({"action": self.distribution.sample(self(obs), self.spec.allowed(obs))[..., 0]}, {}, None)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.distribution.best(self(obs), self.spec.allowed(obs))[..., 0], None

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        action = self.distribution.sample(outputs := self(obs), self.spec.allowed(obs), noise)
        return action, self.distribution.log_prob(outputs, self.spec.allowed(obs), action), None

    def cloning_loss(self, obs: Tensors, action: Tensor, bf16: bool = False) -> Tensor:
        """Minus the log-probability of each `action`. [B] -> [B]."""
        return -self.distribution.log_prob(self(obs, bf16), self.spec.allowed(obs), action[..., None])
