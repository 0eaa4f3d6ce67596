import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

import stampede
from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation
from stampede.errors import BadInput
from stampede.service.config.load import load_config
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.folder import RunFolder
from stampede.service.training.task import inspect_task
from stampede.service.training.warm_start import WarmStart
from tests.datasets.reading import read
from tests.decision_logs import played, write_log
from tests.end_to_end.commands import ROOT
from tests.envs import Constant, Dial
from tests.harness import logged, train_briefly
from tests.logs import clean_log, saved

FROZEN = {"optimizer__lr": 1e-12, "optimizer__lr_end": None, "model__hidden": ..., "seed": 9, "run__steps": 128}
BOX = {"env": None, "env__id": "Pendulum-v1", "eval__max_steps": 20}


def learner_of(run, which="read_best"):
    found = getattr(Checkpoints(RunFolder(run), 2), which)()
    return found.weights.arrays | found.state


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return train_briefly(tmp_path_factory.mktemp("earlier"), model__activation="tanh").run_dir


def test_the_first_returns_on_a_changed_simulator_are_the_earlier_policy_s(earlier, tmp_path):
    first = shutil.copytree(earlier, tmp_path / "first")
    run = train_briefly(tmp_path / "run", "dqn", env__kwargs={"level": 2}, run__init_from=first, **FROZEN).run_dir
    assert (logged(run, "eval/policy_updates")[0], logged(run, "eval/return")[0]) == (0, 8)
    assert logged(run, "train/return")[0] > 6.5  # random play gets 4
    shutil.rmtree(first)
    assert stampede.resume(run, {"run.steps": 300}).env_steps >= 300


@pytest.mark.parametrize(
    ("first", "then", "critic"),
    [
        ("ppo", "ppo-pendulum", "critic_torso."),
        ("sac", "sac", "critics."),
        ("cql-pendulum", "sac", "critics."),
        ("iql", "sac", "critics."),
    ],
)
def test_policy_normalisers_and_critics_come_along_but_no_optimizer_or_clock(tmp_path, capsys, first, then, critic):
    offline = {"dataset__path": saved(tmp_path, clean_log()), "run__updates": 30} if "ql" in first else {}
    before = learner_of(train_briefly(tmp_path / "first", first, **BOX | offline).run_dir)
    run = train_briefly(tmp_path / "run", then, run__init_from=tmp_path / "first", **BOX | FROZEN).run_dir
    after = learner_of(run, "read_learner")
    weights = [name for name in before if name.startswith((critic, "torso.", "target.network"))]
    assert any(name.startswith(critic) for name in weights)
    for name in weights:
        np.testing.assert_allclose(after[name], before[name], atol=0.3 if "target" in name else 1e-6, err_msg=name)
    assert after["observations.moments.0.count"] > before["observations.moments.0.count"] > 0
    assert after["optimizer.steps"] == logged(run, "updates")[-1]
    assert "starts with the earlier critics" in capsys.readouterr().out


@pytest.mark.parametrize(("given", "noise_steps"), [([], 1), (["algorithm.noise_steps"], 16)])
def test_ppo_starts_without_correlated_noise_unless_that_is_asked_for(earlier, given, noise_steps):
    config = load_config("ppo", ["env.id=CartPole-v1", "algorithm.noise_steps=16"])
    WarmStart(earlier).inherit(config, given)
    assert config.algorithm.noise_steps == noise_steps


@pytest.mark.parametrize(("given", "steps"), [([], 0), (["algorithm.random_steps"], 77)])
def test_sac_starts_without_random_steps_unless_they_are_asked_for(earlier, given, steps):
    config = load_config("sac", ["env.id=Pendulum-v1", "algorithm.random_steps=77"])
    WarmStart(earlier).inherit(config, given)
    assert config.algorithm.random_steps == steps


def test_a_run_takes_over_the_earlier_critics_kind_of_value(tmp_path):
    train_briefly(tmp_path / "first", "sac", algorithm__atoms=None, **BOX)
    run = train_briefly(tmp_path / "run", "sac", run__init_from=tmp_path / "first", **BOX | FROZEN).run_dir
    assert learner_of(run, "read_learner")["critics.twins.0.1.bias"].shape == (1,)


@pytest.mark.parametrize("preset", ["dqn", "cql-cartpole"])
@pytest.mark.parametrize(("given", "steps"), [([], 0), (["algorithm.epsilon.start"], 77)])
def test_epsilon_starts_at_its_end_unless_its_schedule_is_given(earlier, preset, given, steps):
    config = load_config(preset, ["env.id=CartPole-v1", "algorithm.epsilon.steps=77"])
    WarmStart(earlier).inherit(config, given)
    assert config.algorithm.epsilon.steps == steps


def test_critics_that_do_not_fit_start_anew(tmp_path, capsys):
    before = learner_of(train_briefly(tmp_path / "first", "sac", **BOX).run_dir)
    settings = BOX | FROZEN | {"run__init_from": tmp_path / "first", "algorithm__layer_norm": False}
    after = learner_of(train_briefly(tmp_path / "run", "sac", **settings).run_dir)
    assert [np.allclose(after[name], before[name]) for name in ("head.weight", "critics.twins.0.0.weight")] == [1, 0]
    assert "any critic starts anew" in capsys.readouterr().out


def test_without_a_best_policy_the_critics_are_the_latest_too(tmp_path):
    first = train_briefly(tmp_path / "first", "sac", **BOX).run_dir
    stand_in = (best := tmp_path / "first" / "checkpoints" / "learner-best.safetensors").read_bytes()
    stampede.resume(first, {"run.steps": 900})
    best.write_bytes(stand_in)
    best.with_name("policy-best.safetensors").unlink()
    assert WarmStart(first).state["optimizer.steps"] == logged(first, "updates")[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__hidden": [32]}, r"model.hidden was \[16\] there, and is \[32\] here"),
        ({"model__activation": "relu"}, "model.activation was tanh there"),
        ({"model__layer_norm": True}, "model.layer_norm was False there"),
        ({"model__encoder_kwargs": {"width": 8}}, r"model.encoder_kwargs was \{\} there"),
        ({"algorithm__dueling": False}, "algorithm.dueling was True there"),
        ({"env": "Echo"}, r"its spaces are observation float32\[1\] .* here they are observation float64\[4\]"),
        ({"run__init_from": "nowhere"}, "run.init_from: nowhere is not a run's folder"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(earlier, tmp_path, settings, message):
    with pytest.raises(BadInput, match=message):
        train_briefly(tmp_path, **{"run__init_from": earlier} | settings)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_run_of_the_first_release_can_be_started_from(tmp_path, name):
    first = ROOT / "tests" / "fixtures" / f"format-1-{name}"
    env = {"env": None, "env__id": load_config(first / "config.yaml").env.id}
    run = train_briefly(tmp_path, name, run__init_from=first, **env | FROZEN).run_dir
    observations = np.random.default_rng(0).normal(size=(50, *stampede.load_policy(run).policy.spec.parts[0].shape))
    np.testing.assert_allclose(*(stampede.load_policy(each).act(observations) for each in (run, first)), atol=0.3)


@pytest.mark.parametrize(("high", "warned"), [(100, False), (1, True)])
def test_observations_are_checked_against_the_bounds_of_the_new_simulator(tmp_path, capsys, high, warned):
    def simulator(value, high):
        space = gym.spaces.Box(0, high, (1,))
        return lambda: gym.wrappers.TransformObservation(Dial(), lambda _: np.float32([value]), space)

    train_briefly(tmp_path / "first", env__factory=simulator(1, 1), run__steps=128)
    train_briefly(tmp_path / "run", env__factory=simulator(100, high), run__init_from=tmp_path / "first", **FROZEN)
    assert ("observation has had the value 100, far outside" in capsys.readouterr().out) == warned


class Sensor(gym.Env):
    """The first reading's sign is the right action. The second is the step's number."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(2)

    def __init__(self, level=0, unit=1, prize=1):
        self.level, self.unit, self.prize = level, unit, prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = self.prize * float(action == (self.reading > 0))
        return self.observe(), reward, False, self.time == 20, {}

    def observe(self):
        self.reading = self.np_random.normal()
        return np.float32([self.level + self.unit * self.reading, self.time])


@pytest.fixture(scope="module")
def on_sensor(tmp_path_factory):
    settings = {"env__factory": Sensor, "run__steps": 1500, "algorithm__gamma": 0, "optimizer__lr": 0.01}
    return train_briefly(tmp_path_factory.mktemp("sensor"), "dqn", **settings).run_dir


@pytest.mark.parametrize(
    "change", [{}, {"level": 100}, {"level": 2}, {"unit": 1000}, {"unit": 0.01, "prize": 0.001}], ids=str
)
def test_a_new_unit_or_level_is_measured_before_training_and_all_else_is_kept(on_sensor, change):
    config = load_config("dqn", {"env.factory": Sensor, "env.kwargs": change})
    (warm := WarmStart(on_sensor)).inherit(config, ())
    task = inspect_task(config, warm_start=warm)
    score = Evaluation(EvalConfig(episodes=10, envs=10), task.source, task.policy).score(0).return_mean
    assert score / change.get("prize", 1) > 18
    before = stampede.load_policy(on_sensor).policy.observations.moments[0]
    assert (task.policy.observations.moments[0].variance == before.variance).tolist() == [not change, True]
    assert ("rewards.scale" in warm.state) == ("prize" not in change)
    assert ("has changed" in warm.describe()) == bool(change)


def test_the_new_run_has_its_own_bounds_for_actions_and_keeps_the_digits_of_a_timestamp(tmp_path):
    def simulator(high):
        env = gym.wrappers.RescaleAction(Constant(box=True), np.float32(0), np.float32(high))
        return gym.wrappers.TransformObservation(env, np.float64, gym.spaces.Box(0, high, (1,), np.float64))

    first = train_briefly(tmp_path, "ppo", env__factory=lambda: simulator(1), run__steps=128).run_dir
    config = load_config("ppo", {"env.factory": lambda: simulator(2e9)})
    (warm := WarmStart(first)).inherit(config, ())
    spec = inspect_task(config, warm_start=warm).policy.spec
    assert (spec.parts[0].dtype, spec.actions.high) == (np.float64, 2e9)


def log_of(run, env, folder, episodes):
    player = stampede.load_policy(run)
    spec = player.policy.spec.with_critic("own")
    return write_log(folder, spec, played(env, spec, player.act, episodes))


def first_policy(preset, earlier, settings):
    config = load_config(preset, {"run.target_return": None} | settings)
    (warm := WarmStart(earlier)).inherit(config, ())
    warm.prepare_for(config)
    return inspect_task(config, warm_start=warm).policy.eval(), warm


def best_commands(policy, observations):
    obs = {"observation": torch.tensor(observations), "step": torch.ones(len(observations))}
    return policy.command(policy.mode(obs, None)[0]).detach().numpy()


@pytest.mark.parametrize(
    ("first", "then", "imitates"),
    [
        ("dqn", "iql", True),
        ("dqn", "ppo", True),
        ("ppo", "bc", False),
        pytest.param("ppo", "cql-cartpole", True, marks=pytest.mark.thorough),
    ],
)
def test_another_algorithm_starts_with_the_earlier_choices(on_sensor, tmp_path, first, then, imitates):
    if first == "ppo":
        on_sensor = train_briefly(tmp_path / "first", "ppo", env__factory=Sensor, optimizer__lr=0.01).run_dir
    logs = {"env.id": None, "dataset.path": log_of(on_sensor, Sensor(), tmp_path / "log", 20)}
    policy, warm = first_policy(then, on_sensor, {"env.factory": Sensor} if then == "ppo" else logs)
    rng = np.random.default_rng(0)
    observations = np.float32([rng.normal(size=500), rng.integers(20, size=500)]).T
    wanted = stampede.load_policy(on_sensor).act(observations)
    assert 0.2 < wanted.mean() < 0.8
    assert (best_commands(policy, observations) == wanted).mean() >= (0.97 if imitates else 1)
    assert ("imitate" in warm.describe()) == imitates


@pytest.mark.parametrize(
    ("first", "then", "rescaled"),
    [
        ("ppo", "iql", False),
        pytest.param("ppo", "cql-pendulum", False, marks=pytest.mark.thorough),
        ("sac", "bc", True),
    ],
)
def test_another_algorithm_starts_with_the_earlier_amounts_in_the_units_of_the_log(tmp_path, first, then, rescaled):
    wrappers = [{"gymnasium.wrappers:RescaleObservation": {"min_obs": 0.0, "max_obs": 100.0}}] * rescaled
    run = train_briefly(tmp_path / "first", first, env__wrappers=wrappers, optimizer__lr=0.01, **BOX).run_dir
    log = log_of(run, gym.make("Pendulum-v1", max_episode_steps=40), tmp_path / "log", 20)
    policy, _ = first_policy(then, run, {"env.id": None, "dataset.path": log})
    observations = read(log)[1]["observation"]
    wanted = stampede.load_policy(run).act(observations)
    assert np.abs(best_commands(policy, observations) - wanted).mean() < 0.15 * wanted.std()


def test_imitation_keeps_the_statistics_of_batch_norm_up_to_date(tmp_path, monkeypatch):
    monkeypatch.setattr("stampede.service.training.imitation._UPDATES", 50)
    run = train_briefly(tmp_path / "first", "dqn", env__factory=Sensor, model__blocks=1, run__steps=100).run_dir
    policy, _ = first_policy("iql", run, {"env.id": None, "dataset.path": log_of(run, Sensor(), tmp_path / "log", 5)})
    earlier, layers = stampede.load_policy(run).policy.network.torso.layers[0], policy.torso.layers[0]
    assert (layers.running - layers.latest).abs().mean() < (earlier.running - layers.latest).abs().mean() / 2


@pytest.mark.parametrize(("first", "then"), [("sac", "cql-pendulum"), ("cql-pendulum", "sac")])
def test_amounts_from_zero_stay_the_same_though_only_sac_has_a_margin(tmp_path, first, then):
    env = {"env__factory": "examples.warehouse.inventory:Inventory", "env__kwargs": {"continuous": True, "days": 9}}
    train = {"env": None, "env__id": None} | env
    stampede.record(train_briefly(tmp_path / "ppo", "ppo", **train).run_dir, 90, str(tmp_path / "data"))
    data = {"dataset__path": tmp_path / "data", "run__updates": 2, "run__target_return": None}
    runs = [train_briefly(tmp_path / "first", first, **train | data).run_dir]
    runs.append(train_briefly(tmp_path / "run", then, run__init_from=runs[0], **train | data | FROZEN).run_dir)
    before, after = (stampede.load_policy(run).act([200, 0, 0, 0]) for run in runs)
    assert after == pytest.approx(before, abs=3)  # the margin would move it by 10


def test_a_decision_log_that_covers_few_states_is_not_taken_for_one_in_other_units(on_sensor, tmp_path):
    log = log_of(on_sensor, Sensor(level=1, unit=0.001), tmp_path, 5)
    policy, warm = first_policy("cql-cartpole", on_sensor, {"env.id": None, "dataset.path": log})
    assert best_commands(policy, np.float32([[0.999, 3], [-1, 3]])).tolist() == [1, 0]
    assert "has changed" not in warm.describe()
