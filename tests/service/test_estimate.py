"""Estimates on a task whose values are known by hand.

A walker in a corridor of five cells starts at the left end, steps left or right, and is paid the number of the cell
that it leaves.
"""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import stampede
from stampede.actors.evaluation import to_the_end
from stampede.datasets.config import DatasetConfig
from stampede.envs.spec import Spec
from stampede.estimation.estimate import CrossFit, estimate_value
from stampede.estimation.logs import Logs
from stampede.service.dashboard.readouts import describe_estimate
from stampede.service.training import learnt
from tests.harness import logged, plan_for, saved_run, train_briefly
from tests.logs import clean_log, saved

GAMMA, LENGTH = 0.9, 8
SPEC = Spec(spaces.Box(0, 4, (1,)), spaces.Discrete(2))


def walks(episodes=60, rightwards=0.6, ends_at=None):
    rng, steps = np.random.default_rng(0), []
    for _ in range(episodes):
        cell = 0
        for step in range(LENGTH):
            action = int(rng.random() < rightwards)
            after = np.clip(cell + 2 * action - 1, 0, 4)
            steps.append(([float(cell)], action, cell, [float(after)], after == ends_at, step == LENGTH - 1))
            if (cell := after) == ends_at:
                break
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))


def sample_of(folder, log, most=10_000, spec=SPEC):
    return learnt.sample_of(DatasetConfig(saved(folder, log), endings="truncated"), spec, learnt.Learnt(), most)


def estimate_of(folder, log, action, gamma=GAMMA):
    torch.manual_seed(0)
    logs = Logs(sample_of(folder, log), SPEC, gamma)
    chosen = torch.full_like(logs.rows["action"], action)
    return to_the_end(estimate_value(logs, chosen, [CrossFit(logs)], updates=10))


def discounted(rewards):
    return sum(GAMMA**step * reward for step, reward in enumerate(rewards))


@pytest.mark.parametrize(
    ("action", "ends_at", "rewards", "verdict"),
    [(1, None, [0, 1, 2, 3, 4, 4, 4, 4], "better"), (0, None, [0] * 8, "worse"), (1, 2, [0, 1], "worse")],
)
def test_the_value_covers_the_logged_horizon_and_stops_at_a_termination(tmp_path, action, ends_at, rewards, verdict):
    log = walks(ends_at=ends_at)
    found = estimate_of(tmp_path, log, action)
    assert found.policy_value == pytest.approx(discounted(rewards), abs=0.02)
    assert found.policy_value_low <= found.policy_value <= found.policy_value_high
    episodes = np.split(log["rewards"], np.flatnonzero(log["terminals"] | log["timeouts"])[:-1] + 1)
    assert found.data_value == pytest.approx(np.mean([discounted(episode) for episode in episodes]))
    assert (found.verdict, found.horizon, found.episodes, found.warnings) == (verdict, LENGTH, 60, [])


def test_noisy_rewards_widen_the_interval_to_their_standard_error(tmp_path):
    """Each step is a whole episode here, so the estimate is a mean of rewards."""
    rewards = np.random.default_rng(0).normal(5, 2, 400)
    log = {"observations": np.zeros((400, 1)), "actions": np.arange(400) % 2, "rewards": rewards}
    found = estimate_of(tmp_path, log | {"terminals": np.ones(400, bool)}, 1)
    assert found.policy_value == pytest.approx(rewards[1::2].mean(), abs=0.02)
    assert found.policy_value_high - found.policy_value == pytest.approx(2.5 * rewards[1::2].std() / 200**0.5, rel=0.05)
    assert found.verdict == "cannot tell"


@pytest.mark.parametrize(
    ("log", "warning"), [(walks(rightwards=1), "logs that cover"), (walks(episodes=4), "needs 5 episodes")]
)
def test_logs_that_cannot_tell_give_a_warning_and_no_verdict(tmp_path, log, warning):
    found = estimate_of(tmp_path, log, 0)
    assert (found.verdict, warning in " ".join(found.warnings)) == ("cannot tell", True)


@pytest.mark.parametrize(("worst", "verdict"), [(0, "better"), (-20, "cannot tell")])
def test_better_must_survive_the_worst_logged_outcome_in_uncovered_states(tmp_path, worst, verdict):
    """Action 1 pays 1 more. It was never tried in a tenth of the states, and one step elsewhere earned `worst`."""
    cell = 4.0 * (np.arange(1000) % 10 == 0)
    actions = np.random.default_rng(0).integers(2, size=1000) * (cell == 0)
    log = {"observations": cell[:, None], "actions": actions, "rewards": 1.0 * actions, "terminals": cell >= 0}
    log["rewards"][np.argmin(actions + cell)] = worst
    found = estimate_of(tmp_path, log, 1)
    assert (found.verdict, found.uncovered) == (verdict, pytest.approx(0.1))
    assert found.policy_value_low <= 0.9 + 0.1 * worst + 0.01
    lines = "\n".join(describe_estimate(found))
    assert f"10.0%.\nVerdict: {verdict}. This assumes that nothing unlogged drove the decisions." in lines


def test_one_uncovered_decision_risks_an_outcome_that_comes_only_at_the_end(tmp_path):
    """Five steps. The first always took action 0, and the last pays 1 for action 1."""
    step = np.arange(1000) % 5
    actions = np.random.default_rng(0).integers(2, size=1000) * (step > 0)
    log = {"observations": step[:, None] * 1.0, "actions": actions, "rewards": actions * (step == 4)}
    found = estimate_of(tmp_path, log | {"terminals": step == 4}, 1, gamma=1)
    assert (found.uncovered, found.verdict) == (pytest.approx(0.2), "cannot tell")
    assert found.policy_value_low <= 0 < found.data_value < found.policy_value


@pytest.mark.parametrize("ending", ["timeouts", "terminals"])
def test_the_estimate_follows_the_unit_and_offset_of_rewards_and_ignores_those_of_observations(tmp_path, ending):
    log, rng = walks(), np.random.default_rng(0)
    log = log | {"rewards": log["rewards"] + rng.integers(4, size=60 * LENGTH), ending: log["timeouts"]}
    moved = {key: 1024 * log[key] + 65536 for key in ("observations", "next_observations")}
    found, other = (
        estimate_of(tmp_path, each, 1) for each in (log, log | moved | {"rewards": log["rewards"] / 8 + 1e6})
    )
    for key in ("policy_value", "policy_value_low", "policy_value_high", "data_value"):
        assert 8 * (getattr(other, key) - discounted([1e6] * LENGTH)) == pytest.approx(getattr(found, key), rel=1e-3)
    assert (found.verdict, other.verdict) == ("better", "better")
    assert f"logged behaviour: {other.data_value:,.1f}." in "".join(describe_estimate(other))


def test_a_glitch_in_an_episode_that_is_not_judged_changes_nothing(tmp_path):
    torch.manual_seed(0)
    rows = sample_of(tmp_path, walks())
    rows["learnt"] = np.cumsum(rows["step"] == 0) <= 30
    rows["reward"][3] = 1e12
    logs = Logs(rows, SPEC, GAMMA)
    found = to_the_end(estimate_value(logs, torch.ones_like(logs.rows["action"]), [CrossFit(logs)], updates=10))
    assert (found.policy_value, found.verdict) == (
        pytest.approx(discounted([0, 1, 2, 3, 4, 4, 4, 4]), abs=0.05),
        "better",
    )


def test_a_sample_has_whole_episodes_from_all_over_the_data(tmp_path):
    spec = Spec(spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-2, 2, (1,)))
    rows = sample_of(tmp_path, clean_log([5] * 100, ["timeouts"] * 100), 100, spec)
    numbers = rows["observation"][~rows["final"], 0].reshape(-1, 5)
    assert (numbers % 100 == np.arange(5)).all()
    assert (25 <= len(numbers) <= 30, numbers.min() < 1000, numbers.max() > 9000) == (True, True, True)


def test_long_episodes_are_cut_so_that_ten_fit_the_sample(tmp_path):
    logs = Logs(sample_of(tmp_path, walks(episodes=12), most=40), SPEC, GAMMA)
    assert (len(logs.starts) >= 10, set(logs.horizons.tolist())) == (True, {4})


def _churn(rng, count, cut_after, chance):
    lives, cuts = rng.geometric(chance, count), rng.choice(cut_after, count)
    return np.minimum(lives, cuts), lives <= cuts


ENDINGS = {
    "all terminate at one length": lambda rng: (np.full(100, 30), np.ones(100, bool)),
    "all terminate at about one length": lambda rng: (rng.integers(8, 13, 300), np.ones(300, bool)),
    "customers join at different times": lambda rng: _churn(rng, 700, range(1, 37), 0.05),
    "short logs of customers who leave": lambda rng: _churn(rng, 2000, [3], 0.2),
    "all are cut": lambda rng: (np.full(500, 5), np.zeros(500, bool)),
    "a small table": lambda rng: (np.full(20, 6), np.zeros(20, bool)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_where_actions_change_nothing_the_policy_is_worth_what_the_logs_earned(tmp_path, ending):
    """As in a table, what followed an episode's last row is unknown. That row pays more than the others."""
    lengths, terminated = ENDINGS[ending](rng := np.random.default_rng(0))
    last, count = np.isin(np.arange(lengths.sum()), lengths.cumsum() - 1), lengths.sum()
    terminals = last & terminated.repeat(lengths)
    log = {"observations": rng.uniform(0, 4, (count, 1)), "actions": rng.integers(2, size=count), "rewards": 1.0 + last}
    if terminated.any() and not terminated.all():
        log["rewards"] = 1.0 + terminals
    found = estimate_of(tmp_path, log | {"terminals": terminals, "timeouts": last & ~terminals}, 1, gamma=1)
    assert (found.policy_value, found.verdict) == (pytest.approx(found.data_value, rel=0.06), "cannot tell")
    assert found.policy_value_low <= found.data_value <= found.policy_value_high


@pytest.fixture
def quick_fits(monkeypatch):
    monkeypatch.setattr("stampede.actors.estimation._FIRST_UPDATES", 10)
    monkeypatch.setattr("stampede.service.trained.estimate.UPDATES", 10)


@pytest.mark.usefixtures("quick_fits")
def test_a_run_without_an_environment_shows_the_estimate_that_the_command_gives(tmp_path):
    settings = {"dataset__path": saved(tmp_path, walks(rightwards=0.7)), "dataset__action_count": 2}
    summary = train_briefly(
        tmp_path / "run", "bc", None, run__steps=None, run__updates=300, optimizer__lr=0.01, **settings
    )
    rightwards = sum(0.99**step * min(step, 4) for step in range(LENGTH))
    assert logged(tmp_path / "run", "estimate/policy_value")[-1] == pytest.approx(rightwards, rel=0.01)
    assert (summary.best, summary.evaluations) == (None, 0)

    found = stampede.estimate(summary.run_dir)
    assert (found.policy_value, found.verdict) == (pytest.approx(rightwards, rel=0.01), "better")
    assert (found.data_value, found.updates) == (logged(tmp_path / "run", "estimate/data_value")[-1], 300)
    other = {"dataset.path": saved(tmp_path, walks(20, rightwards=0.5), "other.npz")}
    assert (found.episodes, stampede.estimate(summary.run_dir, gamma=0.5, overrides=other).episodes) == (15, 20)


def test_a_run_that_clips_rewards_estimates_the_whole_ones(tmp_path):
    settings = {"dataset__path": saved(tmp_path, walks()), "dataset__action_count": 2, "env__clip_reward": True}
    assert plan_for("bc", **settings).sample["reward"].max() == 4


@pytest.mark.usefixtures("quick_fits")
def test_a_policy_that_learnt_by_playing_is_estimated_in_the_environments_units(tmp_path):
    """Each logged step is an episode, and pays its torque. So the value is the policy's mean torque."""
    saved_run(tmp_path / "run", "ppo-pendulum")
    with pytest.raises(stampede.BadInput, match="had no dataset"):
        stampede.estimate(tmp_path / "run")
    torques = np.linspace(-2, 2, 201)
    log = {"observations": np.ones((201, 3)), "actions": torques, "rewards": torques, "terminals": np.ones(201, bool)}
    found = stampede.estimate(tmp_path / "run", overrides={"dataset.path": saved(tmp_path, log)})
    assert found.policy_value == pytest.approx(stampede.load_policy(tmp_path / "run").act(np.ones(3))[0], abs=0.01)
    with pytest.raises(stampede.BadInput, match="seed has no effect on an estimate"):
        stampede.estimate(tmp_path / "run", overrides={"seed": 1})
