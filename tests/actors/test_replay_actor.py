from stampede.actors.parameter_server import Published
from stampede.actors.replay_actor import ReplayActor
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Idle
from stampede.replay.queue import RolloutQueue
from stampede.replay.step_budget import StepBudget
from stampede.replay.store import LearnerStatus


def server_for(actors, step_budget=None, on_change=lambda: None):
    server = ReplayActor(on_change, busy_seconds=lambda: 0)
    server.open(lambda: RolloutQueue(actors, max_lag=0), StepBudget(step_budget, chunk_rows=10))
    return server


def test_it_holds_actors_until_there_are_weights_and_ends_on_a_whole_iteration():
    server = server_for(2, step_budget=25)
    assert server.next_permit(0, 0, -1, None).attempt() is None
    assert server.attach(LearnerStatus()) == 0

    for version in range(2):
        waiting = [server.next_permit(actor, 0, version - 1, None) for actor in range(2)]
        server.publish(Published(version, "weights"), {})
        assert [permit.attempt().weights.version for permit in waiting] == [version, version]
        permits = [server.next_permit(actor, 0, version, Chunk(actor, version, 10, {})) for actor in range(2)]
        assert server.next_message().attempt().env_steps == 20 * (version + 1)
        assert [permit.attempt() for permit in permits] == [None, None]

    server.publish(Published(2, "weights"), {})
    assert server.next_permit(0, 0, 1, None).attempt() is None
    assert server.next_message().otherwise() == Idle(40)


def test_it_ignores_a_dead_incarnation_and_never_repeats_a_version():
    server = server_for(1)
    server.publish(Published(server.attach(LearnerStatus(version=7)), "first"), {})
    assert server.next_permit(0, 0, -1, None).attempt().weights == Published(7, "first")

    server.mark_dead(0, incarnation=0)
    assert server.next_permit(0, 0, 7, Chunk(0, 7, 10, {})).attempt() is None
    assert server.report().metrics["waiting_chunks"] == 0
    assert server.next_permit(0, 1, -1, None).attempt().weights == Published(7, "first")

    left_by_the_dead = server.next_message()
    server.publish(Published(server.attach(LearnerStatus(version=3)), "from the checkpoint"), {})
    assert server.next_permit(0, 1, 7, Chunk(0, 7, 10, {})).attempt().weights == Published(8, "from the checkpoint")
    server.next_permit(0, 1, 8, Chunk(0, 8, 10, {}))
    assert left_by_the_dead.attempt() is None
    assert [chunk.version for chunk in server.next_message().attempt().chunks] == [8]


def test_whatever_can_end_a_wait_is_announced():
    changes = []
    server = server_for(1, on_change=lambda: changes.append(True))
    server.attach(LearnerStatus())
    for count, event in enumerate(
        [
            lambda: server.publish(Published(0, "weights"), {}),
            lambda: server.next_permit(0, 0, 0, Chunk(0, 0, 10, {})),
            lambda: server.next_message().attempt(),
            lambda: server.mark_dead(0, 0),
        ]
    ):
        event()
        assert len(changes) == count + 1
