"""Environments with the habits of ordinary simulators."""

import itertools
import random
import re

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.envs.batched.classic import Pendulum
from stampede.envs.calls import EnvCall
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.trials.repeatable import is_repeatable
from stampede.envs.vector import Envs
from stampede.errors import BadInput, RunFailure
from stampede.service.dashboard.introduction import introduction
from tests.envs import Constant, Masked
from tests.harness import SMALL, collector_for, mean_of, plan_for, train_briefly
from tests.learner.test_colocated import worker_for

HERE = "tests.environments.test_as_people_write_them"


class Consuming(Constant):
    def __init__(self, settings):
        super().__init__(length=settings.pop("length", 0))


class ConsumingWrapper(gym.Wrapper):
    def __init__(self, env, names):
        super().__init__(env)
        self.name = names.pop()


class OldReset(Constant):
    def reset(self):
        return np.ones(1, np.float32)


class Drawing(gym.Env):
    """Does not pass its seed on."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, source, scale=1):
        self.simulator = {"rng": np.random.default_rng(0)}
        self.scale, self.draw = (
            scale,
            {
                "random": random.random,
                "numpy": np.random.rand,
                "torch": lambda: torch.rand(()).item(),
                "space": lambda: self.observation_space.sample()[0],
                "np_random": lambda: self.np_random.random(),
                "own": lambda: self.simulator["rng"].random(),
                "hidden": np.random.default_rng().random,
            }[source],
        )

    def reset(self, *, seed=None, options=None):
        return np.float32([self.draw() * self.scale]), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


THE_ONE = Constant()


def the_one():
    return THE_ONE


def test_copies_share_no_argument():
    wrappers = [{f"{HERE}:ConsumingWrapper": {"names": ["mine"]}}]
    config = EnvConfig(factory=f"{HERE}:Consuming", kwargs={"settings": {"length": 7}}, wrappers=wrappers)
    source = EnvSource(config)
    assert [(env.name, env.unwrapped.length) for env in (source.make(), source.make())] == [("mine", 7)] * 2
    assert config.kwargs == {"settings": {"length": 7}}


def test_a_factory_that_returns_one_environment_again_is_refused():
    source = EnvSource(EnvConfig(factory=f"{HERE}:the_one"))
    with pytest.raises(BadInput, match="the same environment again"):
        Envs(source, source.probe(), 2, 0, "a test")


def test_an_old_reset_is_named():
    with pytest.raises(BadInput, match=r"reset\(\) must take `seed` and `options`"):
        EnvSource(EnvConfig(factory=f"{HERE}:OldReset")).probe()


def test_a_list_becomes_the_tuple_that_a_wrapper_asks_for():
    config = EnvConfig(id="CartPole-v1", wrappers=[{"gymnasium.wrappers:ReshapeObservation": {"shape": [2, 2]}}])
    assert EnvSource(config).probe().parts[0].shape == (2, 2)


@pytest.mark.parametrize("source", ["random", "numpy", "torch", "space", "np_random", "own", "hidden"])
def test_the_seed_reaches_every_generator_that_it_can_and_any_other_is_noticed(source):
    def played(seed):
        plan = plan_for(env__factory=f"{HERE}:Drawing", env__kwargs={"source": source}, seed=seed)
        return collector_for(plan).collect().rows["observation"].tolist(), is_repeatable(plan.source, plan.spec)

    (first, repeatable), (again, _), (other, _) = played(0), played(0), played(1)
    assert (first == again) == repeatable == (source != "hidden")
    assert first != other


@pytest.mark.parametrize(("scale", "warnings"), [(1.5, 0), (500, 1)])
def test_observations_far_outside_their_box_get_one_warning(tmp_path, capsys, scale, warnings):
    env = {"env.factory": f"{HERE}:Drawing", "env.kwargs": {"source": "random", "scale": scale}, "eval.max_steps": 2}
    run = {"run.backend": "local", "run.steps": 500, "run.dir": tmp_path, "wandb.mode": "disabled", "actors.count": 2}
    stampede.train("dqn-cartpole", SMALL | env | run)
    assert capsys.readouterr().out.count("Warning: observation has had the value") == warnings


def showing(space, observation_at):
    """An environment whose observation depends on the episode's step."""

    class Shows(gym.Env):
        observation_space, action_space = space, spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.steps = itertools.count(1)
            return np.full(space.shape, observation_at(0), space.dtype), {}

        def step(self, action):
            step = next(self.steps)
            return np.full(space.shape, observation_at(step), space.dtype), 1.0, step == 7, False, {}

    return Shows


@pytest.mark.parametrize("preset", ["dqn-cartpole", "ppo-cartpole"])
@pytest.mark.parametrize(("at", "warned"), [(1, True), (2, True), (5, True), (7, False)])  # 7 ends the episode
def test_an_observation_far_outside_its_box_gets_a_warning_wherever_in_a_chunk_it_is(preset, at, warned, caplog):
    env = showing(spaces.Box(-1, 1, (2,)), lambda step: 1000 * (step == at))
    collector = collector_for(plan_for(preset, env__factory=env, env__frame_stack=2, actors__chunk=8))
    collector.collect()
    assert ("the value 1000, far outside" in caplog.text) == warned


@pytest.mark.parametrize(
    ("high", "dtype", "said"),
    [
        (np.inf, np.int16, ["up to the last value of int16"]),
        (np.inf, np.float32, ["in steps of about 1"]),
        (9, int, []),
    ],
)
def test_the_run_says_how_an_action_with_an_infinite_bound_is_explored(high, dtype, said):
    env = showing(spaces.Box(0, 9, (1,)), lambda step: step)
    env.action_space = spaces.Box(0, high, (1,), dtype)
    lines = "".join(introduction(plan_for("ppo", env__factory=env), 0, None))
    assert re.findall(r"infinite bound is explored (.*?)\.", lines) == said


@pytest.mark.parametrize(("shape", "said"), [((36, 36), True), ((4,), False)])
def test_a_run_that_learns_from_images_on_the_cpu_says_that_a_gpu_is_faster(shape, said):
    plan = plan_for("ppo", env__factory=showing(spaces.Box(0, 255, shape, np.uint8), lambda step: 200))
    assert ("faster on a GPU" in "".join(introduction(plan, 0, None))) == said


def test_a_mask_that_a_wrapper_has_stacked_is_refused_with_advice():
    plan = plan_for(env="Masked", env__wrappers=[{"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}])
    with pytest.raises(RunFailure, match=r"action_mask has shape \(2, .* use env.frame_stack"):
        collector_for(plan).collect()


class Picky(gym.Env):
    """Its mask has an array for each element of the action."""

    masks = spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(4)])
    observation_space = spaces.Dict(x=spaces.Box(0, 1, (2,)), action_mask=masks)
    action_space = spaces.MultiDiscrete([3, 4])

    def reset(self, *, seed=None, options=None):
        return {"x": np.ones(2, np.float32), "action_mask": (np.int8([1, 1, 0]), np.int8([0, 1, 1, 0]))}, {}

    def step(self, action):
        assert action[0] < 2 and action[1] in (1, 2)
        return self.reset()[0], float(action.sum()), True, False, {}


class OfX(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(2, 8)

    def forward(self, observation):
        return super().forward(observation["x"])


def test_a_tuple_of_masks_holds_with_an_encoder_and_is_recorded_as_it_was(tmp_path):
    run = train_briefly(tmp_path / "run", "ppo-cartpole", env__factory=Picky, model__encoder=OfX, run__steps=100)
    episode = minari.MinariDataset(stampede.record(run.run_dir, 2, tmp_path / "data-v0") / "data")[0]
    assert [mask[0].tolist() for mask in episode.observations["action_mask"]] == [[1, 1, 0], [0, 1, 1, 0]]


def test_a_batch_on_the_device_is_checked_against_its_bounds_too(tmp_path, capsys):
    def narrow(num_envs, device):
        batch = Pendulum(num_envs, device)
        batch.single_observation_space = spaces.Box(-0.01, 0.01, (3,))
        return batch

    train_briefly(tmp_path, "ppo-vector", env=None, env__vector_factory=narrow, run__steps=100, eval__max_steps=2)
    assert capsys.readouterr().out.count("far outside the Box") == 1


def test_lockstep_refuses_an_environment_that_it_cannot_repeat(tmp_path):
    env = {"env__factory": Drawing, "env__kwargs": {"source": "hidden"}, "env__check_seeding": False}
    with pytest.raises(BadInput, match="lockstep cannot repeat this run"):
        train_briefly(tmp_path, **env, run__lockstep=True)


class ForMaskablePPO(Masked):
    def __init__(self, multi):
        super().__init__("method", multi)

    def observe(self):
        return super().observe()[0], {}

    def action_masks(self):
        assert self.time < 6
        return np.concatenate(self.masks).astype(bool).tolist()


@pytest.mark.parametrize("multi", [False, True])
def test_the_mask_of_a_method_holds_in_training_evaluation_and_recording(tmp_path, multi):
    env = {"env__factory": ForMaskablePPO, "env__kwargs": {"multi": multi}}
    wrappers = ["gymnasium.wrappers:RecordEpisodeStatistics"]
    run = train_briefly(tmp_path / "run", "ppo-cartpole", **env, env__wrappers=wrappers, run__steps=100).run_dir
    assert stampede.evaluate(run, 4).return_mean == 6  # the environment asserts that each action is allowed
    episode = minari.MinariDataset(stampede.record(run, 6, tmp_path / "data-v0", [1.0]) / "data")[0]
    assert episode.infos["action_mask"][0].sum() == 2 + 2 * multi
    stored = EnvConfig(factory=f"{HERE}:ForMaskablePPO", kwargs={"multi": multi}, legacy=True)
    assert not EnvSource(stored).probe().masked


def test_the_mask_of_a_method_is_read_inside_a_vector_environment():
    def batch(num_envs, device):
        return gym.vector.SyncVectorEnv([lambda: ForMaskablePPO(False)] * num_envs)

    collector = worker_for(plan_for("ppo", env__vector_factory=batch), chunks=1).collector
    assert collector.take_totals()["train/return"].terms == 8


def test_a_call_that_the_own_vector_class_lacks_reaches_single_environments_in_its_place():
    collector = collector_for(plan_for("ppo", env__id="CartPole-v1", actors__chunk=30))
    collector.collect(), collector.take_totals()
    with pytest.raises(BadInput, match="no method set_wrapper_atr"):
        collector.call(EnvCall("set_wrapper_atr", [], {}))
    collector.call(EnvCall("set_wrapper_attr", ["force_mag", 500.0], {}))
    assert not collector.collect().rows["step"][0].any()
    assert mean_of("train/length", collector.take_totals()) < 7


class Field(Constant):
    """Has a list of obstacles that is set to none."""

    observation_space = spaces.Dict(own=Constant.observation_space, obstacles=spaces.Box(0, 1, (0, 2)))

    def reset(self, **arguments):
        return {"own": super().reset()[0], "obstacles": np.zeros((0, 2), np.float32)}, {}

    def step(self, action):
        own, *rest = super().step(action)
        return {"own": own, "obstacles": np.zeros((0, 2), np.float32)}, *rest


def test_a_part_without_elements_is_trained_on_recorded_and_played(tmp_path):
    run = train_briefly(tmp_path / "run", "ppo-cartpole", env__factory=Field, run__steps=100).run_dir
    assert stampede.load_policy(run).act(Field().reset()[0]) in (0, 1)
    episode = minari.MinariDataset(stampede.record(run, 4, tmp_path / "data-v0") / "data")[0]
    assert episode.observations["own"].shape == (5, 1)
