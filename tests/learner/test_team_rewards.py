"""Teams whose agents are paid in different units, and teams whose agents are paid alike."""

from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import stampede
from stampede.networks.rewards import RewardScaler, TeamScaler
from stampede.networks.rewards.returns import RolloutScaler
from stampede.networks.rewards.steps import Steps
from stampede.networks.rewards.team import for_agents
from stampede.service.config.load import load_config
from stampede.service.training.task import inspect_task
from stampede.service.training.warm_start import WarmStart
from tests.harness import LocalRun, plan_for, train_briefly
from tests.learner.test_teams import score_of

QUICK = {"optimizer__lr": 0.005, "actors__envs": 8, "learner__batch_size": 64, "model__agents": "indexed"}


class Wages(ParallelEnv):
    """Two agents see a coin each. Naming its side pays 1, or `unit` for the boss, who also gets a `base`."""

    metadata: ClassVar = {}
    possible_agents = ("boss", "clerk")

    def __init__(self, unit=1, base=0, unequal=False):
        self.unit, self.base, self.unequal = unit, base, unequal

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2 + (self.unequal and agent == "clerk"))

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None and hasattr(self, "rng") else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.coins = {agent: self.rng.integers(2, size=1).astype(np.float32) for agent in self.agents}
        return self.coins, {}

    def step(self, actions):
        boss, clerk = (float(actions[agent] == self.coins[agent][0]) for agent in self.agents)
        rewards, self.agents = {"boss": self.base + self.unit * boss, "clerk": clerk}, []
        return self.coins, rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), {}


@pytest.mark.parametrize(("agents", "pay"), [("indexed", {"unit": 1e4}), ("separate", {"base": 1e4})], ids=str)
@pytest.mark.parametrize("preset", ["dqn", "ppo"])
def test_an_agent_learns_whatever_its_team_mate_is_paid(preset, agents, pay, device, speedups):
    settings = {"algorithm__epochs": 2} if preset == "ppo" else {"algorithm__n_step": 1}
    settings |= QUICK | {"model__agents": agents, "eval__episodes": 30}
    plan = plan_for(preset, device=device, env__factory=f"{__name__}:Wages", env__kwargs=pay, **settings)
    run = LocalRun(plan, speedups).run(5)
    assert score_of(run).agent_returns == {"boss": pay.get("base", 0) + pay.get("unit", 1), "clerk": 1}
    assert run.learner.algorithm.rewards.own.scale[1] < 2


def steps_of(rewards, ends=None):
    """`rewards` are [time, agent], in episodes of ten steps that are truncated unless one `ends` them."""
    ids = torch.arange(rewards.numel()).view_as(rewards)
    length = 1 + ids // rewards.shape[1] % 10
    return Steps(rewards, ids >= 0, ids, length, ids < 0 if ends is None else ends, length == 10)


def scaled_by(scaler, steps):
    scaler.add(steps)
    return scaler.scaled(steps)["reward"]


@pytest.mark.parametrize("on_policy", [True, False])
def test_agents_with_other_units_and_origins_are_each_scaled_as_if_alone(on_policy):
    def scaler(agents):
        return for_agents(
            lambda columns: RolloutScaler(0.9, agents, columns) if on_policy else RewardScaler(columns), agents
        )

    rewards = torch.randn(2000, 4) * torch.tensor([1e3, 1, 1, 0]) + torch.tensor([0, 0, 500, 0])
    rewards[::300, 3], rewards[77, 1] = 0.01, 1e9  # a rare reward, and a glitch
    alone = torch.cat([scaled_by(scaler(1), steps_of(own)) for own in rewards.split(1, 1)], 1)
    steps = steps_of(rewards)
    if not on_policy:  # replay draws the agents in any order
        order = torch.randperm(rewards.numel())
        steps, alone = steps.map(lambda each: each.flatten()[order])._replace(agent=order % 4), alone.flatten()[order]
    torch.testing.assert_close(scaled_by(scaler(4), steps), alone)


@pytest.mark.parametrize("pay", ["common", "zero-sum", "rare prize", "rare death"])
def test_agents_that_are_paid_alike_get_the_same_for_the_same_reward(pay):
    noise, rare = torch.randn(2000, 8), torch.zeros(2000, 8, dtype=torch.bool)
    rare[3::500, 0] = True  # only one has had the luck so far
    rewards = {
        "common": 100 + noise[:, :1].repeat(1, 8),
        "zero-sum": torch.cat([noise[:, :4], -noise[:, :4]], 1) + torch.tensor([0.3] * 4 + [-0.3] * 4),
        "rare prize": noise / 1000 + rare,
        "rare death": 1.0 - 10 * rare,
    }[pay]
    steps = steps_of(rewards, rare & (pay == "rare death"))
    scaler, pooled = TeamScaler(RewardScaler(), RewardScaler(8)), RewardScaler()
    for _ in range(20):  # as replay draws them again
        actual, expected = scaled_by(scaler, steps), scaled_by(pooled, steps._replace(ids=steps.ids // 8))
    assert torch.equal(actual, expected)


def test_the_seats_of_an_unfair_game_stay_opposite():
    first = 5 + torch.randn(2000, 1)
    scaled = scaled_by(scaler := for_agents(RewardScaler, 2), steps_of(torch.cat([first, -first], 1)))
    assert scaler.apart
    torch.testing.assert_close(scaled[:, 0], -scaled[:, 1])


def trained(folder, **pay):
    settings = QUICK | {"env__factory": Wages, "env__kwargs": pay, "run__steps": 3000, "algorithm__n_step": 1}
    return train_briefly(folder, "dqn", **settings).run_dir


@pytest.fixture(scope="module")
def on_wages(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("wages"), unit=1000)


@pytest.mark.parametrize("unequal", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_each_agent_s_value_is_in_its_own_unit(on_wages, unequal, tmp_path):
    team = stampede.load_policy(trained(tmp_path, unit=1000, unequal=True) if unequal else on_wages, "latest")
    answers = team.decide(Wages().reset(seed=0)[0])
    assert [answers["boss"].value, answers["clerk"].value] == pytest.approx([1000, 1], rel=0.2)


@pytest.mark.thorough
def test_so_is_its_exported_value(on_wages, tmp_path):
    stampede.export(on_wages, tmp_path / "team.onnx", "latest", value=True)
    inputs = {"observation": np.ones((2, 1), np.float32), "agent": np.arange(2), "step": np.zeros(2, np.int32)}
    session = onnxruntime.InferenceSession(tmp_path / "team.onnx")
    (values,) = session.run(["value"], {each.name: inputs[each.name] for each in session.get_inputs()})
    assert values == pytest.approx([1000, 1], rel=0.2)


@pytest.mark.parametrize(("unit", "kept"), [(1000, True), (1, False)])
def test_a_warm_start_keeps_the_agents_statistics_unless_one_s_unit_has_changed(on_wages, unit, kept):
    config = load_config("dqn", {"env.factory": Wages, "env.kwargs": {"unit": unit}})
    (warm := WarmStart(on_wages)).inherit(config, ())
    inspect_task(config, warm_start=warm)
    assert ("rewards.own.scale" in warm.state) == kept
