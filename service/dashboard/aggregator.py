"""Averages the roles' reports into rows of metrics."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping

from stampede.actors.report import Report, Total, own_memory
from stampede.actors.score import Score
from stampede.envs.steps.info import MOST_KEYS
from stampede.estimation.estimate import Estimate
from stampede.learner.saved import Counters
from stampede.policies.weights import Weights
from stampede.service.dashboard.bottleneck import Waits

log = logging.getLogger(__name__)

Row = dict[str, float]


class MetricsAggregator:
    def __init__(self, counters: Counters) -> None:
        self._totals = defaultdict[str, Total](Total)
        self._info_keys: set[str] = set()
        self._dropped_info = False
        self._gauges: Row = {}
        self._waits, self._mid_chunk = Waits(), False
        self.begin(counters)

    def begin(self, counters: Counters) -> None:
        """Begins the time over which the next row's rates are measured."""
        self._counters, self._began = counters, time.monotonic()

    def add(self, role: str, report: Report) -> None:
        self._add("memory", {f"{role}_mb": report.effort.memory / 1e6})
        self._waits.add(role, report.effort)
        self._mid_chunk |= report.mid_chunk
        if role == "replay":
            self.add_levels(report.metrics)
        else:
            self._add(role, report.metrics)
        for key, total in report.totals.items():
            self._add_total(key, total)

    def add_levels(self, metrics: Mapping[str, float]) -> None:
        """The replay buffer's metrics are not averaged: a row has the latest value of each."""
        self._gauges |= {f"replay/{name}": value for name, value in metrics.items()}

    def take(self, counters: Counters) -> Row:
        """The means of all that was added since the last call."""
        seconds, before = time.monotonic() - self._began, self._counters
        row: Row = {}
        # The steps of slow environments arrive in bursts, so their rate is measured from one burst to the next.
        if counters.env_steps != before.env_steps or not self._mid_chunk:
            row = {  # the counters go back when a learner returns to its checkpoint
                "steps_per_second": max(0, counters.env_steps - before.env_steps) / seconds,
                "updates_per_second": max(0, counters.updates - before.updates) / seconds,
            }
            self.begin(counters)
        row |= {"learner/skipped_updates": counters.skipped, "memory/driver_mb": own_memory() / 1e6}
        row |= {f"waiting/{role}": share for role, share in self._waits.take().items()}
        row |= {key: total.mean for key, total in self._totals.items()}
        self._totals.clear()
        self._mid_chunk = False
        return row | self._gauges

    def _add(self, section: str, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._add_total(f"{section}/{name}", Total(value, 1))

    def _add_total(self, key: str, total: Total) -> None:
        if key.startswith("train/info/") and key not in self._info_keys:
            if len(self._info_keys) == MOST_KEYS:
                if not self._dropped_info:
                    log.warning(f"Only the first {MOST_KEYS} numbers in the environment's info are logged.")
                self._dropped_info = True
                return
            self._info_keys.add(key)
        self._totals[key] = self._totals[key].plus(total)


def evaluation_row(score: Score, weights: Weights) -> Row:
    row = {
        "eval/return": score.return_mean,
        "eval/return_std": score.return_std,
        "eval/length": score.length_mean,
        "eval/episodes": score.episodes,
        "eval/cut_episodes": score.cut_episodes,
        "eval/policy_steps": weights.env_steps,
        "eval/policy_updates": weights.updates,
    }
    of_matches = {
        name: getattr(score, name) for name in ("win_rate", "draw_rate", "loss_rate", "rating", "rating_error")
    }
    row |= {f"eval/{name}": value for name, value in of_matches.items() if value is not None}
    row |= {f"eval/win_rate_against/step_{steps}": rate for steps, rate in score.earlier_win_rates.items()}
    row |= {f"eval/agent_return/{agent}": mean for agent, mean in score.agent_returns.items()}
    row |= {f"eval/cost/{key}": mean for key, mean in score.costs.items()}
    return row | {f"eval/info/{name}": mean for name, mean in score.info.items()}


def estimate_row(estimate: Estimate, weights: Weights) -> Row:
    return {
        "estimate/policy_value": estimate.policy_value,
        "estimate/data_value": estimate.data_value,
        "estimate/uncovered": estimate.uncovered,
        "eval/policy_updates": weights.updates,
    }
