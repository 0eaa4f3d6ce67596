from types import SimpleNamespace

import pytest
import torch

from stampede.learner import threads
from stampede.threads import torch_threads
from tests.harness import LocalRun, plan_for

WIDE = {"model__hidden": [512, 512], "learner__batch_size": 128}


def test_the_quicker_number_of_threads_is_used_also_after_the_cores_have_become_busy(monkeypatch):
    clock, counts, tuner, callers = SimpleNamespace(now=0), [], threads.ThreadTuner(2), torch.get_num_threads()
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def update():
        counts.append(torch.get_num_threads())
        clock.now += 2 if counts[-1] == 1 else 1 if len(counts) < 1000 else 10

    for _ in range(3000):
        tuner.run(update)
    assert counts[:1000].count(2) > 970 and counts[1100:].count(1) > 1870
    assert torch.get_num_threads() == callers


@pytest.mark.parametrize(
    ("settings", "most"), [({}, 1), (WIDE, 3), (WIDE | {"run__lockstep": True}, 1), (WIDE | {"device": "cuda"}, 1)]
)
def test_only_a_large_network_on_a_cpu_gets_the_threads_that_torch_has(settings, most):
    with torch_threads(3):
        assert plan_for(**settings).learner.threads == most


def test_the_learner_tries_its_threads(monkeypatch):
    with torch_threads(2):
        learner, counts = LocalRun(plan_for(**WIDE)).learner, set()
    monkeypatch.setattr(learner._updates[0], "replay", lambda: counts.add(torch.get_num_threads()))
    learner.run_block(range(8))
    assert counts == {1, 2}
