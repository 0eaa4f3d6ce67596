"""Conservative Q-learning, CQL(H) (Kumar et al. 2020).

For Box actions it is soft actor-critic with a penalty on values outside the data. For Discrete actions it is
DQN with that penalty.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms import dqn
from stampede.algorithms.base import (
    UNUSED_OFFLINE,
    Algorithm,
    AlgorithmConfig,
    Tools,
    Update,
    check_single_agent_without_memory,
)
from stampede.algorithms.target import Target
from stampede.capture.streams import side_by_side
from stampede.envs.spec import Spec, policy_inputs
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.critics import BOTH, TwinCritics
from stampede.networks.rewards import reward_scaler
from stampede.optim import Adam, OptimizerConfig, step_together
from stampede.policies import squashed
from stampede.policies.base import Policy
from stampede.policies.q import EpsilonConfig, QPolicy
from stampede.policies.squashed import SquashedPolicy
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting, unused_if
from stampede.tensors import Tensors

_LARGEST_MULTIPLIER = 1e6
_FOR_DISCRETE = ("double", "dueling", "huber", "rescale_values")
_FOR_BOX = (
    *("draws", "temperature", "cloning_updates", "policy_lr"),
    *("target_entropy", "backup_entropy", "max_q_backup", "layer_norm"),
)


@dataclass
class Config(AlgorithmConfig):
    """CQL. Some settings are only for Discrete actions, and some only for Box actions."""

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    n_step: int = setting(1, "Rewards summed before bootstrapping.", low=1, high=1000)
    target_every: int = setting(1, "Updates between moves of the target network.", low=1)
    target_tau: float = setting(0.005, "How far it moves: 1 copies.", above=0, high=1)
    penalty: float = setting(5.0, "Weight of the conservative gap; 0 is plain SAC or DQN.", low=0)
    double: bool = setting(True, "Discrete: choose the next action with the online network.")
    dueling: bool = setting(True, "Discrete: separate value and advantage outputs.")
    huber: float | None = setting(1.0, "Discrete: errors beyond this count linearly; `null` squares all.", above=0)
    rescale_values: bool = setting(False, "Discrete: learn squashed values, for returns that differ widely in size.")
    epsilon: EpsilonConfig = field(default_factory=EpsilonConfig)
    draws: int = setting(10, "Box: actions from each of the gap's three sources.", low=1, high=1000)
    temperature: float = setting(1.0, "Box: of the gap's logsumexp.", above=0)
    gap_threshold: float | None = setting(None, "Box: a Lagrange multiplier holds the gap here; `null` has none.")
    cloning_updates: int = setting(0, "Box: first updates in which the policy copies the data's actions.", low=0)
    policy_lr: float = setting(1e-4, "Box: for the policy and its entropy weight; `optimizer.lr` is the rest.", above=0)
    target_entropy: float | None = setting(None, "Box: `null` is minus the number of action dimensions.")
    backup_entropy: bool = setting(False, "Box: count the entropy bonus in the critics' targets.")
    max_q_backup: bool = setting(False, "Box: the critics' targets take the best of `draws` next actions, not one.")
    layer_norm: bool = setting(False, "Box: normalise the critics' hidden layers, against diverging values.")
    normalize_observations: bool = setting(True, "Standardise vectors and grids by the dataset's statistics.")
    normalize_rewards: bool = setting(
        True, "Centre and scale rewards by their running statistics; `penalty` is in those units."
    )

    def policy(self, spec: Spec, model: ModelConfig) -> Policy:
        check_single_agent_without_memory("CQL", spec, model)
        spec = spec.with_critic("own")
        if self.max_q_backup and self.backup_entropy:
            raise BadInput("algorithm.max_q_backup takes the best action, so it does not go with backup_entropy.")
        if isinstance(spec.actions, spaces.Box):
            return SquashedPolicy(spec, model, self.normalize_observations)
        if spec.action_tree.amounts:
            raise BadInput(f"CQL needs discrete or Box actions, but the action space is {spec.actions}. Use iql.")
        if self.gap_threshold is not None:
            raise BadInput("algorithm.gap_threshold is for Box actions. With Discrete ones, set algorithm.penalty.")
        return self._as_dqn().policy(spec, model)

    def experience(self, model: ModelConfig) -> Slices:
        return Slices.n_step(self.n_step)

    def build(self, policy: Policy, tools: Tools) -> Algorithm:
        if isinstance(policy, QPolicy):
            return dqn.DQN(self._as_dqn(), policy, tools, self.penalty)
        assert isinstance(policy, SquashedPolicy)
        return CQL(self, policy, tools)

    def skip_early_exploration(self, given: Collection[str]) -> None:
        self.epsilon.skip_annealing(given)

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        if isinstance(spec.actions, spaces.Box):
            unused = {f"algorithm.{name}": "the actions are a Box" for name in (*_FOR_DISCRETE, "epsilon.")}
        else:
            unused = self.epsilon.unused_settings() | {
                f"algorithm.{name}": "the actions are Discrete" for name in _FOR_BOX
            }
            why = "with Discrete actions, model.encoder gets raw observations"
            unused |= unused_if(bool(model.encoder), why, "algorithm.normalize_observations")
        return unused | UNUSED_OFFLINE

    def _as_dqn(self) -> dqn.Config:
        shared = ("gamma", "n_step", "target_every", "target_tau", "normalize_rewards", "epsilon", *_FOR_DISCRETE)
        normalize = None if self.normalize_observations else False
        return dqn.Config(normalize_observations=normalize, **{name: getattr(self, name) for name in shared})


class CQL(nn.Module):
    """All four losses are computed from the same weights, and each reaches only its own parameters.

    Once the policy has acted, the passes through critics are independent. In a CUDA graph they run at once.
    """

    def __init__(self, config: Config, policy: SquashedPolicy, tools: Tools) -> None:
        super().__init__()
        self.config, self.policy, self.bf16 = config, policy, tools.bf16
        device, self.size = policy.clock.progress.device, policy.size
        self.critics = TwinCritics(policy.spec, policy.model, self.size, config.layer_norm).to(device)
        self.log_alpha = nn.Parameter(torch.zeros(1, device=device))  # alpha is the entropy's weight
        self.log_multiplier = nn.Parameter(torch.zeros(1, device=device))

        for_policy = tools.optimizer.at(config.policy_lr)
        groups: list[tuple[Iterable[nn.Parameter], OptimizerConfig]] = [
            (self.critics.parameters(), tools.optimizer),
            (policy.parameters(), for_policy),
            ([self.log_alpha], for_policy),
        ]
        if config.gap_threshold is not None:
            groups.append(([self.log_multiplier], tools.optimizer))
        optimizers = [Adam(parameters, settings, policy.clock, tools.speedups) for parameters, settings in groups]
        self.optimizer, self.other_optimizers = optimizers[0], nn.ModuleList(optimizers[1:])
        self.target = Target(self.critics, self.optimizer, config.target_every, config.target_tau, tools.speedups)
        self.rewards = reward_scaler(config.normalize_rewards, policy.spec, policy.model, config.gamma).to(device)
        self._step = step_together(optimizers, tools.speedups, self.target.move)

        compiled = tools.speedups.compile
        self._act, self._total = compiled(self.act), compiled(self.total)
        passes: list[Callable[[Tensors], Tensor]] = [compiled(self.policy_values), compiled(self.critic_target)]
        passes += [functools.partial(compiled(self.critic_values), twins=(twin,)) for twin in BOTH]
        self._passes = side_by_side(passes, device, tools.speedups)

    def update(self, batch: Tensors) -> Update:
        acted, scale = self._act(batch, self.draw_noise(len(batch["weight"])))
        loss, errors, metrics = self._total(acted, *self._passes(acted))
        finite, grad_norm, lr = self._step(loss)
        return Update(metrics | scale | {"grad_norm": grad_norm, "lr": lr}, finite, errors)

    def draw_noise(self, count: int) -> Tensors:
        """`now` and `after`, [B, 1 + N, d], give actions at s and s': one for the policy's loss or the target, and N
        for the gap. `uniform`, [B, N, d], has the gap's uniform actions.
        """
        draws, device = self.config.draws, self.log_alpha.device
        now, after = torch.randn(2, count, 1 + draws, self.size, device=device)
        return {"now": now, "after": after, "uniform": 2 * torch.rand(count, draws, self.size, device=device) - 1}

    def act(self, batch: Tensors, noise: Tensors) -> tuple[Tensors, Tensors]:
        """The scaled batch with what the critics need of the policy, and the rewards' scale as metrics."""
        batch, scale = self.rewards.normalize(batch)
        obs, data_action = policy_inputs(batch, 0), batch["action"][:, :1]
        mean, log_std = self.policy(obs, self.bf16)
        action, log_prob = squashed.draw(mean[:, None], log_std[:, None], noise["now"])  # [B, 1 + N, ...]
        with torch.no_grad():
            next_mean, next_log_std = self.policy(policy_inputs(batch, 1), self.bf16)
            next_action, next_log_prob = squashed.draw(next_mean[:, None], next_log_std[:, None], noise["after"])
        uniform_log_prob = torch.full_like(log_prob[:, 1:], -self.size * math.log(2))
        return batch | {
            "features": self.critics.features(self.policy.observations(obs), self.bf16),
            "own": action[:, :1],
            "entropy": -log_prob[:, 0],
            "data_log_prob": squashed.log_prob_of(data_action[:, 0], mean, log_std),
            "tried": next_action[:, 1:] if self.config.max_q_backup else next_action[:, :1],
            "next_entropy": -next_log_prob[:, 0],
            "scored": torch.cat([data_action, noise["uniform"], action[:, 1:].detach(), next_action[:, 1:]], 1),
            "log_density": torch.cat([uniform_log_prob, log_prob[:, 1:].detach(), next_log_prob[:, 1:]], 1),
        }, scale

    def policy_values(self, acted: Tensors) -> Tensor:
        """The lesser critic's value of the policy's action at s, [B]."""
        return self.critics(acted["features"], acted["own"], frozen=True, bf16=self.bf16).amin(0)[:, 0]

    def critic_values(self, acted: Tensors, twins: Sequence[int] = BOTH) -> Tensor:
        """The critics' values at s of the data's action and of all three sources of draws, [twin, B, 1 + 3N]."""
        return self.critics(acted["features"], acted["scored"], bf16=self.bf16, twins=twins)

    @torch.no_grad()
    def critic_target(self, acted: Tensors) -> Tensor:
        config, critics = self.config, cast(TwinCritics, self.target.network)
        features = critics.features(self.policy.observations(policy_inputs(acted, 1)), self.bf16)
        next_q = critics(features, acted["tried"], bf16=self.bf16).amax(-1)
        bonus = self.log_alpha.exp() * acted["next_entropy"] if config.backup_entropy else 0.0
        return losses.soft_target(acted, next_q, bonus, config.gamma, config.n_step)

    def total(self, acted: Tensors, q_own: Tensor, target: Tensor, *q: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        return losses.weighted_total(*self.losses(acted, q_own, torch.cat(q), target), acted["weight"])

    def losses(self, acted: Tensors, q_own: Tensor, q: Tensor, target: Tensor) -> tuple[Tensors, Tensors]:
        """Each loss for each sample, [B], by what it trains; and detached diagnostics."""
        config, alpha, entropy = self.config, self.log_alpha.detach().exp(), acted["entropy"]
        q_data, q_drawn = q[..., 0], q[..., 1:]  # [2, B], [2, B, 3N]
        gap = config.penalty * losses.conservative_gap(q_drawn - acted["log_density"], q_data, config.temperature)
        objective = torch.where(self.optimizer.steps < config.cloning_updates, acted["data_log_prob"], q_own)
        target_entropy = -self.size if config.target_entropy is None else config.target_entropy

        terms = {
            "critic": (q_data - target).square().sum(0),
            "conservative": gap.sum(0),
            "policy": -alpha * entropy - objective,
            "alpha": losses.alpha_loss(self.log_alpha, entropy, target_entropy),
        }
        diagnostics = {"q": q_data, "q_policy": q_own, "gap": gap, "entropy": entropy, "alpha": alpha}
        if config.gap_threshold is not None:
            multiplier = diagnostics["multiplier"] = self.log_multiplier.exp().clamp(max=_LARGEST_MULTIPLIER)
            terms["conservative"] = multiplier.detach() * (gap - config.gap_threshold).sum(0)
            terms["multiplier"] = -multiplier * (gap.detach().mean(0) - config.gap_threshold)
        diagnostics["td_error"] = (q_data - target).abs().mean(0)
        return terms, {name: value.detach() for name, value in diagnostics.items()}
