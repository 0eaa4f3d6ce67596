"""A team whose agents have unequal spaces, each of which can earn 3 in `Unequal`."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.spec_json import spec_from_json, spec_to_json
from stampede.envs.spaces.unequal import members_of
from stampede.errors import BadInput
from stampede.networks.config import ModelConfig
from stampede.networks.fitting import fitted
from stampede.networks.torso import Torsos
from stampede.policies.one_agent import OneAgent
from stampede.service.files.folder import RunFolder
from stampede.service.files.policy_file import PolicyFile
from stampede.tensors import to_device
from tests.games import Unequal
from tests.harness import LocalRun, plan_for, saved_run
from tests.learner.test_teams import score_of

QUICK = {"optimizer__lr": 0.01, "actors__envs": 8, "learner__batch_size": 128, "algorithm__gamma": 0.1}


@pytest.mark.parametrize(("factory", "critic"), [("Unequal", "observations"), ("unequal_in_turns", "own")])
def test_each_agent_learns_in_its_own_spaces_and_units(factory, critic):
    plan = plan_for("mappo-spread", env__factory=f"tests.games:{factory}", algorithm__critic=critic, **QUICK)
    assert spec_from_json(spec_to_json(plan.spec)) == plan.spec
    assert score_of(LocalRun(plan).run(12)).agent_returns == {"picker": 3, "driver": 3, "both": 3}


def test_an_agent_neither_sees_the_others_observations_nor_learns_from_their_actions():
    policy = plan_for("ppo-cartpole", env__factory="tests.games:Unequal").learner.make_policy()
    policy.shake_weights()
    first, second = (to_device(random_observations(policy.spec, count), "cpu") for count in (8, 9))
    obs = first | {"agent": torch.ones(8, dtype=torch.int64)}
    others = obs | {key: second[key][1:] for key in ("observation.picker.sign", "observation.both")}
    outputs = policy(obs, None)[0]
    assert torch.equal(outputs, policy(others, None)[0])
    assert (outputs != 0).all(0).sum() == (outputs != 0).any(0).sum() == 2  # the mean and spread of its one amount


def test_a_network_is_as_wide_as_one_agent_s_spaces_need():
    plan = plan_for("ppo-cartpole", env__factory="tests.games:Unequal")
    assert fitted(ModelConfig(hidden=[4], widen=True), plan.spec).hidden == [16]  # the team's 13 numbers would give 64


class UnequalSights(Unequal):
    def action_space(self, agent):
        return spaces.Discrete(3)

    def step(self, actions):
        ended, self.agents = dict.fromkeys(actions, True), []
        return self._deal(), dict.fromkeys(actions, 1.0), ended, ended, {}


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("ppo", {"model__memory": "gru"}), ("ppo", {"algorithm__critic": "observations"}), ("dqn", {})],
)
def test_one_agent_s_policy_acts_as_the_team_s_with_only_its_own_torsos(preset, settings):
    policy = plan_for(f"{preset}-cartpole", env__factory=f"{__name__}:UnequalSights", **settings).policy
    policy.shake_weights()
    seen, memory = to_device(random_observations(policy.spec, 30), "cpu"), torch.randn(30, policy.memory_size)
    seen |= {"agent": torch.ones(30, dtype=torch.int64), "action_mask": torch.ones_like(seen["action_mask"])}
    expected, ran = policy.command(policy.mode(seen, memory)[0]), set()
    for torsos in (module for module in policy.modules() if isinstance(module, Torsos)):
        for index, torso in enumerate(torsos.torsos):
            torso.register_forward_hook(lambda *_, index=index: ran.add(index))
    driver, member = OneAgent(policy, "driver"), members_of(policy.spec)[1]
    own = {name: seen[key] for name, key in member.keys.items()} | {"step": seen["step"]}
    own |= {"action_mask": torch.ones(30, 3, dtype=torch.bool)} if driver.spec.masked else {}
    assert torch.equal(driver.command(driver.mode(own, memory)[0]), member.command(expected)) and ran == {1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unequal")
    run, _ = saved_run(folder, "mappo-spread", env__factory="tests.games:Unequal", algorithm__critic="own", **QUICK)
    PolicyFile(run.run(10).weights, run.plan.spec).write(RunFolder(folder), "latest")
    return folder


def test_a_player_takes_and_gives_each_agent_s_own_spaces(saved):
    env, team, total = Unequal(), stampede.load_policy(saved), 0
    observations, _ = env.reset(seed=0)
    while env.agents:
        observations, rewards, *_ = env.step(team.act(observations))
        total += sum(rewards.values())
    assert total == 9


def test_a_drawn_action_s_probability_is_that_of_the_agent_s_own_entry(saved):
    team, observations = stampede.load_policy(saved, sample=True, seed=0), Unequal().reset(seed=0)[0]
    answers = [team.decide(observations) for _ in range(200)]
    picked = {answer["picker"].action: answer["picker"].probability for answer in answers}
    assert picked.keys() <= {5, 6} and 0.97 < sum(picked.values()) < 1.0001
    # A Gaussian's log-density is a parabola, whose curvature decides the height of its peak.
    amounts, densities = np.array([(each["driver"].action[0], each["driver"].probability) for each in answers]).T
    inside = (amounts > 10) & (amounts < 20)
    parabola = np.polyfit(amounts[inside], np.log(densities[inside]), 2)
    peak = np.exp(parabola[2] - parabola[1] ** 2 / (4 * parabola[0]))
    assert peak == pytest.approx(np.sqrt(-parabola[0] / np.pi), rel=0.01)


def test_an_exported_agent_has_its_own_spaces(saved, tmp_path):
    description = stampede.export(saved, tmp_path / "picker.onnx", agent="picker")
    assert description == "sign int64[batch], action_mask int8[batch, 3] -> action"
    session = onnxruntime.InferenceSession(tmp_path / "picker.onnx")
    inputs = {"sign": np.int64([0, 1, 1]), "action_mask": np.int8([[1, 1, 0], [1, 1, 0], [1, 0, 0]])}
    assert session.run(None, inputs)[0].tolist() == [5, 6, 5]
    assert stampede.export(saved, tmp_path / "both.pt2", agent="both").endswith("-> action_gear, action_speed")
    with pytest.raises(BadInput, match="but not drive"):
        stampede.export(saved, tmp_path / "other.pt2", agent="drive")
