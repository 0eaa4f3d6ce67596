"""Whatever the spaces, a task goes the whole way or is refused by name."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import stampede
from stampede.errors import BadInput
from tests.harness import SMALL, saved_run

SHAPES = st.sampled_from([(), (1,), (3,), (2, 1), (1, 2, 3)])
KEYS = st.sampled_from(["a", "arm/angle", "é b", "x.y", "step", "reward", "_index_0", ""])
BOXES = st.builds(
    lambda shape, dtype, high: spaces.Box(0, high, shape, dtype),
    SHAPES,
    st.sampled_from([np.float32, np.float64, np.float16, np.int64, np.int8, np.uint8, np.uint16]),
    st.sampled_from([1, 100]),
)
DISCRETE = st.builds(lambda count, start: spaces.Discrete(count, start=start), st.integers(1, 4), st.integers(-2, 2))
LEAVES = (
    BOXES
    | DISCRETE
    | st.sampled_from([spaces.MultiDiscrete([[2, 3]]), spaces.MultiBinary(2), spaces.MultiBinary([2, 2])])
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(KEYS, inner, min_size=1, max_size=2).map(spaces.Dict)
        | st.dictionaries(st.integers(0, 2), inner, min_size=1, max_size=2).map(spaces.Dict)
    ),
    max_leaves=4,
)
GIVEN = []


class Generated(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space = copy.deepcopy(GIVEN)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


def can_be_recorded(space):
    """The keys of a Minari dataset must be text."""
    if isinstance(space, spaces.Dict):
        fine = all(isinstance(key, str) for key in space)
        return fine and all(map(can_be_recorded, space.values()))
    return all(map(can_be_recorded, space)) if isinstance(space, spaces.Tuple) else True


def go_the_whole_way(folder, observations, actions, export):
    GIVEN[:] = observations, actions
    env = {"env.factory": f"{__name__}:Generated"}
    saved_run(folder / "run", "ppo-cartpole", **env)
    assert stampede.evaluate(folder / "run", episodes=2, which="latest").return_mean >= 1
    if export:
        stampede.export(folder / "run", folder / "policy.pt2", "latest")
    if not can_be_recorded(spaces.Tuple([observations, actions])):
        with pytest.raises(BadInput, match="the keys of a Minari dataset must be text"):
            stampede.record(folder / "run", 30, folder / "data-v0", which="latest")
        return
    data = stampede.record(folder / "run", 30, folder / "data-v0", which="latest")
    run = {"dataset.path": data, "run.updates": 1, "run.backend": "local", "run.dir": folder / "offline"}
    preset = {spaces.Box: "cql-pendulum", spaces.Discrete: "cql-cartpole"}.get(type(actions), "iql")
    assert stampede.train(preset, SMALL | env | run | {"wandb.mode": "disabled", "eval.episodes": 1}).updates == 1


@settings(max_examples=6, phases=[Phase.explicit, Phase.generate])
@example(spaces.Dict({"arm/angle": spaces.Box(0, 1, (1,))}), spaces.Discrete(2))
@example(spaces.Dict({"é b": spaces.Tuple([spaces.Discrete(2)])}), spaces.Box(0, 1, (1,)))
@given(SPACES, LEAVES | SPACES)
def test_generated_spaces_train_evaluate_record_and_train_on_the_recording(tmp_path_factory, observations, actions):
    go_the_whole_way(tmp_path_factory.mktemp("spaces"), observations, actions, export=False)


@pytest.mark.thorough
@settings(max_examples=40, phases=[Phase.generate])
@given(SPACES, LEAVES | SPACES)
def test_many_more_do_so_and_are_exported(tmp_path_factory, observations, actions):
    go_the_whole_way(tmp_path_factory.mktemp("spaces"), observations, actions, export=True)
