"""A run's charts as `wandb leet` draws them, compared with metrics.jsonl."""

import json
import signal
import subprocess
import sys
import time
from collections import defaultdict

import psutil
import pytest

import stampede
from tests.end_to_end.commands import LOCAL, Commands, marked_processes
from tests.harness import train_briefly
from tests.logs import clean_log, saved

AXES = {"env_steps", "updates", "eval/policy_steps", "eval/policy_updates"}


def charts_of(start):
    """Each chart's axis, and its points."""
    command = [sys.executable, "-m", "wandb", "leet", "history", start, "--keys", "*", "--limit", "1000"]
    points, after = defaultdict(list), []
    while True:
        page = json.loads(subprocess.run([*command, *after], capture_output=True, check=True).stdout)
        axes = {key: axis for key, axis in page["axes"].items() if key not in AXES}
        for row in page["rows"]:
            for key in row.keys() & axes:
                points[key].append((row[axes[key]], row[key]))
        if not page["has_more"]:
            return axes, points
        after = ["--after", page["next_cursor"]]


def starts_of(run_dir):
    return [charts_of(start) for start in sorted(run_dir.glob("wandb/offline-run-*"))]


def assert_charts_have_each_row_once(run, axis, of_evaluations, lost=()):
    """`lost` has the numbers of the rows that wandb may lack."""
    (first_axes, before), (second_axes, after) = starts_of(run.run_dir)
    for key in {key for row in run.rows for key in row} - AXES:
        wanted = of_evaluations if key.startswith(("eval/", "estimate/")) else axis
        assert {axes[key] for axes in (first_axes, second_axes) if key in axes} == {wanted}, key
        rows = [(number, (row[wanted], row[key])) for number, row in enumerate(run.rows) if key in row]
        kept = [point for place, (number, point) in enumerate(rows) if place < len(before[key]) or number not in lost]
        assert before[key] + after[key] == kept, key
    return before, after


@pytest.mark.parametrize("offline", [False, True])
def test_every_chart_has_its_axis_and_goes_on_after_a_resume_without_a_gap_or_a_repeat(tmp_path, offline):
    run, settings = Commands(tmp_path), {"wandb__mode": "offline", "eval__every_steps": 200}
    if offline:
        data = saved(tmp_path, clean_log([5] * 12, ["timeouts"] * 12))
        settings = {"wandb__mode": "offline", "dataset__path": data, "run__steps": None, "run__updates": 40}
    train_briefly(run.run_dir, *(("bc", None) if offline else ("dqn", "Dial")), **settings)
    time.sleep(1)  # wandb names a start's folder after its second
    stampede.resume(run.run_dir, {"run.updates": 80} if offline else {"run.steps": 1200})

    axes = ("updates", "eval/policy_updates") if offline else ("env_steps", "eval/policy_steps")
    before, after = assert_charts_have_each_row_once(run, *axes)
    for key in ("learner/loss", "estimate/policy_value" if offline else "eval/return"):
        assert before[key][-1][0] < after[key][0][0], key


@pytest.mark.thorough
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_running_run_can_be_watched_and_a_kill_costs_its_charts_only_the_last_seconds(commands, stop):
    words = f"ppo-cartpole {LOCAL} run.target_return=null run.log_seconds=1 eval.every_seconds=2 eval.episodes=2"
    process = commands.start(commands.train_command(f"{words} run.steps=1e9 checkpoint.every_seconds=2"))
    try:
        seen = len(commands.wait_until(process, lambda: commands.column("eval/return")[2:]))
        commands.wait_until(process, lambda: len(starts_of(commands.run_dir)[0][1]["eval/return"]) > seen + 2, 30)
    finally:
        process.send_signal(stop)
    process.communicate()
    last = commands.rows[-1]["seconds"]
    lost = [number for number, row in enumerate(commands.rows) if row["seconds"] > last - 10 and stop == signal.SIGKILL]
    commands.resume(f"run.steps={commands.column('env_steps')[-1] + 20_000}")
    before, after = assert_charts_have_each_row_once(commands, "env_steps", "eval/policy_steps", lost)
    psutil.wait_procs(marked_processes(commands.mark), 30)  # wandb's monitor takes a while to notice a kill
    if stop == signal.SIGTERM:
        assert all(before[key][-1][0] < after[key][0][0] for key in ("learner/loss", "eval/return"))
