import pytest
import torch
from gymnasium import spaces
from torch import nn

from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.encoders import Encoder
from stampede.networks.gpu_layers import FoldedConv2d, PooledConv2d
from stampede.networks.memory import Memory
from stampede.networks.torso import Torso
from stampede.policies.q import QNetwork
from stampede.tensors import to_device
from tests.envs import NESTED, SPACES


def spec_of(space, frames=1):
    return Spec(space, spaces.Discrete(2), frames=frames)


@pytest.mark.parametrize(
    ("shape", "first_layer"),
    [
        ((7,), None),
        ((3, 20), None),
        ((84, 84), (FoldedConv2d, 1)),
        ((3, 64, 64), (FoldedConv2d, 3)),
        ((64, 48, 3), (FoldedConv2d, 3)),
        ((10, 10, 7), (nn.Conv2d, 7)),
        ((5, 5, 5), (nn.Conv3d, 1)),
        ((20, 32, 32), (nn.Conv3d, 1)),
        ((2, 7, 7, 7), (nn.Conv3d, 2)),
        ((7, 7, 7, 2), (nn.Conv3d, 2)),
    ],
)
def test_each_shape_gets_a_fitting_encoder(shape, first_layer):
    encoder = Encoder(spec_of(spaces.Box(0, 1, shape)).parts, 1)
    found = [(type(layer), layer.in_channels) for layer in encoder.modules() if hasattr(layer, "in_channels")]
    assert next(iter(found), None) == first_layer


@pytest.mark.parametrize("quantiles", [None, 4])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_with_layer_norm_values_do_not_grow_with_the_hidden_weights(layer_norm, quantiles):
    spec = spec_of(spaces.Box(-1, 1, (3,)))
    network = QNetwork(spec, ModelConfig(hidden=[32, 32], layer_norm=layer_norm), True, quantiles)
    obs = to_device(random_observations(spec, 5), "cpu")
    before = network(obs, None)[0]
    for name, parameter in network.named_parameters():
        parameter.data *= 1 if name.startswith("head") or "embedding" in name else 10
    assert torch.allclose(network(obs, None)[0], before, atol=1e-2) == layer_norm


def test_a_layer_that_is_too_narrow_for_layer_norm_is_refused():
    with pytest.raises(BadInput, match="erase a layer of 1"):
        Torso(spec_of(spaces.Box(-1, 1, (3,))), ModelConfig(hidden=[64, 1], layer_norm=True))


def test_both_channel_orders_give_the_same_features():
    first, last = (Encoder(spec_of(spaces.Box(0, 255, shape, "uint8")).parts, 2) for shape in [(3, 9, 8), (9, 8, 3)])
    last.load_state_dict(first.state_dict())
    frames = torch.randint(256, (4, 2, 3, 9, 8), dtype=torch.uint8)
    torch.testing.assert_close(first({"observation": frames}), last({"observation": frames.movedim(2, -1)}))


def test_categories_are_one_hot_from_their_start():
    encoder = Encoder(spec_of(spaces.MultiDiscrete([2, 3], start=[5, -1])).parts, 1)
    assert encoder({"observation": torch.tensor([[6, -1], [5, 1]])}).tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]


def test_a_users_encoder_gets_observations_nested_like_the_space():
    spec = spec_of(NESTED)
    obs = to_device(random_observations(spec, 5), "cpu")
    features, _ = Torso(spec, ModelConfig(hidden=[], encoder="tests.envs:NestedEncoder"))(obs, None)
    assert torch.equal(features[:, :2], obs["observation.arm.0"])
    assert torch.equal(features[:, 5].long(), obs["observation.z"])


def test_a_users_encoder_must_return_a_matrix():
    with pytest.raises(BadInput, match=r"must return \[batch, features\].*\[2, 3, 1\]"):
        Torso(spec_of(SPACES["vector"]), ModelConfig(encoder="tests.envs:UnflattenedEncoder"))


@pytest.mark.parametrize(("kind", "reference"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_memory_matches_torch_and_forgets_at_episode_starts(kind, reference):
    memory, reference = Memory(kind, 3, 4), reference(3, 4, batch_first=True)
    for own, theirs in zip(memory.parameters(), [0, 2, 1, 3], strict=True):
        reference.all_weights[0][theirs].data.copy_(own)
    inputs, first = torch.randn(2, 7, 3), torch.zeros(2, 7, dtype=torch.bool)
    first[:, 0] = first[1, 4] = True
    outputs, _ = memory(inputs, torch.randn(2, memory.state_size), first)
    torch.testing.assert_close(outputs[0], reference(inputs[0])[0])
    torch.testing.assert_close(outputs[1, 4:], reference(inputs[1, 4:])[0])


@pytest.mark.parametrize("shape", [(4, 12, 12), (3, 2, 6)])
@pytest.mark.parametrize("levels", [2, 1000], ids=["with ties", "without ties"])
def test_folded_pooling_gives_the_plain_one_s_outputs_and_gradients(shape, levels, device):
    layer = PooledConv2d(shape[0], 5).to(device, torch.float64)
    layer.weight.data = torch.randint_like(layer.weight, levels) - levels // 2  # whole numbers, whose sums are exact
    pictures = torch.randint(levels, (2, *shape), dtype=torch.float64, device=device, requires_grad=True)
    outputs, inputs = (layer.folded(pictures), layer(pictures)), [pictures, *layer.parameters()]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in outputs))


@pytest.mark.parametrize("shape", [(4, 84, 84), (3, 37, 50)])
def test_a_folded_convolution_gives_the_plain_one_s_outputs_and_gradients(shape, device):
    layer = FoldedConv2d(shape[0], 32, 8, 4).to(device, torch.float64)
    pictures = torch.rand(2, *shape, dtype=torch.float64, device=device)
    outputs = layer.folded(pictures), nn.functional.conv2d(pictures, layer.weight, layer.bias, stride=4)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), [*layer.parameters()]) for each in outputs))
