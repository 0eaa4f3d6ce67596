"""The learner: captures an algorithm's update together with its feed, audits it, and runs it in blocks."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from actors.capture.audit import Audit
from actors.capture.graph import Captured, Speedups, preserved
from actors.errors import BadInput, RunFailure
from actors.networks.precision import in_tf32
from actors.policies.base import Policy
from actors.policies.weights import Weights
from actors.replay.plan import TablePlan
from actors.replay.store import Delivery, Standing
from actors.seeds import derive_seed
from actors.settings import DEVICES, setting
from actors.tensors import Tensors
from learner.algorithm import AlgorithmConfig, OnPolicyAlgorithm, Tools, Update
from learner.budget import Budget
from learner.feeds.base import Feed
from learner.feeds.epochs import EpochFeed
from learner.feeds.slices import slice_feed
from learner.optimizer import OptimizerConfig
from learner.rollout import RolloutPlan
from learner.saved import Counters, Saved, load_state, state_of
from learner.tally import Tally


@dataclass
class LearnerConfig:
    """The process that learns."""

    device: str = setting("auto", "Where updates run; `auto` takes a GPU if there is one.", choices=DEVICES)
    batch_size: int = setting(128, "Slices in each update; for PPO, steps.", low=1, high=1 << 20)
    compile: bool = setting(True, "Compile the update on a GPU.")
    capture: bool = setting(True, "Replay the update as a CUDA graph on a GPU.")
    bf16: bool = setting(False, "Run the encoder and the dense layers in bfloat16 on a GPU.")
    tf32: bool = setting(False, "Multiply an update's float32 matrices on a GPU's tensor cores, to three digits.")
    publish_every: int | None = setting(
        32, "Updates between new weights for the actors; `null` is 256 on a GPU, else 32. PPO: each iteration.", low=1
    )
    max_skipped: int = setting(20, "This many non-finite updates in a row stop the run.", low=1)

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
    experience: TablePlan | RolloutPlan
    budget: Budget
    seed: int
    lockstep: bool


class Learner:
    def __init__(self, plan: LearnerPlan) -> None:
        config = self._config = plan.config
        self._budget, self._seed = plan.budget, plan.seed
        device = torch.device(config.device)
        speedups = Speedups.on(device, "learner", config.compile, config.capture)
        lanes = plan.experience.actors * plan.experience.width
        self._tools = Tools(plan.optimizer, speedups, config.bf16 and device.type == "cuda", lanes)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = not plan.lockstep, plan.lockstep
        torch.manual_seed(derive_seed(plan.seed, "learner"))

        self.policy = plan.make_policy().to(device)
        plan.initial.copy_into(self.policy)
        self.algorithm = plan.algorithm.build(self.policy, self._tools)
        self.feed: Feed
        if isinstance(plan.experience, RolloutPlan):
            assert isinstance(self.algorithm, OnPolicyAlgorithm)
            self.feed = EpochFeed(plan.experience, self.algorithm, device)
        else:
            self.feed = slice_feed(plan.experience, self.policy.clock, device)
        self._tally = Tally().to(device)
        assert isinstance(self.algorithm, nn.Module)
        self.state = nn.ModuleDict({"algorithm": self.algorithm, "feed": self.feed, "tally": self._tally})
        self._draw = speedups.compile(self.feed.draw)
        self._score = speedups.compile(self.feed.score)
        self._add = speedups.compile(self._tally.add)
        self._rehearse()

        self.env_steps = self.updates = self.skipped = 0
        self.version = self._published_updates = self._published_steps = -1
        self.seconds = 0.0
        self.finished = False
        self._in_rounds, self._awaited = self.feed.on_policy or plan.lockstep, False
        self._sums: Counter[str] = Counter()
        self._summed = 0
        self._notes: dict[str, float] = {}
        self._started: float | None = None

    def learn(self, delivery: Delivery) -> None:
        """Runs one block, with one host read."""
        budget = self._budget
        self._started = self._started or time.monotonic() - self.seconds
        self.seconds = time.monotonic() - self._started
        if delivery.updates or delivery.chunks or delivery.env_steps != self.env_steps:
            # An iteration can be much of the budget, and the last one must not learn at a rate of 0.
            spent = self.env_steps if self.feed.on_policy else delivery.env_steps
            self.env_steps = delivery.env_steps
            self.policy.clock.set(self.env_steps, budget.progress(spent, self.updates, self.seconds))
        self._awaited = delivery.next_version is not None

        updates = self.feed.load(delivery)
        if budget.updates is not None:
            updates = max(0, min(updates, budget.updates - self.updates))
        for _ in range(updates):
            self._update.replay()
        if updates:
            self.updates += updates
            self._read_tally()

        out_of_steps = budget.steps is not None and self.env_steps >= budget.steps and delivery.empty
        self.finished = out_of_steps or (budget.updates is not None and self.updates >= budget.updates)

    def update(self, batch: Tensors) -> Update:
        """The algorithm's. TF32 ends with it, since PPO compares its other log-probs with the actors'."""
        with in_tf32(self._config.tf32 and self._config.device == "cuda"):
            return self.algorithm.update(batch)

    @property
    def counters(self) -> Counters:
        return Counters(self.env_steps, self.updates, self.skipped, self.seconds)

    @property
    def standing(self) -> Standing:
        return Standing(self.env_steps, self.updates, self.version + 1, self.feed.mirrored)

    @property
    def has_news(self) -> bool:
        """Whether actors should get weights. Before the first update, these only carry the clock."""
        if self._in_rounds:
            return self._awaited
        if self.updates == 0:
            return self.env_steps > self._published_steps
        return self.updates - self._published_updates >= self._config.updates_per_version

    def publish(self, version: int | None = None) -> Weights:
        self.version, self._awaited = self.version + 1 if version is None else version, False
        self._published_updates, self._published_steps = self.updates, self.env_steps
        return Weights.of(self.policy, self.version)

    def save(self) -> Saved:
        weights = Weights.of(self.policy, self.version)
        return Saved(self.counters, weights, state_of(self.state["algorithm"], self.policy))

    def load(self, saved: Saved) -> None:
        """In place, so that the captured graphs go on from there."""
        self.env_steps, self.updates, self.skipped, self.seconds = saved.counters
        self.version, self._started = saved.weights.version, None
        torch.manual_seed(derive_seed(self._seed, "learner", self.updates))  # for a device that it was not saved on
        try:
            saved.weights.copy_into(self.policy)
        except RuntimeError as error:
            raise BadInput(f"The checkpoint does not fit the network's code, which has changed: {error}") from None
        load_state(self.state["algorithm"], self.policy, saved.state)

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call, and the feed's latest notes."""
        means = {name: total / self._summed for name, total in self._sums.items() if self._summed}
        notes, self._notes, self._sums, self._summed = self._notes, {}, Counter(), 0
        return means | notes

    def _step(self, _: Tensors) -> Tensors:
        batch = self._draw()
        metrics, finite, errors = self.update(batch)
        if errors is not None:
            metrics |= self._score(batch, errors)
        self._add(metrics, finite)
        return metrics

    def _rehearse(self) -> None:
        """Records and audits everything on made-up steps, which leave no trace in the algorithm."""
        with preserved(self.state):
            self.feed.rehearse(self.policy, np.random.default_rng(0), self._capture)
            self._update = self._capture("update", self._step)

    def _capture(self, name: str, function: Callable[[Tensors], Tensors]) -> Captured:
        captured = Captured(name, function, {}, self.state, self._tools.speedups)
        with preserved(self.state):
            # Adam's first steps are all sign and no size, which would magnify rounding in the audit.
            for _ in range(5):
                captured.replay()
            changes = {"new weights": self._shake_weights, "new schedule values": self._move_clock}
            Audit(captured, changes=changes, bf16=self._tools.bf16).run()
        return captured

    @torch.no_grad()
    def _shake_weights(self) -> None:
        for parameter in self.state.parameters():
            parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))

    def _move_clock(self) -> None:
        self.policy.clock.set(10**12, 0.7)

    def _read_tally(self) -> None:
        block = self._tally.take(self.feed.conclude())
        self._sums.update(block.sums)
        self._summed += block.finite
        self.skipped += block.skipped
        self._notes |= self.feed.review(block.notes)
        if block.longest_streak >= self._config.max_skipped:
            raise RunFailure(
                f"{block.longest_streak} updates in a row were skipped, up to update {self.updates}, because "
                f"these were NaN or infinite: {', '.join(block.not_finite)}. None of them reached the weights. "
                "Lower optimizer.lr, scale down rewards or observations, or check your encoder."
            )
