import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference
from torch.nn.functional import softplus

from stampede.envs.spaces.actions import ActionTree
from stampede.errors import BadInput
from stampede.networks.actions import ActionDecoder
from stampede.networks.distributions import distribution_for
from tests.envs import SPACES

BOX = ActionTree(spaces.Box(-1, 1, (2,)))


@pytest.mark.parametrize("from_noise", [False, True])
def test_masked_choices_match_torch_and_are_never_drawn(from_noise):
    own = distribution_for(ActionTree(spaces.MultiDiscrete([3, 2])), "normal", 1)
    outputs = torch.tensor([0.5, 9.0, -0.5, 0.0, 1.0]).repeat(20_000, 1)
    mask = torch.tensor([True, False, True, True, True]).repeat(20_000, 1)
    first = reference.Categorical(logits=torch.tensor([0.5, -torch.inf, -0.5]))
    second = reference.Categorical(logits=torch.tensor([0.0, 1.0]))
    action = own.sample(outputs, mask, torch.randn_like(outputs) if from_noise else None)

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
    assert own.encoded(action).abs().min() > 0.9999
    total = own.log_prob(outputs, None, action).sum() + own.entropy(outputs, None).sum()
    assert total.isfinite()
    assert torch.autograd.grad(total, outputs)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["normal", "tanh_normal", "beta"])
def test_commands_span_lopsided_bounds_and_stay_inside(kind):
    space = SPACES["lopsided"]
    own = distribution_for(tree := ActionTree(space), kind, std=1)
    drawn = own.sample(own.complete(5 * torch.randn(5000, own.width), None), None)
    commands = ActionDecoder(tree)(own.encoded(drawn)).detach().numpy()
    assert all(space.contains(command) for command in commands)
    shares = (commands - space.low) / (space.high - space.low)
    np.testing.assert_allclose([shares.min(0), shares.max(0)], [[0, 0], [1, 1]], atol=0.02)


@pytest.mark.parametrize("kind", ["tanh_normal", "beta"])
def test_infinite_bounds_are_refused_where_they_make_no_sense(kind):
    with pytest.raises(BadInput, match="need finite action bounds"):
        distribution_for(ActionTree(SPACES["unbounded"]), kind, std=1)


@pytest.mark.parametrize("kind", ["normal", "tanh_normal", "beta"])
def test_the_log_prob_of_a_mixed_action_is_the_sum_over_its_parts(kind):
    parts = [BOX.space, spaces.Discrete(3), spaces.Discrete(2)]
    joint = distribution_for(ActionTree(spaces.Tuple(parts)), kind, std=0.5)
    amounts = distribution_for(BOX, kind, std=0.5)
    outputs, mask = torch.randn(50, joint.width), torch.tensor([True, True, True, False, True]).expand(50, -1)
    action = joint.sample(completed := joint.complete(outputs, None), mask)

    assert (action[:, 1] == 1).all()  # the one value that is allowed, which adds nothing
    expected = reference.Categorical(logits=outputs[:, :3]).log_prob(action[:, 0])
    expected += amounts.log_prob(amounts.complete(outputs[:, 5:], None), None, action[:, 2:])
    torch.testing.assert_close(joint.log_prob(completed, mask, action), expected)
    torch.testing.assert_close(joint.encoded(action), torch.cat([action[:, :2], amounts.encoded(action[:, 2:])], 1))
