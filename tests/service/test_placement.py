import contextlib
from unittest import mock

import pytest
import yaml

from stampede.errors import BadInput
from stampede.service.config.load import load_config
from stampede.service.training.actor_plan import missing_for_copies
from stampede.service.training.placement import (
    Resources,
    Share,
    actor_count,
    check_cpus,
    gpu_shares,
    missing_for_a_start,
    shard_count,
    trial_gpus,
)
from stampede.service.training.plan import plan_run
from stampede.service.training.site import Site
from stampede.service.training.task import inspect_task
from tests.end_to_end.commands import ROOT


def test_actors_fill_the_machine_but_for_two_cpus():
    assert [actor_count(None, Resources(cpus, 0, 0)) for cpus in (1, 2, 16)] == [1, 1, 14]


@pytest.mark.parametrize(
    ("settings", "actors", "threads"),
    [
        ([], 7, 4),
        (["actors.count=2"], 2, 4),
        (["actors.count=14"], 14, 2),
        (["actors.device=cpu"], 14, 1),
        (["env.kwargs.num_threads=2"], 14, 2),
        (["env.id=CartPole-v1"], 14, None),
    ],
)
def test_atari_on_a_gpu_has_half_as_many_actors_with_threads(settings, actors, threads):
    config = load_config("ppo-atari", [*settings, "model.hidden=[8]"])
    plan = plan_run(config, inspect_task(config), Resources(cpus=16, gpus=1, memory=1e12))
    assert plan.config.actors.count == actors
    assert plan.source.make_native(1).unwrapped.spec.kwargs.get("num_threads") == threads


def test_up_to_four_processes_share_a_cpu_and_an_autoscaler_is_asked_for_a_cpu_each():
    small = Resources(2, 0, 0)
    assert check_cpus(7, small) is None and missing_for_a_start(8, 0, small) == []
    with pytest.raises(BadInput, match="enough for 7 actors"):
        check_cpus(8, small)
    assert missing_for_a_start(9, 1, small) == [Share(cpus=1)] * 7 + [Share(gpus=1)]


def test_an_autoscaler_is_asked_for_a_gpu_for_each_rank_before_the_start():
    config = load_config("dqn-cartpole", ["learner.count=4", "learner.device=cuda"])
    with mock.patch("stampede.service.launchers.on_ray.RayBackend") as backend, contextlib.ExitStack() as stack:
        backend.return_value.is_cluster = False
        Site(config, stack)
    missing, _ = backend.return_value.wait_for_nodes.call_args.args
    assert missing(Resources(8, 1, 0)) == [Share(gpus=1)] * 3


@pytest.mark.parametrize(("env", "actors"), [("Stamped", 2), ("Computing", 48)])
def test_copies_that_compute_even_in_a_process_of_their_own_fill_a_cluster_of_small_nodes(env, actors):
    config = load_config("ppo", [f"env.factory=tests.slow_envs:{env}", "env.kwargs.ms=[30]", "actors.total_envs=96"])
    task = inspect_task(config)
    assert task.source.step_time.busy < 0.1 and (task.source.step_time.cpus > 0.1) == (env == "Computing")
    if env == "Computing":  # on a busy machine it gets less than a whole CPU
        task.source.step_time = task.source.step_time._replace(busy=0, busy_children=1)
    plan = plan_run(config, task, Resources(100, 0, 1e10, (1e10,) * 50))
    assert plan.config.actors.count == actors and plan.actor_share.cpus <= 2


def test_slow_copies_ask_an_autoscaler_for_just_the_cpus_on_which_all_their_actors_start():
    config = load_config("ppo", ["env.factory=tests.slow_envs:Stamped", "env.kwargs.ms=[30]", "actors.total_envs=96"])
    task = inspect_task(config)
    task.source.step_time = task.source.step_time._replace(busy=1, busy_children=0)
    first, fewer, enough = (Resources(2 * nodes, 0, 1e10, (1e10,) * nodes) for nodes in (1, 8, 9))
    assert [len(missing_for_copies(config, task.source, each)) for each in (first, fewer, enough)] == [15, 1, 0]
    assert plan_run(config, task, enough).config.actors.count == 48 > plan_run(config, task, fewer).config.actors.count


def test_shards_are_as_few_as_leave_each_node_its_margin():
    cluster = Resources(64, 0, 17.2e9, (17.2e9, 8e9, 17.2e9))
    assert [shard_count(size, 60, cluster) for size in (13e9, 17e9, 30e9)] == [1, 2, 12]
    assert shard_count(21e9, 3, Resources(64, 0, 17.2e9, (17.2e9,) * 3)) == 3  # one of two shards would hold 14 GB
    assert shard_count(26e9, 60, cluster, least=3) == 4  # a node has no room for two of three
    with pytest.raises(BadInput, match=r"room for 32\.2 GB"):
        shard_count(33e9, 60, cluster)


@pytest.mark.parametrize("gpus", [1, 2, 3])
@pytest.mark.parametrize("actors", [1, 2, 6, 14])
@pytest.mark.parametrize("learner", [True, False])
def test_gpu_shares_can_be_packed_onto_whole_gpus(gpus, actors, learner):
    each, learners = gpu_shares(actors, learner, Resources(64, gpus, 0))
    free = [1 - learners] + [1] * (gpus - 1)
    assert sum(int(room / each + 1e-9) for room in free) >= actors
    assert (learners > 0, learners == 1) == (learner, learner and gpus > 1)


def test_a_table_must_leave_room_for_the_processes_and_the_rayjob_s_head_has_it():
    config = load_config("dqn-atari", ["model.hidden=[8]"])
    task = inspect_task(config)
    with pytest.raises(BadInput, match=r"would need 7\.\d GB of memory, but the largest node has 8\.6 GB"):
        plan_run(config, task, Resources(16, 0, 8 * 2**30))
    _, job = yaml.safe_load_all((ROOT / "deploy" / "rayjob.yaml").read_text())
    (head,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    memory = int(head["resources"]["limits"]["memory"].removesuffix("Gi")) * 2**30
    assert plan_run(config, task, Resources(16, 0, memory)).learner.experience.bytes > 7e9


@pytest.mark.parametrize(("runs", "share"), [(2, 1), (8, 0.5), (100, 0.25)])
def test_a_sweep_s_runs_are_spread_over_all_gpus(runs, share):
    assert trial_gpus(runs, 2, [Resources(16, 2, 0), Resources(16, 2, 0), Resources(64, 0, 0)]) == share
    assert trial_gpus(runs, 2, [Resources(64, 0, 0)]) == 0
