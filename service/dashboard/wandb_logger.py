"""Sending metrics to wandb, from a thread of its own, so that nothing wandb does can hold up training."""

import contextlib
import dataclasses
import io
import logging
import os
import queue
import re
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stampede.redaction import redacted
from stampede.service.config.schema import Config
from stampede.service.dashboard.axes import EVALUATION_AXES, axis_for, axis_of
from stampede.service.files.storage import Storage

log = logging.getLogger(__name__)

_MOST_WAITING_ROWS = 10_000
_SECONDS_TO_FINISH = 30
_AXES = (*EVALUATION_AXES, *EVALUATION_AXES.values())


class WandbLogger:
    def __init__(self, config: Config, run_id: str, folder: Storage) -> None:
        self._config, self._id, self._folder = config, run_id, folder
        self._jobs: queue.Queue[Callable[[Any], None] | None] = queue.Queue(_MOST_WAITING_ROWS)
        self._summary: Mapping[str, Any] = {}
        self._bottleneck: str | None = None
        self._charted = {*_AXES}
        self._thread = threading.Thread(target=self._run, name="wandb", daemon=True)
        self._thread.start()

    def log(self, row: Mapping[str, float]) -> None:
        self._queue(lambda run: self._log(run, row))

    def log_video(self, mp4: bytes, row: Mapping[str, float]) -> None:
        """The video is put at the same place on the charts as `row`."""

        def job(run: Any) -> None:
            from wandb import Video

            self._log(run, {key: row[key] for key in _AXES} | {"eval/video": Video(io.BytesIO(mp4), format="mp4")})

        self._queue(job)

    def set_bottleneck(self, sentence: str | None) -> None:
        if sentence != self._bottleneck:
            self._bottleneck = sentence
            self._queue(lambda run: run.summary.update({"bottleneck": redacted(sentence)}))

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._summary = summary
        self._queue(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            log.warning(f"wandb did not finish within {_SECONDS_TO_FINISH} s. All metrics are in metrics.jsonl.")

    def _log(self, run: Any, row: Mapping[str, Any]) -> None:
        """Each metric is given its axis by name, because wandb picks at random among patterns that overlap."""
        for key in row.keys() - self._charted:
            self._charted.add(key)
            name = "".join(key.partition("*")[:2])  # wandb allows a star only at the end
            run.define_metric(name, step_metric=axis_for(key, axis_of(self._config)))
        run.log(dict(row))

    def _queue(self, job: Callable[[Any], None] | None) -> None:
        with contextlib.suppress(queue.Full):  # metrics.jsonl has every row
            if self._thread.is_alive():
                self._jobs.put_nowait(job)

    def _run(self) -> None:
        if self._config.wandb.mode == "disabled":
            return
        try:
            with imported_wandb() as wandb:  # its import takes a second, which this thread can spare
                self._track(wandb)
        except Exception as error:
            log.warning(f"wandb failed, and training goes on without it: {error}")

    def _track(self, wandb: Any) -> None:
        """wandb's own settings files and environment variables decide whatever our config leaves unset."""
        config, theirs = self._config.wandb, wandb.setup().settings
        mode = theirs.mode if config.mode == "auto" else config.mode
        if mode == "disabled":
            return
        keyless = mode not in ("offline", "dryrun") and not has_key(wandb)
        run = wandb.init(
            mode="offline" if keyless else mode,
            id=theirs.run_id or self._id,
            resume="allow",  # also offline, so that an upload appends to the rows of earlier starts
            allow_val_change=True,
            project=project_of(config.project, wandb),
            entity=config.entity,
            group=redacted(config.group),
            name=redacted(theirs.run_name or self._folder.basename),
            dir=os.environ.get("WANDB_DIR") or self._folder.local,
            config=redacted(dataclasses.asdict(self._config)),
            reinit="create_new",
            # The console, the command line in wandb's metadata, and the user's script or its diff may hold secrets.
            settings=wandb.Settings(console="off", x_disable_meta=True, save_code=False, silent=True),
        )
        if run.offline:
            reason = " (no API key)" if keyless else ""
            starts = f"{shlex.quote(str(Path(run.dir).parents[1]))}/offline-run-*-{shlex.quote(run.id)}"
            log.info(f"wandb is offline{reason}. To upload later: wandb sync {starts}")
        else:
            log.info(f"wandb: {run.url}")
        while job := self._jobs.get():
            job(run)
        run.summary.update(redacted(dict(self._summary)))
        run.finish(exit_code=int(self._summary["status"] == "failed"))


def project_of(name: str | None, wandb: Any) -> str:
    """The project's name, without the characters that wandb refuses, such as the slash of ALE/Pong-v5."""
    return re.sub(r"[/\\#?%:]", "-", name or wandb.setup().settings.project or "stampede")[:128]


def wandb_variables() -> dict[str, str]:
    """The environment variables that give another process the wandb settings of this one."""
    with imported_wandb() as wandb:
        settings = wandb.setup().settings
        mode = "offline" if settings.mode == "online" and not has_key(wandb) else settings.mode
    variables = {
        "WANDB_BASE_URL": settings.base_url,
        "WANDB_PROJECT": settings.project,
        "WANDB_ENTITY": settings.entity,
    }
    return {name: value for name, value in (variables | {"WANDB_MODE": mode}).items() if value and value != "online"}


def has_key(wandb: Any) -> bool:
    """Whether wandb finds a login. Nobody is prompted, and nothing is sent."""
    settings = wandb.setup().settings
    before = settings.mode, settings.silent
    settings.mode, settings.silent = "online", True  # wandb looks for a login only in online mode
    try:
        return bool(settings.api_key or wandb.login(prompt=False, verify=False))
    finally:
        settings.mode, settings.silent = before


@contextlib.contextmanager
def imported_wandb() -> Iterator[Any]:
    """Ends wandb's service process afterwards, or Ray's workers would inherit it, unless the caller started it."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    shared = "WANDB_SERVICE" in os.environ
    import wandb

    try:
        yield wandb
    finally:
        if not shared:
            wandb.teardown()
