"""Wrappers that keep statistics, scale rewards, or stand between an environment and the policy that is handed over."""

import collections
import copy
import functools
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from pettingzoo.utils import BaseParallelWrapper

import stampede
from stampede import load_policy
from stampede.envs.config import EnvConfig
from stampede.envs.source import EnvSource
from stampede.envs.vector import Envs
from stampede.envs.wrapping import effects
from stampede.errors import BadInput
from stampede.importing import name_of
from tests.batches import torchrl
from tests.envs import Relay
from tests.harness import ended_episodes, plan_for, train_briefly
from tests.learner.test_colocated import play, worker_for


class Gauge(gym.Env):
    """Shows about 100, and pays 20 at each of three steps."""

    observation_space, action_space, steps = spaces.Box(0, 200, (2,)), spaces.Box(0, 50, (1,)), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.uniform(90, 110, 2).astype(np.float32), {}

    def step(self, action):
        self.time, Gauge.steps = self.time + 1, Gauge.steps + 1
        return self.np_random.uniform(90, 110, 2).astype(np.float32), 20.0, self.time == 3, False, {}


class RunningMaximum(gym.ObservationWrapper):
    largest = 1e-3

    def observation(self, observation):
        self.largest = max(self.largest, float(np.abs(observation).max()))
        return observation / self.largest


class MovingAverage(gym.Wrapper):
    mean = 0.0

    def step(self, action):
        observation, *rest = super().step(action)
        self.mean = 0.999 * self.mean + 0.001 * observation
        return observation - self.mean, *rest


class SharedStatistics(gym.ObservationWrapper):
    statistics = wrappers.utils.RunningMeanStd(shape=(2,))

    def observation(self, observation):
        self.statistics.update(observation[None])
        return (observation - self.statistics.mean) / np.sqrt(self.statistics.var)


class UpdatedSeldom(gym.Wrapper):
    """After `every` steps, or when an episode terminates."""

    def __init__(self, env, every=None):
        super().__init__(env)
        self.every, self.seen, self.mean = every, [], 0

    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        self.seen.append(observation)
        if len(self.seen) % self.every == 0 if self.every else terminated:
            self.mean = np.mean(self.seen[-1000:], 0)
        return observation - self.mean, reward, terminated, *rest


class Prize(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation, reward + 100 if terminated else reward, terminated, *rest


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.default_rng().normal(size=observation.shape).astype(np.float32)


class Differences(gym.ObservationWrapper):
    """From the observation 16 steps ago, which may be of the last episode."""

    def __init__(self, env):
        super().__init__(env)
        self.last = collections.deque([0], 16)

    def observation(self, observation):
        self.last.append(observation)
        return observation - self.last[0]


class CentredRewards(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.paid = [0.0]

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.paid.append(reward)
        return observation, reward - np.mean(self.paid), *rest


class Twice(gym.Wrapper):
    def step(self, action):
        first = super().step(action)
        if first[2]:
            return first
        observation, reward, *rest = super().step(action)
        return observation, first[1] + reward, *rest


def observing(function):
    return lambda env: wrappers.TransformObservation(env, function, env.observation_space)


def paying(function):
    return lambda env: wrappers.TransformReward(env, function)


CLIP = functools.partial(np.clip, a_min=-10, a_max=10)
CLEANRL = [wrappers.NormalizeObservation, observing(CLIP), wrappers.NormalizeReward, paying(CLIP)]
STACK = functools.partial(wrappers.FrameStackObservation, stack_size=2)


def gauge(wrap):
    return functools.reduce(lambda env, each: each(env), wrap, Gauge())


def played(make, **config):
    """The first lane's last observation and reward, and the episode's score."""
    source = EnvSource(EnvConfig(factory=name_of(make), **config))
    envs = Envs(source, spec := source.probe(), 1, 0, "a test")
    while not envs.ended[0]:
        reward = envs.step(np.zeros((envs.lanes, *spec.actions.shape)))["reward"][0]
    return envs.obs["observation"].mean(), reward, ended_episodes(envs)[0].score


@pytest.mark.parametrize(
    ("wrap", "reward", "score"),
    [
        (CLEANRL, 20, 60),
        ([*CLEANRL, STACK, wrappers.RecordEpisodeStatistics], 20, 60),
        ([Noisy, functools.partial(wrappers.DelayObservation, delay=2)], 20, 60),
        ([paying(np.sign)], 1, 60),
        ([paying(lambda reward: reward / 10), paying(lambda reward: min(reward, 1))], 1, 60),
        ([paying(np.sign), Twice], 1, 60),
        ([paying(lambda reward: np.sqrt(reward + 0.0) / np.sqrt(20))], 1, 60),
        ([CentredRewards], 5, 60),
        ([paying(lambda reward: -reward)], -20, -60),  # these say what the task is
        ([paying(np.sign), Prize], 101, 103),
        ([paying(lambda reward: reward + 1), paying(np.sign)], 1, 63),
    ],
)
def test_the_policy_sees_raw_observations_and_the_score_is_the_task_s_own(wrap, reward, score):
    observation, *paid = played(lambda: gauge(wrap))
    assert paid == [reward, score] and 80 < observation < 120


def test_a_stored_run_keeps_its_wrappers_and_their_scores():
    observation, _, score = played(lambda: gauge(CLEANRL), legacy=True)
    assert abs(observation) < 3 and score < 31


def test_a_short_memory_of_the_last_episode_is_no_statistic_and_the_simulator_takes_no_made_up_step():
    Gauge.steps = 0
    EnvSource(EnvConfig(factory=name_of(lambda: gauge([Differences, Noisy])))).probe()
    assert 0 < Gauge.steps < 100  # one for the wrappers, and a few that are timed


class Nim(gym.Env):
    """Its `step` calls itself for the opponent, and its mask comes from trying each move on a copy."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left = 6
        return np.float32([self.left]), {}

    def step(self, action, own=True):
        self.left -= 1 + action
        return self.step(0, False) if own else (np.float32([max(self.left, 0)]), 10.0, self.left <= 0, False, {})

    def action_masks(self):
        tried = [copy.deepcopy(self), copy.copy(self)]
        return [game.step(move)[0][0] >= 0 and game.left >= 0 for move, game in enumerate(tried)]


@pytest.mark.parametrize(("wrap", "reward"), [(lambda env: env, 10), (paying(np.sign), 1)])
def test_an_environment_may_step_itself_and_copies_of_itself(wrap, reward):
    assert played(lambda: wrap(Nim())) == (0, reward, 30)


def test_a_method_that_maskable_ppo_could_not_call_gives_no_mask():
    for changes in ({"action_masks": lambda self, player: [1, 0]}, {"action_space": spaces.Box(0, 1, (2,))}):
        assert not EnvSource(EnvConfig(factory=name_of(type("Other", (Nim,), changes)))).probe().masked


class OneMove(gym.ActionWrapper):
    action_space, action = spaces.Discrete(1), int


def test_a_mask_for_the_actions_beneath_a_wrapper_is_not_used():
    assert played(lambda: OneMove(Nim())) == (0, 10, 30)


class OneAtATime(Gauge):
    open_in = None  # the process

    def __init__(self):
        assert OneAtATime.open_in != os.getpid()
        OneAtATime.open_in = os.getpid()

    def close(self):
        OneAtATime.open_in = None


def test_a_simulator_that_needs_a_process_for_each_copy_may_be_in_an_async_vector_environment():
    def batch(num_envs, device):
        return gym.vector.AsyncVectorEnv([OneAtATime] * num_envs)

    assert plan_for("ppo", env__vector_factory=batch).spec.observations == Gauge.observation_space


class KnownRewards(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, {20: 1}[reward], *rest


def test_a_wrapper_that_refuses_made_up_rewards_does_not_hinder_an_export():
    source = EnvSource(EnvConfig(factory=name_of(Gauge), wrappers=[name_of(KnownRewards)]))
    source.probe()
    assert not source.conversion.outside


class Holds(Gauge):
    def __init__(self, env):
        self.inner = env


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        ([wrappers.NormalizeObservation, Holds], "NormalizeObservation keeps statistics"),
        ([SharedStatistics], "SharedStatistics keeps statistics"),
        ([RunningMaximum], "RunningMaximum keeps statistics"),
        ([UpdatedSeldom], "UpdatedSeldom keeps statistics"),
        ([functools.partial(UpdatedSeldom, every=1000)], "UpdatedSeldom keeps statistics"),
        ([Noisy, MovingAverage, STACK], "MovingAverage keeps statistics"),
        ([wrappers.NormalizeObservation, observing(np.tanh)], "TransformObservation works on what NormalizeObs"),
        ([wrappers.NormalizeReward, paying(lambda reward: reward - 1)], "TransformReward works on what NormalizeRew"),
    ],
)
def test_statistics_that_cannot_be_taken_out_are_refused_by_name(wrap, message, monkeypatch):
    monkeypatch.setattr(effects, "_SECONDS", 60)
    with pytest.raises(BadInput, match=message):
        played(lambda: gauge(wrap))


def test_a_normalizer_is_refused_where_the_policy_has_none_to_take_its_place(tmp_path):
    with pytest.raises(BadInput, match=r"Set algorithm\.normalize_observations=true"):
        train_briefly(tmp_path, "ppo", env__factory=lambda: gauge(CLEANRL), algorithm__normalize_observations=False)


class TenfoldTeam(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: 10 * reward for agent, reward in rewards.items()}, *rest


class CentredTeam(BaseParallelWrapper):
    mean = 0.0

    def step(self, actions):
        observations, *rest = super().step(actions)
        self.mean = 0.99 * self.mean + 0.01 * np.mean(list(observations.values()))
        return {agent: observation - self.mean for agent, observation in observations.items()}, *rest


def test_a_team_s_score_is_the_task_s_own_and_its_statistics_are_refused():
    assert played(lambda: TenfoldTeam(Relay()))[2] == 2
    with pytest.raises(BadInput, match="CentredTeam keeps statistics"):
        played(lambda: CentredTeam(Relay()))


def batch_of(wrap=(), outer=(), kind=gym.vector.SyncVectorEnv, **options):
    def make(num_envs, device):
        return functools.reduce(lambda env, each: each(env), outer, kind([lambda: gauge(wrap)] * num_envs, **options))

    return make


class VectorMaximum(gym.vector.VectorObservationWrapper):
    largest, observations = 1e-3, RunningMaximum.observation


@pytest.mark.parametrize(
    ("batch", "reward"),
    [
        (batch_of(CLEANRL), 20),
        (batch_of([paying(np.sign)], autoreset_mode="SameStep"), 1),
        (batch_of(outer=[wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward]), 20),
        (batch_of(outer=[functools.partial(wrappers.vector.ClipReward, max_reward=1)]), 1),
    ],
)
def test_so_it_is_in_a_batch(batch, reward, device, capturing):
    plan = plan_for("ppo", device=device, env__vector_factory=batch)
    worker = worker_for(plan, capturing)
    play(worker)
    rows, returns = worker.learner.iterator.rollout.rows, worker.collector.take_totals()["train/return"]
    assert (rows["reward"].max(), returns.sum / returns.terms) == (reward, 60) and rows["observation"].min() > 80
    assert plan.make_evaluation()().score(0).return_mean == 60


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (batch_of(outer=[VectorMaximum]), "VectorMaximum keeps statistics"),
        (batch_of([RunningMaximum]), "RunningMaximum keeps statistics"),
        (batch_of(CLEANRL, kind=gym.vector.AsyncVectorEnv), "handle NormalizeObservation, .* in env.factory"),
    ],
)
def test_a_batch_s_statistics_that_cannot_be_taken_out_are_refused(batch, message):
    with pytest.raises(BadInput, match=message):
        plan_for("ppo", env__vector_factory=batch)


@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
def test_torchrl_s_normalizer_is_taken_out_and_its_scaled_rewards_are_not_the_score():
    from torchrl.envs import ClipTransform, RewardScaling, VecNormV2

    def make(num_envs, device):
        env = torchrl(num_envs, device).append_transform(VecNormV2(["observation"], reduce_batch_dims=True))
        return env.append_transform(ClipTransform(["observation"], low=-1, high=1)).append_transform(
            RewardScaling(0, 100)
        )

    worker = worker_for(plan_for("ppo", env__vector_factory=make))
    play(worker)
    rows, returns = worker.learner.iterator.rollout.rows, worker.collector.take_totals()["train/return"]
    assert rows["observation.observation"][0, :, 0].tolist() == [0, 1, 2, 3]
    assert rows["reward"].min() == 100 and 1 < returns.sum / returns.terms < 8


def test_torchrl_s_statistics_that_differ_between_copies_or_sit_in_workers_are_refused():
    from torchrl.envs import GymWrapper, ObservationNorm, RewardClipping, SerialEnv

    def measured(num_envs, device):
        env = SerialEnv(num_envs, lambda: GymWrapper(Gauge())).append_transform(
            norm := ObservationNorm(in_keys=["observation"])
        )
        norm.init_stats(4, reduce_dim=(0, 1), cat_dim=1)
        return env

    def inside(num_envs, device):
        return SerialEnv(num_envs, lambda: GymWrapper(Gauge()).append_transform(RewardClipping(-1, 1)))

    for make, message in ((measured, "ObservationNorm keeps"), (inside, "RewardClipping is inside")):
        with pytest.raises(BadInput, match=message):
            plan_for("ppo", env__vector_factory=make)


def trained(folder, *listed, **settings):
    return train_briefly(
        folder, "ppo", env__factory=Gauge, env__wrappers=list(listed), run__steps=64, **settings
    ).run_dir


RESCALED = (
    {"gymnasium.wrappers:RescaleObservation": {"min_obs": -1, "max_obs": 1}},
    {"gymnasium.wrappers:RescaleAction": {"min_action": -1, "max_action": 1}},
    "gymnasium.wrappers:ClipAction",
    {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 9}},
)


def test_wrappers_that_rescale_are_inside_the_player_and_the_file(tmp_path):
    run, raw = trained(tmp_path / "run", *RESCALED), np.float32([[95, 105], [108, 91]])
    expected = 25 + 25 * load_policy(run, wrapped=True).act(raw / 100 - 1).clip(-1, 1)
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(load_policy(run).act(raw), expected, rtol=1e-5)
    stampede.export(run, tmp_path / "policy.pt2")
    np.testing.assert_allclose(
        torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(raw)), expected, rtol=1e-5
    )


def test_other_wrappers_are_named_unless_the_caller_applies_them(tmp_path):
    run = trained(tmp_path / "run", f"{__name__}:Differences", RESCALED[1])
    for hand_over in (load_policy, lambda run: stampede.export(run, tmp_path / "policy.pt2")):
        with pytest.raises(BadInput, match=r"learnt through Differences in env\.wrappers"):
            hand_over(run)
    assert abs(load_policy(run, wrapped=True).act(np.ones(2))) <= 1


def test_a_caller_is_told_not_to_apply_a_normalizer_that_was_left_out(tmp_path):
    normalizer, stack = (
        "gymnasium.wrappers:NormalizeObservation",
        {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 3}},
    )
    with pytest.raises(BadInput, match="learnt without NormalizeObservation"):
        load_policy(trained(tmp_path / "alone", normalizer), wrapped=True)
    with pytest.raises(BadInput, match=r"all of env\.wrappers but NormalizeObservation"):
        load_policy(trained(tmp_path / "stacked", normalizer, stack))


def test_a_player_takes_wrapped_observations_whose_shape_tells_them_from_raw_ones(tmp_path):
    player = load_policy(trained(tmp_path, {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 3}}))
    assert player.act(np.ones((3, 2))).shape == (1,)
    with pytest.raises(BadInput, match="learnt through FrameStackObservation"):
        player.act(np.ones(2))
