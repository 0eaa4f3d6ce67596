"""Estimates from decision logs, on a task whose values are known by hand and where a fit alone goes wrong."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import stampede
from stampede.actors.evaluation import to_the_end
from stampede.datasets.config import DatasetConfig
from stampede.envs.spec import Spec
from stampede.estimation.doubly_robust import correction
from stampede.estimation.estimate import CrossFit, against_served, estimate_value
from stampede.estimation.logs import Logs
from stampede.service.dashboard.readouts import describe_estimate
from stampede.service.training.learnt import Learnt, sample_of
from tests.decision_logs import Offers, offer, played, write_log
from tests.harness import train_briefly

SPEC = Spec(Offers.observation_space, Offers.action_space)


def estimate_of(folder, rule, length, episodes, explore, gamma=0.9):
    write_log(folder, SPEC, played(Offers(length), SPEC, lambda seen: offer(seen, "habit"), episodes, explore))
    torch.manual_seed(0)
    logs = Logs(rows := sample_of(DatasetConfig(folder), SPEC, Learnt(), 50_000), SPEC, gamma)
    chosen = torch.tensor([offer(seen, rule) for seen in rows["observation"]])
    return to_the_end(estimate_value(logs, chosen, [CrossFit(logs)], updates=10))


@pytest.mark.parametrize(
    ("rule", "length", "episodes", "span", "verdict"),
    [("best", 1, 3000, 1, "better"), ("worst", 2, 2000, 2, "worse"), ("best", 30, 150, 1, "better")],
)
def test_the_probabilities_remove_the_error_of_the_fit(tmp_path, rule, length, episodes, span, verdict):
    first, later = (2, 2.5) if rule == "best" else (1, 1)
    truth = first + later * sum(0.9**step for step in range(1, length))
    found = estimate_of(tmp_path, rule, length, episodes, explore=0.3)
    assert found.policy_value_low < truth < found.policy_value_high
    assert not found.policy_value_low < found.doubly_robust.fitted_value < found.policy_value_high
    assert abs(found.policy_value - truth) < abs(found.doubly_robust.fitted_value - truth) / 3
    assert (found.doubly_robust.span, found.verdict, found.warnings) == (span, verdict, [])
    assert "It is doubly robust" in "".join(describe_estimate(found))


def test_without_exploration_only_the_served_policy_gets_a_doubly_robust_value(tmp_path):
    other, same = (estimate_of(tmp_path / rule, rule, 3, 200, explore=0) for rule in ("best", "habit"))
    assert other.doubly_robust is None and "--explore" in other.warnings[-1]
    assert (same.doubly_robust.span, same.policy_value) == (3, pytest.approx(same.data_value))


@pytest.mark.parametrize("parts", [[(100, 0)], [(100, 1e-6)], [(100, 0.02)], [(2000, 0.9), (40, 0)]], ids=str)
def test_the_fit_still_counts_where_the_log_has_not_tried_the_policy_s_actions(tmp_path, parts):
    """The policy departs from the served one for only 7% of the customers."""
    for seed, (episodes, explore) in enumerate(parts):
        write_log(tmp_path, SPEC, played(Offers(), SPEC, lambda _: 0, episodes, explore, seed))
    torch.manual_seed(0)
    logs = Logs(sample_of(DatasetConfig(tmp_path), SPEC, Learnt(), 50_000), SPEC, 1)
    seen = logs.rows["observation"][:, 3]
    chosen = (seen > seen[logs.acted].quantile(0.93)).long()
    corrected = correction(logs, chosen, torch.zeros(len(chosen)))
    assert corrected is None if parts == [(100, 0)] else (corrected.span, corrected.is_unbiased) == (1, False)
    if parts == [(100, 1e-6)]:
        found = to_the_end(estimate_value(logs, chosen, [CrossFit(logs)], updates=10))
        below, above = found.policy_value - found.policy_value_low, found.policy_value_high - found.policy_value
        assert found.uncovered > 0 and below != pytest.approx(above)  # the sampling error alone is symmetric


def test_a_policy_that_learnt_through_a_wrapper_is_judged_on_its_clients_own_observations(tmp_path, monkeypatch):
    """Every logged action is the policy's own, so its value is what the log has earned."""
    monkeypatch.setattr("stampede.service.trained.estimate.FITS", 1)

    def make():
        return gym.wrappers.TransformObservation(Offers(), lambda x: x.clip(-3, 3), gym.spaces.Box(-3, 3, (4,)))

    rescale = {"gymnasium.wrappers:RescaleObservation": {"min_obs": 10, "max_obs": 20}}
    run = train_briefly(tmp_path / "run", "dqn", env__factory=make, env__wrappers=[rescale], optimizer__lr=0.01).run_dir
    player = stampede.load_policy(run)
    assert len(set(player.act(np.random.default_rng(0).normal(size=(99, 4))))) > 1
    write_log(tmp_path / "log", spec := player.policy.spec, played(make(), spec, player.act, 100))
    found = stampede.estimate(run, overrides={"dataset.path": tmp_path / "log"})
    assert (found.doubly_robust.span, found.policy_value) == (1, pytest.approx(found.data_value))
    write_log(tmp_path / "explored", spec, played(make(), spec, player.act, 100, explore=0.5))
    found = stampede.estimate(run, overrides={"dataset.path": tmp_path / "explored"})
    assert (found.served_value, found.verdict) == (pytest.approx(found.policy_value, abs=0.1), "cannot tell")


@pytest.mark.parametrize(("mistakes", "verdict"), [(0, "cannot tell"), (0.25, "worse")])
def test_beating_the_served_policy_s_exploration_is_not_better(tmp_path, mistakes, verdict):
    """Action 1 pays 1, and is the served policy's. Its exploration earns less than a policy with some mistakes."""

    class Lever(Offers):
        def step(self, action):
            return self.customer, action == 1, True, False, {}

    write_log(tmp_path, SPEC, played(Lever(), SPEC, lambda _: 1, 2000, explore=0.7))
    logs = Logs(sample_of(DatasetConfig(tmp_path), SPEC, Learnt(), 50_000), SPEC, 1)
    chosen, fits = (logs.rows["observation"][:, 0] > (-0.675 if mistakes else -9)).long(), [CrossFit(logs)]
    alone = to_the_end(estimate_value(logs, chosen, fits, updates=10))
    found = to_the_end(against_served(alone, logs, fits, updates=10))
    assert (alone.verdict, found.verdict, found.served_value) == ("better", verdict, pytest.approx(1, abs=0.01))
