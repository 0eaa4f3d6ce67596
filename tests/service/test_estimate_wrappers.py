"""Estimates for a policy that has learnt through `env.wrappers`, from logs that are from before or after them."""

import gymnasium as gym
import numpy as np
import pytest

import stampede
from stampede.errors import BadInput
from tests.harness import train_briefly
from tests.logs import saved

RESCALED = [{"gymnasium.wrappers:RescaleObservation": {"min_obs": 10, "max_obs": 12}}]


class Sign(gym.Env):
    """Naming the sign of a number pays 1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.np_random.choice(np.float32([-1, 1]), 1)
        return self.number, {}

    def step(self, action):
        return self.number, float(action == (self.number[0] > 0)), True, False, {}


def negated(env):
    return gym.wrappers.TransformObservation(env, np.negative, env.observation_space)


def trained(folder, wrappers):
    settings = {"env__factory": f"{__name__}:Sign", "env__wrappers": wrappers, "optimizer__lr": 0.01}
    return train_briefly(folder, "dqn", algorithm__n_step=1, **settings).run_dir


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    kinds = {"rescaled": RESCALED, "negated": [f"{__name__}:negated"], "plain": []}
    return {name: trained(tmp_path_factory.mktemp(name), wrappers) for name, wrappers in kinds.items()}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("stampede.service.trained.estimate.FITS", 1)
    monkeypatch.setattr("stampede.service.trained.estimate.UPDATES", 10)


def log_of(folder, seen=lambda number: number):
    number, actions = np.resize([-1.0, 1.0], 200), np.arange(200) // 2 % 2
    log = {"observations": seen(number)[:, None], "actions": actions, "rewards": 1.0 * (actions == (number > 0))}
    return saved(folder, log | {"terminals": number < 9})


def value(run, logs, **options):
    return stampede.estimate(run, overrides={"dataset.path": logs}, **options).policy_value


@pytest.mark.parametrize("run", ["rescaled", "negated"])
def test_logs_that_do_not_tell_their_side_of_the_wrappers_are_refused(runs, run, tmp_path):
    with pytest.raises(BadInput, match=r"from before or after.* --wrapped"):
        value(runs[run], log_of(tmp_path))


def test_the_user_can_tell_it(runs, tmp_path):
    assert value(runs["rescaled"], log_of(tmp_path), wrapped=False) == pytest.approx(1, abs=0.02)
    assert value(runs["rescaled"], log_of(tmp_path, lambda x: x + 11), wrapped=True) == pytest.approx(1, abs=0.02)
    assert value(runs["negated"], log_of(tmp_path, np.negative), wrapped=True) == pytest.approx(1, abs=0.02)
    with pytest.raises(BadInput, match="TransformObservation, which Stampede cannot apply to logs"):
        value(runs["negated"], log_of(tmp_path), wrapped=False)


@pytest.mark.parametrize(("run", "recorder"), [("rescaled", "rescaled"), ("rescaled", "plain"), ("negated", "negated")])
def test_a_recording_tells_it_itself(runs, run, recorder, tmp_path):
    logs = stampede.record(runs[recorder], 60, tmp_path / "logs", epsilon=[1])
    assert value(runs[run], logs) == pytest.approx(1, abs=0.02)


def test_a_recording_from_before_a_wrapper_that_cannot_be_applied_is_refused(runs, tmp_path):
    with pytest.raises(BadInput, match="cannot apply to logs"):
        value(runs["negated"], stampede.record(runs["plain"], 20, tmp_path / "logs"))
