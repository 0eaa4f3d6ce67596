"""Estimates a stored policy's value from logged data, without an environment."""

import dataclasses
from pathlib import Path

from stampede.actors.estimation import Estimation, discount_of
from stampede.actors.evaluation import to_the_end
from stampede.datasets.config import DatasetConfig
from stampede.datasets.decisions.files import count_events, is_decision_log
from stampede.datasets.episodes import MOST_JUDGED_STEPS
from stampede.errors import BadInput
from stampede.estimation.estimate import FITS, UPDATES, Estimate
from stampede.estimation.logs import why_none_is_judged, why_not_estimable
from stampede.policies.converted import Converted
from stampede.seeds import own_random_state
from stampede.service.config.load import Overrides, Request, read_overrides
from stampede.service.files.folder import RunFolder
from stampede.service.trained.log_units import conversion_for_logs
from stampede.service.trained.opening import StoredPolicy
from stampede.service.training.learnt import learnt_by, sample_of
from stampede.threads import torch_threads
from stampede.working_folder import as_command

_REMEDY = (
    "Name logs with new episodes in dataset.path=FILE, or train with dataset.holdout=0.25 on ten or more episodes."
)


@as_command()
def estimate(
    run: str | Path,
    gamma: float | None = None,
    seed: int = 0,
    which: str = "best",
    overrides: Overrides | None = None,
    wrapped: bool | None = None,
) -> Estimate:
    """The policy's discounted value beside that of the logged behaviour, by the episodes that it has not learnt from.

    If it has learnt from all of them, the figures are `in_sample`, and there is no verdict.
    `gamma` is by default the run's. `overrides` change settings under `dataset`, to name other logs than the run's.
    `wrapped` says whether the logs are from after `env.wrappers`, and is needed if they do not tell that themselves.
    """
    if gamma is not None and not 0 <= gamma <= 1:
        raise BadInput(f"gamma must lie between 0 and 1, unlike {gamma}.")
    stored = StoredPolicy(folder := RunFolder.of_run(run), which)
    stored.check_limits_kept()
    logs = _logs(stored.request, overrides or {})
    with own_random_state():
        policy = stored.build()
        if policy.memory_size or policy.spec.team:
            raise BadInput("An estimate takes the policy of one agent, without model.memory.")
        if conversion := conversion_for_logs(stored, logs, wrapped):
            policy = Converted(policy, conversion)
        spec = policy.spec.with_critic("own")
        if why := why_not_estimable(spec):
            raise BadInput(why)
        learnt = learnt_by(folder.name, spec, logs)
        rows = sample_of(logs, spec, learnt, MOST_JUDGED_STEPS)
        if in_sample := bool(learnt.lost == logs.path or rows["learnt"].all()):
            rows["learnt"][:] = False
        if why := why_none_is_judged(rows):
            raise BadInput(f"{why} {_REMEDY}")
        gamma = discount_of(stored.config.algorithm) if gamma is None else gamma
        with torch_threads(stored.threads_for(policy)):
            found = to_the_end(Estimation(rows, gamma, policy, FITS, UPDATES).play(seed))
    if in_sample:
        why = f"A verdict needs episodes that the policy has not learnt from, since the others flatter it. {_REMEDY}"
        found = dataclasses.replace(found, verdict="cannot tell", in_sample=True, warnings=[*found.warnings, why])
    if learnt.lost and found.verdict == "better":
        why = f"{learnt.lost} has gone or changed, so these logs may hold rows that the policy learnt from there."
        found = dataclasses.replace(found, verdict="cannot tell", warnings=[*found.warnings, why])
    if conversion and learnt.datasets and found.verdict == "better" and not is_decision_log(logs.path):
        why = "The policy has learnt from logs from after env.wrappers, which may hold the same episodes as these."
        found = dataclasses.replace(found, verdict="cannot tell", warnings=[*found.warnings, why])
    weights = stored.file.weights
    return dataclasses.replace(found, policy=stored.which, env_steps=weights.env_steps, updates=weights.updates or None)


def _logs(stored: Request, overrides: Overrides) -> DatasetConfig:
    changes = read_overrides(overrides)
    logs = dataclasses.replace(stored, overrides=changes).config().dataset
    if unused := [entry.key for entry in changes if not entry.key.startswith("dataset.")]:
        raise BadInput(f"{min(unused)} has no effect on an estimate, which takes settings under dataset.")
    if logs.path is None:
        raise BadInput("This run had no dataset. Name the logs to estimate from with dataset.path=FILE.")
    logs.log_events = count_events(logs.path)  # a decision log may grow between two passes over it
    return logs
