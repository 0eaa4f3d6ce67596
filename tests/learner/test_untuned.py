"""Tasks as people write them, which must be learnt without any scaling by the user."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch

import stampede
from stampede.actors import worker
from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation
from stampede.actors.report import Total
from stampede.errors import RunFailure
from stampede.networks.rewards import ReturnScaler
from stampede.service.config.load import load_config, presets
from stampede.service.dashboard.constant_reward import ConstantRewardCheck
from stampede.service.training.actor_plan import fit_chunk
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.task import inspect_task
from tests.harness import LocalRun, assert_same_state, plan_for, state_of, train_briefly


class Gauge(gym.Env):
    """A window of readings near 1000 leans up or down. Saying which pays `prize`, and a mistake four fifths of it."""

    steps = 0  # of all copies

    def __init__(self, box=False, prize=1.0, base=0, level=1000, glitch=False, reward_glitch=0):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (8, 5), np.float64)
        self.action_space = gym.spaces.Box(0, 1000, ()) if box else gym.spaces.Discrete(2)
        self.box, self.prize, self.base, self.level = box, prize, base, level
        self.glitch, self.reward_glitch = glitch, reward_glitch

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.up = self.np_random.integers(2)
        self.window = self.level + self.np_random.normal(size=(8, 5)) + 10 * self.up
        if self.glitch and self.np_random.random() < 0.003:
            self.window[0, 0] = 1e9
        return self.window, {}

    def step(self, action):
        Gauge.steps += 1
        right = (action > 500 if self.box else action) == self.up
        reward = self.base + self.prize * (1 if right else 0.8) + self.reward_glitch * (Gauge.steps == 30)
        return self.window, reward, True, False, {}


def run_on(preset, kwargs, rounds, **settings):
    Gauge.steps = 0
    task = {"env__factory": f"{__name__}:Gauge", "env__kwargs": kwargs, "optimizer__lr": 3e-3, "actors__envs": 16}
    return LocalRun(plan_for(preset, **task | settings)).run(rounds)


def score_of(run):
    return Evaluation(EvalConfig(episodes=50, envs=50), run.plan.source, run.learner.policy).score(0).return_mean


@pytest.mark.parametrize("prize", [1e-6, 1e6])
@pytest.mark.parametrize("preset", ["dqn", "ppo", "sac"])
def test_a_table_in_its_own_units_with_rewards_of_any_size_is_learnt(preset, prize):
    settings = {"algorithm__epochs": 2, "learner__batch_size": 64} if preset == "ppo" else {"algorithm__n_step": 1}
    run = run_on(preset, {"box": preset == "sac", "prize": prize}, 12, **settings)
    assert score_of(run) == pytest.approx(prize, rel=0.005)


@pytest.mark.parametrize(
    "kwargs", [{"base": 1000}, {"level": 1.7e9}, {"glitch": True}, {"reward_glitch": -1e9}], ids=lambda each: min(each)
)
@pytest.mark.parametrize("preset", ["dqn", "ppo", "sac"])
def test_so_is_one_with_an_offset_or_a_glitch(preset, kwargs):
    settings = {"algorithm__epochs": 2, "learner__batch_size": 64} if preset == "ppo" else {"algorithm__n_step": 1}
    run = run_on(preset, {"box": preset == "sac"} | kwargs, 12, **settings)
    assert score_of(run) - kwargs.get("base", 0) == pytest.approx(1, abs=0.005)


class Bulk(gym.Env):
    """Each unit that is ordered earns 1, up to a demand of a thousand, and each further one costs 1."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(0, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1000 - abs(action[0] - 1000), True, False, {}


def test_a_large_amount_without_an_upper_bound_is_found(device, speedups):
    settings = {"actors__envs": 16, "learner__batch_size": 256, "algorithm__epochs": 4, "optimizer__lr": 0.06}
    settings |= {"algorithm__initial_std": 2, "algorithm__noise_steps": 1}
    plan = plan_for("ppo", device=device, env__factory=f"{__name__}:Bulk", **settings)
    assert score_of(LocalRun(plan, speedups).run(100)) > 100


class Season(Gauge):
    """A few readings until a time limit. Each pays at once, or all are paid for `late` on top of the `base`."""

    def __init__(self, late, lengths=(3,), **kwargs):
        super().__init__(**kwargs)
        self.late, self.lengths = late, lengths

    def reset(self, *, seed=None, options=None):
        self.earned, self.length = [], self.np_random.choice(self.lengths)
        return super().reset(seed=seed)

    def step(self, action):
        self.earned.append(float((action > 500 if self.box else action) == self.up))
        over = len(self.earned) == self.length
        reward = over * (self.base + sum(self.earned)) if self.late else self.earned[-1]
        return super().reset()[0], reward, False, over, {}


def season(preset, device, capturing, **kwargs):
    task = {"env__factory": f"{__name__}:Season", "env__kwargs": kwargs | {"box": preset == "sac"}, "actors__envs": 16}
    return LocalRun(plan_for(preset, device=device, **task), capturing).run(2).learner


@pytest.mark.parametrize(("lengths", "constant"), [([3], 1000), ([2, 3, 4], 0)])
@pytest.mark.parametrize("preset", ["dqn", "ppo", "sac"])
def test_nothing_is_expected_after_a_time_limit_that_brings_the_payoff(preset, lengths, constant, device, capturing):
    learner = season(preset, device, capturing, late=True, lengths=lengths, base=1000)
    scaler, iterator = learner.algorithm.rewards, learner.iterator
    assert scaler.ends.offset == constant
    if preset == "ppo":
        rows = iterator.rollout.rows
        payoff, target = (each[rows["truncated"]] for each in (rows["reward"], iterator.columns.value_target))
        torch.testing.assert_close(target, (payoff - constant - scaler.offset) / scaler.scale, atol=1e-3, rtol=0)
    else:
        batch = iterator.buffer.draw(100)
        assert torch.equal(scaler.normalize(batch)[0]["terminated"], (batch["reward"] > 0) & batch["mask"])
        assert scaler.scale < 1.5 + 1000 - constant


def test_returns_that_went_on_past_a_payoff_are_forgotten_once_it_is_known_to_end_the_task():
    def add(rewards, steps, cut, first_row):
        """Slices of one step each, whose lookahead is that step alone."""
        reward, timed_out = torch.tensor(rewards)[:, None], torch.tensor(cut)[:, None]
        flags = {"mask": reward > -1, "terminated": reward < -1, "timed_out": timed_out}
        later = {"later_reward": torch.nn.functional.pad(reward, (0, 99), value=torch.nan)}
        places = {"row": first_row + torch.arange(len(reward))[:, None], "step": torch.tensor(steps)[:, None]}
        scaler.add_slices({"reward": reward, "later_truncated": timed_out[:, 0]} | flags | later | places)

    scaler = ReturnScaler(0.99)
    add([0.0, 0, 0, 0, 1000], [0, 1, 2, 5, 1], [False] * 4 + [True], first_row=0)
    assert not scaler.ends.when_cut and scaler.scale > 10_000
    add([1000.0, 1000], [1, 1], [True, True], first_row=5)
    assert scaler.ends.when_cut and scaler.scale == 1000 / 4


def test_sac_s_atoms_reach_the_values_of_short_episodes_that_are_truncated(device, capturing):
    algorithm = season("sac", device, capturing, late=False).algorithm
    best_value = (1 - algorithm.rewards.offset) / (1 - 0.99) / algorithm.rewards.scale
    assert 4 < best_value < algorithm.values.atoms[-1]


@pytest.mark.parametrize("mirror", [True, False])
def test_off_policy_statistics_are_those_of_the_newest_frames_and_reach_the_actors(mirror, device, capturing):
    settings = {
        "replay__mirror": mirror,
        "env__frame_stack": 2,
        "learner__batch_size": 256,
        "actors__envs": 16,
        "replay__samples_per_insert": 64,
    }
    run = LocalRun(plan_for(env__factory=f"{__name__}:Gauge", device=device, **settings), capturing).run(6)
    run.collect()
    assert_same_state(*(state_of(each.policy.observations) for each in (run.collectors[0].inference, run.learner)))
    (moments,) = run.learner.policy.observations.moments
    assert moments.count == 256 * -(-run.learner.updates // 64) > 256
    assert [moments.mean.mean().item(), moments.variance.mean().item()] == pytest.approx([1005, 26], abs=1.5)


@pytest.mark.parametrize("preset", ["ppo", "ppo-mujoco", "dqn", "sac"])
def test_a_round_of_chunks_has_the_same_steps_with_one_actor_as_with_many(preset):
    def rows(cpus):
        config = load_config(preset, {"env.id": "CartPole-v1" if preset == "dqn" else "Pendulum-v1"})
        plan = plan_run(config, inspect_task(config), Resources(cpus, 0, 1e12))
        return plan.config.actors.count, plan.learner.experience.sizes.rows

    counts, sizes = zip(*map(rows, (2, 7, 16, 64)), strict=True)
    assert counts[0] == 1 < counts[2]
    assert sizes == pytest.approx([sizes[0]] * 4, rel=0.05)


@pytest.mark.parametrize("preset", [name for name in presets() if "ppo" in name])
def test_a_preset_s_chunks_divide_into_the_sequences_that_memory_needs(preset):
    config = load_config(preset, {"model.memory": "gru"})
    config.actors.envs = config.actors.total_envs or config.actors.envs
    fit_chunk(config)
    assert config.actors.chunk % config.algorithm.sequence == 0


@pytest.mark.parametrize(
    ("preset", "envs", "chunk", "slack", "warmup"),
    [
        ("ppo", 28, 72, 1024, 1000),
        ("ppo", 224, 9, 1024, 1000),
        ("dqn", 14, 16, 512, 2000),
        ("dqn", 560, 8, 8960, 4480),
    ],
)
def test_chunk_slack_and_warm_up_follow_the_number_of_environments(preset, envs, chunk, slack, warmup):
    config = load_config(preset, {"env.id": "CartPole-v1", "actors.total_envs": envs})
    config = plan_run(config, inspect_task(config), Resources(16, 0, 1e11)).config
    assert (config.actors.chunk, config.replay.slack, config.replay.warmup) == (chunk, slack, warmup)


def test_a_slack_that_is_large_enough_for_many_environments_stays_as_it_was_given():
    config = load_config("sac", {"env.id": "Pendulum-v1", "actors.total_envs": 224, "replay.slack": 5000})
    assert plan_run(config, inspect_task(config), Resources(16, 0, 1e11)).config.replay.slack == 5000


class Uneven(Gauge):
    """Its episodes end at random."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize(
    ("preset", "remedy"),
    [(preset, {"env.frame_stack": 4, "eval.sample": True}) for preset in ("ppo", "dqn", "sac")]
    + [(preset, {"model.memory": "lstm"}) for preset in ("ppo", "dqn")],
)
def test_the_manual_s_remedies_work_with_a_general_preset_as_it_is(tmp_path, preset, remedy):
    task = {"env.factory": Uneven, "env.kwargs.box": preset == "sac", "run.updates": 1, "run.dir": tmp_path}
    summary = stampede.train(preset, task | remedy | {"run.backend": "local", "wandb.mode": "disabled"})
    assert summary.status == "finished" and summary.eval_return > 1


def test_environments_for_each_actor_replace_the_preset_s_total():
    assert load_config("ppo", ["actors.envs=3"]).actors.total_envs is None
    assert load_config("ppo", ["actors.envs=3", "actors.total_envs=9"]).actors.total_envs == 9


def totals_of(score, length):
    return {"train/return": Total(score, 1), "train/length": Total(length, 1)}


@pytest.mark.parametrize(
    ("constant", "spread", "growth", "stops"),
    [(1000, 1, 0, True), (1000, 1, 5, False), (1000, 0, 0, False), (9, 1, 0, False)],
)
def test_a_constant_that_drowns_the_rewards_stops_the_run_unless_the_episodes_grow(constant, spread, growth, stops):
    check, rng = ConstantRewardCheck(), np.random.default_rng(0)
    for progress in np.linspace(0, 0.49, 400):
        length = rng.geometric(0.1 / (1 + growth * progress))
        check.add(totals_of((constant + spread * rng.random(length)).sum(), length), progress)
        check.judge(progress)
    with pytest.raises(RunFailure, match="Each reward is about 1000") if stops else contextlib.nullcontext():
        check.judge(0.5)


def test_a_whole_run_stops_for_such_a_constant(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "INTERVAL_SECONDS", 0.01)  # so that each quarter of this short run has reports
    with pytest.raises(RunFailure, match="subtract the constant"):
        settings = {"env__factory": Uneven, "env__kwargs": {"base": 1000}, "run__steps": 3000, "algorithm__epochs": 1}
        train_briefly(tmp_path, "ppo", None, **settings)


@pytest.mark.parametrize("kind", ["a rare goal that pays nothing", "a short way that is found at once"])
def test_a_cost_for_each_step_does_not_stop_a_run_that_learns(kind):
    check, rng, stopped = ConstantRewardCheck(), np.random.default_rng(0), False
    for number, progress in enumerate(np.linspace(0, 0.49, 4000)):
        if "rare" in kind:
            length = 500 if rng.random() < 0.97 else int(rng.integers(300, 500))
            score = (length < 500) - length
        else:
            length = 200 if number < 3 else int(rng.integers(5, 15))
            score = rng.normal(-length, 0.005 * length**0.5)
        check.add(totals_of(score, length), progress)
    try:
        check.judge(0.5)
    except RunFailure:
        stopped = True
    assert not stopped


def test_a_constant_that_leaves_float32_no_digits_for_the_rest_is_refused():
    assert run_on("dqn", {"base": 1e5}, 8).learner.updates
    with pytest.raises(RunFailure, match=r"stay near 1e\+08 and differ by only 0.2"):
        run_on("dqn", {"base": 1e8}, 8)
