"""Sending metrics to wandb, from a thread of its own, so that nothing wandb does can hold up training."""

import contextlib
import dataclasses
import os
import queue
import re
import shlex
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from service.config.schema import Config

_MOST_WAITING_ROWS = 10_000
_SECONDS_TO_FINISH = 30


class Tracker:
    def __init__(self, config: Config, folder: Path, say: Callable[[str], None]) -> None:
        self._config, self._folder, self._say = config, folder, say
        self._rows: queue.Queue[Mapping[str, float] | None] = queue.Queue(_MOST_WAITING_ROWS)
        self._summary: Mapping[str, Any] = {}
        self._thread = threading.Thread(target=self._run, name="wandb", daemon=True)
        self._thread.start()

    def log(self, row: Mapping[str, float] | None) -> None:
        with contextlib.suppress(queue.Full):  # metrics.jsonl has every row
            self._rows.put_nowait(row)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._summary = summary
        self.log(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._say(f"wandb did not finish within {_SECONDS_TO_FINISH} s. All metrics are in metrics.jsonl.")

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
        keyless = mode == "online" and not _has_key(wandb.Settings().base_url)
        run = wandb.init(
            mode="offline" if keyless else mode,
            project=re.sub(r"[/\\#?%:]", "-", config.project)[:128],
            entity=config.entity,
            group=config.group,
            name=self._folder.resolve().name,
            dir=self._folder,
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
        run.define_metric("*", step_metric="updates" if self._config.dataset.path else "env_steps")
        for row in iter(self._rows.get, None):
            run.log(dict(row or {}))
        run.summary.update(dict(self._summary))
        run.finish(exit_code=int(self._summary["status"] == "failed"))


def _has_key(base_url: str) -> bool:
    """Looks where `wandb login` leaves one. wandb itself would prompt, or raise without a terminal."""
    from requests.utils import get_netrc_auth

    variables = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
    return any(map(os.environ.get, variables)) or get_netrc_auth(os.environ.get("WANDB_BASE_URL", base_url)) is not None
