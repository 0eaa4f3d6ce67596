"""The settings with which a run goes on, and whether it has anything left to do."""

import dataclasses
from pathlib import Path

from stampede.errors import BadInput
from stampede.service.config.load import Overrides, Request, read_overrides
from stampede.service.config.schema import Config
from stampede.service.files.folder import CONFIG, ON_END_OWED, RunFolder, Summary
from stampede.service.files.identity import refusal
from stampede.service.files.stored import stored_request
from stampede.service.files.trust import check_code, still_named
from stampede.service.objective import Objective
from stampede.service.training.watchdog import Watchdog


def resumed_request(run: str | Path, overrides: Overrides) -> Request:
    changes = read_overrides(overrides)
    if any(entry.key == "run.dir" for entry in changes):
        raise BadInput("run.dir cannot change when a run resumes. Move or copy its folder, and resume that.")
    patience = Request("run", [], [], [each for each in changes if each.key == "run.patience"]).config().run.patience
    with Watchdog(patience, "Reading the run"):
        stored = stored_request(folder := RunFolder.of_run(run))
    for entry in changes:
        if entry.key == "algorithm.name" and entry.node.value != (name := stored.config().algorithm.name):
            raise refusal(entry.key, name, entry.node.value)  # or the old algorithm's keys would be blamed
    request = dataclasses.replace(stored, overrides=changes + read_overrides({"run.dir": folder.name}))
    return _checked(folder, stored.config(), request)


def as_stored(request: Request) -> Request:
    """With `run.resume`, an existing run's stored settings replace the preset's, which may have changed since."""
    asked = request.config()
    if not (asked.run.resume and asked.run.dir):
        return request
    folder = RunFolder(asked.run.dir)
    with Watchdog(asked.run.patience, "Reading the run"):
        if not folder.exists(CONFIG) or folder.never_began:
            return request
        stored = stored_request(folder)
    before = stored.config()
    for key, was, now in (
        ("algorithm.name", before.algorithm.name, asked.algorithm.name),
        ("env.id", before.env.id, asked.env.id),
    ):
        if was != now:
            raise refusal(key, was, now)
    # The run fitted these settings to its task when it began, so the stored values win over the same command's.
    fitted = {"model.widen", "model.hidden"} if asked.model.widen else set()
    fitted.add("dataset.log_events")
    for kind in ("vectors", "grids"):  # a run with model.input_version 2 may have added parts to these lists
        if set(getattr(asked.model, kind)) <= set(getattr(before.model, kind)):
            fitted.add(f"model.{kind}")
    file, overrides = (
        [entry for entry in layer if entry.key not in fitted] for layer in (request.file, request.overrides)
    )
    return _checked(folder, before, Request(request.name, stored.base, file, overrides))


def _checked(folder: RunFolder, stored: Config, request: Request) -> Request:
    config = request.config()
    with Watchdog(config.run.patience, "Checking the run's code"):
        check_code(folder, still_named(stored, config, request.given(config)))
    return request


def already_finished(folder: RunFolder, config: Config) -> Summary | None:
    """The run's summary, if it ended at a limit that still stands, and its policies are judged as before."""
    summary = folder.read_summary()
    if summary and folder.exists(ON_END_OWED):
        summary = dataclasses.replace(summary, **folder.read_json(ON_END_OWED))
    if summary is None or summary.status != "finished" or not (summary.updates or config.run.init_from):
        return None
    limit, stored = summary.reason.removeprefix("run."), stored_request(folder).config()
    before, now = getattr(stored.run, limit), getattr(config.run, limit)
    objective = Objective(config.eval, config.constraints)
    if objective.criteria != Objective(stored.eval, stored.constraints).criteria:
        return None
    if limit == "target_objective":
        return summary if summary.best and objective.reaches(summary.best.objective, now) else None
    reached = {"steps": summary.env_steps, "updates": summary.updates, "target_return": summary.eval_return}
    got = reached.get(limit, before)
    return None if now is None or got is None or now > got else summary
