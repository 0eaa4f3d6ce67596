import pytest

from tests.end_to_end.test_faults import ENDLESS, replaced, stopped_by_a_scheduler


@pytest.mark.thorough
def test_a_run_outlives_a_shard_and_the_replay_actor_and_resumes_with_other_shards(commands):
    words = f"dqn-cartpole {ENDLESS} replay.shards=2 actors.count=2 eval.episodes=0"
    process = commands.start(commands.train_command(words))
    commands.wait_until(process, lambda: commands.column("updates")[-1] > 50)
    commands.wait_until(process, lambda: list(commands.run_dir.glob("checkpoints/replay-*/index.safetensors")))
    for role in ("replay shard 0", "replay actor", "learner"):
        replaced(commands, process, role)
    output = stopped_by_a_scheduler(commands, process, "SIGTERM")
    assert "The replay shard 0 is back" in output and "replay shard 1 is back" not in output
    assert commands.column("restarts/replay")[-1] == 2

    rows, updates = commands.column("replay/rows")[-1], commands.summary["updates"]
    output = commands.resume(f"replay.shards=1 run.backend=local run.updates={updates + 10}")
    assert int(output.partition("is back from its checkpoint with ")[2].split()[0].replace(",", "")) >= rows > 1000
