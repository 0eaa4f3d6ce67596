"""The record of a run: reports come in, and rows of metrics and the summary go out."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from actors.remote import Evaluated
from actors.report import Report, own_memory
from learner.remote import Progress
from learner.saved import Counters
from service.dashboard.bottleneck import Waits, name_bottleneck
from service.dashboard.curve import Curve
from service.dashboard.display import Display
from service.dashboard.tracking import Tracker, axis_of
from service.files.folder import SUMMARY, Summary
from service.files.keeper import Keeper
from service.plan import Plan

_ROLES = ("actors", "learner", "replay", "evaluator")
_SECONDS_TO_JUDGE = 20  # over which the bottleneck is named


class Journal:
    def __init__(self, plan: Plan, run_id: str, keeper: Keeper, display: Display, began: float) -> None:
        self._plan, self._keeper, self._folder, self.display = plan, keeper, keeper.folder, display
        self._tracker = Tracker(plan.config, run_id, self._folder, display.say)
        self._curve = Curve(plan.source.name if plan.source else plan.config.name, axis_of(plan.config))
        self._latest: dict[str, float] = {}
        for row in self._folder.earlier_metrics():
            self._curve.add(row)
            self._latest |= row
        self._began, self._earlier_seconds = began, self._latest.get("seconds", 0)
        self._restarts = {f"restarts/{role}": int(self._latest.get(f"restarts/{role}", 0)) for role in _ROLES}
        self.counters = self._logged = self._first = keeper.saved.counters if keeper.saved else Counters()
        self._rates = (0.0, 0.0)
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._gauges: dict[str, float] = {}
        self._waits, self._long_waits = Waits(), Waits()
        self._bottleneck: str | None = None
        self._training_began: float | None = None
        self._believable_q = _believable_q(plan)
        self._told_of_cuts = False

    @property
    def seconds_trained(self) -> float:
        return self._first.seconds + (time.monotonic() - self._training_began if self._training_began else 0)

    def training_began(self) -> None:
        self._training_began = self._logged_at = time.monotonic()

    def count_restart(self, role: str) -> None:
        self._restarts[f"restarts/{role}"] += 1

    def add_actor(self, report: Report) -> None:
        self._add_report("actors", report)
        for episode in report.episodes:
            self._add("train", {"return": episode.score, "length": episode.length})
            if team := self._plan.spec.team:
                self._add("train/agent_return", dict(zip(team.agents, episode.scores, strict=True)))

    def add_replay(self, report: Report) -> None:
        self._add_report("replay", Report(report.effort, {}))
        self._gauges |= {f"replay/{name}": value for name, value in report.metrics.items()}

    def add_learner(self, progress: Progress) -> None:
        self.counters, self._rates = progress.counters, progress.rates
        self._add_report("learner", progress.report)
        q = progress.report.metrics.get("q", 0)
        if self.counters.env_steps == 0 and abs(q) > self._believable_q:
            self._believable_q = math.inf  # once is enough
            self.display.say(
                f"Warning: Q on the data is {q:,.0f} at update {self.counters.updates:,}, far beyond any return that "
                "its rewards allow. The values are diverging: expect later policies to be worse than the best one."
            )

    def add_evaluation(self, evaluated: Evaluated) -> None:
        """Logs it as a row of its own, and saves the weights if none did better."""
        score, weights, video = evaluated.score, evaluated.weights, evaluated.video
        self._keeper.save_if_best(weights, score.return_mean)
        if score.cut_episodes and not self._told_of_cuts:
            self._told_of_cuts = True
            self.display.say(
                f"{score.cut_episodes} of an evaluation's {score.episodes} episodes did not end by eval.max_steps or "
                "eval.max_idle_steps. Such episodes count with their return so far; see eval/cut_episodes."
            )
        row = self._write(
            {
                "eval/return": score.return_mean,
                "eval/return_std": score.return_std,
                "eval/length": score.length_mean,
                "eval/cut_episodes": score.cut_episodes,
                "eval/policy_steps": weights.env_steps,
            }
            | {f"eval/agent_return/{agent}": mean for agent, mean in score.agent_returns.items()}
        )
        if video:
            name = f"videos/{row[axis_of(self._plan.config)]:012}.mp4"
            self._keeper.write("a video", lambda: self._folder.write(name, video))
            self._tracker.log_video(video, row)

    def log(self, object_store_bytes: float) -> None:
        """Writes the means of all that was added since the last row."""
        now, before, after = time.monotonic(), self._logged, self.counters
        row = {  # a learner that came back from its checkpoint counts from there again
            "steps_per_second": max(0, after.env_steps - before.env_steps) / (now - self._logged_at),
            "updates_per_second": max(0, after.updates - before.updates) / (now - self._logged_at),
            "learner/skipped_updates": after.skipped,
            "memory/driver_mb": own_memory() / 1e6,
            "memory/object_store_mb": object_store_bytes / 1e6,
        }
        row |= {f"waiting/{role}": share for role, share in self._waits.take().items()}
        means = {key: statistics.fmean(values) for key, values in self._values.items()}
        self._write(row | means | self._gauges | self._restarts)
        self._values.clear()
        self._logged, self._logged_at = after, now
        if self._long_waits.seconds["learner"] > _SECONDS_TO_JUDGE:
            self._judge()

    def refresh_files(self) -> None:
        self._keeper.upload_metrics()
        if self._training_began:
            self._keeper.write("the learning curve", lambda: self._folder.write("curve.png", self._curve.png()))

    def write_summary(self, status: str, reason: str) -> Summary:
        if not self._bottleneck and self._long_waits.seconds["learner"]:
            self._judge()
        summary = Summary(
            status,
            reason,
            self._folder.name,
            self.counters.env_steps,
            self.counters.updates,
            self._seconds,
            self._training_began and self._training_began - self._began,
            *self._rates,
            self._latest.get("eval/return"),
            self._keeper.best_return,
            self._plan.dataset.mean_return if self._plan.dataset else None,
            sum(self._restarts.values()),
            self._bottleneck,
        )
        self._keeper.write_json(SUMMARY, asdict(summary))
        return summary

    def close(self, status: str, reason: str) -> Summary:
        summary = self.write_summary(status, reason)
        self.refresh_files()
        self._tracker.finish(asdict(summary))
        return summary

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._began

    def _add(self, section: str, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._values[f"{section}/{name}"].append(value)

    def _add_report(self, role: str, report: Report) -> None:
        self._add(role, report.metrics)
        self._add("memory", {f"{role}_mb": report.effort.memory / 1e6})
        self._waits.add(role, report.effort)
        if self.counters.updates > self._first.updates:  # until then the learner waits by design
            self._long_waits.add(role, report.effort)

    def _judge(self) -> None:
        """The terminal hears of it only when the limit moves to another role."""
        before, self._bottleneck = self._bottleneck or "", name_bottleneck(self._plan, self._long_waits.take())
        self._tracker.note("bottleneck", self._bottleneck)
        if before.partition(":")[0] != self._bottleneck.partition(":")[0]:
            self.display.say(self._bottleneck)

    def _write(self, values: Mapping[str, float]) -> dict[str, float]:
        steps, updates = self.counters[:2]
        row = {"env_steps": steps, "updates": updates, "seconds": self._seconds, **values}
        if self._plan.dataset:
            row["dataset/return"] = self._plan.dataset.mean_return
        self._keeper.append_metrics(row)
        self._latest |= row
        self._curve.add(row)
        self._tracker.log(row)
        self.display.show(row, self._plan.learner.budget.progress(steps, updates, self.seconds_trained))
        return row


def _believable_q(plan: Plan) -> float:
    """Three times the largest discounted return of a dataset, since CQL's penalty shifts values on purpose."""
    gamma = getattr(plan.config.algorithm, "gamma", 1)
    return 3 * max(1, plan.dataset.largest_reward) / (1 - gamma) if plan.dataset and gamma < 1 else math.inf
