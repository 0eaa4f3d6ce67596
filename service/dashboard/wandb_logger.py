"""Sending metrics to wandb, from a thread of its own, so that nothing wandb does can hold up training."""

import contextlib
import dataclasses
import io
import os
import queue
import re
import shlex
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stampede.service.config.schema import Config
from stampede.service.dashboard.curve import EVALUATION_AXES
from stampede.service.files.storage import Storage

_MOST_WAITING_ROWS = 10_000
_SECONDS_TO_FINISH = 30
_AXES = (*EVALUATION_AXES, *EVALUATION_AXES.values())


class WandbLogger:
    def __init__(self, config: Config, run_id: str, folder: Storage, say: Callable[[str], None]) -> None:
        self._config, self._id, self._folder, self._say = config, run_id, folder, say
        self._jobs: queue.Queue[Callable[[Any], None] | None] = queue.Queue(_MOST_WAITING_ROWS)
        self._summary: Mapping[str, Any] = {}
        self._notes: dict[str, str | None] = {}
        self._thread = threading.Thread(target=self._run, name="wandb", daemon=True)
        self._thread.start()

    def log(self, row: Mapping[str, float]) -> None:
        self._queue(lambda run: run.log(dict(row)))

    def log_video(self, mp4: bytes, row: Mapping[str, float]) -> None:
        """At the same place on the charts as `row`."""

        def job(run: Any) -> None:
            from wandb import Video

            run.log({key: row[key] for key in _AXES} | {"eval/video": Video(io.BytesIO(mp4), format="mp4")})

        self._queue(job)

    def flush(self) -> None:
        """wandb sends rows by itself."""

    def note(self, name: str, text: str | None) -> None:
        if text != self._notes.get(name):
            self._notes[name] = text
            self._queue(lambda run: run.summary.update({name: text}))

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._summary = summary
        self._queue(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._say(f"wandb did not finish within {_SECONDS_TO_FINISH} s. All metrics are in metrics.jsonl.")

    def _queue(self, job: Callable[[Any], None] | None) -> None:
        with contextlib.suppress(queue.Full):  # metrics.jsonl has every row
            if self._thread.is_alive():
                self._jobs.put_nowait(job)

    def _run(self) -> None:
        mode = self._config.wandb.mode
        mode = os.environ.get("WANDB_MODE", "online") if mode == "auto" else mode
        if mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        shared = "WANDB_SERVICE" in os.environ  # then wandb's process is the caller's, and must live on
        try:
            import wandb  # takes a second, which this thread can spare

            try:
                self._track(wandb, mode)
            finally:
                if not shared:
                    wandb.teardown()
        except Exception as error:
            self._say(f"wandb failed, and training goes on without it: {error}")

    def _track(self, wandb: Any, mode: str) -> None:
        config = self._config.wandb
        keyless = mode == "online" and not has_key(wandb.Settings().base_url)
        mode = "offline" if keyless else mode
        run = wandb.init(
            mode=mode,
            id=self._id,
            resume="allow" if mode == "online" else None,  # offline, the id joins the parts when they are uploaded
            allow_val_change=True,
            project=project_of(config.project),
            entity=config.entity,
            group=config.group,
            name=self._folder.name.rstrip("/").rpartition("/")[2],
            dir=self._folder.local,
            config=dataclasses.asdict(self._config),
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        if run.offline:
            reason = " (no API key)" if keyless else ""
            self._say(f"wandb is offline{reason}. To upload later: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
        else:
            self._say(f"wandb: {run.url}")
        # wandb's own step must never go back, so charts use our counter instead.
        run.define_metric("*", step_metric=axis_of(self._config))
        run.define_metric("eval/*", step_metric=EVALUATION_AXES[axis_of(self._config)])
        while job := self._jobs.get():
            job(run)
        run.summary.update(dict(self._summary))
        run.finish(exit_code=int(self._summary["status"] == "failed"))


def axis_of(config: Config) -> str:
    """What charts are drawn over."""
    return "updates" if config.dataset.path else "env_steps"


def project_of(name: str) -> str:
    """Without what wandb refuses, such as the slash of ALE/Pong-v5."""
    return re.sub(r"[/\\#?%:]", "-", name)[:128]


def has_key(base_url: str) -> bool:
    """Looks where `wandb login` leaves one. wandb itself would prompt, or raise without a terminal."""
    from requests.utils import get_netrc_auth

    variables = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
    return any(map(os.environ.get, variables)) or get_netrc_auth(os.environ.get("WANDB_BASE_URL", base_url)) is not None
