"""Nodes come and go under a run. Each is a set of namespaces with a Ray node of its own."""

import time

import pytest

from tests.deploy.containers import can_contain
from tests.deploy.nodes import SLEEPY, Nodes
from tests.end_to_end.commands import needs_ray_start

pytestmark = [
    needs_ray_start,
    pytest.mark.thorough,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not can_contain(), reason="needs ip, wget and namespaces"),
]
TWO_ACTORS = f"{SLEEPY} actors.count=2 actors.total_envs=4 actors.chunk=8 learner.batch_size=32"
DQN, PPO = f"dqn {TWO_ACTORS} replay.warmup=64 replay.capacity=10000", f"ppo {TWO_ACTORS}"
ROLES = 5


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path, most=3)
    yield nodes
    nodes.close()


def test_a_run_waits_for_its_first_node_uses_a_second_and_leaves_the_first_when_it_drains(nodes):
    nodes.train(f"{DQN} checkpoint.every_seconds=1e6")
    nodes.wait_until(lambda: "Asking the cluster for 3 CPUs" in nodes.trainer.output)
    first = nodes.add_worker()
    nodes.wait_for_roles(ROLES, on=[first])
    second = nodes.add_worker()
    nodes.wait_for_roles(ROLES, on=[first, second])
    assert nodes.node_of("learner") is nodes.node_of("replay actor") is first

    rows, seen = nodes.run.column("replay/rows")[-1], len(nodes.run.rows)
    first.terminate()
    nodes.wait_for_roles(ROLES, on=[second])
    nodes.trainer.stop()
    assert nodes.run.summary["restarts"] == 0
    assert nodes.run.column("updates") == sorted(nodes.run.column("updates"))
    assert min(row["replay/rows"] for row in nodes.run.rows[seen:] if "replay/rows" in row) >= rows


@pytest.mark.parametrize("words", [DQN, PPO], ids=["dqn", "ppo"])
def test_a_run_outlives_a_short_partition_a_long_one_and_the_loss_of_its_learner_s_node(nodes, words):
    workers = [nodes.add_worker() for _ in range(3)]
    nodes.train(f"{words} checkpoint.every_seconds=1", workers=3)
    nodes.wait_for_roles(ROLES, on=workers)
    home = nodes.node_of("learner")
    cut_off, last = (worker for worker in workers if worker is not home)

    cut_off.set_cable("down")
    time.sleep(5)
    cut_off.set_cable("up")
    nodes.wait_for_learning()

    cut_off.set_cable("down")
    nodes.wait_for_roles(ROLES, on=[home, last])
    cut_off.set_cable("up")
    nodes.wait_for_learning()

    home.kill()
    nodes.wait_for_roles(ROLES, on=[last])
    nodes.trainer.stop()
    assert "It goes on from the checkpoint" in nodes.trainer.output
    assert (nodes.run.summary["status"], nodes.run.column("restarts/learner")[-1]) == ("stopped", 1)


def test_shards_leave_a_draining_node_with_their_rows_and_come_back_from_a_lost_one(nodes):
    workers = [nodes.add_worker() for _ in range(2)]
    nodes.train(f"{DQN} replay.shards=2 checkpoint.every_seconds=1e6", workers=2)
    nodes.wait_for_roles(ROLES + 2, on=[nodes.trainer, *workers])  # the replay actor holds no rows, and fits anywhere
    rows, draining = nodes.wait_until(lambda: nodes.run.column("replay/rows")[-1]), nodes.node_of("replay shard 0")
    lost, last = nodes.node_of("replay shard 1"), nodes.add_worker()

    draining.terminate()
    nodes.wait_for_roles(ROLES + 2, on=[nodes.trainer, lost, last])
    assert nodes.run.column("replay/rows")[-1] >= rows
    lost.kill()
    nodes.wait_for_roles(ROLES + 2, on=[nodes.trainer, last])
    nodes.trainer.stop()
    assert all(f"replay shard {index} is back from its checkpoint" in nodes.trainer.output for index in (0, 1))


def test_a_client_keeps_calling_the_driver_while_the_actor_moves_to_another_node(nodes):
    first, words = nodes.add_worker(), PPO.replace("env.factory", "env.external").replace("count=2", "count=1")
    nodes.drive(f"sh -c 'python -m caller & exec stampede train {words} run.dir=/srv/stampede/runs/run'")
    nodes.wait_for_roles(3, on=[first])
    second = nodes.add_worker()
    first.terminate()
    nodes.wait_for_roles(3, on=[second])


def test_a_sweep_s_run_resumes_on_another_node_when_its_own_is_lost(nodes):
    first, settings = nodes.add_worker(), f"{PPO} actors.count=1 run.steps=2000 checkpoint.every_seconds=1"
    nodes.drive(f"stampede sweep {settings} --grid optimizer.lr=1e-3 --dir /srv/stampede/runs/sweep")
    nodes.run.run_dir = nodes.volume("runs") / "sweep" / "trial-000-seed-0"
    nodes.wait_until(lambda: nodes.run.column("env_steps")[-1] > 400)
    first.kill()
    nodes.add_worker(but=first)
    nodes.trainer.finish()
    assert "Resuming at" in (nodes.run.run_dir / "output.txt").read_text()
    assert (nodes.run.summary["status"], nodes.run.summary["reason"]) == ("finished", "run.steps")
