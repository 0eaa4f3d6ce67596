"""When clients' episodes are taken for an evaluation. The gateway plays them, so such a run has no evaluator."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from stampede.actors.config import EvalConfig
from stampede.actors.evaluator import Evaluated
from stampede.actors.score import Score
from stampede.learner.saved import Saved
from stampede.service.serving.external.gateway import Gateway
from stampede.service.supervision.evaluations import EvaluationSchedule
from stampede.service.supervision.group import WorkerGroup

log = logging.getLogger(__name__)


class ClientEvaluations(EvaluationSchedule):
    _RESERVED = 0  # or a run would notice only much later that it has reached its target

    def __init__(
        self, gateway: Gateway, config: EvalConfig, group: WorkerGroup, on_result: Callable[[Saved, Evaluated], None]
    ) -> None:
        super().__init__(config, group, on_result)
        self._gateway = gateway
        self._under_way: tuple[Saved, bool, Future[Score | None]] | None = None

    @property
    def evaluates(self) -> bool:
        return self._config.episodes > 0

    @property
    def heard_at(self) -> float:
        """The gateway itself gives up on clients that have gone."""
        return self._group.now

    @property
    def _has_evaluator(self) -> bool:
        return self.evaluates

    def go_on(self, is_last: bool = False) -> None:
        if not ((saved := self.pending) and self.evaluates):
            return
        if not (self._under_way and self._under_way[0] is saved and self._under_way[1] == is_last):
            self._under_way = saved, is_last, self._gateway.evaluate(saved.weights, is_last)
        if (result := self._under_way[2]).done():
            self.pending = self._under_way = None
            if score := result.result():
                self._end(saved, Evaluated(saved.weights, score, None))
            else:
                log.warning(
                    "The clients have gone, so the latest policy has no score, and may be better than the best."
                )
