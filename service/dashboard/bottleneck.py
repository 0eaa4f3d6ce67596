"""From the share of time that each role waits to one sentence on what limits the run."""

from collections import defaultdict
from collections.abc import Mapping

from stampede.actors.report import Effort
from stampede.service.training.plan import Plan

_MUCH, _LITTLE = 0.3, 0.1


class Waits:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._waited: defaultdict[str, float] = defaultdict(float)

    def add(self, role: str, effort: Effort) -> None:
        self.seconds[role] += effort.seconds
        self._waited[role] += effort.waited

    def take(self) -> dict[str, float]:
        """Each role's share of time spent waiting, since the last call."""
        shares = {role: self._waited[role] / seconds for role, seconds in self.seconds.items() if seconds}
        self.seconds.clear()
        self._waited.clear()
        return shares


def name_bottleneck(plan: Plan, waiting: Mapping[str, float]) -> str:
    """`waiting` has the shares of the `actors`, the `learner` and the `replay` actor, each from 0 to 1.

    What comes before the sentence's colon has no figures, so it changes only when the limit moves.
    """
    config, advice = plan.config, plan.learner.experience.advice
    local = config.run.backend == "local"
    learner, actors = waiting["learner"], waiting.get("actors", 1)
    if plan.colocated:
        return _of_learner_that_plays(playing=learner, learning=actors, advice=advice["learning"])
    if waiting.get("replay", 1) < _MUCH and min(learner, actors) > _MUCH:
        remedy = "raise actors.chunk" if config.actors.count else "raise learner.batch_size"
        remedy += advice["serving"]
        return f"The replay actor limits this run: the learner waits {learner:.0%} of the time, so {remedy}."
    if not config.actors.count:
        remedy = "set learner.bf16=true" if config.learner.device == "cuda" else "set learner.device=cuda on a GPU"
        return f"The learner limits this run: it is {1 - learner:.0%} busy, so {remedy} or shrink model.hidden."
    if min(learner, actors) > _MUCH:
        remedy = (
            "set run.backend=ray" if local else "set run.lockstep=false" if config.run.lockstep else advice["waiting"]
        )
        return f"Actors and learner wait for each other: {actors:.0%} and {learner:.0%} of the time, so {remedy}."
    if actors > learner or learner < _LITTLE:  # faster actors could then gain only that little
        cause = f"actors wait {actors:.0%} of the time" if actors > learner else f"it is {1 - learner:.0%} busy"
        return f"The learner limits this run: {cause}, so raise learner.batch_size or {advice['learning']}."
    if config.env.external:
        return f"The clients limit this run: the learner waits {learner:.0%} of the time, so start more of them."
    if config.actors.processes:
        return (
            f"The environments limit this run: the learner waits {learner:.0%} of the time, so raise actors.total_envs."
        )
    remedy = "set run.backend=ray" if local else "raise actors.count"
    return (
        f"The actors limit this run: the learner waits {learner:.0%} of the time, so {remedy} "
        "if there are free CPUs, or else raise actors.envs."
    )


def _of_learner_that_plays(playing: float, learning: float, advice: str) -> str:
    if playing > learning:
        return f"The environments limit this run: they take {playing:.0%} of the time, so raise actors.envs."
    return f"Learning limits this run: it takes {learning:.0%} of the time, so raise learner.batch_size or {advice}."
