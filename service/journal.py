"""The record of a run: reports come in, and rows of metrics, saved policies and the summary go out."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from actors.evaluation import Score
from actors.policies.weights import Weights
from actors.report import Report
from learner.remote import Progress
from service.display import Display
from service.plan import Plan
from service.policy_file import encode_policy
from service.run_folder import RunFolder, Summary
from service.tracking import Tracker


class Journal:
    def __init__(self, plan: Plan, folder: RunFolder, display: Display, began: float) -> None:
        self._plan, self._folder, self._display, self._began = plan, folder, display, began
        self._tracker = Tracker(plan.config, folder.path, display.say)
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self._progress = self._logged = Progress()
        self._logged_at = began
        self._startup: float | None = None
        self._returns: list[float] = []
        self._believable_q = _believable_q(plan)
        self._saved: dict[str, int] = {}

    def training_began(self) -> None:
        self._logged_at = time.monotonic()
        self._startup = self._logged_at - self._began

    def add(self, section: str, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._values[f"{section}/{name}"].append(value)

    def add_actor(self, report: Report) -> None:
        self.add("actors", report.metrics)
        for score, length in report.episodes:
            self.add("train", {"return": score, "length": length})

    def add_learner(self, progress: Progress) -> None:
        self._progress = progress
        self.add("learner", progress.metrics)
        q = progress.metrics.get("q", 0)
        if progress.env_steps == 0 and abs(q) > self._believable_q:
            self._believable_q = math.inf  # once is enough
            self._display.say(
                f"Warning: Q on the data is {q:,.0f} at update {progress.updates:,}, far beyond any return that its "
                "rewards allow. The values are diverging: expect later policies to be worse than the best one saved."
            )

    def add_evaluation(self, score: Score, weights: Weights) -> None:
        """Logs it as a row of its own, and saves the weights if none did better."""
        if score.return_mean >= max(self._returns, default=score.return_mean):
            self.save("best", weights)
        self._returns.append(score.return_mean)
        self._write(
            {
                "eval/return": score.return_mean,
                "eval/return_std": score.return_std,
                "eval/length": score.length_mean,
                "eval/cut_episodes": score.cut_episodes,
                "eval/policy_steps": weights.env_steps,
            }
        )

    def save(self, which: str, weights: Weights) -> None:
        if weights.version > self._saved.get(which, -1):  # a periodic save may arrive after the final one
            self._saved[which] = weights.version
            self._folder.save_policy(which, encode_policy(weights, self._plan.spec))

    def log(self) -> None:
        """Writes the means of all that was added since the last row."""
        now, before, after = time.monotonic(), self._logged, self._progress
        row = {
            "steps_per_second": (after.env_steps - before.env_steps) / (now - self._logged_at),
            "updates_per_second": (after.updates - before.updates) / (now - self._logged_at),
            "learner/skipped_updates": after.skipped,
        }
        self._write(row | {key: statistics.fmean(values) for key, values in self._values.items()})
        self._values.clear()
        self._logged, self._logged_at = after, now

    def close(self, status: str, reason: str) -> Summary:
        progress = self._progress
        summary = Summary(
            status,
            reason,
            str(self._folder.path),
            progress.env_steps,
            progress.updates,
            time.monotonic() - self._began,
            self._startup,
            *progress.rates,
            self._returns[-1] if self._returns else None,
            max(self._returns, default=None),
            self._plan.dataset.mean_return if self._plan.dataset else None,
        )
        self._folder.write_summary(summary)
        self._tracker.finish(asdict(summary))
        return summary

    def _write(self, values: Mapping[str, float]) -> None:
        steps, updates, seconds = (
            self._progress.env_steps,
            self._progress.updates,
            time.monotonic() - self._began,
        )
        row = {"env_steps": steps, "updates": updates, "seconds": seconds, **values}
        if self._plan.dataset:
            row["dataset/return"] = self._plan.dataset.mean_return
        self._folder.append_metrics(row)
        self._tracker.log(row)
        self._display.show(row, self._plan.learner.budget.progress(steps, updates, seconds - (self._startup or 0)))


def _believable_q(plan: Plan) -> float:
    """Three times the largest discounted return of a dataset, since CQL's penalty shifts values on purpose."""
    gamma = getattr(plan.config.algorithm, "gamma", 1)
    return 3 * max(1, plan.dataset.largest_reward) / (1 - gamma) if plan.dataset and gamma < 1 else math.inf
