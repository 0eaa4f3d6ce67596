import pytest
import yaml

from stampede.errors import BadInput
from stampede.service.config.load import load_config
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
    assert check_cpus(7, small) is None and missing_for_a_start(7, False, small) == []
    with pytest.raises(BadInput, match="enough for 7 actors"):
        check_cpus(8, small)
    assert missing_for_a_start(8, True, small) == [Share(cpus=1)] * 7 + [Share(gpus=1)]


def test_shards_are_as_few_as_leave_each_node_its_margin():
    cluster = Resources(64, 0, 17.2e9, (17.2e9, 8e9, 17.2e9))
    assert [shard_count(size, cluster) for size in (13e9, 17e9)] == [1, 2]
    with pytest.raises(BadInput, match=r"room for 27\.0 GB"):
        shard_count(30e9, cluster)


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
