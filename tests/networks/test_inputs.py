"""What observations are taken for, and the statistics that scale them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.encoders import Encoder
from stampede.networks.fitting import fitted
from stampede.networks.inputs import input_for
from stampede.networks.normalizer import ObservationNormalizer
from stampede.service.dashboard.introduction import introduction
from stampede.tensors import to_device
from tests.end_to_end.commands import ROOT
from tests.harness import plan_for

RGB = spaces.Box(0, 255, (96, 96, 3), np.uint8)
SENSORS = spaces.Box(-np.inf, np.inf, (17,))
CODES = spaces.Box(0, 255, (7, 7, 3), np.uint8)


def spec_of(space, frames=1):
    return Spec(space, spaces.Discrete(2), frames=frames)


def wrapped(space, *wrap):
    env = gym.Env()
    env.observation_space, env.action_space = space, spaces.Discrete(2)
    for each in wrap:
        env = each(env)
    return env.observation_space


def stack(count):
    return lambda env: wrappers.FrameStackObservation(env, count)


def floats(env):
    return wrappers.DtypeObservation(env, np.float32)


def unit(env):
    return wrappers.RescaleObservation(env, np.float32(0), np.float32(1))


def grey_with_axis(env):
    return wrappers.GrayscaleObservation(env, keep_dim=True)


@pytest.mark.parametrize(
    ("space", "wrap", "kind", "sides", "standardised"),
    [
        (RGB, [], "grid", (96, 96), True),
        (RGB, [stack(4)], "grid", (96, 96), True),
        (RGB, [wrappers.GrayscaleObservation, stack(4)], "grid", (96, 96), True),
        (RGB, [grey_with_axis, stack(8)], "grid", (96, 96), True),
        (spaces.Box(0, 255, (3, 64, 64), np.uint8), [stack(5)], "grid", (64, 64), True),
        (RGB, [floats], "grid", (96, 96), True),
        (RGB, [floats, unit], "grid", (96, 96), True),
        (RGB, [wrappers.NormalizeObservation], "grid", (96, 96), True),
        (RGB, [wrappers.FlattenObservation], "vector", (), True),
        (SENSORS, [stack(8)], "vector", (), True),
        (SENSORS, [stack(32)], "vector", (), True),
        (spaces.Box(-5, 5, (9,)), [unit, stack(30)], "vector", (), True),
        (spaces.Box(-np.inf, np.inf, (64, 40)), [], "vector", (), True),
        (spaces.Box(-np.inf, np.inf, (8, 9)), [stack(4)], "vector", (), True),
        (spaces.Box(0, 255, (128,), np.uint8), [stack(8)], "vector", (), True),
        (SENSORS, [stack(17)], "vector", (), True),
        (spaces.Box(0, 1, (64, 40)), [], "vector", (), True),
        (spaces.Box(0, 100, (60, 20)), [], "vector", (), True),
        (RGB, [wrappers.GrayscaleObservation, floats, unit], "grid", (96, 96), True),
        (spaces.Box(0, 1e6, (30, 20)), [], "vector", (), True),
        (spaces.Box(-1e5, 1e5, (10, 8)), [stack(4)], "vector", (), True),
        (CODES, [], "vector", (), True),
        (CODES, [stack(4)], "vector", (), True),
        (spaces.Box(0, 255, (19, 19, 3), np.uint8), [], "grid", (19, 19), True),
        (spaces.Box(0, 9, (40, 40), np.uint8), [], "grid", (40, 40), True),
        (spaces.Box(0, 50, (64, 64)), [], "grid", (64, 64), True),
        (spaces.Box(0, 1, (10, 10, 4), bool), [], "grid", (10, 10), False),
        (spaces.MultiBinary(5), [], "vector", (), False),
    ],
)
def test_what_gymnasium_s_wrappers_give_is_taken_for_what_it_is(space, wrap, kind, sides, standardised):
    spec = spec_of(wrapped(space, *wrap))
    how = input_for(spec.parts[0], ModelConfig())
    assert (how.kind, how.sides, how.standardised) == (kind, sides, standardised)

    normalizer, encoder = ObservationNormalizer(spec, True), Encoder(spec.parts, 1)
    obs = to_device(random_observations(spec, 8), "cpu")
    normalizer.add(obs, torch.ones(8, dtype=torch.bool))
    assert 0.003 < encoder(normalizer(obs)).std() < 3


def test_frames_that_a_wrapper_stacked_give_the_features_of_frames_that_we_stacked():
    frame = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    ours, theirs = Encoder(spec_of(frame).parts, 4), Encoder(spec_of(wrapped(frame, stack(4))).parts, 1)
    theirs.load_state_dict(ours.state_dict())
    obs = {"observation": torch.randint(256, (2, 4, 40, 40, 3), dtype=torch.uint8)}
    torch.testing.assert_close(theirs(obs), ours(obs))


def test_a_square_table_of_floats_has_each_feature_standardised():
    normalizer = ObservationNormalizer(spec_of(spaces.Box(-1, 1, (20, 20))), True)
    tables = {"observation": torch.randn(200, 20, 20) * torch.logspace(-2, 5, 20)}
    normalizer.add(tables, torch.ones(200, dtype=torch.bool))
    assert normalizer(tables)["observation"].std((0, 1)).tolist() == pytest.approx([1] * 20, abs=0.1)


@pytest.mark.parametrize("side", [15, 16, 17])
def test_every_cell_of_a_map_counts_toward_its_statistics(side):
    maps = torch.zeros(300, side, side, 1, dtype=torch.uint8)
    maps[:, 1:-1, 1:-1] = 8
    normalizer = ObservationNormalizer(spec_of(spaces.Box(0, 255, (side, side, 1), np.uint8)), True)
    normalizer.add({"observation": maps}, torch.ones(300, dtype=torch.bool))
    assert normalizer.moments[0].mean.item() == pytest.approx(maps.float().mean().item(), rel=0.02)


def test_a_grid_of_bytes_is_standardised_by_channel():
    spec = spec_of(spaces.Box(0, 255, (20, 20, 2), np.uint8))
    grids = {"observation": torch.stack([torch.randint(3, (50, 20, 20)), torch.randint(200, (50, 20, 20))], -1).byte()}
    normalizer = ObservationNormalizer(spec, True)
    normalizer.add(grids, torch.ones(50, dtype=torch.bool))
    std, mean = torch.std_mean(normalizer(grids)["observation"], (0, 1, 2))
    assert [*std.tolist(), *mean.tolist()] == pytest.approx([1, 1, 0, 0], abs=0.1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("largest", [9, 255])
def test_small_codes_and_bright_pixels_reach_the_convolutions_at_one_size(largest, dtype):
    normalizer = ObservationNormalizer(spec_of(spaces.Box(0, 255, (40, 40, 3), dtype)), True)
    maps = {"observation": torch.randint(largest, (50, 40, 40, 3), dtype=torch.uint8)}
    normalizer.add(maps, torch.ones(50, dtype=torch.bool))
    assert normalizer(maps)["observation"].std().item() == pytest.approx(1, abs=0.2)


def test_a_first_frame_that_shows_only_side_walls_does_not_pick_the_network():
    class Walls(gym.Env):
        observation_space, action_space = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.pad(np.zeros((84, 80), np.uint8), [(0, 0), (2, 2)], constant_values=255), {}

    assert "an image of 84x84" in "".join(introduction(plan_for("ppo", env__factory=Walls), 0, None))


def test_the_user_s_choice_beats_the_guess_and_the_introduction_says_what_holds():
    def lines(**settings):
        plan = plan_for("ppo-cartpole", "Sampled", {"observations": "nested"}, **settings)
        return dict(line.strip().split(": ", 1) for line in introduction(plan, 0, None) if line.startswith("  "))

    guessed, chosen = lines(), lines(model__images="observation.eye", algorithm__normalize_observations=False)
    assert len(guessed) == 5
    assert guessed["observation.eye"].startswith(
        "a grid of 9x9, standardised by channel. To change that: model.vectors="
    )
    assert chosen["observation.eye"].startswith("an image of 9x9, divided by 255")
    assert guessed["observation.arm.0"].startswith("a vector of 2, standardised")
    assert chosen["observation.arm.0"].startswith("a vector of 2, not scaled")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vectors": ["observation.ey"]}, "Did you mean observation.eye"),
        ({"images": ["observation.arm"]}, "needs two or three sides"),
        ({"images": ["observation.eye"], "grids": ["observation.eye"]}, "more than once"),
    ],
)
def test_a_choice_that_cannot_be_is_refused(settings, message):
    with pytest.raises(BadInput, match=message):
        fitted(ModelConfig(**settings), spec_of(spaces.Dict(eye=RGB, arm=SENSORS)))


@pytest.mark.parametrize(("size", "hidden"), [(3, [64, 300]), (30, [128, 300]), (350, [256, 300])])
def test_layers_widen_with_the_spaces(size, hidden):
    model = fitted(ModelConfig(hidden=[64, 300], widen=True), spec_of(spaces.Box(0, 1, (size,))))
    assert (model.hidden, model.widen) == (hidden, False)


def test_the_introduction_names_no_setting_that_the_algorithm_lacks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "munchausen")
    said = "".join(introduction(plan_for(ROOT / "examples" / "munchausen" / "munchausen.yaml", "Constant"), 0, None))
    assert "To change that" in said and "normalize_observations" not in said


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((3, 3, 2), (3, 3)),
        ((6, 7, 2), (6, 7)),
        ((2, 6, 7), (6, 7)),
        ((8, 8, 111), (8, 8)),
        ((17, 9, 9), (9, 9)),
        ((6, 7), (6, 7)),
    ],
)
def test_a_board_s_convolutions_keep_every_cell(shape, sides):
    spec, model = Spec(spaces.Box(-1, 1, shape, np.int8), spaces.Discrete(2), frames=2), ModelConfig(board=[4, 5])
    features = Encoder(spec.parts, 2, model)({"observation": torch.zeros(3, 2, *shape)})
    assert input_for(spec.parts[0], model).sides == sides and features.shape == (3, 5 * sides[0] * sides[1])
    assert input_for(Spec(spaces.Box(0, 1, (2, 40)), spec.actions).parts[0], model).kind == "vector"
