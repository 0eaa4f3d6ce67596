"""Limits on costs: what is measured, what is learnt from, and which policy is handed over."""

import dataclasses
import functools
import json
import re
import shutil
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import stampede
from benchmarks.limits import Fuel
from stampede.actors.config import EvalConfig
from stampede.actors.evaluation import Evaluation, _is_unsure
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.errors import BadInput, RunFailure
from stampede.multipliers import Multipliers
from stampede.service.cli import app
from stampede.service.comparison.search import Search
from stampede.service.comparison.sweep import Sweep
from stampede.service.config.load import Request, to_yaml
from stampede.service.dashboard.readouts import describe_summary
from stampede.service.files.folder import RunFolder
from stampede.service.launchers.on_tune import _Reporter
from stampede.service.objective import Objective, Result
from tests.games import Nim
from tests.harness import LocalRun, collector_for, logged, plan_for, train_briefly

HERE = "tests.learner.test_limits"
SIZES = {"actors__total_envs": None, "actors__total_chunk": None, "model__widen": False}


class Toll(gym.Env):
    """Five steps, each of which pays 1. Step t costs a toll of t, and only the last has a `fee/exit`."""

    observation_space, action_space = gym.spaces.Box(0, 5, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, toll=None, noise=0):
        self.toll, self.noise = toll, noise

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {"toll": 100}

    def step(self, action):
        self.time += 1
        info = {"toll": self.toll or self.time + self.noise * self.np_random.normal(), "effort": abs(action[0])}
        ended = self.time == 5
        return np.float32([self.time]), 1.0, ended, False, info | ({"fee": {"exit": True}} if ended else {})


def same_step_tolls(num_envs, device):
    return gym.vector.SyncVectorEnv([Toll] * num_envs, autoreset_mode="SameStep")


class TensorTolls(TensorEnv):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, Toll.observation_space, Toll.action_space)

    def initial(self):
        return {"time": torch.zeros(self.num_envs, device=self.device)}

    def transition(self, state, action):
        return {"time": state["time"] + 1}, torch.ones_like(state["time"]), state["time"] == 4

    def observation(self, state):
        return state["time"][:, None]

    def info(self, state):
        return {"toll": state["time"], "fee/exit": state["time"] == 5}


class TollTeam:
    possible_agents = agents = ("a", "b")

    def observation_space(self, agent):
        return Toll.observation_space

    def action_space(self, agent):
        return Toll.action_space

    def reset(self, seed=None, options=None):
        self.envs = {agent: Toll() for agent in self.agents}
        return self._by_agent([env.reset(seed) for env in self.envs.values()])

    def step(self, actions):
        return self._by_agent([env.step(actions[agent]) for agent, env in self.envs.items()])

    def _by_agent(self, results):
        return tuple(dict(zip(self.agents, values, strict=True)) for values in zip(*results, strict=True))

    def close(self):
        pass


def plan_with(preset, env="Toll", **overrides):
    named = {"env__vector_factory" if env in ("same_step_tolls", "TensorTolls") else "env__factory": f"{HERE}:{env}"}
    return plan_for(preset, constraints={"toll": 10, "fee/exit": 0}, **SIZES | named | overrides)


def assert_priced(rewards, step, fee, toll):
    """The price is a little convex, so it is only near the multipliers' own."""
    torch.testing.assert_close(1 - rewards, toll * (step + 1) + fee * (step == 4), rtol=0.07, atol=0)


def train(folder, preset="ppo", **overrides):
    return train_briefly(folder, preset, None, **SIZES | {"env__factory": f"{HERE}:Toll"} | overrides)


@pytest.mark.parametrize("preset", ["ppo", "sac"])
@pytest.mark.parametrize("env", ["Toll", "same_step_tolls", "TensorTolls"])
def test_each_step_has_its_own_costs_and_each_episode_their_sums(preset, env):
    collector = collector_for(plan_with(preset, env))
    chunks = [collector.collect() for _ in range(2)]
    if env != "Toll":
        collector.count_steps()
    rows = {key: np.asarray(values)[: len(chunks[1].rows["final"])] for key, values in chunks[1].rows.items()}
    real = ~rows["final"]
    np.testing.assert_array_equal(rows["cost"][real], np.c_[rows["step"][real] == 4, rows["step"][real] + 1])
    episodes = np.concatenate([chunk.episodes for chunk in chunks])
    assert episodes[:, 0].mean() == 0.5 and (episodes[:, 1:] == [5, 1, 15]).all()
    total, count = collector.take_totals()["train/cost/toll"]
    assert total == 15 * count > 0


def test_the_cost_of_a_team_is_the_sum_over_its_agents():
    plan = plan_with("ppo", "TollTeam")
    assert (collector_for(plan).collect().episodes[:, 1:] == [10, 2, 30]).all()
    assert plan.make_evaluation()().score(0).costs == {"fee/exit": 2, "toll": 30}


@pytest.mark.parametrize("preset", ["ppo", "sac"])
def test_greedy_environments_play_the_best_action_and_the_others_explore(preset):
    collector = collector_for(plan_with(preset))
    rows = collector.collect().rows
    seen = torch.from_numpy(rows["observation"][: len(rows["action"])]).reshape(-1, 1)
    best = collector.inference.policy.mode({"observation": seen, "step": torch.zeros(len(seen))}, None)[0]
    np.testing.assert_array_equal(np.isclose(best.ravel(), rows["action"].ravel(), 0, 1e-7), rows["greedy"].ravel())


@pytest.mark.parametrize("changes", [{}, {"replay__mirror": False}, {"replay__shards": 2}, {"algorithm__atoms": 11}])
def test_batches_from_replay_have_the_present_price_taken_off(changes):
    learner = LocalRun(plan_with("sac", replay__samples_per_insert=40, **changes)).run(4).learner
    fee, toll = learner.multipliers.values
    assert fee > 0 and toll > 0
    getattr(learner.iterator, "cursor", torch.zeros(1)).zero_()
    batch = learner.iterator.draw()
    step = batch["step"][:, 0]
    assert_priced(batch["reward"][:, 0], step, fee, toll)
    if "later_reward" in batch:
        torch.testing.assert_close(batch["later_reward"][:, 0], batch["reward"][:, 0])


@pytest.mark.parametrize("env", ["Toll", "TensorTolls"])
def test_a_rollout_is_priced_and_its_greedy_steps_are_not_learnt_from(env, device, speedups):
    run = LocalRun(plan_with("ppo", env, device=device, algorithm__epochs=1), speedups)
    for _ in range(2):
        run.group.learner.process.role.play_and_learn() if run.plan.colocated else run.run(1)
    rows, (fee, toll) = run.learner.iterator.rollout.rows, run.learner.multipliers.values
    real = ~rows["final"]
    assert toll > 0 and rows["final"][:, ::2].all() and real.sum() > 20
    step = rows["step"][:-1][real]
    assert_priced(rows["reward"][real], step, fee, toll)


def test_a_captured_update_sees_the_multipliers_move(device, speedups):
    plan = plan_with("sac", device=device, algorithm__normalize_rewards=False, optimizer__lr=1e-9)
    learner = LocalRun(plan, speedups).run(2).learner
    before = float(learner._updates[0].replay()["td_error"])
    learner.multipliers.values.fill_(1000)
    assert float(learner._updates[0].replay()["td_error"]) > 100 * before


def settled(limit, cost_at, on_policy, unit=1.0, episodes=4, corrections=300):
    """The mean costs under a policy that has the greedy cost `cost_at(multiplier)`, two corrections late."""
    multipliers, prices, means = Multipliers({"cost": limit * unit}, on_policy), [0.3, 0.3], []
    rng = np.random.default_rng(0)
    for _ in range(corrections):
        costs = np.array([cost_at(prices[-2], rng) for _ in range(episodes)], float)
        returns = rng.normal(size=episodes) * 10
        multipliers.add(np.c_[np.ones(episodes), returns, costs * unit], np.c_[0 * costs, returns, (costs + 9) * unit])
        multipliers.correct(1)
        prices.append(float(multipliers.values) * unit)
        means.append(costs.mean())
    return np.array(means)


@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize("power", [1, 2, 8])
def test_the_greedy_cost_settles_just_below_the_limit_in_any_unit(on_policy, power):
    follow = functools.partial(settled, 10, lambda price, _: 100 / (1 + (3 * price) ** power), on_policy)
    means = follow()
    assert 9.5 < means[-30:].mean() < 10 and means[-30:].std() < 1.5
    np.testing.assert_allclose(follow(1e-6, corrections=20), means[:20], rtol=1e-3)


def test_where_pay_and_cost_are_proportional_the_best_effort_does_not_jump_with_the_multiplier():
    multipliers, effort, best = Multipliers({"cost": 1}, False), torch.linspace(0, 1000, 101), []
    for value in (0.98, 1, 1.02):
        multipliers.values.fill_(value)
        rewards = multipliers.priced({"reward": effort, "cost": effort[:, None]})["reward"]
        best.append(effort[rewards.argmax()])
        assert rewards[0] == pytest.approx(0, abs=1e-4)  # a step without a cost pays nothing for staying alive
    assert 700 > best[0] > best[1] > best[2] > 300


def test_the_price_falls_as_fast_at_half_the_aim_as_it_rises_at_twice_the_aim():
    def rate(cost):
        multipliers, values = Multipliers({"cost": 100}, True), []
        for _ in range(20):
            multipliers.add(np.array([[1, 0, cost], [1, 1, cost], [0, 0, 0], [0, 1, 200]], float))
            multipliers.correct(1)
            values.append(multipliers.values.log().item())
        return values[-1] - values[-2]

    assert rate(98.5 * 2) == pytest.approx(-rate(98.5 / 2), rel=0.03) and rate(200) > 0.05


def test_one_rare_cost_in_a_few_episodes_does_not_show_that_a_limit_is_kept():
    assert _is_unsure([{"crash": float(episode == 0)} for episode in range(20)], {"crash": 0.2})


@pytest.mark.parametrize(("limit", "episodes", "unsure"), [(110, 20, True), (110, 100, False), (130, 20, False)])
def test_a_policy_near_its_limit_is_measured_closely(limit, episodes, unsure):
    assert _is_unsure([{"fuel": 91.0}, {"fuel": 109.0}] * (episodes // 2), {"fuel": limit}) == unsure


def test_a_rare_cost_keeps_its_limit():
    means = settled(0.05, lambda price, rng: rng.random() < 1 / (1 + price), False, episodes=10, corrections=1000)
    assert 0.035 < means[300:].mean() < 0.0525


def test_a_limit_that_does_not_bind_costs_nothing_and_one_of_zero_is_kept():
    assert settled(1000, lambda price, _: 100 / (1 + price), True)[-1] > 99
    assert not settled(0, lambda price, _: 5 * (price < 40), True)[-50:].any()


def test_a_policy_that_keeps_its_limits_beats_any_that_does_not():
    rank = Objective(EvalConfig(), {"a": 1}).rank
    results = [Result(9, 9, excess={"a": 2}), Result(8, 8, excess={"a": 0.1}), Result(1, 1), Result(2, 2)]
    assert sorted(results, key=rank, reverse=True) == results[::-1]


@pytest.mark.parametrize(("limit", "noise", "more"), [(15.1, 1, True), (40, 1, False), (1, 1, False), (15, 0, False)])
def test_an_evaluation_plays_on_only_while_it_is_unsure_of_a_limit(limit, noise, more):
    plan = plan_for("ppo", env__factory=f"{HERE}:Toll", env__kwargs={"noise": noise}, constraints__toll=limit, **SIZES)
    score = Evaluation(EvalConfig(episodes=10), plan.source, plan.policy, limits={"toll": limit}).score(0)
    assert (score.episodes > 10) == more and score.episodes <= 100


def test_a_short_run_has_several_late_policies_to_choose_from(tmp_path):
    train(tmp_path, constraints__toll=20, eval__every_seconds=1000, run__steps=1000, algorithm__epochs=1)
    steps = logged(tmp_path, "eval/policy_steps")
    assert len(steps) >= 3 and min(steps) >= 700


def test_nothing_is_handed_over_until_a_policy_keeps_its_limits(tmp_path, caplog):
    run, file = tmp_path / "run", tmp_path / "policy.safetensors"
    summary = train(run, constraints__toll=14, run__target_return=1, eval__every_steps=200, algorithm__epochs=1)
    assert summary.reason == "run.steps" and summary.best.costs == {"toll": 15}
    assert "No evaluated policy has kept its limits" in "".join(describe_summary(summary))
    assert set(logged(run, "eval/cost/toll")) == set(logged(run, "train/cost/toll")) == {15}
    record = functools.partial(stampede.record, steps=5, output=tmp_path / "data")
    for hand_over in (stampede.load_policy, functools.partial(stampede.export, output=file), record, stampede.estimate):
        with pytest.raises(BadInput, match="The nearest has toll 15, above 14"):
            hand_over(run)
    assert not file.exists() and stampede.evaluate(run, episodes=2).costs == {"toll": 15}
    assert "toll is above its limit of 14" in caplog.text
    stampede.load_policy(run, "latest").act(np.zeros(1))

    with pytest.raises(BadInput, match="may change its limits, but not their keys"):
        stampede.resume(run, {"constraints.effort": 1})
    earlier = logged(run, "learner/multiplier/toll")
    looser = {"constraints.toll": 15, "run.steps": 700, "run.target_return": None}  # or the best policy ends it at once
    assert not stampede.resume(run, looser).best.excess
    assert logged(run, "learner/multiplier/toll")[len(earlier)] == earlier[-1] > 0
    stampede.export(run, file)
    stampede.load_policy(file).act(np.zeros(1))


def test_a_policy_that_was_never_evaluated_is_exported_only_on_request_and_then_opens(tmp_path):
    run, file = tmp_path / "run", tmp_path / "policy.safetensors"
    train(run, constraints__toll=14, eval__episodes=0, algorithm__epochs=1)
    command = ["export", str(run), "--output", str(file)]
    assert CliRunner().invoke(app, command).exit_code and not file.exists()
    assert "with the latest policy" in CliRunner().invoke(app, [*command, "--policy", "latest"]).stdout
    stampede.load_policy(file).act(np.zeros(1))
    shutil.copy(run / "checkpoints" / "policy-latest.safetensors", file)
    with pytest.raises(BadInput, match="It has no measured costs"):
        stampede.load_policy(file)


class TollNim(Nim):
    def last(self, observe=True):
        return *super().last(observe)[:4], {"toll": 1}


def test_a_game_that_is_judged_by_its_rating_still_has_its_limits(tmp_path):
    summary = train(tmp_path, env__factory=f"{HERE}:TollNim", constraints__toll=0.1, algorithm__epochs=1)
    assert summary.objective == "rating" and "toll" in summary.best.excess


class Stalling(Toll):
    """Half of its episodes never end, and those pay nothing and cost `idle` at each step."""

    def __init__(self, idle=0):
        super().__init__()
        self.idle = idle

    def reset(self, seed=None, options=None):
        observation = super().reset(seed)
        self.stalls = self.np_random.random() < 0.5
        return observation

    def step(self, action):
        return (np.float32([0]), 0.0, False, False, {"toll": self.idle}) if self.stalls else super().step(action)


@pytest.mark.parametrize(("idle", "cut_cost"), [(0, 15), (20, 40)])
def test_an_episode_that_is_cut_costs_no_less_than_whole_ones(idle, cut_cost):
    plan = plan_for("ppo", env__factory=f"{HERE}:Toll", constraints__toll=10, **SIZES)
    source = plan_for("ppo", env__factory=f"{HERE}:Stalling", env__kwargs={"idle": idle}, **SIZES).source
    score = Evaluation(EvalConfig(episodes=10, max_idle_steps=2), source, plan.policy, limits={"toll": 10}).score(0)
    assert 0 < score.cut_episodes < score.episodes == 10
    assert score.costs["toll"] == pytest.approx(15 + (cut_cost - 15) * score.cut_episodes / 10)


def test_an_evaluation_without_a_whole_episode_keeps_no_limit(tmp_path):
    summary = train(tmp_path, constraints__toll=14, eval__max_steps=2, run__target_return=1, algorithm__epochs=1)
    assert summary.reason == "run.steps" and "costs are unknown" in "".join(describe_summary(summary))
    assert "Infinity" not in (tmp_path / "summary.json").read_text()
    with pytest.raises(BadInput, match="an episode that came to its end"):
        stampede.load_policy(tmp_path)
    reporter, config = _Reporter(judged=True), Request.read("ppo", {"constraints.toll": 14}).config()
    reporter.on_start(run := mock.Mock(config=config, state={}, progress=0))
    reporter.on_metrics(run, {"eval/return": 2})
    assert not run.state


def swept(folder, *trials):
    """A finished sweep with a limit of 10. Each trial is a list of its evaluations' returns and tolls."""
    request = Request.read("ppo", {"env.factory": f"{HERE}:Toll", "constraints.toll": 10})
    search = Search([f"algorithm.epochs={','.join('123'[: len(trials)])}"], seeds=1)
    (sweep := Sweep(request, search, str(folder), stops_early=False))._save()
    for run, evaluations in zip(sweep.runs, trials, strict=True):
        rows = (
            {"env_steps": steps, "eval/policy_steps": steps, "eval/return": score, "eval/cost/toll": toll}
            for steps, (score, toll) in enumerate(evaluations, 1)
        )
        results = [
            Result(score, score, excess={"toll": toll / 10 - 1} if toll > 10 else {}) for score, toll in evaluations
        ]
        ends = {"latest": results[-1], "best": max(results, key=sweep.objective.rank)}
        summary = dict.fromkeys(field.name for field in dataclasses.fields(stampede.Summary))
        summary |= {"status": "finished", "reason": "run.steps", "objective": "return"}
        (own := RunFolder(run.folder)).write("config.yaml", to_yaml(run.request.config()).encode())
        own.write("metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())
        own.write_json("summary.json", summary | {key: dataclasses.asdict(result) for key, result in ends.items()})
    return sweep


def test_sweeps_and_comparisons_rank_by_the_last_evaluation_that_kept_the_limits(tmp_path):
    sweep = swept(tmp_path, [(9, 20)], [(4, 9)], [(6, 9), (5, 9.9), (7, 10.1)])
    ranking = [re.split(r"\s\s+", line)[:4] for line in next(sweep.report()).splitlines()[1:]]
    assert ranking == [
        ["trial-002", "5.00", "1", "finished"],
        ["trial-001", "4.00", "1", "finished"],
        ["trial-000", "9.00", "1", "above a limit"],
    ]
    rows = [re.split(r"\s\s+", line) for line in stampede.compare(tmp_path, tmp_path / "curves.svg").splitlines()]
    assert ["last eval/return", "5.00", "4.00", "9.00"] in rows
    assert ["above a limit", "0 of 1", "0 of 1", "1 of 1"] in rows
    assert (tmp_path / "curves.svg").read_text().count("above a limit") == 1


def test_a_sweep_in_which_no_trial_keeps_its_limits_says_so(tmp_path):
    assert "No trial has kept its limits" in "".join(swept(tmp_path, [(9, 20)], [(4, 11)]).report())
    assert not (tmp_path / "best.yaml").exists()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"constraints__tol": 1}, BadInput, "no step of .* had tol in its info.*Did you mean toll"),
        ({"constraints__toll": "low"}, BadInput, "constraints.toll must be a number"),
        ({"constraints__toll": float("nan")}, BadInput, "constraints.toll must be a number"),
        ({"constraints__fee__exit": 1}, BadInput, "joined by /"),
        ({"constraints__fee": 1}, RunFailure, "must be one number"),
        ({"constraints__toll": 1, "env__kwargs": {"toll": float("inf")}}, RunFailure, "cost is NaN or infinite"),
        ({"constraints__toll": 1, "eval__sample": True}, BadInput, "without eval.sample"),
        ({"constraints__toll": 1, "actors__envs": 1}, BadInput, "two environments or more"),
    ],
)
def test_a_limit_that_cannot_be_kept_track_of_is_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        train(tmp_path / "run", **changes)
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.thorough
@pytest.mark.parametrize(("preset", "steps"), [("ppo", 200_000), ("sac", 30_000)])
def test_the_best_policy_nears_the_known_optimum(tmp_path, preset, steps):
    task = {"env.factory": "benchmarks.limits:Fuel", "constraints": Fuel.limits, "run.steps": steps}
    stampede.train(preset, task | {"run.dir": tmp_path, "run.backend": "local", "wandb.mode": "disabled"})
    score = stampede.evaluate(tmp_path, episodes=200)
    assert score.return_mean > 0.9 * Fuel.optimum and score.costs["grams"] < 1.05 * Fuel.limits["grams"]
