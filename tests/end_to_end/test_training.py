import json
import os
import shutil
import signal
import socket
import sys

import pytest

from stampede.service.dashboard.workspace import SECTIONS
from tests.end_to_end.commands import LOCAL, QUIET, ROOT, add_namesakes, needs_ray_start
from tests.harness import train_briefly
from tests.wandb_files import wandb_history, wandb_summary


def test_dqn_with_two_actors_learns_and_leaves_a_whole_record(commands):
    words = "actors.count=2 run.steps=4e4 run.target_return=null run.log_seconds=0.5 eval.video_seconds=1000"
    output = commands.train(f"dqn-cartpole {LOCAL} {words} actors.envs=16 eval.episodes=5 eval.every_steps=1e4")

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
    history = wandb_history(commands.run_dir)
    numbers = [row for row in history if "seconds" in row]
    assert [{key: row[key] for key in mine} for row, mine in zip(numbers, rows, strict=True)] == rows
    videos = sorted((commands.run_dir / "videos").iterdir())
    assert [row["env_steps"] for row in history if "eval/video/path" in row] == [int(path.stem) for path in videos]
    assert len(videos) == 2  # of the first evaluation and of the final one
    assert (commands.run_dir / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert summary["bottleneck"].partition(":")[0] in output  # its figures may have moved since
    assert wandb_summary(commands.run_dir)["bottleneck"] == summary["bottleneck"]
    assert all(
        0 <= share <= 1 for role in ("actors", "learner", "replay") for share in commands.column(f"waiting/{role}")
    )

    logged, documented = set().union(*rows), (ROOT / "docs" / "dashboards.md").read_text()
    assert {key for key in logged if f"`{key}`" not in documented} == set()
    charted = {key for charts in SECTIONS.values() for keys in charts.values() for key in keys}
    of_datasets = {"dataset/return", "estimate/policy_value", "estimate/data_value"}
    of_games = {f"eval/{name}" for name in ("win_rate", "draw_rate", "loss_rate", "rating")}
    assert charted - logged == of_datasets | of_games | {"actors/action_spread", "learner/policy_lag"}  # and PPO's
    assert output.count("wandb is offline") == 1

    score = json.loads(commands.here(f"eval '{commands.run_dir}' --json --episodes 30"))
    assert score["episodes"] == 30
    assert score["return_mean"] > 60  # random play gets 22


def test_ppo_with_lag_reaches_its_target(commands):
    words = "actors.count=2 actors.envs=16 algorithm.max_lag=1 run.target_return=200 run.log_seconds=0.5"
    commands.train_here(f"ppo-cartpole {words} eval.every_seconds=1")
    assert commands.summary["reason"] == "run.target_return"
    assert commands.summary["best_eval_return"] >= 200
    assert 0 < max(commands.column("learner/policy_lag")) <= 1


@pytest.mark.thorough
def test_a_team_learns_with_lag_and_resumes_to_its_target_with_its_agents_in_another_order(commands):
    words = "env.factory=tests.envs:Relay model.agents=separate actors.envs=4 learner.batch_size=128"
    commands.train(f"mappo-spread {LOCAL} {QUIET} {words} run.steps=8000 run.log_seconds=0.2 eval.every_seconds=2")
    assert 0 < max(commands.column("learner/policy_lag")) <= 1

    earlier, frozen = len(commands.rows), "optimizer.lr=1e-9 actors.count=1"
    commands.resume(f"run.steps=null run.seconds=60 run.target_return=10 {frozen}", RELAY_ORDER="late early steady")
    assert commands.summary["reason"] == "run.target_return"
    resumed = {key: value for row in commands.rows[earlier:] for key, value in row.items()}
    played, evaluated = (
        [resumed[f"{kind}/agent_return/{agent}"] for agent in ("early", "steady", "late")] for kind in ("train", "eval")
    )
    assert (evaluated, resumed["eval/return"]) == ([2, 4, 4], 10)
    assert played[0] <= 2 < played[1] and sum(played) == pytest.approx(resumed["train/return"])
    assert "already reached run.target_return" in commands.resume()


@needs_ray_start
@pytest.mark.thorough
def test_served_batches_on_a_cluster_that_was_already_running(commands, ray_head):
    shutil.copytree(ROOT / "examples" / "warehouse", commands.folder, dirs_exist_ok=True)
    large = "model.hidden=[600,600] run.log_seconds=0.2"  # so that weights travel by reference
    brief = "run.steps=null run.updates=70 actors.envs=16 replay.slack=512"  # actors must come back for more
    namesakes = add_namesakes(commands.folder)
    # The head has this repository on its path, whose own package `actors` would hide a mere folder.
    (commands.folder / "actors" / "__init__.py").touch()
    output = commands.train(f"warehouse.yaml replay.mirror=false {brief} {large} {namesakes} {QUIET}", **ray_head)
    assert commands.column("actors/weight_version")[-1] > 0
    assert "batches that the replay actor serves" in output
    assert (commands.summary["reason"], commands.summary["updates"]) == ("run.updates", 70)
    assert commands.column("replay/highest_priority")[-1] > 1


@needs_ray_start
@pytest.mark.thorough
@pytest.mark.parametrize("cluster", ["embedded", "running"])
def test_a_warm_start_with_a_curriculum_an_objective_and_other_conditions_outlives_an_actor(commands, request, cluster):
    joining = request.getfixturevalue("ray_head") if cluster == "running" else {}
    earlier = train_briefly(commands.folder / "earlier").run_dir
    words = f"dqn env.factory=tests.envs:Dial run.init_from={earlier} optimizer.lr=1e-12 optimizer.lr_end=null {QUIET}"
    words += " callbacks=[tests.service.test_callbacks:Curriculum] run.steps=null run.log_seconds=0.2 actors.count=1"
    words += " eval.objective=info/cost eval.env_kwargs.level=5 eval.episodes=2 eval.every_seconds=1"
    process = commands.start(commands.train_command(words), **joining)
    commands.wait_until(process, lambda: commands.column("train/info/level")[-1] == 3)
    os.kill(pid := commands.roles["actor 0"]["pid"], signal.SIGKILL)
    commands.wait_until(process, lambda: commands.roles["actor 0"]["pid"] != pid and commands.roles["actor 0"]["ready"])
    commands.wait_for_more(process)
    process.send_signal(signal.SIGINT)
    commands.finish(process)
    assert commands.column("train/info/level")[-1] == 3
    assert (set(commands.column("eval/info/level")), set(commands.column("eval/return"))) == ({5}, {20})
    assert (commands.summary["best"]["objective"], commands.summary["restarts"]) == (4, 1)


@needs_ray_start
@pytest.mark.thorough
def test_more_than_the_cluster_has_is_refused(commands, ray_head):
    assert "enough for" in commands.train("dqn-cartpole actors.count=30", status=2, **ray_head)
    assert not commands.run_dir.exists()


def test_an_address_without_a_cluster_is_refused(commands):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        joining = {"RAY_ADDRESS": f"127.0.0.1:{deaf.getsockname()[1]}", "RAY_AUTH_TOKEN": "0" * 32}
        assert "Connection refused" in commands.train("dqn-cartpole", status=2, **joining)


def test_the_python_example_trains_and_its_policy_opens_without_ray(commands):
    shutil.copytree(ROOT / "examples" / "warehouse", commands.folder, dirs_exist_ok=True)
    settings = commands.folder / "warehouse.yaml"
    settings.write_text(settings.read_text() + "  backend: local\nwandb: {mode: disabled}\n")
    assert "Shipped" in commands.run([sys.executable, "train_and_play.py", "3000"])
    (run,) = (commands.folder / "runs").iterdir()
    script = "import sys; from stampede import load_policy; load_policy(sys.argv[1]); print('ray' in sys.modules)"
    assert commands.run([sys.executable, "-c", script, run]) == "False\n"


@pytest.mark.thorough
def test_a_batch_of_environments_trains_on_ray_and_outlives_its_learner(commands):
    words = "actors.envs=64 learner.batch_size=512 run.steps=null run.target_return=200 eval.every_seconds=1"
    process = commands.start(commands.train_command(f"ppo-vector {QUIET} {words} run.log_seconds=0.1"))
    commands.wait_until(process, lambda: commands.column("updates")[-1])
    assert set(commands.roles) == {"learner", "evaluator"}
    os.kill(commands.roles["learner"]["pid"], signal.SIGKILL)
    commands.finish(process)
    assert (commands.summary["reason"], commands.summary["restarts"]) == ("run.target_return", 1)
