"""Proximal policy optimisation (Schulman et al. 2017).

With `max_lag` 0 this is the textbook algorithm. Above 0, some steps come from older weights, and are
corrected twice: advantages by V-trace, and the loss by the decoupled objective of Hilton et al. 2022, which
clips against the weights that the iteration began with and weighs each step by its importance ratio.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stampede import losses
from stampede.algorithms import advantages
from stampede.algorithms.base import AlgorithmConfig, Tools, Update
from stampede.capture.streams import side_by_side
from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.rewards import rollout_scaler
from stampede.networks.rewards.steps import Steps
from stampede.optim import Adam
from stampede.policies.actor_critic import ActorCritic
from stampede.policies.base import Policy
from stampede.replay.rollout import RolloutBuffer, Rollouts
from stampede.settings import Unused, setting, unused_if
from stampede.tensors import Tensors, masked_mean

# The adaptive learning rate of Rudin et al. 2022, whose iterations have 20 updates:
_RATE_STEP, _RATE_STEPS = 1.5, 20
_RATES = 1e-5, 1e-2


@dataclass
class Config(AlgorithmConfig):
    """PPO. An iteration learns from `actors.chunk` steps of each environment and agent."""

    gamma: float = setting(0.99, "Discount.", low=0, high=1)
    gae_lambda: float = setting(0.95, "How far advantages look ahead.", low=0, high=1)
    epochs: int = setting(10, "Passes over each iteration's steps.", low=1, high=1000)
    clip: float = setting(0.2, "The clip range of the probability ratio.", above=0)
    clip_end: float | None = setting(None, "The same when the budget is spent; `null` keeps `clip`.", low=0)
    entropy: float = setting(0.0, "Weight of the entropy bonus.", low=0)
    entropy_end: float | None = setting(None, "The same when the budget is spent; `null` keeps `entropy`.", low=0)
    value_weight: float = setting(0.5, "Weight of the value loss.", low=0)
    value_clip: float | None = setting(None, "The clip range of the values; `null` does not clip.", above=0)
    max_kl: float | None = setting(None, "A minibatch that has diverged more ends the iteration.", above=0)
    desired_kl: float | None = setting(
        None, "Adapt the learning rate so that minibatches diverge by about this much; try 0.01.", above=0
    )
    max_lag: int | None = setting(
        None,
        "Iterations by which weights may trail; 0 is textbook PPO. `null` is 1 with `actors.processes`.",
        low=0,
        high=16,
    )
    normalize_observations: bool = setting(True, "Standardise vectors and grids by running statistics.")
    normalize_rewards: bool = setting(True, "Centre rewards, and divide them by the spread of discounted returns.")
    shared_torso: bool = setting(False, "Actor and critic share encoder, layers and memory.")
    critic: str = setting(
        "own",
        "In a team, what the critic sees beside an agent's own observation: nothing, `state()`, or all observations.",
        choices=("own", "state", "observations"),
    )
    initial_std: float = setting(1.0, "Of `normal` and `tanh_normal`, where the bounds are -1 and 1.", above=0)
    noise_steps: int = setting(
        1, "The longest correlation time of early exploration noise, in steps; 1 is white noise.", low=1, high=10_000
    )
    sequence: int = setting(16, "With memory: steps that gradients flow through. Divides `actors.chunk`.", low=1)

    policy_class: ClassVar[type[ActorCritic]] = ActorCritic

    def policy(self, spec: Spec, model: ModelConfig) -> ActorCritic:
        spec = spec.with_critic(self.critic) if spec.team else spec
        if spec.state_parts and self.shared_torso:
            cause = f"algorithm.critic={self.critic}" if spec.team else f"A critic that sees {spec.state_parts[0].key}"
            raise BadInput(f"{cause} needs a torso of its own. Set algorithm.shared_torso=false.")
        normalize = self.normalize_observations
        return self.policy_class(spec, model, self.shared_torso, normalize, self.initial_std, self.noise_steps)

    def experience(self, model: ModelConfig) -> Rollouts:
        return Rollouts(self.epochs, self.max_lag, 1 if model.memory == "none" else self.sequence)

    def build(self, policy: Policy, tools: Tools) -> "PPO":
        assert isinstance(policy, ActorCritic)
        return policy.model.part(PPO)(self, policy, tools)

    def skip_early_exploration(self, given: Collection[str]) -> None:
        if "algorithm.noise_steps" not in given:
            self.noise_steps = 1

    def unused_settings(self, spec: Spec, model: ModelConfig) -> Unused:
        discrete = not spec.action_tree.amounts
        beta = model.distribution == "beta" and not discrete
        return (
            unused_if(beta, "model.distribution is beta", "algorithm.initial_std", "algorithm.noise_steps")
            | unused_if(discrete, "the actions have no Box", "algorithm.initial_std", "model.distribution")
            | unused_if(model.memory == "none", "model.memory is none", "algorithm.sequence")
            | unused_if(not spec.team, "the environment is not a team", "algorithm.critic")
        )


class PPO(nn.Module):
    columns = advantages.COLUMNS

    def __init__(self, config: Config, policy: ActorCritic, tools: Tools) -> None:
        super().__init__()
        # Dropout or batch statistics would make the learner's log-probs differ from the actors'.
        self.config, self.policy, self.bf16 = config, policy.eval(), tools.bf16
        self.optimizer = Adam(policy.parameters(), tools.optimizer, policy.clock, tools.speedups)
        device = policy.clock.progress.device
        if config.normalize_rewards:
            self.add_reward_statistics(tools.lanes, device)
        self.diverged = nn.Buffer(torch.zeros((), dtype=torch.bool, device=device))
        # Until a reward is found no step is taken. The entropy bonus alone would widen the policy without bound.
        self.unrewarded = nn.Buffer(torch.zeros_like(self.diverged), persistent=False)
        # Multiplies the scheduled learning rate, so that a new `optimizer.lr` still takes effect on a resume.
        self.rate_factor = nn.Buffer(torch.ones((), device=device), persistent=config.desired_kl is not None)
        # The KL starts at 0 in each iteration, which raises the rate. So with many updates, each change is smaller.
        self._rate_step = _RATE_STEP ** min(1, _RATE_STEPS / (config.epochs * tools.minibatches))
        self._speedups = tools.speedups
        self._adapt_rate = tools.speedups.compile(self.adapt_rate)
        branches = policy.separate and tools.speedups.recorder
        self._loss = self._loss_in_branches(device) if branches else tools.speedups.compile(self.loss)

    @torch.no_grad()
    def prepare(self, rollout: RolloutBuffer) -> tuple[Tensors, Tensors]:
        config, fast = self.config, self._compiler_for(rollout)
        assessed, scaled, of_rewards = fast(advantages.assess)(self.policy, rollout), Tensors(), Tensors()
        if config.normalize_rewards:
            # Each agent of a team may have only several hundred rewards, and Triton 3.6 fails to rank so few.
            scale = self.scaled_rewards if self.policy.spec.team else fast(self.scaled_rewards)
            scaled, of_rewards = scale(rollout.rows, rollout.timed_out)
        columns, notes = fast(advantages.columns_and_notes)(rollout, assessed, scaled, config.gamma, config.gae_lambda)
        self.diverged.zero_()
        self.unrewarded.copy_(~columns["value_target"].any())
        return columns, notes | of_rewards

    def update(self, batch: Tensors) -> Update:
        loss, metrics = self._loss(batch)
        if self.config.max_kl is not None:
            self.diverged.logical_or_(metrics["kl"] > self.config.max_kl)
            metrics |= {"stopped_by_kl": self.diverged.float()}
        rate = None if self.config.desired_kl is None else self._adapt_rate(metrics["kl"])
        finite, grad_norm, lr = self.optimizer.step(loss, ~(self.diverged | self.unrewarded), rate)
        return Update(metrics | {"grad_norm": grad_norm, "lr": lr}, finite)

    def adapt_rate(self, kl: Tensor) -> Tensor:
        """The learning rate. It falls above twice the desired KL and rises below half, but never past a schedule."""
        desired, configured, step = self.config.desired_kl or 0, self.optimizer.config, self._rate_step
        most = max(1, _RATES[1] / configured.lr) if configured.lr_end is None else 1
        change = torch.where(kl > 2 * desired, 1 / step, torch.where(kl < desired / 2, step, 1))
        change = torch.where(self.diverged | self.unrewarded, 1, change)
        self.rate_factor.mul_(change).clamp_(min(1, _RATES[0] / configured.lr), most)
        return self.policy.clock.anneal(configured.lr, configured.lr_end) * self.rate_factor

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        outputs, value, _ = self.policy(batch, batch.get("memory"), self.bf16)
        return _summed(self._actor_loss(batch, outputs), self._critic_loss(batch, value))

    def conclude(self, rollout: RolloutBuffer) -> None:
        """Statistics move only now, so that the whole iteration saw observations as the actors did."""
        self._compiler_for(rollout)(self.policy.observations.add)(rollout.frames_played(), ~rollout.rows["final"])

    def review(self, notes: dict[str, float]) -> dict[str, float]:
        return advantages.review(notes)

    def add_reward_statistics(self, lanes: int, device: torch.device) -> None:
        self.rewards = rollout_scaler(self.policy.spec, self.config.gamma, lanes).to(device)
        self.rows_seen = nn.Buffer(torch.zeros((), dtype=torch.int64, device=device))  # gives each row an id

    def scaled_rewards(self, rows: Tensors, timed_out: Tensor) -> tuple[Tensors, Tensors]:
        """Adds the iteration to the statistics. Returns the columns that scaling changes, and metrics."""
        ids = self.rows_seen + torch.arange(timed_out.numel(), device=timed_out.device).view_as(timed_out)
        self.rows_seen.add_(ids.numel())
        self.rewards.add(steps := Steps.of_rollout(rows, timed_out, ids))
        return self.rewards.scaled(steps), {"reward_offset": self.rewards.metrics()["reward_offset"]}

    def _actor_loss(self, batch: Tensors, outputs: Tensor) -> tuple[Tensor, Tensors]:
        config, policy, real = self.config, self.policy, ~batch["final"]
        log_prob = policy.distribution.log_prob(outputs, batch.get(MASK), batch["action"])
        log_ratio = torch.where(real, log_prob - batch["old_log_prob"], 0)
        clip = policy.clock.anneal(config.clip, config.clip_end)
        terms = {
            "policy_loss": batch["importance"] * losses.clipped_surrogate(log_ratio, batch["advantage"], clip),
            "entropy": policy.distribution.entropy(outputs, batch.get(MASK)),
            "kl": log_ratio.detach().expm1() - log_ratio.detach(),
            "clipped": (log_ratio.expm1().abs() > clip).float(),
        }
        means = {name: masked_mean(term, real) for name, term in terms.items()}
        bonus = policy.clock.anneal(config.entropy, config.entropy_end) * means["entropy"]
        return means["policy_loss"] - bonus, {name: mean.detach() for name, mean in means.items()}

    def _critic_loss(self, batch: Tensors, value: Tensor) -> tuple[Tensor, Tensors]:
        errors = losses.value_loss(value, batch["old_value"], batch["value_target"], self.config.value_clip)
        mean = masked_mean(errors, ~batch["final"])
        return self.config.value_weight * mean, {"value_loss": mean.detach()}

    def _loss_in_branches(self, device: torch.device) -> Callable[[Tensors], tuple[Tensor, Tensors]]:
        """The same as `loss`, with actor and critic running at once."""

        @self._speedups.compile
        def actor(batch: Tensors) -> tuple[Tensor, Tensors]:
            return self._actor_loss(batch, self.policy.actor_outputs(batch, batch.get("memory"), self.bf16)[0])

        @self._speedups.compile
        def critic(batch: Tensors) -> tuple[Tensor, Tensors]:
            return self._critic_loss(batch, self.policy.value(batch, None, self.bf16))

        both = side_by_side([actor, critic], device, self._speedups)
        return lambda batch: _summed(*both(batch))

    def _compiler_for(self, rollout: RolloutBuffer) -> Callable[[Any], Any]:
        return self._speedups.compile if advantages.is_large(rollout) else lambda function: function


def _summed(actor: tuple[Tensor, Tensors], critic: tuple[Tensor, Tensors]) -> tuple[Tensor, Tensors]:
    loss = actor[0] + critic[0]
    return loss, {"loss": loss.detach()} | actor[1] | critic[1]
