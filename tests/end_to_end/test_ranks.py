"""Several learners on real Ray."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest

from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from tests.end_to_end.commands import LOCAL, QUIET

ENDLESS = (
    f"run.steps=null run.target_return=null run.log_seconds=0.5 checkpoint.every_seconds=1 eval.episodes=0 {QUIET}"
)


def ranks(commands):
    return [psutil.Process(rank["pid"]) for rank in commands.roles["learner"]["ranks"]]


def saved(commands):
    return Checkpoints(Storage(commands.run_dir), 2).read_learner()


def outlives(commands, process, rank, harm):
    commands.wait_until(process, lambda: list(commands.run_dir.glob("checkpoints/learner-*")))
    commands.wait_for_more(process)
    before = ranks(commands)
    os.kill(before[rank].pid, harm)
    commands.wait_until(process, lambda: commands.roles["learner"]["pid"] != before[0].pid)
    commands.wait_until(process, lambda: commands.roles["learner"]["ready"])
    commands.wait_for_more(process)
    assert psutil.wait_procs(before, timeout=20)[1] == []


def stop(commands, process):
    process.send_signal(signal.SIGTERM)
    return commands.finish(process)


@pytest.mark.thorough
def test_a_lost_rank_restarts_all_ranks_and_the_run_resumes_with_one(commands):
    process = commands.start(commands.train_command(f"dqn-cartpole learner.count=2 run.updates=1e9 {ENDLESS}"))
    outlives(commands, process, 1, signal.SIGKILL)
    addresses = {each.laddr.ip.removeprefix("::ffff:") for rank in ranks(commands) for each in rank.net_connections()}
    assert "It goes on from the checkpoint" in stop(commands, process)
    assert addresses == {"127.0.0.1"} and commands.column("restarts/learner")[-1] == 1

    updates = saved(commands).counters.updates
    commands.resume_here(f"learner.count=1 run.updates={updates + 10}")
    assert saved(commands).state["optimizer.steps"] == updates + 10


@pytest.mark.thorough
def test_ranks_that_play_outlive_a_frozen_rank_and_the_loss_of_rank_0(commands):
    words = f"ppo-vector actors.total_envs=64 learner.count=2 run.updates=1e9 faults.silence=8 {ENDLESS}"
    process = commands.start(commands.train_command(words))
    outlives(commands, process, 1, signal.SIGSTOP)
    outlives(commands, process, 0, signal.SIGKILL)
    assert "has not answered" in stop(commands, process)
    assert commands.column("restarts/learner")[-1] == 2


@pytest.mark.thorough
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sharded_run_that_resumes_with_two_ranks_learns_what_it_would_with_one(where, commands):
    words = f"dqn-cartpole replay.shards=2 run.lockstep=true run.target_return=null eval.episodes=0 {QUIET}"
    commands.train(f"{words} {LOCAL} learner.device={where} run.steps=null run.updates=20")
    begun, weights = commands.run_dir, []
    for more in (f"learner.count=1 {LOCAL}", "learner.count=2 run.backend=ray"):
        commands.run_dir = shutil.copytree(begun, commands.folder / more)
        commands.resume(f"{more} run.updates=60")
        weights.append(saved(commands).weights.arrays)
    for name, expected in weights[0].items():
        np.testing.assert_allclose(weights[1][name], expected, rtol=1e-3, atol=2e-5)
