"""Soft actor-critic with a tuned entropy weight (Haarnoja et al. 2018), for Box actions.

With `model.blocks`, `atoms` and held noise, it is FlashSAC (2026). `SharedEncoderSAC` is the variant for pictures.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms.base import AlgorithmConfig, Tools, Update, check_single_agent_without_memory
from stampede.algorithms.target import Target
from stampede.algorithms.traces import LATER, cut_before
from stampede.algorithms.values import CategoricalValues, ScalarValues
from stampede.capture.streams import side_by_side
from stampede.envs.spec import Spec, is_observation, policy_inputs
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.critics import ResidualCritics, TwinCritics
from stampede.networks.prediction import SelfPrediction
from stampede.networks.rewards import ReturnScaler, reward_scaler
from stampede.networks.shifts import RandomShifts
from stampede.optim import Adam, step_together
from stampede.policies import squashed
from stampede.policies.base import Policy
from stampede.policies.noise import Noise
from stampede.policies.squashed import SquashedPolicy
from stampede.replay.sampler import Slices
from stampede.settings import Unused, setting, unused_if
from stampede.tensors import Tensors

_LONGEST_HORIZON = 1000  # steps


@dataclass
class Config(AlgorithmConfig):
    """Soft actor-critic."""

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    n_step: int = setting(1, "Rewards summed before bootstrapping.", low=1, high=1000)
    cut_traces: float | None = setting(
        None, "End that sum before an action this far from the policy's own, with bounds of ±1; `null` never.", low=0
    )
    target_tau: float = setting(0.005, "How far the target critics move with each update.", above=0, high=1)
    policy_every: int = setting(1, "Updates of the critics for each update of the policy.", low=1, high=100)
    initial_alpha: float = setting(0.1, "The entropy's weight at the start.", above=0)
    target_entropy: float | None = setting(None, "`null` is minus half the number of action dimensions.")
    entropy_fall: float = setting(0.0, "That target falls by this for each dimension as the budget is spent.", low=0)
    noise_steps: int = setting(
        1, "The longest correlation time of exploration noise, in steps; 1 is white noise.", low=1, high=10_000
    )
    hold_noise: bool = setting(False, "Repeat the noise for a random number of those steps instead.")
    noise_share: float = setting(1.0, "The share of the environments whose noise is correlated.", above=0, high=1)
    random_steps: int = setting(0, "Until the run has taken so many steps, those play their noise alone.", low=0)
    zero_margin: float = setting(
        0.0, "The share of the policy's range that gives exactly 0, where that is the lower bound.", low=0, high=0.5
    )
    atoms: int | None = setting(
        None, "Learn the probabilities of this many returns; `null` learns their mean.", low=3, high=1024
    )
    critic_width: int = setting(1, "The critics' layers are this many times as wide as `model.hidden`.", low=1, high=16)
    layer_norm: bool = setting(True, "Normalise the critics' hidden layers, against diverging values.")
    shift: int = setting(0, "In updates, pictures are moved at random by up to this many pixels.", low=0, high=32)
    share_encoder: bool = setting(False, "The policy uses the critics' encoder, and does not train it.")
    prediction: float = setting(0.0, "Weight of predicting the shared encoder's features at the next state.", low=0)
    normalize_observations: bool = setting(True, "Standardise vectors and grids by running statistics.")
    normalize_rewards: bool = setting(True, "Centre and scale rewards by their running statistics.")

    @property
    def used_atoms(self) -> int | None:
        """Atoms cover a fixed range of returns, which only scaled rewards keep to."""
        return self.atoms if self.normalize_rewards else None

    def policy(self, spec: Spec, model: ModelConfig) -> SquashedPolicy:
        if spec.choices:
            raise BadInput(f"SAC needs Box actions, but the action space is {spec.actions}. Use DQN or PPO.")
        check_single_agent_without_memory("SAC", spec, model)
        if model.blocks and not model.hidden:
            raise BadInput("model.blocks needs a width in model.hidden.")
        if self.prediction and not self.share_encoder:
            raise BadInput("algorithm.prediction needs algorithm.share_encoder.")
        if self.share_encoder and spec.state_parts:
            raise BadInput("algorithm.share_encoder does not go with env.critic_keys, which the policy cannot see.")
        noise = Noise(self.noise_steps, self.hold_noise, self.noise_share, self.random_steps)
        policy = SquashedPolicy(spec, model, self.normalize_observations, noise, self.zero_margin)
        with torch.no_grad():  # so that the policy explores evenly at first, however large the observations are
            policy.head.weight.mul_(0.01)
            policy.head.bias.zero_()
        return policy

    def experience(self, model: ModelConfig) -> Slices:
        horizon = min(_LONGEST_HORIZON, round(3 / max(1 - self.gamma, 1e-9)))  # these steps hold 95% of a return
        return Slices.n_step(self.n_step, self.cut_traces is None, lookahead=horizon if self.used_atoms else 0)

    def build(self, policy: Policy, tools: Tools) -> "SAC":
        assert isinstance(policy, SquashedPolicy)
        return (SharedEncoderSAC if self.share_encoder else SAC)(self, policy, tools)

    def skip_early_exploration(self, given: Collection[str]) -> None:
        if "algorithm.random_steps" not in given:
            self.random_steps = 0

    def suit_hindsight(self, model: ModelConfig, given: Collection[str]) -> None:
        if "algorithm.atoms" not in given and not model.blocks:
            self.atoms = None  # a step toward a goal changes a value by far less than the gap between two atoms

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        of_dense_layers = "algorithm.layer_norm", "model.layer_norm", "model.activation"
        return (
            {"model.distribution": "it is PPO's"}
            | unused_if(model.blocks > 0, "model.blocks is set", *of_dense_layers)
            | unused_if(self.n_step == 1, "algorithm.n_step is 1", "algorithm.cut_traces")
            | unused_if(self.noise_steps == 1, "algorithm.noise_steps is 1", "algorithm.hold_noise")
            | unused_if(not self.normalize_rewards, "algorithm.normalize_rewards is false", "algorithm.atoms")
        )


class SAC(nn.Module):
    """All three losses are computed from the same weights, and each reaches only its own parameters.

    Once the policy has acted, the three passes through critics are independent. In a CUDA graph they run at once.
    """

    def __init__(self, config: Config, policy: SquashedPolicy, tools: Tools) -> None:
        super().__init__()
        self.config, self.policy, self.bf16, self._speedups = config, policy, tools.bf16, tools.speedups
        spec, model, device, self.size = policy.spec, policy.model, policy.clock.progress.device, policy.size
        self.values = CategoricalValues(config.used_atoms) if config.used_atoms else ScalarValues()
        self.critics = self.make_critics()
        self.log_alpha = nn.Parameter(torch.full((1,), math.log(config.initial_alpha)))
        self.rewards = (
            ReturnScaler(config.gamma)
            if config.used_atoms
            else reward_scaler(config.normalize_rewards, spec, model, config.gamma)
        )
        self.policy_every = config.policy_every
        self.q_policy = nn.Buffer(torch.zeros(()), persistent=False)  # the latest mean, for the metrics of all updates
        self.to(device)

        of_critics = set(self.critics.parameters())
        of_policy = [parameter for parameter in policy.parameters() if parameter not in of_critics]
        self.optimizer = Adam(self.critics.parameters(), tools.optimizer, policy.clock, tools.speedups)
        self.policy_optimizer = Adam(of_policy, tools.optimizer, policy.clock, tools.speedups)
        self.alpha_optimizer = Adam([self.log_alpha], tools.optimizer, policy.clock, tools.speedups)
        self.target = Target(self.critics, self.optimizer, 1, config.target_tau, tools.speedups)
        self._step_in_every_update(self.optimizer)

        compiled = tools.speedups.compile
        self._shift = RandomShifts(spec, model, config.shift, tools.speedups)
        self._cut_traces, self._act, self._total = compiled(self.cut_traces), compiled(self.act), compiled(self.total)
        passes = [compiled(each) for each in (self.policy_values, self.critic_outputs, self.critic_target)]
        self._passes = side_by_side(passes, device, tools.speedups)
        self._critic_passes = side_by_side(passes[1:], device, tools.speedups)

    def make_critics(self) -> TwinCritics | ResidualCritics:
        config, spec, model = self.config, self.policy.spec, self.policy.model
        wider = dataclasses.replace(model, hidden=[config.critic_width * each for each in model.hidden])
        if model.blocks:
            return ResidualCritics(spec, wider, self.size, self.values.size)
        return TwinCritics(spec, wider, self.size, config.layer_norm, self.values.size)

    def update(self, batch: Tensors) -> Update:
        acted, scale = self._acted(batch)
        loss, errors, metrics = self._total(acted, *self._passes(acted))
        finite, grad_norm, lr = self._step(loss)
        if self.policy_every > 1:
            torch.where(finite, metrics["q_policy"], self.q_policy, out=self.q_policy)
        return Update(metrics | scale | {"grad_norm": grad_norm, "lr": lr}, finite, errors)

    def update_critics(self, batch: Tensors) -> Update:
        acted, scale = self._acted(batch)
        loss, errors, metrics = self._total(acted, self.q_policy, *self._critic_passes(acted))
        finite, grad_norm, lr = self._step_critics(loss)
        return Update(metrics | scale | {"grad_norm": grad_norm, "lr": lr}, finite, errors)

    @torch.no_grad()
    def cut_traces(self, batch: Tensors, tolerance: float) -> Tensors:
        """Ends each slice before a later action that is far from the policy's own.

        The distance grows with the number of dimensions, and so does the harm that an older policy's actions do.
        """
        own, _ = self.policy.mode(policy_inputs(batch, LATER), None)
        return cut_before(batch, (batch["action"][:, 1:] - own).square().sum(-1) > tolerance**2)

    def act(self, batch: Tensors, noise: Tensor) -> tuple[Tensors, Tensors]:
        """The scaled batch with what the critics need of the policy, and the rewards' scale as metrics.

        `noise` [B, 2, d] gives the actions at s and at s'. `pairs` holds the stored action at s and the new one at s'.
        """
        batch, scale = self.rewards.normalize(batch)
        batch, mean, log_std = self.observe(batch)
        action, log_prob = squashed.draw(mean, log_std, noise)
        action = self.policy.stretched(action)
        pairs = torch.cat([batch["action"][:, :1], action[:, 1:].detach()], 1)
        return batch | {"pairs": pairs, "own": action[:, 0], "log_prob": log_prob}, scale

    def observe(self, batch: Tensors) -> tuple[Tensors, Tensor, Tensor]:
        """The standardised batch with the critics' `features`, and the policy's mean and log deviation at s and s'."""
        mean, log_std = self.policy(batch, self.bf16)
        batch = self.policy.observations(batch)
        features = self.critics.features(policy_inputs(batch, self._with_other_pair(0)), self.bf16)
        return batch | {"features": features}, mean, log_std

    def policy_values(self, acted: Tensors) -> Tensor:
        """The lesser critic's value of the policy's action at s, [B]."""
        outputs = self.critics.outputs(acted["features"][:, 0], acted["own"], frozen=True, bf16=self.bf16)
        return self.values.mean(outputs).amin(0)

    def critic_outputs(self, acted: Tensors) -> Tensor:
        """Both critics' outputs for the stored action at s, [2, B, size]."""
        time = self._with_other_pair(0)
        return self.critics.outputs(acted["features"][:, time], acted["pairs"][:, time], bf16=self.bf16)[:, :, 0]

    @torch.no_grad()
    def critic_target(self, acted: Tensors) -> Tensor:
        """n rewards, and then the value at s' with its entropy bonus, [B, size]."""
        config, critics, time = self.config, cast(TwinCritics, self.target.network), self._with_other_pair(1)
        outputs = critics.outputs(self.target_features(acted, time), acted["pairs"][:, time], bf16=self.bf16)[:, :, -1]
        reward, terminated, mask = (acted[key] for key in ("reward", "terminated", "mask"))
        returns, discount, _ = losses.n_step_returns(reward, terminated, mask, config.gamma, config.n_step)
        bonus = -self.log_alpha.exp() * acted["log_prob"][:, 1]
        return self.values.target(outputs, returns[:, 0] + discount[:, 0] * bonus, discount[:, 0])

    def target_features(self, acted: Tensors, time: slice) -> Tensor:
        return cast(TwinCritics, self.target.network).features(policy_inputs(acted, time), self.bf16)

    def total(self, acted: Tensors, *passes: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        return losses.weighted_total(*self.losses(acted, *passes), acted["weight"])

    def losses(self, acted: Tensors, q_policy: Tensor, outputs: Tensor, target: Tensor) -> tuple[Tensors, Tensors]:
        """Each loss for each sample, [B], by what it trains; and diagnostics."""
        config, alpha, entropy = self.config, self.log_alpha.detach().exp(), -acted["log_prob"][:, 0]
        critic_loss, error = self.values.loss(outputs, target)
        first = -self.size / 2 if config.target_entropy is None else config.target_entropy
        target_entropy = self.policy.clock.anneal(first, first - config.entropy_fall * self.size)
        # Until one reward differs from the others, the critics know nothing, and the policy stays as wide as it can.
        informed = self.rewards.scale > 0 if isinstance(self.rewards, ReturnScaler) else True
        terms = {
            "critic": critic_loss.sum(0),
            "policy": -alpha * entropy - informed * q_policy,
            "alpha": informed * losses.alpha_loss(self.log_alpha, entropy, target_entropy),
        }
        diagnostics = {"q": self.values.mean(outputs), "q_policy": q_policy, "entropy": entropy, "alpha": alpha}
        return terms, diagnostics | {"td_error": error.abs().mean(0)}

    def _acted(self, batch: Tensors) -> tuple[Tensors, Tensors]:
        if self.config.cut_traces is not None and self.config.n_step > 1:
            batch = self._cut_traces(batch, self.config.cut_traces)
        noise = torch.randn(len(batch["weight"]), 2, self.size, device=self.log_alpha.device)
        return self._act(self._prepared(batch), noise)

    def _prepared(self, batch: Tensors) -> Tensors:
        return self._shift(batch)

    def _step_in_every_update(self, *optimizers: Adam) -> None:
        """The policy's and alpha's optimizers step only in `update`, and these in `update_critics` too."""
        delayed = self.policy_optimizer, self.alpha_optimizer
        self._step = step_together(optimizers + delayed, self._speedups, self.target.move)
        self._step_critics = step_together(optimizers, self._speedups, self.target.move)

    def _with_other_pair(self, time: int) -> slice:
        """Critics with batch norm get s and s' in one batch, so that both are scaled alike (Bhatt et al. 2024)."""
        return slice(0, 2) if self.policy.model.blocks else slice(time, time + 1)


class SharedEncoderSAC(SAC):
    """One encoder serves the policy, the critics and their targets. The critics and any `prediction` train it."""

    def __init__(self, config: Config, policy: SquashedPolicy, tools: Tools) -> None:
        super().__init__(config, policy, tools)
        self._encode = tools.speedups.compile(self.encode)
        if config.prediction:
            self.prediction = SelfPrediction(self.critics.torso.width, config.n_step * self.size)
            parameters = self.prediction.to(self.log_alpha.device).parameters()
            self.prediction_optimizer = Adam(parameters, tools.optimizer, policy.clock, tools.speedups)
            self._step_in_every_update(self.optimizer, self.prediction_optimizer)

    def make_critics(self) -> TwinCritics | ResidualCritics:
        critics = super().make_critics()
        critics.torso.encoder = self.policy.torso.encoder
        return critics

    def encode(self, batch: Tensors) -> Tensors:
        """The batch with the encoder's `features` [B, 2, F] in place of observations.

        Those at s' need a gradient too. Batch norm joins them with those at s, which would otherwise drift without end.
        """
        features = self.critics.features(self.policy.observations(batch), self.bf16)
        return {key: value for key, value in batch.items() if not is_observation(key)} | {"features": features}

    def observe(self, batch: Tensors) -> tuple[Tensors, Tensor, Tensor]:
        return batch, *self.policy.after_encoder(batch["features"].detach(), self.bf16)

    def target_features(self, acted: Tensors, time: slice) -> Tensor:
        return acted["features"][:, time]

    def losses(self, acted: Tensors, q_policy: Tensor, outputs: Tensor, target: Tensor) -> tuple[Tensors, Tensors]:
        terms, diagnostics = super().losses(acted, q_policy, outputs, target)
        if weight := self.config.prediction:
            terms["prediction"] = weight * self.prediction(acted["features"], acted["action"], acted["mask"])
        return terms, diagnostics

    def _prepared(self, batch: Tensors) -> Tensors:
        return self._encode(super()._prepared(batch))
