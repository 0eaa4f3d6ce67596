import dataclasses
import itertools
from unittest import mock

import pytest

from stampede.actors.parameter_server import Published
from stampede.actors.replay_actor import ReplayActor, Request
from stampede.actors.worker import WorkInterval
from stampede.policies.weights import Weights
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Idle
from stampede.replay.queue import RolloutQueue
from stampede.replay.step_budget import StepBudget
from stampede.replay.store import LearnerStatus
from tests.harness import LocalRun, plan_for


def server_for(actors, step_budget=None, on_change=lambda: None, max_lag=0):
    server = ReplayActor(on_change, busy_seconds=lambda: 0)
    server.open(lambda: RolloutQueue(actors, max_lag), StepBudget(step_budget, chunk_rows=10))
    return server


def test_it_holds_actors_until_there_are_weights_and_ends_on_a_whole_iteration():
    server = server_for(2, step_budget=25)
    assert server.next_permit(Request(0, 0, -1), None).attempt() is None
    assert server.attach(LearnerStatus()) == 0

    for version in range(2):
        waiting = [server.next_permit(Request(actor, 0, version - 1), None) for actor in range(2)]
        server.publish(Published(version, "weights"), {})
        assert [permit.attempt().weights.version for permit in waiting] == [version, version]
        permits = [server.next_permit(Request(actor, 0, version), Chunk(actor, version, 10, {})) for actor in range(2)]
        assert server.next_message().attempt().env_steps == 20 * (version + 1)
        assert [permit.attempt() for permit in permits] == [None, None]

    server.publish(Published(2, "weights"), {})
    assert server.next_permit(Request(0, 0, 1), None).attempt() is None
    assert server.next_message().otherwise() == Idle(40)


def test_it_ignores_a_dead_incarnation_and_never_repeats_a_version():
    server = server_for(1)
    server.publish(Published(server.attach(LearnerStatus(version=7)), "first"), {})
    assert server.next_permit(Request(0, 0, -1), None).attempt().weights == Published(7, "first")

    server.mark_dead(0, incarnation=0)
    assert server.next_permit(Request(0, 0, 7), Chunk(0, 7, 10, {})).attempt() is None
    assert server.report().metrics["waiting_chunks"] == 0
    assert server.next_permit(Request(0, 1, -1), None).attempt().weights == Published(7, "first")

    left_by_the_dead = server.next_message()
    server.publish(Published(server.attach(LearnerStatus(version=3)), "from the checkpoint"), {})
    assert server.next_permit(Request(0, 1, 7), Chunk(0, 7, 10, {})).attempt().weights == Published(
        8, "from the checkpoint"
    )
    server.next_permit(Request(0, 1, 8), Chunk(0, 8, 10, {}))
    assert left_by_the_dead.attempt() is None
    assert [chunk.version for chunk in server.next_message().attempt().chunks] == [8]


def test_credit_for_one_actor_s_next_chunk_does_not_keep_another_from_its_first():
    server = server_for(3, max_lag=1)
    server.publish(Published(server.attach(LearnerStatus()), "weights"), {})
    assert [server.next_permit(Request(0, 0, 0, held), None).attempt().credit for held in (0, 1)] == [1, 1]
    assert server.next_permit(Request(1, 0, 0), None).attempt().credit == 1


def test_whatever_can_end_a_wait_is_announced():
    changes = []
    server = server_for(1, on_change=lambda: changes.append(True))
    server.attach(LearnerStatus())
    for count, event in enumerate(
        [
            lambda: server.publish(Published(0, "weights"), {}),
            lambda: server.next_permit(Request(0, 0, 0), Chunk(0, 0, 10, {})),
            lambda: server.next_message().attempt(),
            lambda: server.mark_dead(0, 0),
        ]
    ):
        event()
        assert len(changes) == count + 1


def playing_ahead(**settings):
    return LocalRun(plan_for(env="Echo", kwargs={"length": 9999}, actors__count=2, **settings), plays_ahead=True)


def test_actors_play_several_chunks_for_one_call_but_stay_within_the_slack():
    run = playing_ahead(replay__slack=2000)
    with mock.patch.object(run.store, "insert", wraps=run.store.insert) as insert:
        for _ in range(30):
            run.collect()
    assert max(call.args[0].steps for call in insert.call_args_list) > 2 * 64
    assert 50 + 2000 <= run.store.env_steps < 50 + 2000 + 2 * 64  # the warm-up, the slack and a chunk of each actor
    run.store.take()
    table = run.store.buffer.played.table
    for lane, head in enumerate(table.head.tolist()):
        assert table.columns["step"][lane:head:8].tolist() == list(range(head // 8))


def test_credit_ends_with_the_step_budget():
    run = playing_ahead(replay__slack=9999, run__steps=1000)
    for _ in range(30):
        run.collect()
    assert run.store.env_steps == 1024


def test_a_lost_actor_s_credit_goes_to_the_others():
    run = playing_ahead(replay__slack=9999, run__steps=1000)
    assert run.server.next_permit(Request(1, 0, 0, wanted=10), None).attempt().credit == 10
    run.server.mark_dead(1, 0)
    for _ in range(30):
        run.collect()
    assert run.store.env_steps == 1024


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_collector_that_waits_for_its_lanes_gets_newer_weights_in_the_middle_of_a_chunk(lockstep, monkeypatch):
    run = LocalRun(plan_for(run__lockstep=lockstep))
    run.learn()
    (collector,), (actor,) = run.collectors, run.group.actors
    collect, newer = collector.collect, run.weights.version + 1
    monkeypatch.setattr(collector, "waits_for_lanes", True)
    monkeypatch.setattr(collector, "collect", lambda seconds: collect(0))
    monkeypatch.setattr(WorkInterval, "__bool__", mock.Mock(side_effect=itertools.cycle([True, False])))
    while not collector.mid_chunk:
        run.take_turns([actor])
    run.server.publish(Published(newer, dataclasses.replace(run.weights, version=newer)), {})
    for _ in range(3):
        run.take_turns([actor])
    assert collector.mid_chunk and (collector.version == newer) != lockstep


def test_a_ppo_actor_gets_credit_for_its_next_chunk_while_it_plays_and_hands_in_each_by_itself(monkeypatch):
    monkeypatch.setattr("stampede.actors.worker.INTERVAL_SECONDS", 0.01)  # so that the learner gets turns in mid-chunk
    settings = {"env__factory": "tests.slow_envs:Stamped", "env__kwargs": {"ms": [10]}, "actors__processes": True}
    run = LocalRun(plan_for("ppo-cartpole", **settings), plays_ahead=True)
    with mock.patch.object(ReplayActor, "next_permit", wraps=ReplayActor.next_permit) as asked:
        while run.learner.version < 6:
            run.take_turns(run.group.actors)
            run.take_turns([run.group.learner])
    run.group.actors[0].end()
    handed_in = [(request, chunk) for request, chunk in (call.args[1:] for call in asked.call_args_list) if chunk]
    assert any(request.credit == 1 for request, _ in handed_in)
    assert {len(chunk.rows["reward"]) for _, chunk in handed_in} == {16}


@pytest.mark.parametrize(("width", "shared"), [(8, False), (512, True)])
def test_large_weights_travel_as_one_reference_for_all_actors(width, shared):
    run = LocalRun(plan_for(model__hidden=[width, width]))
    assert isinstance(run.server.parameters.published.weights, Weights) != shared
    run.collect()
    assert {collector.version for collector in run.collectors} == {run.weights.version}
