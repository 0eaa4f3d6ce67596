"""Double, dueling, n-step DQN on prioritized replay.

With `model.memory` it is R2D2 (Kapturowski et al. 2019), with `quantiles` IQN (Dabney et al. 2018), and with
`munchausen` its targets are those of Vieillard et al. 2020, with the bonus from the online network.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms.base import Algorithm, AlgorithmConfig, Tools, Update
from stampede.algorithms.target import Target
from stampede.algorithms.traces import LATER, cut_before
from stampede.envs.spec import Spec, policy_inputs
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.rewards import reward_scaler
from stampede.optim import Adam
from stampede.policies.base import Policy
from stampede.policies.q import EpsilonConfig, QPolicy
from stampede.replay.priorities import slice_error
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting, unused_if
from stampede.tensors import Tensors, masked_mean


@dataclass
class Config(AlgorithmConfig):
    """DQN, and R2D2 when the model has memory."""

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    n_step: int = setting(3, "Rewards summed before bootstrapping.", low=1, high=1000)
    cut_traces: float | None = setting(
        None, "End that sum before an action whose value is this far below the best one's; `null` never.", low=0
    )
    double: bool = setting(True, "Choose the next action with the online network.")
    dueling: bool = setting(True, "Separate value and advantage outputs.")
    huber: float | None = setting(1.0, "Errors beyond this count linearly; `null` squares all.", above=0)
    normalize_observations: bool | None = setting(
        None, "Standardise vectors and grids by running statistics; `null` does unless you have an encoder."
    )
    normalize_rewards: bool = setting(True, "Centre and scale rewards by their running statistics.")
    rescale_values: bool = setting(False, "Learn squashed values, for returns that differ widely in size.")
    quantiles: int | None = setting(None, "Learn the return's distribution from this many quantiles.", low=2, high=256)
    munchausen: float | None = setting(
        None, "Learn soft values, and add this share of an action's log-probability to its reward.", low=0, high=1
    )
    temperature: float = setting(0.03, "With `munchausen`: of the softmax over action values.", above=0)
    target_every: int = setting(500, "Updates between moves of the target network.", low=1)
    target_tau: float = setting(1.0, "How far it moves: 1 copies; try 0.005 with every update.", above=0, high=1)
    sequence: int = setting(16, "With memory: steps learnt from in each slice.", low=1, high=1000)
    burn_in: int = setting(4, "With memory: steps before those that only refresh the state.", low=0, high=1000)
    priority_eta: float = setting(0.9, "With memory: share of the largest error in a priority.", low=0, high=1)
    epsilon: EpsilonConfig = field(default_factory=EpsilonConfig)

    def policy(self, spec: Spec, model: ModelConfig) -> Policy:
        if (self.quantiles or self.munchausen is not None) and (model.memory != "none" or self.rescale_values):
            raise BadInput(
                "algorithm.quantiles and algorithm.munchausen do not go with model.memory or rescale_values."
            )
        if self.quantiles and (not model.hidden or model.copies(spec) > 1):
            raise BadInput("algorithm.quantiles needs a layer in model.hidden, and one network for all agents.")
        normalize = model.part(standardises)(self, model)
        return QPolicy(spec.with_critic("own"), model, self.dueling, self.epsilon, normalize, self.quantiles)

    def experience(self, model: ModelConfig) -> Slices:
        if model.memory == "none":
            return Slices.n_step(self.n_step, ends_only=self.cut_traces is None)
        ahead = self.sequence + self.n_step - 1
        return Slices(self.burn_in + ahead, left=self.burn_in, right=ahead - 1)

    def build(self, policy: Policy, tools: Tools) -> Algorithm:
        assert isinstance(policy, QPolicy)
        return DQN(self, policy, tools)

    def skip_early_exploration(self, given: Collection[str]) -> None:
        self.epsilon.skip_annealing(given)

    def suit_hindsight(self, model: ModelConfig, given: Collection[str]) -> None:
        if "algorithm.n_step" not in given:
            self.n_step = 1  # a slice's later actions were not meant for its new goal

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        of_memory = ("algorithm.sequence", "algorithm.burn_in", "algorithm.priority_eta")
        return (
            self.epsilon.unused_settings()
            | unused_if(model.memory == "none", "model.memory is none", *of_memory)
            | unused_if(self.n_step == 1, "algorithm.n_step is 1", "algorithm.cut_traces")
            | unused_if(model.memory != "none", "model.memory is set", "algorithm.cut_traces")
            | unused_if(self.munchausen is None, "algorithm.munchausen is null", "algorithm.temperature")
            | unused_if(self.munchausen is not None, "Munchausen targets choose no action", "algorithm.double")
            | {"model.distribution": "it is PPO's", "env.critic_keys": "DQN acts on its critic"}
        )


def standardises(config: Config, model: ModelConfig) -> bool:
    """Whether observations are standardised. By default, a user's own encoder gets them raw."""
    return not model.encoder if config.normalize_observations is None else config.normalize_observations


class DQN(nn.Module):
    """DQN's update. With a `penalty` for the conservative gap, it is CQL's update for Discrete actions."""

    def __init__(self, config: Config, policy: QPolicy, tools: Tools, penalty: float | None = None) -> None:
        super().__init__()
        self.penalty = penalty
        self.config, self.policy, self.bf16 = config, policy, tools.bf16
        self.optimizer = Adam(policy.parameters(), tools.optimizer, policy.clock, tools.speedups)
        self.target = Target(policy.network, self.optimizer, config.target_every, config.target_tau, tools.speedups)
        device = policy.clock.progress.device
        self.rewards = reward_scaler(config.normalize_rewards, policy.spec, policy.model, config.gamma).to(device)
        self._normalize, self._loss = tools.speedups.compile(self.normalize), tools.speedups.compile(self.loss)

    def update(self, batch: Tensors) -> Update:
        batch, scale = self._normalize(batch)
        loss, errors, metrics = self._loss(batch | self.draw_fractions(batch["weight"]))
        finite, grad_norm, lr = self.optimizer.step(loss)
        self.target.follow(finite)
        return Update(metrics | scale | {"grad_norm": grad_norm, "lr": lr}, finite, errors)

    def normalize(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        """The batch as `loss` takes it, and the rewards' scale."""
        config, batch = self.config, self.policy.observations(batch)
        if config.cut_traces is not None and config.n_step > 1 and not self.policy.memory_size:
            batch = self.cut_traces(batch, config.cut_traces)
        return self.rewards.normalize(batch)

    @torch.no_grad()
    def cut_traces(self, batch: Tensors, tolerance: float) -> Tensors:
        """Ends each slice before a later action that is clearly not the best."""
        later = policy_inputs(batch, LATER)
        values = self.policy.by_choice(self.target.network(later, None, self.bf16)[0], later)
        return cut_before(batch, (values.amax(-1) - losses.pick(values, _choices(batch)[:, 1:])).mean(-1) > tolerance)

    def draw_fractions(self, weight: Tensor) -> Tensors:
        """The fractions of the quantiles that are learnt, and of those that are their targets, [B, 2, N]."""
        count = self.config.quantiles
        return {"fractions": torch.rand(len(weight), 2, count, device=weight.device)} if count else {}

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        """The loss, each slice's error, and metrics. K steps of each slice are learnt from: 1 without memory.

        An action has C choices, and its value is the mean of theirs.
        """
        config, recurrent = self.config, self.policy.memory_size > 0
        start = config.burn_in if recurrent else 0
        reward, terminated, mask = (batch[key][:, start:] for key in ("reward", "terminated", "mask"))
        returns, discount, steps = losses.n_step_returns(reward, terminated, mask, config.gamma, config.n_step)
        count = steps.shape[1]
        action, mask = _choices(batch)[:, start : start + count], mask[:, :count]  # [B, K, C], [B, K]
        values, value_after = self._unroll(batch, steps) if recurrent else self._values_and_bootstrap(batch)
        if config.munchausen:
            returns = returns + config.munchausen * self._munchausen_bonus(batch, values, action)
        if config.rescale_values:
            target = losses.squash(returns + discount * losses.unsquash(value_after))
        else:
            target = returns + discount * value_after
        if config.quantiles:
            quantiles = losses.pick(self.policy.by_choice(values), action.expand(-1, config.quantiles, -1)).mean(-1)
            each = losses.quantile_loss(quantiles, target, batch["fractions"][:, 0], config.huber)
            loss = (batch["weight"] * each).mean()
            q, target = quantiles.mean(1, keepdim=True), target.mean(1, keepdim=True)
        else:
            q = losses.pick(self.policy.by_choice(values), action).mean(-1)
            loss = losses.td_loss(q - target, mask, batch["weight"], config.huber)

        errors = slice_error((q - target).detach(), mask, config.priority_eta)
        metrics = {"q": masked_mean(q, mask), "td_error": errors.mean()}
        if self.penalty is not None:
            legal = self.policy.by_choice(values, policy_inputs(batch, slice(0, 1)))
            gap = self.penalty * losses.conservative_gap(legal, q[..., None])[:, 0].mean(-1)
            loss = loss + (batch["weight"] * gap).mean()
            metrics["gap"] = gap.mean()
        return loss, errors, {name: value.detach() for name, value in ({"loss": loss} | metrics).items()}

    def _values_and_bootstrap(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        """Action values at the slice's first observation, [B, N, A], and the value of its last, [B, N].

        N is the number of quantiles, or 1.
        """
        config, online, last = self.config, self.policy.network, policy_inputs(batch, slice(1, 2))
        with torch.no_grad():
            evaluator = self._values(self.target.network, batch, end=1)
            if config.munchausen is not None:
                value_after = losses.soft_value(self.policy.by_choice(evaluator, last), config.temperature).mean(-1)
            else:
                selector = online(last, None, self.bf16)[0] if config.double else evaluator.mean(1, keepdim=True)
                value_after = self._double_q(selector.expand_as(evaluator), evaluator, last)
        return self._values(online, batch, end=0), value_after

    def _double_q(self, selector: Tensor, evaluator: Tensor, obs: Tensors) -> Tensor:
        return losses.double_q(self.policy.by_choice(selector, obs), self.policy.by_choice(evaluator)).mean(-1)

    def _values(self, network: Any, batch: Tensors, end: int) -> Tensor:
        obs = policy_inputs(batch, slice(end, end + 1))
        if not self.config.quantiles:
            return network(obs, None, self.bf16)[0]
        return network.quantiles(obs, batch["fractions"][:, end : end + 1], self.bf16)[:, 0]

    @torch.no_grad()
    def _munchausen_bonus(self, batch: Tensors, values: Tensor, action: Tensor) -> Tensor:
        """From the online network's `values` [B, N, A], which saves a pass through the target (Clark et al. 2024)."""
        values = self.policy.by_choice(values.mean(1, keepdim=True), policy_inputs(batch, slice(0, 1)))
        return losses.munchausen_bonus(values, action, self.config.temperature).mean(-1)

    def _unroll(self, batch: Tensors, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Action values at the K steps after burn-in, [B, K, A], and the values `steps` later, [B, K]."""
        online, target, burn_in = self.policy.network, self.target.network, self.config.burn_in
        memory, obs = batch["memory"], policy_inputs(batch, slice(burn_in, None))
        with torch.no_grad():
            # Left padding repeats the episode's first row, at which memory resets, so it needs no mask.
            evaluator = target(policy_inputs(batch, slice(0, None)), memory, self.bf16)[0][:, burn_in:]
            if burn_in:
                _, memory = online(policy_inputs(batch, slice(0, burn_in)), memory, self.bf16)
        q, _ = online(obs, memory, self.bf16)
        selector = q.detach() if self.config.double else evaluator
        values = self._double_q(selector, evaluator, obs)
        count = steps.shape[1]
        return q[:, :count], values.gather(1, torch.arange(count, device=steps.device) + steps)


def _choices(batch: Tensors) -> Tensor:
    """The actions as [B, L, C], also where there is only one choice."""
    return batch["action"].reshape(*batch["reward"].shape, -1)
