"""Back-pressure: the limiter and the two stores."""

import dataclasses
import gc
import itertools
import weakref
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stampede.errors import BadInput
from stampede.replay import off_policy
from stampede.replay.chunks import Chunk
from stampede.replay.limiter import RateLimiter
from stampede.replay.off_policy import ReplayStore
from stampede.replay.queue import RolloutQueue
from stampede.replay.sampler import SliceSampler
from stampede.replay.store import LearnerStatus
from tests.harness import LocalRun, collector_for, plan_for


def buffer_for(table, mirrored):
    buffer = ReplayStore(table, seed=0)
    buffer.attach(LearnerStatus(mirrored=mirrored))
    buffer.take()  # a mirror is first told to be empty
    return buffer


@given(st.floats(0.1, 20), st.integers(1, 64), st.integers(1, 50), st.lists(st.booleans(), min_size=50, max_size=200))
def test_the_limiter_holds_the_ratio_and_never_blocks_both_sides(ratio, batch, chunk, actor_is_quicker):
    slack = int(batch / ratio) + 1
    limiter = RateLimiter(ratio, batch, warmup=20, slack=slack)
    for actor_first in actor_is_quicker:
        assert limiter.room > 0 or limiter.updates_owed
        if limiter.room > 0 and (actor_first or not limiter.updates_owed):
            limiter.inserted += chunk
        else:
            limiter.grant(3)
        earned = max(0, limiter.inserted - 20) * ratio
        assert earned - (slack + chunk) * ratio - 1e-6 <= limiter.updates * batch <= earned + 1e-6


def test_a_slack_below_one_batch_is_refused():
    with pytest.raises(BadInput, match=r"deadlock.*replay\.slack"):
        RateLimiter(samples_per_insert=1, batch_size=64, warmup=10, slack=63)


@pytest.mark.parametrize("mirrored", [True, False])
def test_a_stalled_learner_stops_the_actors_and_learning_frees_them(mirrored):
    plan = plan_for(replay__slack=100)
    buffer, collector = buffer_for(plan.learner.experience.buffer, mirrored), collector_for(plan)
    for _ in range(20):
        if buffer.admits(0, 0, spent=False):
            buffer.insert(collector.collect())
    assert 150 <= buffer.env_steps < 150 + 64
    assert buffer.take().updates > 0
    assert buffer.admits(0, 0, spent=False)


def test_the_learner_waits_for_a_first_slice_and_actors_do_not():
    plan = plan_for(env="Echo", kwargs={"length": 99}, replay__warmup=1, replay__slack=4, algorithm__n_step=20)
    buffer, collector = buffer_for(plan.learner.experience.buffer, mirrored=False), collector_for(plan)
    buffer.insert(collector.collect())
    assert buffer.take() is None
    assert buffer.admits(0, 0, spent=False)
    buffer.insert(collector.collect())
    assert buffer.take().updates > 0


def test_replay_keeps_no_view_of_what_it_has_passed_on():
    plan = plan_for()
    buffer, chunk = buffer_for(plan.learner.experience.buffer, mirrored=True), collector_for(plan).collect()
    for array in chunk.rows.values():
        array.flags.writeable = False  # as Ray delivers them
    buffer.insert(chunk)
    buffer.take()
    received = [weakref.ref(array) for array in chunk.rows.values()]
    del chunk, array
    gc.collect()
    assert not any(reference() is not None for reference in received)


def test_a_million_atari_steps_fit_in_8_gb():
    table = plan_for("dqn-atari", replay__capacity=1_000_000).learner.experience.buffer
    small = dataclasses.replace(table, config=dataclasses.replace(table.config, capacity=10_000))
    sampler = ReplayStore(small, seed=0).buffer.played
    allocated = sum(tensor.nbytes for tensor in [*sampler.table.columns.values(), *sampler.buffers()])
    assert 100 * allocated == pytest.approx(table.bytes, rel=0.001)
    assert table.bytes < 8e9


@given(st.integers(0, 3), st.lists(st.integers(0, 4), min_size=60, max_size=200))
def test_the_queue_bounds_policy_lag_in_any_order_of_events(max_lag, events):
    queue, version, learning = RolloutQueue(3, max_lag), 0, False
    for event in [*events, 0, 1, 2, 3]:
        if event < 3 and queue.admits(event, version, spent=False):
            queue.insert(Chunk(event, version, 1, {}))
        elif event == 3 and not learning and (iteration := queue.take()):
            assert [chunk.actor for chunk in iteration.chunks] == [0, 1, 2]
            assert all(0 <= version - chunk.version <= max_lag for chunk in iteration.chunks)
            learning = True
        elif event == 4 and learning:
            version, learning = version + 1, False
        assert queue.metrics()["waiting_chunks"] <= 3 * (max_lag + 1)
    assert queue.env_steps >= 3


@given(st.integers(0, 2), st.lists(st.tuples(st.sampled_from("anhl"), st.integers(0, 2)), max_size=200))
def test_credit_for_a_next_chunk_keeps_the_bound_on_lag_and_never_blocks_the_queue(max_lag, events):
    queue, version, held = RolloutQueue(3, max_lag), 0, [[], [], []]

    def happen(event, actor):
        nonlocal version
        asks = {("a", 0): queue.admits, ("n", 1): queue.admits_next}.get((event, len(held[actor])))
        if asks and asks(actor, version, spent=False):
            held[actor].append(version)
        elif event == "h" and held[actor]:
            queue.insert(Chunk(actor, held[actor].pop(0), 1, {}))
        elif event == "l" and queue.take():
            version += 1
        assert queue.metrics()["waiting_chunks"] + sum(map(len, held)) <= 3 * (max_lag + 1)

    for event in events:
        happen(*event)
    before = version
    for event, actor in itertools.product("hhlla" * 4, range(3)):
        happen(event, actor)
    assert version >= before + 2


def test_with_lag_actors_collect_while_the_learner_learns():
    for max_lag in (0, 1):
        queue = RolloutQueue(1, max_lag)
        overlapped = []
        for version in range(20):
            queue.insert(Chunk(0, version, 1, {}))
            queue.take()
            overlapped += [version + 1] * queue.admits(0, version, spent=False)
        assert overlapped == [*range(1, 16), *range(17, 21)] * max_lag  # the 16th is for the log-prob check


def test_with_lag_quick_actors_fill_the_iterations_and_a_late_chunk_is_not_dropped():
    queue, version, learnt = RolloutQueue(2, max_lag=1), 0, []

    def play_as_actor_0():
        nonlocal version
        while queue.admits(0, version, spent=False):
            queue.insert(Chunk(0, version, 1, {"of": 0}))
            if iteration := queue.take():
                assert [chunk.actor for chunk in iteration.chunks] == [0, 1]  # the rollout's lanes, each filled once
                learnt.append([chunk.rows["of"] for chunk in iteration.chunks])
                version += 1
                return

    for _ in range(4):
        play_as_actor_0()
    assert queue.admits(1, version, spent=False)
    for _ in range(3):
        play_as_actor_0()
    queue.insert(Chunk(1, 4, 1, {"of": 1}))
    play_as_actor_0()
    assert learnt == [[0, 0]] * 7 + [[0, 1]]


def test_without_lag_an_iteration_waits_for_every_actor():
    queue = RolloutQueue(2, max_lag=0)
    assert queue.admits(0, 0, spent=False)
    queue.insert(Chunk(0, 0, 1, {}))
    assert not queue.admits(0, 0, spent=False)
    queue.mark_dead(1)
    assert queue.admits(0, 0, spent=False)


def test_the_chunks_that_wait_are_inserted_together_in_the_buffer_and_in_its_mirror():
    plan = plan_for(actors__count=3)
    run, chunks = LocalRun(plan), [collector_for(plan, index=index).collect() for index in (2, 1, 2)]
    record, mirror = run.store.buffer.played, run.learner.iterator.sampler
    with mock.patch.object(SliceSampler, "insert", autospec=True, side_effect=SliceSampler.insert) as insert:
        for chunk in chunks:
            run.store.insert(chunk)
        run.learner.learn(run.store.take())
    assert [call.args[0] for call in insert.call_args_list] == [record, mirror]
    assert (record.table.head // 12).tolist() == (mirror.table.head // 12).tolist() == [0] * 4 + [16] * 4 + [32] * 4


def test_actors_wait_while_many_bytes_wait_for_the_mirror(monkeypatch):
    monkeypatch.setattr(off_policy, "LARGEST_REPLY", 0)
    monkeypatch.setattr(off_policy, "_MOST_UNSENT", 1000)
    plan = plan_for()
    buffer = buffer_for(plan.learner.experience.buffer, mirrored=True)
    buffer.insert(collector_for(plan).collect())
    assert not buffer.admits(0, 0, spent=False)
    buffer.take()
    assert buffer.admits(0, 0, spent=False)
