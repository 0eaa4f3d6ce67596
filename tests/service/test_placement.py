import pytest

from service.placement import Resources, actor_count, cpu_share, gpu_shares


def test_actors_fill_the_machine_but_for_two_cpus():
    assert [actor_count(None, Resources(cpus, 0, 0)) for cpus in (1, 2, 16)] == [1, 1, 14]


def test_a_small_machine_shares_its_cpus():
    assert [cpu_share(actors, Resources(2, 0, 0)) for actors in (1, 3, 7)] == [1, 0.5, 0.25]


@pytest.mark.parametrize("gpus", [1, 2, 3])
@pytest.mark.parametrize("actors", [1, 2, 6, 14])
@pytest.mark.parametrize("learner", [True, False])
def test_gpu_shares_can_be_packed_onto_whole_gpus(gpus, actors, learner):
    each, learners = gpu_shares(actors, learner, Resources(64, gpus, 0))
    free = [1 - learners] + [1] * (gpus - 1)
    assert sum(int(room / each + 1e-9) for room in free) >= actors
    assert (learners > 0, learners == 1) == (learner, learner and gpus > 1)
