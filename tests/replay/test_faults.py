"""The stores when actors, the learner or the table itself come and go."""

from hypothesis import given
from hypothesis import strategies as st

from stampede.replay.chunks import Chunk
from stampede.replay.limiter import RateLimiter
from stampede.replay.queue import RolloutQueue
from stampede.replay.store import LearnerStatus


def limiter_at(inserted, updates, held):
    limiter = RateLimiter(samples_per_insert=2, batch_size=10, warmup=100, slack=50, updates=updates)
    limiter.resume(inserted, held, under_way=10)
    return limiter


def test_a_resumed_limiter_owes_what_it_did_but_no_debt_of_other_settings():
    assert limiter_at(1100, updates=195, held=1100).updates_owed == 5
    assert limiter_at(1100, updates=20, held=1100).updates_owed == 12
    overdrawn = limiter_at(1100, updates=900, held=1100)
    overdrawn.inserted += 5
    assert overdrawn.updates_owed == 1


def test_a_lost_table_warms_up_again():
    limiter = limiter_at(1100, updates=195, held=0)
    limiter.inserted += 100
    assert (limiter.updates_owed, limiter.room) == (0, 50)
    limiter.inserted += 5
    assert limiter.updates_owed == 1


@given(st.integers(0, 2), st.lists(st.tuples(st.sampled_from("aaaahhhhxl"), st.integers(0, 2)), max_size=150))
def test_iterations_go_on_whole_and_fresh_whoever_is_away(max_lag, events):
    queue, version, playing = RolloutQueue(3, max_lag), 0, {}

    def happen(event, actor):
        nonlocal version
        if event == "a" and actor not in playing and queue.admits(actor, version, spent=False):
            playing[actor] = version
        elif event == "h" and actor in playing:
            queue.insert(Chunk(actor, playing.pop(actor), 1, {}))
        elif event == "x":
            playing.pop(actor, None)
            queue.mark_dead(actor)
        elif event == "l":
            version += 1
            queue.attach(LearnerStatus(version=version))
        if iteration := queue.take():
            assert [chunk.actor for chunk in iteration.chunks] == [0, 1, 2]
            assert all(0 <= version - chunk.version <= max_lag for chunk in iteration.chunks)
            version = iteration.version + 1

    for event in [*events, ("x", 1), ("x", 2), ("h", 0)]:
        happen(*event)
    before = version
    for event in "ah" * 9:
        happen(event, 0)
    assert version >= before + 3
