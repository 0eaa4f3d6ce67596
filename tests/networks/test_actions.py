import numpy as np
import pytest
import torch
from gymnasium import spaces

from stampede.envs.spaces.actions import ActionTree
from stampede.envs.spec import MASK, Spec
from stampede.errors import BadInput
from stampede.networks.actions import ActionDecoder

MIXED = spaces.Dict(
    [
        ("speed", spaces.Box(np.float32([0.1, -3]), np.float32([0.7, 9]))),
        ("arm", spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[5, -1]), spaces.Box(-2, 2, (2, 1), np.int8)])),
        ("gear", spaces.Discrete(3, start=-1)),
        ("lamps", spaces.MultiBinary([1, 2])),
    ]
)
PLAIN = [*MIXED["arm"], MIXED["speed"], MIXED["gear"], MIXED["lamps"], spaces.Box(0, 1, (1,), np.float64)]


@pytest.mark.parametrize("space", [MIXED, spaces.Tuple([spaces.Discrete(2)]), *PLAIN], ids=str)
def test_draws_lie_in_the_space_and_survive_encoding(space):
    tree = ActionTree(space)
    commands = tree.sample(200, np.random.default_rng(0))
    assert all(space.contains(tree.nest(command)) for command in commands)
    decoded = ActionDecoder(tree)(torch.tensor(tree.encode(commands))).numpy()
    np.testing.assert_allclose(decoded, commands, atol=1e-5)


def test_a_batch_is_nested_like_a_vector_environment_s_actions():
    nested = ActionTree(MIXED).nest(np.array([[6, -1, 1, 0, 1, -2, 2, 0.5, 8]] * 4))
    assert [part[3].tolist() for part in nested["arm"]] == [[6, -1], [[-2], [2]]]
    assert [nested[key][3].tolist() for key in ("gear", "lamps", "speed")] == [1, [[0, 1]], [0.5, 8]]
    assert [part.dtype for part in nested["arm"]] == [np.int64, np.int8]


def test_draws_are_uniform_over_what_the_mask_allows():
    tree = ActionTree(MIXED)
    mask = tree.flat_mask({"arm": (([0, 1], [1, 0, 1]), None), "gear": np.int8([1, 1, 0])})
    drawn = tree.nest(tree.sample(6000, np.random.default_rng(0), mask))
    for values, allowed in [
        (drawn["arm"][0][:, 0], [6]),
        (drawn["arm"][0][:, 1], [-1, 1]),
        (drawn["gear"], [-1, 0]),
        (drawn["lamps"], [0, 1]),
        (drawn["arm"][1], [-2, -1, 0, 1, 2]),
    ]:
        found, counts = np.unique(values, return_counts=True)
        assert found.tolist() == allowed
        assert counts / counts.sum() == pytest.approx(1 / len(allowed), abs=0.03)


@pytest.mark.parametrize(
    ("mask", "problem"),
    [
        ({"gears": [1, 1, 1]}, "action.gears, which is no discrete part"),
        ({"speed": [1, 1]}, "action.speed, which is no discrete part"),
        ({"gear": [1, 1]}, r"action.gear has shape \(2,\) instead of \(3,\)"),
    ],
)
def test_a_mask_that_fits_no_part_is_refused(mask, problem):
    with pytest.raises(ValueError, match=problem):
        ActionTree(MIXED).flat_mask(mask)


def test_a_mask_in_the_observation_is_nested_again_as_it_was_declared():
    masks = spaces.Dict(gear=spaces.MultiBinary(3), arm=spaces.Tuple([spaces.MultiBinary(5)]))
    spec = Spec(spaces.Dict({"level": spaces.Discrete(2), MASK: masks}), MIXED)
    flat = spec.action_tree.flat_mask({"gear": np.array([[0, 1, 0]]), "arm": (np.array([[1, 0, 0, 0, 1]]),)})
    nested = spec.nest({"observation.level": [1], MASK: flat})[MASK]
    assert (nested["gear"].tolist(), nested["arm"][0].tolist()) == ([[0, 1, 0]], [[1, 0, 0, 0, 1]])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_integer_amounts_stay_in_their_space_and_start_near_their_one_bound(dtype):
    largest = np.iinfo(dtype).max
    space = spaces.Box(np.array([3, 0], dtype), np.array([largest, min(largest - 1, 2**31 - 2)], dtype), dtype=dtype)
    tree = ActionTree(space)
    commands = tree.nest(ActionDecoder(tree)(torch.tensor([[-1e30, -1e30], [1e30, 1e30], [0, 0], [2, 0]])).numpy())
    assert all(space.contains(command) for command in commands)
    assert commands[2:, 0].tolist() == [3, 5]


def test_only_amounts_with_one_bound_grow_exponentially_and_only_far_out():
    decoder = ActionDecoder(ActionTree(spaces.Box(np.float32([-np.inf, -9, -np.inf]), np.float32([0, 9, np.inf]))))
    commands = decoder(torch.tensor([[-2.5, 0.5, 1], [-10, 0.5, 10], [-1e9, 4, 0]]))
    assert commands[:2].flatten().tolist() == pytest.approx([-2.5, 4.5, 1, -2 - np.exp(7), 4.5, 10])
    assert commands[2, 0].isfinite() and commands[2, 1] == 9


def test_the_whole_range_of_a_short_type_is_a_range():
    decoder = ActionDecoder(ActionTree(spaces.Box(0, 65535, (1,), np.uint16)))
    assert decoder(torch.tensor([[0.0], [1.0]])).flatten().tolist() == [32768, 65535]


def test_a_part_that_no_policy_could_give_is_refused_by_its_name():
    with pytest.raises(BadInput, match=r"action\.say is a Text space"):
        ActionTree(spaces.Dict(say=spaces.Text(3)))
