"""Runs on a cluster that has no workers until its autoscaler is asked. Ray's fake provider starts them on loopback."""

import json

import pytest

from tests.end_to_end.commands import QUIET, STAMPEDE, needs_ray_start
from tests.end_to_end.conftest import free_port, started_head

pytestmark = [needs_ray_start, pytest.mark.thorough]
# The type `fake_multinode` would need a file that Ray's wheel lacks.
FAKE = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
HEAD_ID = "f" * 51 + "00000"


@pytest.fixture
def autoscaling(tmp_path_factory):
    """Yields the variables to join it. It gives up to two workers with a CPU each."""
    home, port = tmp_path_factory.mktemp("head"), free_port()
    provider = {"type": "external", "module": FAKE, "gcs_address": f"127.0.0.1:{port}", "launch_multiple": True}
    switches = dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
    worker = {"CPU": 1, "object_store_memory": 10**8}
    scripts = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    config = {f"{name}_commands": [] for name in scripts} | {
        "cluster_name": "test",
        "max_workers": 2,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "idle_timeout_minutes": 5,
        "provider": provider | switches | {"head_node_id": HEAD_ID},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }
    (home / "cluster.json").write_text(json.dumps(config))
    launcher = ["env", "RAY_FAKE_CLUSTER=1", "RAY_enable_autoscaler_v2=1", "AUTOSCALER_UPDATE_INTERVAL_S=1"]
    launcher += [f"RAY_CLOUD_INSTANCE_ID={HEAD_ID}", f"RAY_OVERRIDE_NODE_ID_FOR_TESTING={HEAD_ID}"]
    options = [f"--autoscaling-config={home / 'cluster.json'}"]
    with started_head(home, launcher=launcher, cpus=0, options=options, port=port) as variables:
        yield variables


def test_a_run_asks_for_workers_and_waits_until_it_has_enough(commands, autoscaling):
    output = commands.train(f"dqn-cartpole actors.count=4 run.updates=5 eval.episodes=1 {QUIET}", **autoscaling)
    assert "Asking the cluster for 5 CPUs" in output and "Finished (run.updates)" in output
    assert "(autoscaler" not in output and "(raylet)" not in output


def test_many_slow_copies_ask_for_more_workers_and_then_start_with_what_there_is(commands, autoscaling):
    copies = "env.factory=tests.slow_envs:Computing env.kwargs.ms=[30] actors.total_envs=16 replay.warmup=300"
    output = commands.train(f"dqn {copies} run.updates=1 run.patience=30 eval.episodes=0 {QUIET}", **autoscaling)
    assert output.count("Asking the cluster for") == 2 and "Actors (cpu): 4," in output


def test_a_run_that_the_autoscaler_cannot_serve_is_refused_after_its_patience(commands, autoscaling):
    assert "enough for" in commands.train("dqn-cartpole actors.count=30 run.patience=5", status=2, **autoscaling)


def test_a_sweep_asks_for_workers(commands, autoscaling):
    words = f"sweep dqn-cartpole run.updates=5 eval.episodes=1 {QUIET} --grid optimizer.lr=1e-3,1e-4"
    output = commands.run([*STAMPEDE, *words.split()], **autoscaling)
    assert "Asking the cluster for" in output and "Best: " in output
