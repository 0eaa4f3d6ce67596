"""Draws, probabilities and values from a player and from exported files, and policies that are one file."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.errors import BadInput
from stampede.networks.rewards import RewardScaler
from stampede.networks.rewards.saved import reward_statistics
from stampede.networks.rewards.steps import Steps
from stampede.service.config.load import load_config
from stampede.service.files.lone_policy import files_to_carry
from stampede.service.trained.values import AsReturn
from stampede.tensors import to_host
from tests import envs
from tests.end_to_end.commands import ROOT
from tests.harness import train_briefly
from tests.serving.servers import policy_file

DRAWS = 40_000
RESCALED = [{"gymnasium.wrappers:RescaleAction": {"min_action": -1, "max_action": 1}}]


@pytest.fixture(autouse=True)
def more_spaces(monkeypatch):
    mixed = spaces.Dict(gear=spaces.Discrete(3), pedal=spaces.Box(2, 12, (1,)))
    more = {"line": spaces.Box(2, 12, (1,)), "counts": spaces.Box(-1, 2, (2,), np.int32), "mixed": mixed}
    more["open"] = spaces.Box(0, np.inf, (1,))
    for name, space in more.items():
        monkeypatch.setitem(envs.SPACES, name, space)


def draws(player, observation, mask=None):
    info = mask and {"action_mask": np.tile(mask, (DRAWS, 1))}
    return player.decide(np.tile(observation, (DRAWS, 1)), info)


def seen():
    return envs.Sampled().reset(seed=0)[0]


@pytest.mark.parametrize(
    ("preset", "env", "kwargs", "mask", "options", "count"),
    [
        ("dqn", "Masked", {"where": "info"}, [1, 0, 1, 1], {"explore": 0.3}, 3),
        ("dqn", "Masked", {"where": "info"}, [1, 0, 1, 1], {"explore": 1}, 3),
        ("ppo", "Masked", {"where": "info", "multi": True}, [1, 0, 1, 1, 0, 1, 1], {"explore": 0.5}, 6),
        ("ppo", "Masked", {"where": "info", "multi": True}, [1, 0, 1, 1, 0, 1, 1], {"sample": True}, 6),
        ("dqn", "Masked", {"where": "info", "multi": True}, [1, 0, 1, 1, 0, 1, 1], {"explore": 0.5}, 6),
        ("ppo", "Sampled", {"actions": "counts"}, None, {"explore": 0.5}, 16),
    ],
)
def test_each_action_comes_as_often_as_its_probability_says(tmp_path, preset, env, kwargs, mask, options, count):
    player = stampede.load_policy(policy_file(tmp_path, preset, env, kwargs), seed=0, **options)
    answer = draws(player, [0.5, 0.25] if mask else seen(), mask)
    _, first, counts = np.unique(answer.action, True, return_counts=True, axis=0)
    assert len(first) == count and answer.probability[first].sum() == pytest.approx(1, abs=1e-5)
    assert counts / DRAWS == pytest.approx(answer.probability[first], abs=0.01)


def cloned(tmp_path, monkeypatch):
    """Behaviour cloning's policy, without the dataset that its run would need."""
    bc = load_config("bc").algorithm
    monkeypatch.setattr("stampede.algorithms.sac.Config.policy", lambda _, spec, model: bc.policy(spec, model))
    return policy_file(tmp_path, "sac", kwargs={"actions": "line"})


@pytest.mark.parametrize("kind", ["normal", "tanh_normal", "beta", "sac", "mixture", "rescaled"])
def test_a_density_is_in_the_environments_units(tmp_path, monkeypatch, kind):
    """The mean of 1 / density over the draws that fall into an interval is that interval's length."""
    settings = {"sac": {"preset": "sac"}, "rescaled": {"env__wrappers": RESCALED}}.get(
        kind, {"model__distribution": kind}
    )
    file = (
        cloned(tmp_path, monkeypatch)
        if kind == "mixture"
        else policy_file(tmp_path, kwargs={"actions": "line"}, **settings)
    )
    player = stampede.load_policy(file, sample=True, seed=0)
    if kind == "mixture":  # its centres must be wide enough that draws fall between them
        player.policy.mixture.weight.data[..., -1], player.policy.mixture.bias.data[..., -1] = 0, 1.5
    answer = draws(player, seen())
    pedal = answer.action[:, 0]
    low, high = np.quantile(pedal[(pedal > 2) & (pedal < 12)], [0.3, 0.6])
    assert np.mean(((pedal > low) & (pedal < high)) / answer.probability) == pytest.approx(high - low, rel=0.05)


def test_exploring_with_real_amounts_gives_the_best_a_mass_and_the_others_a_density(tmp_path):
    file = policy_file(tmp_path, kwargs={"actions": "mixed"})
    answer, best = (
        draws(stampede.load_policy(file, explore=0.3, seed=0), seen()),
        stampede.load_policy(file).act(seen()),
    )
    is_best = np.isclose(answer.action["pedal"][:, 0], best["pedal"][0], 0, 1e-5)
    assert is_best.mean() == pytest.approx(0.7, abs=0.01) and answer.probability[is_best] == pytest.approx(0.7)
    assert answer.probability[~is_best] == pytest.approx(0.3 / 3 / 10)
    assert np.quantile(answer.action["pedal"][~is_best], [0, 0.25, 1]) == pytest.approx([2, 4.5, 12], abs=0.15)


def test_draws_that_cannot_be_made_are_refused(tmp_path):
    file = policy_file(tmp_path, "dqn")
    for options, words in [({"sample": True}, "Use explore"), ({"explore": 10}, "from 0 to 1")]:
        with pytest.raises(BadInput, match=words):
            stampede.load_policy(file, **options)
    with pytest.raises(BadInput, match="no values"):
        stampede.export(policy_file(tmp_path, "sac", kwargs={"actions": "line"}), tmp_path / "a.pt2", value=True)


@pytest.mark.parametrize("options", [{"explore": 0.5}, pytest.param({"sample": True}, marks=pytest.mark.thorough)])
def test_an_exported_file_draws_as_a_player_does(tmp_path, options):
    file = policy_file(tmp_path, kwargs={"actions": "mixed"})
    stampede.export(file, tmp_path / "policy.onnx", value=True, **options)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    described = json.loads(session.get_modelmeta().custom_metadata_map["stampede"])
    observations, width = np.tile(seen(), (50, 1)), described["inputs"][1]["shape"][1]
    noise = np.random.default_rng(3).standard_normal((50, width), np.float32)
    gear, pedal, log_probability, value = session.run(None, {"observation": observations, "noise": noise})
    expected = stampede.load_policy(file, seed=3, **options).decide(observations)
    assert len(set(gear)) > 1 and (gear == expected.action["gear"]).all()
    for actual, wanted in [(pedal, expected.action["pedal"]), (log_probability, expected[1]), (value, expected.value)]:
        assert actual == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("preset", "steps"), [("dqn-cartpole", 2500), ("ppo-cartpole", 2500)])
def test_a_runs_policy_file_is_enough_and_gives_values_in_the_units_of_the_rewards(tmp_path, preset, steps):
    settings = {"run__steps": steps, "algorithm__gamma": 0.5, "env__kwargs": {"level": 1000, "length": 4}}
    train_briefly(tmp_path / "run", preset, optimizer__lr=0.01, **settings)
    file = shutil.copy(tmp_path / "run" / "checkpoints" / "policy-latest.safetensors", tmp_path / "mine.safetensors")
    shutil.rmtree(tmp_path / "run")
    answer = stampede.load_policy(file).decide(envs.Dial().reset()[0])
    assert answer.action == 1 and answer.value == pytest.approx(1875, rel=0.2)


def test_the_density_of_an_amount_without_an_upper_bound_holds_far_from_zero_too(tmp_path):
    file = policy_file(tmp_path, "ppo", "Sampled", {"actions": "open"}, algorithm__initial_std=4)
    answer = draws(stampede.load_policy(file, seed=0, sample=True), seen())
    is_far = (answer.action[:, 0] > 5) & (answer.action[:, 0] < 50)
    assert np.mean(is_far / answer.probability) == pytest.approx(45, rel=0.1)


def test_an_exported_value_counts_the_steps_that_are_left_of_an_episode_of_fixed_length(tmp_path):
    unshifted = stampede.load_policy(policy_file(tmp_path, algorithm__gamma=0.5)).decide(seen()).value
    file = policy_file(tmp_path, algorithm__gamma=0.5, rewards={"offset": 8.0, "earliest_end": 3.0})
    stampede.export(file, tmp_path / "policy.onnx", value=True)
    inputs = {"observation": np.tile(seen(), (4, 1)), "step": np.arange(4, dtype=np.int32)}
    (value,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["value"], inputs)
    assert value - unshifted == pytest.approx([14, 12, 8, 8], abs=1e-4)


def test_a_value_has_the_constant_of_a_payoff_at_the_time_limit(tmp_path):
    scaler, length = RewardScaler(), 1 + torch.arange(30) % 3
    scaler.add(Steps(8.0 * (length == 3), length > 0, torch.arange(30), length, length < 0, length == 3))
    rewards = reward_statistics(to_host(scaler.state_dict(prefix="rewards.")))
    player = stampede.load_policy(policy_file(tmp_path, algorithm__gamma=0.5, rewards=rewards))
    assert [player.decide(seen()).value for _ in range(3)] == pytest.approx([2, 4, 8], abs=1e-4)


def test_values_that_include_the_price_of_costs_are_not_given_as_returns(tmp_path):
    file = policy_file(tmp_path, constraints__wear=1)
    assert stampede.load_policy(file, "latest").decide(seen()).value is None
    with pytest.raises(BadInput, match="under limits"):
        stampede.export(file, tmp_path / "policy.pt2", "latest", value=True)


def test_a_level_of_the_rewards_counts_for_the_steps_that_are_left():
    value, step = torch.tensor([1.0, 1.0]), torch.tensor([0, 2])
    assert AsReturn(0.5, False, 2, 8, 3)(value, step).tolist() == [2 + 14, 2 + 8]
    assert AsReturn(0.5, False, 2, 8)(value, step).tolist() == [2 + 16] * 2


def test_an_older_run_exports_a_file_that_opens_alone(tmp_path):
    run = ROOT / "tests" / "fixtures" / "format-1-ppo"
    with pytest.raises(BadInput, match="stampede export RUN"):
        stampede.load_policy(run / "checkpoints" / "policy-best.safetensors")
    stampede.export(run, file := tmp_path / "policy.safetensors")
    players = [stampede.load_policy(source) for source in (run, file)]
    observation = players[0].policy.spec.observations.sample()
    assert np.array_equal(*(player.act(observation) for player in players))


def test_a_file_remembers_that_its_limits_are_not_known_to_be_kept(tmp_path):
    file = policy_file(tmp_path, env="Dial", constraints={"cost": 1})
    with pytest.raises(BadInput, match="known to keep its limits"):
        stampede.load_policy(file)
    assert stampede.load_policy(file, "latest").act([1]) in (0, 1)


def test_a_module_that_has_come_with_a_file_is_not_imported(tmp_path, monkeypatch):
    config = load_config("ppo", {"env.id": "CartPole-v1", "model.encoder": "came_along:Net"})
    monkeypatch.setattr("tests.serving.servers.files_to_carry", lambda *_: files_to_carry(config, None))
    file = policy_file(tmp_path)
    (tmp_path / "came_along.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match="code inside"):
        stampede.load_policy(file.name)
    assert not (tmp_path / "imported").exists()


def test_a_file_carries_no_secret_and_runs_no_untrusted_code(tmp_path, monkeypatch):
    config = load_config(
        "ppo", {"env.id": "CartPole-v1", "env.kwargs": {"password": "hunter22"}, "run.dir": "/home/me"}
    )
    assert not {"hunter22", "/home/me"} & set(files_to_carry(config, None)["config.yaml"].split())
    config.model.encoder_kwargs = {"api_key": "hunter22"}
    assert files_to_carry(config, None) == {}

    monkeypatch.setenv("HOME", str(tmp_path))
    config.model.encoder, config.model.encoder_kwargs = "os:mkdir", {}
    monkeypatch.setattr("tests.serving.servers.files_to_carry", lambda *_: files_to_carry(config, None))
    with pytest.raises(BadInput, match=r"os:mkdir.*stampede trust \S+safetensors"):
        stampede.load_policy(file := policy_file(tmp_path))
    assert stampede.trust(file) == ["os:mkdir"]
