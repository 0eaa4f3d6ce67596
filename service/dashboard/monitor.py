"""Passes the roles' reports to the aggregator and the diagnostics, and the rows of metrics to all that show them."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from stampede.actors.report import Report
from stampede.actors.score import Score
from stampede.estimation.estimate import Estimate
from stampede.learner.saved import Counters
from stampede.learner.worker import Progress
from stampede.policies.weights import Weights
from stampede.service.dashboard.aggregator import MetricsAggregator, Row, estimate_row, evaluation_row
from stampede.service.dashboard.axes import axis_of
from stampede.service.dashboard.constant_reward import ConstantRewardCheck
from stampede.service.dashboard.curve import Curve, panels_for
from stampede.service.dashboard.diagnostics import Diagnostics
from stampede.service.dashboard.display import Display
from stampede.service.dashboard.loggers import FileLogger, TensorBoardFile
from stampede.service.dashboard.wandb_logger import WandbLogger
from stampede.service.files.async_writer import AsyncWriter
from stampede.service.files.folder import METRICS, SUMMARY, RunFolder, Summary
from stampede.service.files.metrics_file import MetricsFile
from stampede.service.objective import Result
from stampede.service.training.plan import Plan

_ROLES = ("actors", "learner", "replay", "evaluator")


class Monitor:
    def __init__(
        self,
        plan: Plan,
        run_id: str,
        folder: RunFolder,
        writer: AsyncWriter,
        display: Display,
        counters: Counters,
        began: float,
        on_row: Callable[[Row, float], None] = lambda *_: None,
    ) -> None:
        """The run goes on from `counters`, and its command was given at the monotonic time `began`.

        `on_row` gets each row once it is logged, with the share of the budget that is spent.
        """
        self._plan, self._folder, self._writer, self.display = plan, folder, writer, display
        self._on_row, self._evaluations = on_row, 0
        self._latest: Row = {}
        self._last_result: Result | None = None
        title = plan.source.name if plan.source else plan.config.name
        self._curve = Curve(
            title,
            axis_of(plan.config),
            panels_for(plan.config.eval.objective, plan.config.constraints, bool(plan.sample)),
        )
        metrics, best_return = MetricsFile(folder), -math.inf
        for row in itertools.chain(metrics.sample(), metrics.tail()):
            self._curve.add(row)
            self._latest |= row
            if not any(row.get(f"eval/cost/{key}", 0) > limit for key, limit in plan.config.constraints.items()):
                best_return = max(best_return, row.get("eval/return", -math.inf))
            self._evaluations = int(row.get("eval/number", self._evaluations + ("eval/return" in row)))
        self._files = [FileLogger(METRICS, metrics)]
        if plan.config.run.tensorboard:
            self._files.append(FileLogger("TensorBoard's events", TensorBoardFile(folder, axis_of(plan.config))))
        self._wandb = WandbLogger(plan.config, run_id, folder)
        self._aggregator = MetricsAggregator(counters)
        self._diagnostics = Diagnostics(plan, folder.name, best_return)
        self._constant_reward = ConstantRewardCheck(plan.spec.agents)

        self.counters = self._first = counters
        self._began, self._earlier = began, dict(self._latest)
        self._training_began: float | None = None
        self._compiling, self._compile_seconds = False, 0.0
        self._rates = (0.0, 0.0)
        self._places: Mapping[str, Any] = {}
        self.add_roles({}, {})

    @property
    def seconds_trained(self) -> float:
        since_start = time.monotonic() - self._training_began if self._training_began else 0
        return self._first.seconds + since_start - self._compile_seconds

    def training_began(self) -> None:
        self._training_began = time.monotonic()
        self._aggregator.begin(self.counters)

    def add_roles(self, places: Mapping[str, Any], restarts: Mapping[str, int]) -> None:
        """Notes where each role runs, and how often each kind of role has been replaced since this start."""
        keys = {f"restarts/{role}": restarts.get(role, 0) for role in _ROLES}
        self._restarts = {key: int(self._earlier.get(key, 0)) + count for key, count in keys.items()}
        if places != self._places:
            self._places = places
            self._writer.write("roles.json", lambda: self._folder.write_json("roles.json", places), dispensable=True)

    def add_actor(self, report: Report) -> None:
        self._add("actors", report)
        self._constant_reward.add(report.totals, self.progress)

    def add_replay(self, report: Report) -> None:
        self._add("replay", report)

    def add_learner(self, progress: Progress) -> None:
        self.counters, self._rates = progress.counters, progress.rates
        self._compiling = progress.is_compiling
        self._compile_seconds += progress.report.metrics.get("compile_seconds", 0)
        self._add("learner", progress.report)
        self._diagnostics.check_learner(progress)
        from_scratch = not (self._first.updates or self._plan.config.run.init_from)
        if from_scratch and progress.report.metrics.get("reward_offset") == 0:
            self._constant_reward.judge(self.progress)
        if progress.acting:
            self.add_actor(progress.acting)
            self._aggregator.add_levels(progress.replay)

    def add_evaluation(self, score: Score, weights: Weights, result: Result | None, video: bytes | None) -> None:
        """An evaluation is logged as a row of its own."""
        self._evaluations, self._last_result = self._evaluations + 1, result
        self._diagnostics.check_evaluation(score, result)
        row = self._log(evaluation_row(score, weights) | {"eval/number": self._evaluations})
        if video:
            name = f"videos/{row[axis_of(self._plan.config)]:012}.mp4"
            self._writer.write("a video", lambda: self._folder.write(name, video), dispensable=True)
            self._wandb.log_video(video, row)

    def add_estimate(self, estimate: Estimate, weights: Weights) -> None:
        self._log(estimate_row(estimate, weights))

    def add_numbers(self, numbers: Row) -> None:
        """A callback's own numbers are a row that `on_row` does not get, or it could answer each with another."""
        self._write(numbers)

    def log(self, object_store_bytes: float) -> None:
        row = self._aggregator.take(self.counters) | {"memory/object_store_mb": object_store_bytes / 1e6}
        self._log(row | self._restarts)
        self._diagnostics.check_bottleneck()
        self._wandb.set_bottleneck(self._diagnostics.bottleneck)

    def flush(self) -> None:
        """Uploads the rows and redraws curve.png. It is called with each checkpoint, and at the end."""
        for file in self._files:
            file.flush()
        self._writer.write("curve.png", lambda: self._folder.write("curve.png", self._curve.png()), dispensable=True)

    def write_summary(self, status: str, reason: str, best: Result | None) -> Summary:
        self._diagnostics.check_bottleneck(ending=True)
        summary = Summary(
            status=status,
            reason=reason,
            run_dir=self._folder.name,
            env_steps=self.counters.env_steps,
            updates=self.counters.updates,
            seconds=self._seconds,
            startup_seconds=self._training_began and self._training_began - self._began,
            steps_per_second=self._rates[0],
            updates_per_second=self._rates[1],
            eval_return=self._latest.get("eval/return"),
            best_eval_return=best.return_mean if best else None,
            dataset_return=self._plan.dataset.mean_return if self._plan.dataset else None,
            restarts=sum(self._restarts.values()),
            bottleneck=self._diagnostics.bottleneck,
            objective=self._plan.config.eval.objective,
            evaluations=self._evaluations,
            latest=self._last_result,
            best=best,
        )
        self._writer.write(SUMMARY, lambda: self._folder.write_summary(summary))
        return summary

    def close(self, summary: Summary, patience: float) -> None:
        self.flush()
        self._wandb.finish(asdict(summary))
        for file in self._files:
            file.close(patience)

    def check_metrics(self) -> None:
        """Raises if rows have not reached the run's folder. TensorBoard's events only repeat them."""
        self._files[0].writer.check()

    @property
    def progress(self) -> float:
        return self._plan.learner.budget.progress(*self.counters.steps_and_updates, self.seconds_trained)

    @property
    def _seconds(self) -> float:
        return self._earlier.get("seconds", 0) + time.monotonic() - self._began

    def _add(self, role: str, report: Report) -> None:
        self._aggregator.add(role, report)
        if self.counters.updates > self._first.updates and not self._compiling:  # or else roles wait by design
            self._diagnostics.add_effort(role, report.effort)

    def _log(self, values: Row) -> Row:
        row = self._write(values)
        self.display.show(row, self.progress, self._plan.config.eval.objective, self._plan.config.constraints)
        self._on_row(row, self.progress)
        return row

    def _write(self, values: Row) -> Row:
        steps, updates = self.counters.steps_and_updates
        row = {"env_steps": steps, "updates": updates, "seconds": self._seconds, **values}
        if self._plan.dataset:
            row["dataset/return"] = self._plan.dataset.mean_return
        self._latest |= row
        self._curve.add(row)
        self._wandb.log(row)
        for file in self._files:
            file.log(row)
        return row
