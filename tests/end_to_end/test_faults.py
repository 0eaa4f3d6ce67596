import os
import signal

import psutil
import pytest

from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from tests.end_to_end.commands import QUIET, marked_processes
from tests.logs import clean_log, saved

ENDLESS = (
    "run.steps=null run.updates=null run.target_return=null run.log_seconds=0.5 checkpoint.every_seconds=1 "
    "env.wrappers=[tests.envs:Unhurried] wandb.mode=disabled"
)


def replaced(commands, process, role, harm=signal.SIGKILL):
    """Signals a role's process, and waits for its successor to be ready and for learning to go on."""
    pid = commands.roles[role]["pid"]
    os.kill(pid, harm)
    commands.wait_until(process, lambda: commands.roles[role]["pid"] != pid and commands.roles[role]["ready"])
    commands.wait_for_more(process)


def long_tmpdir(tmp_path):
    """As a scheduler gives to each job. Ray's sockets do not fit under it."""
    (scratch := tmp_path / ("scratch" * 12)).mkdir()
    return str(scratch)


def stopped_by_a_scheduler(commands, process, name):
    """Signals every process of the run, which must save its last update and leave none behind."""
    everything = marked_processes(commands.mark)
    for doomed in everything:
        doomed.send_signal(signal.Signals[name])
    output, error = process.communicate(timeout=60)
    assert (process.returncode, commands.summary["reason"], "received at" in error) == (0, name, False), output + error
    assert Checkpoints(Storage(commands.run_dir), 2).read_learner().counters[1] == commands.summary["updates"]
    assert commands.summary["status"] == "stopped"
    assert psutil.wait_procs(everything, timeout=5)[1] == []
    return output


def test_dqn_outlives_every_role_reads_its_dataset_again_and_is_stopped_by_a_scheduler(commands, tmp_path):
    data = f"dataset.path={saved(tmp_path, clean_log(discrete=True))} dataset.offline_updates=20"
    words = f"cql-cartpole {data} {ENDLESS} eval.every_seconds=1 eval.episodes=1 eval.max_steps=20"
    process = commands.start(commands.train_command(words), TMPDIR=long_tmpdir(tmp_path))
    commands.wait_until(process, lambda: commands.column("updates")[-1] > 50 and commands.column("replay/rows")[-1])
    commands.wait_until(process, lambda: list(commands.run_dir.glob("checkpoints/replay-*/index.safetensors")))

    rows, seen = commands.column("replay/rows")[-1], len(commands.column("replay/rows"))
    replaced(commands, process, "learner")
    assert min(commands.column("replay/rows")[seen:]) >= rows
    version = max(commands.column("actors/weight_version"))
    for role in ("replay actor", "actor 0", "evaluator"):
        replaced(commands, process, role)
    evaluations = len(commands.column("eval/return"))
    commands.wait_until(process, lambda: len(commands.column("eval/return")) > evaluations)
    commands.wait_for_more(process, "env_steps")

    output = stopped_by_a_scheduler(commands, process, "SIGTERM")
    assert "It goes on from the checkpoint" in output and "The replay buffer is back" in output
    assert commands.column("actors/weight_version")[-1] > version
    assert commands.column("learner/dataset_share")[-1] == 0.5
    assert [commands.column(f"restarts/{role}")[-1] for role in ("actors", "learner", "replay", "evaluator")] == [1] * 4


@pytest.mark.thorough
def test_ppo_outlives_a_crash_a_hang_and_a_frozen_learner_and_is_saved_when_it_fails(commands, tmp_path):
    (orders := tmp_path / "orders").mkdir()
    words = f"env.factory=tests.envs:Sabotaged env.kwargs.folder={orders}"
    words += " actors.count=2 actors.envs=4 actors.chunk=32 actors.processes=false learner.batch_size=128"
    process = commands.start(
        commands.train_command(f"ppo-cartpole {words} {ENDLESS} faults.silence=6 eval.every_seconds=1e6")
    )
    commands.wait_for_more(process)
    for count, order in enumerate(("crash", "hang"), 1):
        (orders / order).touch()
        commands.wait_until(process, lambda count=count: commands.column("restarts/actors")[-1] == count)
        commands.wait_until(process, lambda: sum(role["ready"] for role in commands.roles.values()) == 5)
    replaced(commands, process, "learner", signal.SIGSTOP)
    replaced(commands, process, "replay actor")

    (orders / "nan").touch()
    output = commands.finish(process, status=1)
    assert "observation is NaN" in output
    assert Checkpoints(Storage(commands.run_dir), 2).read_learner().counters[1] >= commands.summary["updates"]
    assert "ZeroDivisionError: the simulator broke" in output
    assert "The learner has not answered for faults.silence=6 seconds" in output
    assert commands.summary["restarts"] == 4
    assert commands.column("learner/log_prob_mismatches")[-1] == 0  # all play the weights that the learner has


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "restarts", "shown"),
    [
        ("raise", 1, ['envs.py", line', 'raise ZeroDivisionError("the simulator broke")', "faults.restarts=1"]),
        ("nan", 0, ["Environment 0 of tests.envs:Faulty in actor 0, at step 3 of an episode: observation is NaN"]),
        ("exit_on_ray", 1, ["The actor 0 died"]),
    ],
)
def test_an_environment_that_always_fails_ends_the_run_with_the_cause(commands, fault, restarts, shown):
    words = f"env.factory=tests.envs:Faulty env.kwargs.fault={fault} faults.restarts=1 eval.every_seconds=1e6"
    output = commands.train(f"dqn-cartpole {words}", status=1)
    assert all(text in output for text in shown), output
    assert "supervisor.py" not in output
    assert (commands.summary["status"], commands.summary["restarts"]) == ("failed", restarts)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_every_process_leaves_the_replay_table(commands, name):
    words = f"dqn-cartpole run.steps=null run.target_return=null run.log_seconds=0.2 {QUIET}"
    process = commands.start(commands.train_command(words))
    commands.wait_for_more(process)
    stopped_by_a_scheduler(commands, process, name)
    assert list(commands.run_dir.glob("checkpoints/replay-*/index.safetensors"))


@pytest.mark.thorough
def test_a_raylet_that_dies_ends_the_run_with_a_sentence_and_a_summary(commands):
    words = f"dqn-cartpole run.steps=null run.target_return=null run.log_seconds=0.2 {QUIET}"
    process = commands.start(commands.train_command(words))
    commands.wait_for_more(process)
    next(each for each in marked_processes(commands.mark) if each.name() == "raylet").kill()
    output = commands.finish(process, status=1)
    assert (commands.summary["status"], "Traceback" in output) == ("failed", False), output


@pytest.mark.thorough
def test_sigterm_while_ray_starts_is_a_stop(commands):
    process = commands.start(commands.train_command(f"dqn-cartpole {QUIET}"))
    commands.wait_until(process, (commands.run_dir / "config.yaml").exists)
    process.terminate()
    assert "Traceback" not in commands.finish(process)
    assert (commands.summary["status"], commands.summary["reason"]) == ("stopped", "SIGTERM")
