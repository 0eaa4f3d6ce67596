import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stampede import losses

T, F = True, False


def test_n_step_returns_by_hand():
    reward = torch.tensor([[1.0, 2, 4], [1, 2, 99], [1, 2, 99]])
    terminated = torch.tensor([[F, F, F], [F, T, F], [F, F, F]])
    mask = torch.tensor([[T, T, T], [T, T, F], [T, T, F]])  # full; terminated; cut by a time limit
    returns, discount, steps = losses.n_step_returns(reward, terminated, mask, gamma=0.5, n=3)
    assert returns.flatten().tolist() == [3, 2, 2]
    assert discount.flatten().tolist() == [0.125, 0, 0.25]
    assert steps.flatten().tolist() == [3, 2, 2]


def test_double_q_selects_with_one_network_and_scores_with_the_other():
    assert losses.double_q(torch.tensor([[1.0, 2.0]]), torch.tensor([[9.0, 5.0]])).tolist() == [5]


def test_td_loss_weighs_each_slice_by_its_own_weight():
    error, mask = torch.tensor([[0.5, torch.nan], [3.0, -1.0]]), torch.tensor([[T, F], [T, T]])
    weight = torch.tensor([1.0, 0.1])
    assert losses.td_loss(error, mask, weight, huber=1) == pytest.approx((0.125 + 0.1 * (2.5 + 0.5) / 2) / 2)
    assert losses.td_loss(error, mask, weight, huber=None) == pytest.approx((0.125 + 0.1 * (4.5 + 0.5) / 2) / 2)


def test_value_rescaling_by_hand_and_back():
    assert losses.squash(torch.tensor([-3.0, 0, 99])).tolist() == pytest.approx([-1.003, 0, 9.099])
    values = torch.tensor([-1e6, -3, -0.01, 0, 0.5, 1e4])
    torch.testing.assert_close(losses.unsquash(losses.squash(values)), values, rtol=1e-5, atol=1e-6)


def test_truncation_cuts_the_trace_but_bootstraps_and_termination_does_neither():
    reward, value = torch.ones(4, 2), torch.tensor([0.0, 2, 8, 100, 100])[:, None].repeat(1, 2)
    terminated, truncated = torch.zeros(2, 4, 2, dtype=torch.bool)
    terminated[1, 0] = truncated[1, 1] = True  # row 2 is the final observation
    advantage, target = losses.advantages(
        reward, value, terminated, terminated | truncated, torch.ones(4, 2), gamma=0.5, lam=0.5
    )
    assert advantage[:2].tolist() == [[2 - 0.25, 2 + 0.75], [-1, 3]]
    assert target[:2].tolist() == [[1.75, 2.75], [1, 5]]


@given(st.integers(1, 40), st.integers(0, 10**6))
def test_advantages_match_the_v_trace_recursion(length, seed):
    torch.manual_seed(seed)
    reward, value, trust = torch.randn(length).double(), torch.randn(length + 1).double(), torch.rand(length).double()
    terminated, truncated = torch.rand(2, length) < 0.1
    expected, excess = [], 0.0  # excess: the next step's target minus its value
    for t in reversed(range(length)):
        surprise = reward[t] + (0 if terminated[t] else 0.9 * value[t + 1]) - value[t]
        expected.insert(0, surprise + (0 if terminated[t] or truncated[t] else 0.9 * 0.8 * excess))
        excess = trust[t] * expected[0]
    advantage, target = losses.advantages(reward, value, terminated, terminated | truncated, trust, gamma=0.9, lam=0.8)
    torch.testing.assert_close(advantage, torch.stack(expected))
    torch.testing.assert_close(target, value[:-1] + trust * advantage)


def test_clipped_surrogate_by_hand():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2, -2, -2])
    loss = losses.clipped_surrogate(ratio.log(), advantage, torch.tensor(0.2))
    assert loss.tolist() == pytest.approx([-2.4, -1, 3, 1.6])


def test_value_clipping_by_hand():
    value, old, target = torch.tensor([3.0, -1.0]), torch.zeros(2), torch.full((2,), 4.0)
    assert losses.value_loss(value, old, target, None).tolist() == [0.5, 12.5]
    assert losses.value_loss(value, old, target, 1).tolist() == [4.5, 12.5]


def test_rewards_after_a_lost_life_do_not_count():
    reward, terminated = torch.tensor([[1.0, 2, 4, 8]]), torch.tensor([[F, T, F, T]])
    returns, discount, _ = losses.n_step_returns(reward, terminated, torch.ones(1, 4, dtype=torch.bool), 0.5, 3)
    assert (returns.tolist(), discount.tolist()) == ([[2, 2]], [[0, 0]])
