import http.server
import json
import os
import shlex
import subprocess
import sys
import threading
import time
from fnmatch import fnmatch
from unittest import mock

import pytest

from stampede.service.config.load import load_config
from stampede.service.dashboard.wandb_logger import WandbLogger, wandb_variables
from stampede.service.files.storage import Storage
from tests.wandb_files import wandb_history, wandb_records
from tests.wandb_server import serving


@pytest.fixture
def refusing_server(monkeypatch, tmp_path):
    """Stands in for wandb's server, in an environment that asks for online mode and holds no key."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.calls += 1
            self.send_error(401)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.calls = 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()


def track(folder, *overrides, rows=None, summary=()):
    with mock.patch("stampede.service.dashboard.wandb_logger.log") as log:
        tracker = WandbLogger(load_config("dqn-cartpole", overrides), "abc123", Storage(folder))
        for row in rows or [{"env_steps": steps, "train/return": steps / 10} for steps in (100, 200)]:
            tracker.log(row)
        tracker.finish({"status": "finished", **dict(summary)})
    return [call.args[0] for call in log.method_calls]


def test_without_a_key_it_is_offline_and_says_so_once(tmp_path, refusing_server):
    (line,) = track(tmp_path, "wandb.project=ALE/Pong-v5")
    assert line.startswith("wandb is offline (no API key). To upload later: wandb sync")
    assert refusing_server.calls == 0
    assert [(row["env_steps"], row["train/return"]) for row in wandb_history(tmp_path)] == [(100, 10), (200, 20)]


def test_each_metric_has_one_axis(tmp_path):
    keys = ["train/return", "eval/return", "eval/info/a*b", "steps_per_second"]
    track(tmp_path, rows=[dict.fromkeys(["env_steps", "eval/policy_steps", *keys], 1)] * 2)
    defined = [record.metric for record in wandb_records(tmp_path) if record.metric.step_metric]
    axes = [[each.step_metric for each in defined if fnmatch(key, each.name or each.glob_name)] for key in keys]
    assert axes == [["env_steps"], ["eval/policy_steps"], ["eval/policy_steps"], ["env_steps"]]


def test_the_printed_command_uploads_all_starts_of_an_offline_run_end_to_end(tmp_path):
    folder = tmp_path / "my run"
    folder.mkdir()
    track(folder)
    time.sleep(1)  # wandb names a start's folder after its second
    (line,) = track(folder, rows=[{"env_steps": 300}])
    with serving() as server:
        command = f"{shlex.quote(sys.executable)} -m {line.partition('later: ')[2]}"
        subprocess.run(
            command, shell=True, check=True, cwd=tmp_path, env=os.environ | server.variables | {"HOME": str(tmp_path)}
        )
    rows = [json.loads(line) for line in server.history]
    assert [(row["_step"], row["env_steps"]) for row in rows] == [(0, 100), (1, 200), (2, 300)]


def test_no_file_of_wandb_s_holds_a_secret(tmp_path, monkeypatch):
    words = ["env.kwargs.password=FAKEPW123", "env.kwargs.url=postgres://me:FAKEPW456@db/x"]
    monkeypatch.setattr(sys, "argv", ["stampede", "train", *words])
    track(tmp_path, *words, summary={"reason": "FAKEPW123 was refused"})
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"FAKEPW" not in written and b"postgres://me:***@db/x" in written and b"*** was refused" in written


def test_with_a_key_it_goes_online_and_a_refusal_only_costs_a_line(tmp_path, refusing_server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    (line,) = track(tmp_path)
    assert refusing_server.calls > 0
    assert line.startswith("wandb failed, and training goes on")


def test_disabled_writes_and_says_nothing(tmp_path):
    assert track(tmp_path, "wandb.mode=disabled") == list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("command", "lines"), [("offline", 1), ("disabled", 0)])
def test_nothing_is_sent_after_wandb_was_told_not_to(tmp_path, refusing_server, monkeypatch, command, lines):
    subprocess.run([sys.executable, "-m", "wandb", command], check=True)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    said = track(tmp_path)
    assert (refusing_server.calls, [line[:17] for line in said]) == (0, ["wandb is offline."] * lines)


def test_a_login_in_wandb_s_own_settings_file_counts(tmp_path, refusing_server):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb" / "settings").write_text(f"[default]\napi_key = {'0' * 40}\n")
    track(tmp_path)
    assert refusing_server.calls > 0


@pytest.mark.parametrize(("ours", "project"), [([], "theirs"), (["wandb.project=ours"], "ours")])
def test_wandb_s_variables_decide_what_the_config_leaves_open(tmp_path, monkeypatch, ours, project):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    monkeypatch.setenv("WANDB_NAME", "named")
    track(tmp_path, *ours)
    run = next(record.run for record in wandb_records(tmp_path) if record.HasField("run"))
    assert (run.project, run.display_name) == (project, "named")


@pytest.mark.parametrize(
    ("shell", "mode"),
    [({"WANDB_MODE": "disabled"}, "disabled"), ({}, "offline"), ({"WANDB_API_KEY": "0" * 40}, None)],
)
def test_a_sweep_s_trials_are_told_what_the_user_s_shell_allows(refusing_server, monkeypatch, shell, mode):
    for name, value in (shell | {"WANDB_PROJECT": "mine"}).items():
        monkeypatch.setenv(name, value)
    told = wandb_variables()
    assert (told.get("WANDB_MODE"), told["WANDB_PROJECT"], refusing_server.calls) == (mode, "mine", 0)
    assert told["WANDB_BASE_URL"].endswith(f":{refusing_server.server_port}")
