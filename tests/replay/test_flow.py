"""Back-pressure: the limiter and the two stores."""

import dataclasses
import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stampede.errors import BadInput
from stampede.replay.chunks import Chunk
from stampede.replay.limiter import RateLimiter
from stampede.replay.off_policy import ReplayStore
from stampede.replay.queue import RolloutQueue
from stampede.replay.store import LearnerStatus
from tests.harness import collector_for, plan_for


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
        assert limiter.may_insert or limiter.updates_owed
        if limiter.may_insert and (actor_first or not limiter.updates_owed):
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


def test_replay_keeps_no_view_of_what_it_received():
    plan = plan_for()
    buffer, chunk = buffer_for(plan.learner.experience.buffer, mirrored=True), collector_for(plan).collect()
    for array in chunk.rows.values():
        array.flags.writeable = False  # as Ray delivers them
    buffer.insert(chunk)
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


def test_with_lag_actors_collect_while_the_learner_learns():
    for max_lag in (0, 1):
        queue = RolloutQueue(1, max_lag)
        overlapped = []
        for version in range(9):
            queue.insert(Chunk(0, version, 1, {}))
            queue.take()
            overlapped += [version + 1] * queue.admits(0, version, spent=False)
        assert overlapped == [3, 5, 6, 7, 9] * max_lag  # the others are for the log-prob check
