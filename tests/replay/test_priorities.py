import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stampede.replay.priorities import SumTree, importance_weights, last_equal, slice_error


@pytest.mark.parametrize("size", [1, 5, 3000, 100_000])
def test_draws_follow_the_priorities_at_every_depth(size, device):
    tree = SumTree(size).to(device)
    slots = torch.tensor([0, size // 3, size // 2, size - 1], device=device).unique()
    priorities = torch.arange(1.0, len(slots) + 1, dtype=torch.float64, device=device)
    tree.set(slots, priorities)
    drawn, counts = tree.draw(40_000).unique(return_counts=True)
    assert drawn.tolist() == slots.tolist()
    assert (counts / 40_000).tolist() == pytest.approx((priorities / priorities.sum()).tolist(), abs=0.01)


def test_sums_do_not_drift_into_empty_slots(device):
    tree = SumTree(70_000).to(device)
    for _ in range(200):
        slots = torch.randperm(70_000, device=device)[:50]
        tree.set(slots, 10 ** torch.empty(50, dtype=torch.float64, device=device).uniform_(-6, 12))
        tree.set(slots, torch.zeros(50, dtype=torch.float64, device=device))
    tree.set(torch.tensor([12_345], device=device), torch.tensor([1e-9], dtype=torch.float64, device=device))
    assert tree.draw(10_000).unique().tolist() == [12_345]


@pytest.mark.parametrize("size", [10_000, 100_000, 1_000_000])
def test_ten_times_the_capacity_at_most_doubles_the_work_of_a_draw(size):
    class Work(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            self.elements += 0 if operation.is_view else result.numel()
            return result

    def work(size):
        tree = SumTree(size)
        with Work() as counted:
            tree.draw(128)
        return counted.elements

    assert work(10 * size) <= 2 * work(size)


@pytest.mark.parametrize("count", [50, 5000])
def test_equal_ids_all_point_to_their_last(count, device):
    ids = torch.randint(-1, 30, (count,), device=device)
    last = {each: place for place, each in enumerate(ids.tolist())}
    assert last_equal(ids).tolist() == [last[each] for each in ids.tolist()]


def test_importance_weights_by_hand():
    weights = importance_weights(torch.tensor([1.0, 4.0, 16.0]), torch.tensor(0.5))
    assert weights.tolist() == pytest.approx([1, 0.5, 0.25])


def test_a_surprising_last_step_counts_and_padding_does_not():
    errors = torch.tensor([[0.0, 0.0, -9.0], [1.0, 3.0, 1000.0]])
    mask = torch.tensor([[True, True, True], [True, True, False]])
    assert slice_error(errors, mask, eta=0.9).tolist() == pytest.approx([0.9 * 9 + 0.1 * 3, 0.9 * 3 + 0.1 * 2])
