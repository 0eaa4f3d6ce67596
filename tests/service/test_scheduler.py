from collections import Counter

import pytest

from stampede.service.launchers.scheduler import Node, Scheduler
from stampede.service.training.placement import Share

CPU = Share(cpus=1)


def node(name, cpus, gpus=0, memory=64e9, **flags):
    return Node(name, cpus, gpus, memory, **flags)


def settled(scheduler, roles):
    """Moves roles as a run does. Returns how many are on each node, and how many have moved."""
    moves = 0
    while misplaced := scheduler.misplaced(roles):
        for role in misplaced:
            scheduler.release(role)
            roles[roles.index(role)] = scheduler.place(role.share, role.is_server)
            moves += 1
        assert moves < 100
    return Counter(role.node for role in roles), moves


def test_roles_share_nodes_by_their_cpus_and_reserve_no_more_than_there_is():
    scheduler = Scheduler([node("head", 0), node("small", 2), node("large", 6)])
    roles = [scheduler.place(CPU) for _ in range(16)]
    assert settled(scheduler, roles) == ({"small": 4, "large": 12}, 0)
    assert [scheduler.reserved_on(name).cpus for name in ("small", "large")] == [2, 6]
    assert scheduler.missing() == [CPU] * 8


def test_a_node_that_joins_takes_its_part_from_the_roles_that_reserve_nothing():
    scheduler = Scheduler([node("old", 4)])
    roles = [scheduler.place(CPU) for _ in range(12)]
    scheduler.nodes["new"] = node("new", 8)
    assert settled(scheduler, roles) == ({"old": 4, "new": 8}, 8)
    assert (sum(role.reserved.cpus for role in roles), scheduler.missing()) == (12, [])


def test_roles_that_have_their_cpus_stay_where_they_are():
    scheduler = Scheduler([node("old", 4)])
    roles = [scheduler.place(CPU) for _ in range(4)]
    scheduler.nodes["new"] = node("new", 64)
    assert (settled(scheduler, roles), scheduler.cpus()) == (({"old": 4}, 0), (4, 68))


def test_a_role_keeps_no_more_cpus_busy_than_its_node_has():
    scheduler = Scheduler([node(name, 2) for name in "abcd"])
    scheduler.place(Share(cpus=7))
    assert scheduler.cpus() == (2, 8)


def test_all_roles_leave_a_draining_node_and_wait_if_there_is_no_other():
    scheduler = Scheduler([node("old", 4)])
    roles = [scheduler.place(Share(memory=1e9), is_server=True), scheduler.place(CPU)]
    scheduler.nodes["old"] = node("old", 4, draining=True)
    assert settled(scheduler, roles) == ({None: 2}, 2)
    assert scheduler.missing() == [CPU, Share(memory=1e9)]
    scheduler.nodes["new"] = node("new", 1)
    assert settled(scheduler, roles) == ({"new": 2}, 2)


@pytest.mark.parametrize(
    ("sizes", "places"),
    [([13e9], ["head"]), ([17e9], ["large"]), ([13e9] * 4, ["head", "large", "large", None])],
)
def test_servers_prefer_the_driver_s_node_and_leave_each_node_its_margin(sizes, places):
    scheduler = Scheduler([node("large", 8, memory=32e9), node("head", 0, memory=17.2e9, has_driver=True)])
    assert [scheduler.place(Share(memory=size), is_server=True).node for size in sizes] == places


def test_a_node_takes_over_no_more_processes_than_its_memory_holds():
    scheduler = Scheduler([node("small", 2, memory=2e9)])
    assert Counter(scheduler.place(CPU).node for _ in range(8)) == {"small": 5, None: 3}


def test_gpu_roles_fill_whole_gpus_and_share_one_only_when_none_has_room():
    scheduler = Scheduler([node("cpu", 64), node("gpu", 2, gpus=2)])
    roles = [scheduler.place(Share(1, gpus)) for gpus in (1, 0.5, 0.5, 0.5)]
    assert [(role.node, role.gpu, role.reserved.gpus) for role in roles] == [
        ("gpu", 0, 1),
        ("gpu", 1, 0.5),
        ("gpu", 1, 0.5),
        ("gpu", 0, 0),
    ]
    assert (settled(scheduler, roles)[1], scheduler.missing()) == (0, [Share(gpus=1)])


def test_cpus_that_another_job_has_taken_are_not_asked_for_again():
    scheduler = Scheduler([node("taken", 2), node("other", 1)])
    refused = scheduler.place(Share(cpus=2))
    scheduler.note_refusal(refused)
    scheduler.release(refused)
    assert (refused.node, scheduler.place(Share(cpus=2)).node) == ("taken", "other")
