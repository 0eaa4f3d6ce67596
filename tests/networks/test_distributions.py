import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference
from torch.nn.functional import softplus

from stampede.errors import BadInput
from stampede.networks.distributions import distribution_for
from tests.envs import SPACES

BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("from_noise", [False, True])
def test_masked_choices_match_torch_and_are_never_drawn(from_noise):
    own = distribution_for(spaces.MultiDiscrete([3, 2]), "normal", 1)
    outputs = torch.tensor([0.5, 9.0, -0.5, 0.0, 1.0]).repeat(20_000, 1)
    mask = torch.tensor([True, False, True, True, True]).repeat(20_000, 1)
    first = reference.Categorical(logits=torch.tensor([0.5, -torch.inf, -0.5]))
    second = reference.Categorical(logits=torch.tensor([0.0, 1.0]))
    action = own.sample_with(outputs, mask, torch.randn_like(outputs)) if from_noise else own.sample(outputs, mask)

    assert (action[:, 0].bincount() / 20_000).tolist() == pytest.approx(first.probs.tolist(), abs=0.01)
    assert (action[:, 1].bincount() / 20_000).tolist() == pytest.approx(second.probs.tolist(), abs=0.01)
    expected = first.log_prob(action[:, 0]) + second.log_prob(action[:, 1])
    torch.testing.assert_close(own.log_prob(outputs, mask, action), expected)
    torch.testing.assert_close(own.entropy(outputs, mask)[0], first.entropy() + second.entropy())
    assert own.best(outputs, mask)[0].tolist() == [0, 1]


@pytest.mark.parametrize("kind", ["normal", "tanh_normal", "beta"])
def test_continuous_distributions_match_torch(kind):
    own = distribution_for(BOX, kind, std=0.5).double()
    outputs = torch.tensor([0.3, -0.8, 2.0, 0.1], dtype=torch.float64)[: own.width].repeat(50_000, 1)
    if kind == "beta":
        theirs = reference.Beta(*(1 + softplus(outputs)).chunk(2, -1))
    else:
        theirs = reference.Normal(outputs, own.log_std.exp())
    if kind == "tanh_normal":
        theirs = reference.TransformedDistribution(theirs, reference.TanhTransform())

    with torch.no_grad():
        outputs = own.complete(outputs, None)
        action = own.sample(outputs, None)
        value = action.tanh() if kind == "tanh_normal" else action
        log_prob, sample = theirs.log_prob(value).sum(-1), theirs.sample()
        torch.testing.assert_close(own.log_prob(outputs, None, action), log_prob)
        torch.testing.assert_close(own.entropy(outputs, None).mean(), -log_prob.mean(), atol=0.02, rtol=0)
        torch.testing.assert_close(torch.std_mean(value, 0), torch.std_mean(sample, 0), atol=0.01, rtol=0)


@pytest.mark.parametrize("kind", ["tanh_normal", "beta"])
def test_log_probs_and_gradients_are_finite_at_the_bounds(kind):
    own = distribution_for(BOX, kind, std=1)
    outputs = own.complete(torch.tensor([1e7, -1e7, -1e7, 1e7])[: own.width].repeat(100, 1).requires_grad_(), None)
    action = own.sample(outputs, None).detach()
    assert own.command(action).abs().min() > 0.9999
    total = own.log_prob(outputs, None, action).sum() + own.entropy(outputs, None).sum()
    assert total.isfinite()
    assert torch.autograd.grad(total, outputs)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["normal", "tanh_normal", "beta"])
def test_commands_span_lopsided_bounds_and_stay_inside(kind):
    space = SPACES["lopsided"]
    own = distribution_for(space, kind, std=1)
    commands = own.command(own.sample(own.complete(5 * torch.randn(5000, own.width), None), None)).detach().numpy()
    assert all(space.contains(command) for command in commands)
    shares = (commands - space.low) / (space.high - space.low)
    np.testing.assert_allclose([shares.min(0), shares.max(0)], [[0, 0], [1, 1]], atol=0.02)


@pytest.mark.parametrize("kind", ["tanh_normal", "beta"])
def test_infinite_bounds_are_refused_where_they_make_no_sense(kind):
    with pytest.raises(BadInput, match="need finite action bounds"):
        distribution_for(SPACES["unbounded"], kind, std=1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_whole_number_actions_stay_in_their_space_and_start_near_their_one_bound(dtype):
    largest = np.iinfo(dtype).max
    space = spaces.Box(np.array([3, 0], dtype), np.array([largest, min(largest - 1, 2**31 - 2)], dtype), dtype=dtype)
    own = distribution_for(space, "normal", std=1)
    commands = own.command(torch.tensor([[-1e30, -1e30], [1e30, 1e30], [0, 0], [2, 0]])).numpy().astype(dtype)
    assert all(space.contains(command) for command in commands)
    assert commands[2:, 0].tolist() == [3, 5]


@pytest.mark.parametrize(("dtype", "input_version"), [(np.uint16, 2), (np.int32, 1)])
def test_the_whole_range_of_a_short_type_or_of_a_stored_run_is_a_range(dtype, input_version):
    largest = np.iinfo(dtype).max
    own = distribution_for(spaces.Box(0, largest, (1,), dtype), "tanh_normal", 1, input_version=input_version)
    assert own.command(torch.tensor([[0.0], [99.0]])).flatten().tolist() == [round(largest / 2), largest]
