import shutil
import signal
import sys
import time

import pytest

from tests.end_to_end.commands import ROOT, marked_processes
from tests.wandb_files import wandb_history


def test_dqn_with_two_actors_learns_and_leaves_a_whole_record(commands):
    output = commands.train("dqn-cartpole actors.count=2 run.steps=4e4 run.target_return=null run.log_seconds=0.5")

    summary, rows = commands.summary, commands.rows
    assert (summary["status"], summary["reason"]) == ("finished", "run.steps")
    assert 40_000 <= summary["env_steps"] < 40_000 + 16 * 16
    assert summary["updates"] == (summary["env_steps"] - 1000) * 8 // 256
    assert summary["steps_per_second"] > 0
    assert summary["eval_return"] == commands.column("eval/return")[-1]
    assert summary["best_eval_return"] == max(commands.column("eval/return"))
    assert all({"env_steps", "updates", "seconds"} <= set(row) for row in rows)
    assert commands.column("actors/epsilon")[0] > commands.column("actors/epsilon")[-1] == pytest.approx(0.05)
    assert commands.column("actors/weight_version")[-1] > 20
    assert [
        {key: row[key] for key in mine} for row, mine in zip(wandb_history(commands.run_dir), rows, strict=True)
    ] == rows
    assert output.count("wandb is offline") == 1

    score = commands.evaluate("--episodes", "30")
    assert score["episodes"] == 30
    assert score["return_mean"] > 60  # random play gets 22


def test_ppo_with_lag_reaches_its_target(commands):
    commands.train(
        "ppo-cartpole actors.count=2 actors.envs=16 algorithm.max_lag=1 run.target_return=200 run.log_seconds=0.5"
    )
    assert commands.summary["reason"] == "run.target_return"
    assert commands.summary["best_eval_return"] >= 200
    assert 0 < max(commands.column("learner/policy_lag")) <= 1


def test_served_batches_on_a_cluster_that_was_already_running(commands, ray_head):
    shutil.copytree(ROOT / "examples" / "warehouse", commands.folder, dirs_exist_ok=True)
    output = commands.train("warehouse.yaml replay.mirror=false run.steps=null run.updates=70", **ray_head)
    assert "batches that the replay actor serves" in output
    assert (commands.summary["reason"], commands.summary["updates"]) == ("run.updates", 70)
    assert commands.column("replay/highest_priority")[-1] > 1


def test_more_than_the_cluster_has_is_refused(commands, ray_head):
    assert "enough for" in commands.train("dqn-cartpole actors.count=30", status=2, **ray_head)
    assert not commands.run_dir.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_cleanly_with_its_policy(commands, number):
    process = commands.start(commands.train_command("ppo-pendulum run.steps=null run.log_seconds=0.5"))
    deadline = time.monotonic() + 120
    while not (commands.run_dir / "metrics.jsonl").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    assert len(marked_processes(commands.mark)) > 6  # so the check for leftovers can see them
    process.send_signal(number)
    commands.finish(process)
    assert (commands.summary["status"], commands.summary["reason"]) == ("stopped", number.name)
    assert (commands.run_dir / "checkpoints" / "policy-latest.safetensors").exists()


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("raise", ['envs.py", line', 'raise ZeroDivisionError("the simulator broke")']),
        ("nan", ["Environment 0 of tests.envs:Faulty in actor 0, at step 3 of an episode: observation is NaN"]),
        ("exit", ["The actor 0 died"]),
    ],
)
def test_a_failing_environment_fails_the_run_with_the_cause(commands, fault, shown):
    output = commands.train(f"dqn-cartpole env.factory=tests.envs:Faulty env.kwargs.fault={fault}", status=1)
    assert all(text in output for text in shown), output
    assert "supervisor.py" not in output
    assert (commands.summary["status"], commands.summary["env_steps"]) == ("failed", 0)


def test_the_maze_example_trains_for_a_time(commands):
    shutil.copytree(ROOT / "examples" / "maze", commands.folder, dirs_exist_ok=True)
    commands.train("maze.yaml run.seconds=4 eval.episodes=10")
    assert commands.summary["reason"] == "run.seconds"
    assert commands.summary["updates"] > 0
    assert commands.column("actors/action_spread")[-1] > 0.1
    assert commands.evaluate("--episodes", "5")["episodes"] == 5


def test_the_python_example_trains_and_its_policy_opens_without_ray(commands):
    shutil.copytree(ROOT / "examples" / "warehouse", commands.folder, dirs_exist_ok=True)
    assert "Shipped" in commands.run([sys.executable, "train_and_play.py", "3000"])
    (run,) = (commands.folder / "runs").iterdir()
    script = "import sys; from service.api import load_policy; load_policy(sys.argv[1]); print('ray' in sys.modules)"
    assert commands.run([sys.executable, "-c", script, run]) == "False\n"
