"""The learner: captures an algorithm's update together with its batch iterator, audits it, and runs it in blocks."""

import dataclasses
import functools
import operator
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from stampede.algorithms.base import DelayedPolicyAlgorithm, Tools, Update
from stampede.capture.audit import Audit
from stampede.capture.compiler import DeferredCompiler
from stampede.capture.graph import Captured, Replay, Speedups, preserved
from stampede.capture.streams import side_by_side
from stampede.errors import BadInput, RunFailure
from stampede.learner import statistics
from stampede.learner.accumulator import Block, MetricAccumulator
from stampede.learner.experience import OnPolicy
from stampede.learner.plan import LearnerPlan
from stampede.learner.saved import Counters, Saved, load_state, state_of
from stampede.learner.threads import ThreadTuner
from stampede.multipliers import UPDATES_IN_PERIOD, Multipliers
from stampede.networks.normalizer import ObservationNormalizer
from stampede.networks.precision import has_bf16, in_tf32
from stampede.networks.residual import ResidualLayers
from stampede.networks.user_encoder import can_be_compiled, speedups_for
from stampede.optim import check_still_trained
from stampede.policies.weights import Weights
from stampede.replay.messages import EndOfRound, Idle, Iteration, Message, SnapshotPiece
from stampede.replay.store import LearnerStatus
from stampede.seeds import derive_seed
from stampede.tensors import Tensors


class Learner:
    def __init__(self, plan: LearnerPlan) -> None:
        config = self._config = plan.config
        self._budget, self._seed = plan.budget, plan.seed
        device = torch.device(config.device)
        speedups = Speedups.on(device, "learner", config.compiles_at_start or config.compile, config.capture)
        speedups = dataclasses.replace(speedups, autotune=bool(config.autotune))
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = not plan.lockstep, plan.lockstep
        torch.manual_seed(derive_seed(plan.seed, "learner"))

        self.policy = plan.make_policy().to(device)
        plan.initial.copy_into(self.policy)
        of_algorithm = speedups.compiled_if(can_be_compiled(self.policy, training=True))
        sizes, bf16 = plan.experience.sizes, config.bf16 and has_bf16(device)
        self._tools = Tools(plan.optimizer, of_algorithm, bf16, sizes.lanes, sizes.minibatches)
        self.algorithm = plan.algorithm.build(self.policy, self._tools)
        self.iterator = plan.experience.make_iterator(self.algorithm, self.policy.clock, device)
        self._accumulator = MetricAccumulator(device)
        assert isinstance(self.algorithm, nn.Module)
        self._speedups = speedups_for(nn.ModuleList([self.algorithm, self.policy]), speedups)
        self.multipliers: Multipliers | None = None
        if plan.limits:  # they are saved with the algorithm, and a warm start takes them only for the same keys
            self.multipliers = Multipliers(plan.limits, isinstance(plan.experience, OnPolicy)).to(device)
            self.algorithm.add_module(f"multipliers of {self.multipliers.keys}", self.multipliers)
            self.iterator.priced = self.multipliers.priced
        self.state = nn.ModuleDict(
            {"algorithm": self.algorithm, "iterator": self.iterator, "accumulator": self._accumulator}
        )
        residual = (module for module in self.algorithm.modules() if isinstance(module, ResidualLayers))
        # A target network's layers are left out, since they only follow the trained ones.
        settle = [speedups.compile(layers.settle, combined=True) for layers in residual if layers.gain.requires_grad]
        self._draw = speedups.compile(self.iterator.draw)
        endings: list[Callable[[Tensors, Update], Tensors]] = [speedups.compile(self._record, combined=True)]
        endings += [functools.partial(_settle, each) for each in settle]
        self._conclude = side_by_side(endings, device, speedups)
        normalizers = statistics.normalizers_of(self.policy) if plan.draws_statistics else []
        scalers = statistics.scalers_of(self.algorithm) if plan.experience.draws_statistics else []
        # These run too seldom to repay compiling, and Triton 3.6 fails on the ranking of several hundred rewards.
        self._adders: dict[str, list[Callable[[Tensors], None]]] = {
            "observations": [normalizer.add_slices for normalizer in normalizers],
            "rewards": [scaler.add_slices for scaler in scalers],
        }
        self._bypassed: list[ObservationNormalizer] = []
        self._uncompiled: list[Captured] = []
        self._warmup()
        self._run: Callable[[Replay], object] = ThreadTuner(plan.threads).run if plan.threads > 1 else operator.call

        self.env_steps = self.updates = self.skipped = 0
        self.version = self._published_updates = self._published_steps = -1
        self.seconds = 0.0
        self.finished = False
        self._in_rounds, self._awaited = plan.experience.in_rounds, False
        self._sums: Counter[str] = Counter()
        self._summed = 0
        self._notes: dict[str, float] = {}
        self._started: float | None = None

    def learn(self, message: Message) -> None:
        """Runs the block of updates that `message` is good for, with one host read."""
        self.start_block(message)()

    def start_block(self, message: Message) -> Callable[[], None]:
        """Queues the block's updates on the device. The result waits for them, and reads their metrics."""
        budget, idle = self._budget, isinstance(message, Idle)
        self._started = self._started or time.monotonic() - self.seconds
        self.seconds = time.monotonic() - self._started
        if not isinstance(message, Idle | SnapshotPiece) or message.env_steps != self.env_steps:
            self.env_steps = message.env_steps
            self.policy.clock.set(self.env_steps, budget.progress(message.steps_spent, self.updates, self.seconds))
        self._awaited = isinstance(message, Iteration | EndOfRound)

        if self.multipliers:
            self.multipliers.add(*message.episodes)
            if isinstance(message, Iteration):
                self.multipliers.correct(periods=1)
        updates = 0 if idle else self.iterator.load(message)
        if budget.updates is not None:
            updates = max(0, min(updates, budget.updates - self.updates))
        if updates:
            if self.multipliers and not isinstance(message, Iteration):
                self.multipliers.correct(updates / UPDATES_IN_PERIOD)
            self.run_block(range(self.updates, self.updates + updates))
            self.updates += updates

        out_of_steps = budget.steps is not None and self.env_steps >= budget.steps and idle
        self.finished = out_of_steps or (budget.updates is not None and self.updates >= budget.updates)
        if not updates:
            return lambda: None
        read = self._accumulator.take(self.iterator.conclude())
        return lambda: self._note(read())

    def run_block(self, updates: range) -> None:
        for update in updates:
            for kind, add_batch in self._statistics.items():
                if statistics.is_due(kind, update):
                    add_batch.replay()
            self._run(self._updates[update % len(self._updates)].replay)

    @torch.enable_grad()  # a simulator in this process may have turned gradients off
    def update(self, batch: Tensors, critics_only: bool = False) -> Update:
        """Calls the algorithm's update. Only that runs in TF32, since PPO checks the actors' log-probs in float32."""
        for normalizer in self._bypassed:
            batch = normalizer(batch)
        with in_tf32(self._config.uses_tf32):
            if critics_only:
                return cast(DelayedPolicyAlgorithm, self.algorithm).update_critics(batch)
            return self.algorithm.update(batch)

    @property
    def can_compile(self) -> bool:
        return bool(self._uncompiled)

    @property
    def compiler(self) -> DeferredCompiler:
        assert self._speedups.deferred
        return self._speedups.deferred

    def compile_more(self) -> None:
        """Compiles one more function, or replaces a graph whose functions are all compiled. Nothing is learnt."""
        captured = self._uncompiled[-1]
        if not self.compiler.compile_one(captured.rehearse):
            captured.replay = self._capture(captured.name, captured.function, self._speedups.undeferred()).replay
            self._uncompiled.pop()

    def leave_out(self, seconds: float) -> None:
        """These seconds do not count toward the budget."""
        self._started = self._started and self._started + seconds

    @property
    def counters(self) -> Counters:
        return Counters(self.env_steps, self.updates, self.skipped, self.seconds)

    @property
    def status(self) -> LearnerStatus:
        return LearnerStatus(self.env_steps, self.updates, self.version + 1, self.iterator.mirrored)

    @property
    def should_publish(self) -> bool:
        """Whether to publish weights now. Before the first update, new weights only move the actors' schedules."""
        if self._in_rounds:
            return self._awaited
        if self.updates == 0:
            return self.env_steps > self._published_steps
        return self.updates - self._published_updates >= self._config.updates_per_version

    def start_publishing(self, version: int | None = None) -> Callable[[], Weights]:
        """Makes the weights after the updates queued so far a new version. The result waits for them."""
        self.version, self._awaited = self.version + 1 if version is None else version, False
        self._published_updates, self._published_steps = self.updates, self.env_steps
        return Weights.start_reading(self.policy, self.version, self.updates)

    def save(self) -> Saved:
        weights = Weights.of(self.policy, self.version, self.updates)
        return Saved(self.counters, weights, state_of(self.state["algorithm"], self.policy))

    def load(self, saved: Saved) -> None:
        """Loads a checkpoint in place, because the captured graphs read fixed addresses."""
        self.env_steps, self.updates, self.skipped, self.seconds = saved.counters
        self.version, self._started = saved.weights.version, None
        # A checkpoint from another kind of device has no state for this device's random generator.
        torch.manual_seed(derive_seed(self._seed, "learner", self.updates))
        try:
            saved.weights.copy_into(self.policy)
        except RuntimeError as error:
            raise BadInput(f"The checkpoint does not fit the network's code, which has changed: {error}") from None
        load_state(self.state["algorithm"], self.policy, saved.state)

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call, and the iterator's latest notes."""
        means = {name: total / self._summed for name, total in self._sums.items() if self._summed}
        notes, self._notes, self._sums, self._summed = self._notes, {}, Counter(), 0
        return means | notes | (self.multipliers.metrics() if self.multipliers else {})

    def _step(self, _: Tensors, critics_only: bool = False) -> Tensors:
        batch = self._draw()
        return self._conclude(batch, self.update(batch, critics_only))[0]

    def _record(self, batch: Tensors, update: Update) -> Tensors:
        metrics = update.metrics | ({} if update.errors is None else self.iterator.score(batch, update.errors))
        self._accumulator.add(metrics, update.finite)
        self.iterator.advance()
        return metrics

    def _add_to_statistics(self, kind: str, _: Tensors) -> Tensors:
        batch = self._draw()
        for add in self._adders[kind]:
            add(batch)
        return {}

    def _warmup(self) -> None:
        """Records and audits everything on dummy steps, which leave no trace in the algorithm."""
        with preserved(self.state):
            self.iterator.warmup(self.policy, np.random.default_rng(0), self._capture)
            self._statistics = {
                kind: self._capture(f"statistics of {kind}", functools.partial(self._add_to_statistics, kind))
                for kind, adders in self._adders.items()
                if adders
            }
            for add_batch in self._statistics.values():  # so that the update is audited with scaling in force
                add_batch.replay()
            self._capture_update()
        check_still_trained(self.state["algorithm"])

    def _capture_update(self) -> None:
        """Actors standardise what they see. If a user's update does not, it is given standardised batches."""
        normalizers = statistics.normalizers_of(self.policy)
        for normalizer in normalizers:
            normalizer.was_used = False
        self._updates = [self._capture("update", self._step)]
        self._bypassed = [normalizer for normalizer in normalizers if not normalizer.was_used]
        if self._bypassed:
            self._uncompiled = [each for each in self._uncompiled if each not in self._updates]
            self._updates = [self._capture("update", self._step)]
        if isinstance(self.algorithm, DelayedPolicyAlgorithm) and self.algorithm.policy_every > 1:
            of_critics = self._capture("update of the critics", functools.partial(self._step, critics_only=True))
            self._updates += [of_critics] * (self.algorithm.policy_every - 1)

    def _capture(self, name: str, function: Callable[[Tensors], Tensors], speedups: Speedups | None = None) -> Captured:
        captured = Captured(name, function, {}, self.state, speedups or self._speedups)
        with preserved(self.state):
            # Adam's first steps are all sign and no size, which would magnify rounding in the audit.
            for _ in range(5):
                captured.replay()
            self._shake_weights()  # or a function that takes no step would change nothing when it is audited
            changes = {"new weights": self._shake_weights, "new schedule values": self._move_clock}
            self._audit(Audit(captured, changes=changes, low_precision=self._tools.bf16 or self._config.uses_tf32))
        if captured.speedups.deferred:
            self._uncompiled.append(captured)
        return captured

    def _audit(self, audit: Audit) -> None:
        audit.run()

    @torch.no_grad()
    def _shake_weights(self) -> None:
        for parameter in self.state.parameters():
            parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
            if parameter.ndim > 1 and not parameter.any():  # a layer that starts at zero hides all before it
                parameter.normal_(std=parameter.shape[-1] ** -0.5)

    def _move_clock(self) -> None:
        self.policy.clock.set(10**12, 0.7)

    def _note(self, block: Block) -> None:
        self._sums.update(block.sums)
        self._summed += block.finite
        self.skipped += block.skipped
        self._notes |= self.iterator.review(block.notes)
        if block.longest_streak >= self._config.max_skipped:
            raise RunFailure(
                f"{block.longest_streak} updates in a row were skipped, up to update {self.updates}, because "
                f"these were NaN or infinite: {', '.join(block.not_finite)}. None of them reached the weights. "
                "Lower optimizer.lr, scale down rewards or observations, or check your encoder."
            )


def _settle(settle: Callable[[Tensor], None], _: Tensors, update: Update) -> Tensors:
    settle(update.finite)
    return {}
