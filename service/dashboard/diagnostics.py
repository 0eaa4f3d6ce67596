"""Warns of diverging values and collapsing evaluations, and names the run's bottleneck."""

import logging
import math
import shlex

from stampede.actors.report import Effort
from stampede.actors.score import Score
from stampede.learner.worker import Progress
from stampede.service.dashboard.bottleneck import Waits, name_bottleneck
from stampede.service.objective import Result
from stampede.service.training.plan import Plan

log = logging.getLogger(__name__)

_SECONDS_TO_JUDGE = 20  # the time over which the roles' waits are compared
_LARGEST_RATE = 0.1  # Adam moves each weight by about the rate at every update, and few weights are larger than this
_FALLS = 2  # this many poor evaluations in a row count as a collapse


class Diagnostics:
    def __init__(self, plan: Plan, run_dir: str, best_return: float = -math.inf) -> None:
        """`best_return` is the best evaluation of the run's earlier starts."""
        self._plan, self._run_dir = plan, run_dir
        self._waits, self._believable_q = Waits(), _believable_q(plan)
        self._warned_of: set[str] = set()
        self._best_return, self._worst_return, self._falls = best_return, math.inf, 0
        self.bottleneck: str | None = None
        if (rate := plan.config.optimizer.lr) >= _LARGEST_RATE:
            log.warning(f"training is likely to diverge with optimizer.lr={rate:g}. Most tasks need 1e-3 or less.")

    def add_effort(self, role: str, effort: Effort) -> None:
        self._waits.add(role, effort)

    def check_bottleneck(self, ending: bool = False) -> None:
        """The bottleneck is logged only when it moves to another role."""
        if self._waits.seconds["learner"] > (0 if ending and not self.bottleneck else _SECONDS_TO_JUDGE):
            before, self.bottleneck = self.bottleneck or "", name_bottleneck(self._plan, self._waits.take())
            if before.partition(":")[0] != self.bottleneck.partition(":")[0]:
                log.info(self.bottleneck)

    def check_learner(self, progress: Progress) -> None:
        metrics, counters = progress.report.metrics, progress.counters
        q = metrics.get("q", 0) * metrics.get("reward_scale", 1)
        if counters.env_steps == 0 and abs(q) > self._believable_q:
            self._warn_once(
                "divergence",
                f"Q on the data is {q:,.0f} at update {counters.updates:,}, far beyond any return that "
                "its rewards allow. The values are diverging: expect later policies to be worse than the best one.",
            )

    def check_evaluation(self, score: Score, result: Result | None) -> None:
        objective = self._plan.config.eval.objective
        if result is None:
            self._warn_once(
                "objective",
                f"episodes of an evaluation gave no finite {objective}, so its policy cannot be the best.",
            )
        if not (result and result.excess):  # a return that breaks a limit is meant to fall
            self._best_return = max(self._best_return, score.return_mean)
        best_return = self._best_return
        self._worst_return = min(self._worst_return, score.return_mean)
        loss, range_seen = best_return - score.return_mean, best_return - self._worst_return
        fell = loss > max(0.9 * range_seen, 0.5 * abs(best_return), 3 * score.return_std)
        self._falls = self._falls + 1 if fell else 0
        if self._falls >= _FALLS:
            self._warn_once(
                "collapse",
                f"evaluations have fallen from {best_return:,.1f} to {score.return_mean:,.1f}. The best "
                "policy is kept. To train on from it, give a lower optimizer.lr to: "
                f"stampede resume {shlex.quote(self._run_dir)} --from best",
            )
        if score.cut_episodes:
            self._warn_once(
                "cuts",
                f"{score.cut_episodes} of an evaluation's {score.episodes} episodes did not end by eval.max_steps or "
                "eval.max_idle_steps, or failed. Such episodes count with their return so far; see eval/cut_episodes.",
            )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning(text)


def _believable_q(plan: Plan) -> float:
    """Three times the largest discounted return of a dataset, since CQL's penalty shifts values on purpose."""
    gamma = getattr(plan.config.algorithm, "gamma", 1)
    return 3 * max(1, plan.dataset.largest_reward) / (1 - gamma) if plan.dataset and gamma < 1 else math.inf
