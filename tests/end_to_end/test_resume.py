import os
import signal
import sys

import numpy as np
import psutil
import pytest

from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from tests.end_to_end.commands import LOCAL, QUIET, STAMPEDE, marked_processes
from tests.wandb_files import wandb_history, wandb_records

ENDLESS = "run.steps=null run.target_return=null run.log_seconds=0.5 eval.episodes=1"


def newest(run):
    saved = Checkpoints(Storage(run), 2).read_learner()
    return saved.counters, saved.weights.arrays | saved.state


@pytest.mark.thorough
def test_a_run_goes_on_with_the_other_backend_after_ctrl_c_and_after_sigkill_with_a_damaged_checkpoint(commands):
    process = commands.start(commands.train_command(f"dqn-cartpole {ENDLESS} {LOCAL} actors.count=2"))
    commands.wait_for_more(process)
    assert "still running" in commands.resume_here(status=2)
    process.send_signal(signal.SIGINT)
    commands.finish(process)
    stopped, first_rows = commands.summary, commands.rows
    assert (stopped["status"], stopped["reason"]) == ("stopped", "SIGINT")
    assert newest(commands.run_dir)[0][:2] == (stopped["env_steps"], stopped["updates"])

    process = commands.start(
        [*STAMPEDE, "resume", commands.run_dir, "actors.count=1", "checkpoint.every_seconds=0.5", "run.backend=ray"]
    )
    commands.wait_until(process, (commands.run_dir / "checkpoints" / "learner-000004.safetensors").exists)
    everything = marked_processes(commands.mark)
    assert len(everything) > 6  # so the check for leftovers can see them
    for doomed in everything:
        doomed.kill()
    output = commands.finish(process, -signal.SIGKILL)
    psutil.wait_procs(everything, timeout=5)
    assert f"Resuming at {stopped['env_steps']:,} steps" in output
    assert "The replay buffer is back" in output
    rows = commands.rows
    assert rows[: len(first_rows)] == first_rows
    for key in ("env_steps", "updates", "seconds"):
        assert commands.column(key) == sorted(commands.column(key))
    assert min(row.get("replay/rows", np.inf) for row in rows[len(first_rows) :]) >= 0.9 * stopped["env_steps"]

    os.truncate(max(commands.run_dir.glob("checkpoints/learner-0*.safetensors")), 1000)
    goal = rows[-1]["updates"] + 50
    output = commands.resume_here(f"run.updates={goal}")
    assert "is damaged" in output and "Falling back" in output
    assert (commands.summary["status"], commands.summary["updates"]) == ("finished", goal)
    assert len({record.run.run_id for record in wandb_records(commands.run_dir) if record.HasField("run")}) == 1
    assert wandb_history(commands.run_dir)[-1]["updates"] == goal


@pytest.mark.parametrize(
    "words",
    [
        "dqn-cartpole env.wrappers=[tests.envs:ShiftedByHash,tests.envs:WarnsOnRay] env.check_seeding=false",
        *(
            pytest.param(words, marks=pytest.mark.thorough)
            for words in (
                "ppo-cartpole algorithm.max_lag=1",
                "dqn-cartpole replay.mirror=false",
                "dqn-cartpole replay.shards=3",
            )
        ),
    ],
)
def test_in_lockstep_both_backends_end_with_identical_weights_and_the_actors_warning_is_printed_once(commands, words):
    ends = []
    commands.environment.pop("PYTHONHASHSEED", None)
    for backend in ("ray", "local"):
        commands.run_dir = commands.folder / backend
        output = commands.train(
            f"{words} {ENDLESS} {QUIET} run.backend={backend} run.lockstep=true actors.count=2 run.steps=3000"
        )
        ends.append(newest(commands.run_dir))
        assert output.count("Warning: process") == (backend == "ray" and "WarnsOnRay" in words)
    assert ends[0][0][:2] == ends[1][0][:2] > (3000, 50)
    np.testing.assert_equal(ends[0][1], ends[1][1])


THROUGH_A_URI = """
import fsspec
from stampede import resume, train

# Updates set no schedule here, so that both budgets of updates give the same learning rates.
settings = {"run.lockstep": True, "actors.count": 2, "run.steps": 8000, "run.target_return": None}
settings |= {"optimizer.lr_end": None, "replay.beta_end": 0.4, "eval.episodes": 1, "run.backend": "local"}
train("dqn-cartpole", settings | {"run.updates": 101, "run.dir": "whole"})
train("dqn-cartpole", settings | {"run.updates": 100, "run.dir": "memory://parts"})
resume("memory://parts", {"run.updates": 101})
fsspec.filesystem("memory").get("/parts", "parts", recursive=True)
"""


def test_the_update_after_a_resume_from_a_uri_equals_the_uninterrupted_one(commands):
    commands.run([sys.executable, "-c", THROUGH_A_URI], HOME=str(commands.folder))
    (counters, whole), (resumed_counters, resumed) = (newest(commands.folder / name) for name in ("whole", "parts"))
    assert counters[:2] == resumed_counters[:2] and counters.updates == 101
    del whole["clock.progress"], resumed["clock.progress"]
    np.testing.assert_equal(resumed, whole)
    commands.run_dir = commands.folder / "parts"
    assert {100, 101} <= set(commands.column("updates"))
