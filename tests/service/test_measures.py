"""The user's own measures, the objective, and evaluation under other conditions."""

import dataclasses
import json
import re
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stampede
from stampede.envs.steps.info import MOST_KEYS
from stampede.errors import BadInput
from stampede.service.dashboard.readouts import describe_score, describe_summary, figure
from tests.envs import Dial
from tests.harness import logged, train_briefly

OFTEN = {"eval__every_steps": 100, "eval__sample": True, "algorithm__epsilon__steps": 500, "eval__episodes": 20}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It begins with random play, which costs 2, and learns to spend 4."""
    settings = {"eval__objective": "info/cost", "eval__minimize": True, "run__tensorboard": True}
    return train_briefly(tmp_path_factory.mktemp("run"), eval__env_kwargs={"level": 3}, **OFTEN | settings)


def test_numbers_and_flags_of_the_last_info_are_logged_and_text_is_not(trained):
    assert set(logged(trained.run_dir, "train/info/level")) == {1}
    assert set(logged(trained.run_dir, "eval/info/level")) == {3}
    assert logged(trained.run_dir, "train/info/cost") == logged(trained.run_dir, "train/return")
    assert set(stampede.evaluate(trained.run_dir, 2).info) == {"level", "cost", "luck", "idle"}


def test_keys_past_the_limit_are_dropped_with_a_notice(tmp_path, capsys):
    class Wordy(Dial):
        def step(self, action):
            return *super().step(action)[:4], {f"key {number}": number for number in range(500)}

    train_briefly(tmp_path, env__factory=Wordy)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert sum("/info/" in key for key in set().union(*rows)) == 2 * MOST_KEYS
    assert f"Only the first {MOST_KEYS} numbers" in capsys.readouterr().out


def test_a_measure_that_some_episodes_lack_says_so_and_picks_no_best_policy(tmp_path, capsys):
    class Failing(Dial):
        def step(self, action):
            return *super().step(action)[:4], {"cost": 1 if self.luck > 0 else float("inf")}

    settings = {"eval__objective": "info/cost", "eval__minimize": True, "eval__episodes": 20}
    assert train_briefly(tmp_path, env__factory=Failing, **settings).best is None
    assert "gave no finite info/cost" in capsys.readouterr().out
    score = stampede.evaluate(tmp_path, 40)
    assert 5 < (count := len(score.info_values["cost"])) < 35
    assert f"  info/cost: 1.00, in the {count} episodes with a finite value" in describe_score(score)


def test_an_evaluation_warns_if_its_seed_does_not_reach_the_environment(trained, capsys):
    class Unseeded(Dial):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.random.default_rng().normal(), *rest

    stampede.evaluate(trained.run_dir, 1)
    assert "Warning" not in capsys.readouterr().out
    stampede.evaluate(trained.run_dir, 1, overrides={"env.factory": Unseeded})
    assert "the seed does not decide the episodes" in capsys.readouterr().out


def test_a_finished_run_is_judged_again_by_a_new_objective(tmp_path):
    train_briefly(tmp_path)
    assert stampede.resume(tmp_path, {"eval.objective": "info/level"}).best.objective == 1


def test_the_objective_picks_the_best_policy_and_the_readouts_say_what_each_score_is(trained):
    costs, steps = (logged(trained.run_dir, key) for key in ("eval/info/cost", "eval/policy_steps"))
    best, latest = trained.best, trained.latest
    assert (best.objective, best.env_steps) == (min(costs), steps[costs.index(min(costs))])
    assert trained.best_eval_return == pytest.approx(3 * min(costs)) and min(costs) < latest.objective == costs[-1]

    text = "\n".join(describe_summary(trained))
    assert f"Latest policy (step {trained.env_steps:,}): info/cost {figure(costs[-1])} and return" in text
    assert re.search(rf"Best policy \(step {best.env_steps:,}\).* over 20 episodes", text)
    assert f"picked from {len(costs)} evaluations, so luck flatters" in text
    stopped = dataclasses.replace(trained, status="stopped", reason="SIGINT")
    assert "resume" not in text and f"To go on: stampede resume {trained.run_dir}" in describe_summary(stopped)
    assert next(describe_score(stampede.evaluate(trained.run_dir, 3))) == (
        f"The best policy (step {best.env_steps:,}), over 3 episodes:"
    )


def test_tensorboard_gets_the_rows_with_evaluations_at_their_policy_s_step(trained):
    events = EventAccumulator(f"{trained.run_dir}/tensorboard").Reload()
    assert [event.step for event in events.Scalars("eval/return")] == logged(trained.run_dir, "eval/policy_steps")
    values = [event.value for event in events.Scalars("train/info/cost")]
    assert values == pytest.approx(logged(trained.run_dir, "train/info/cost"))


def test_a_target_for_the_objective_ends_the_run_and_can_be_raised(tmp_path, capsys):
    summary = train_briefly(tmp_path, eval__objective="info/cost", run__target_objective=3, **OFTEN)
    costs = logged(tmp_path, "eval/info/cost")
    assert (summary.reason, costs[-1] >= 3 > max(costs[:-1])) == ("run.target_objective", True)
    assert stampede.resume(tmp_path) == summary and "already reached" in capsys.readouterr().out
    assert stampede.resume(tmp_path, {"run.target_objective": 5}).reason == "run.steps"


def test_a_mistyped_objective_ends_the_run_with_a_checkpoint_and_the_keys_that_exist(tmp_path):
    with pytest.raises(BadInput, match=r"info/level, info/cost.* Did you mean info/cost\?"):
        train_briefly(tmp_path, eval__objective="info/costs", **OFTEN)
    assert stampede.resume(tmp_path, {"eval.objective": "info/cost"}).best.env_steps > 100
    with pytest.raises(BadInput, match="Did you mean info/cost"):
        train_briefly(tmp_path / "other", eval__objective="cost")


def test_with_other_criteria_the_earlier_best_policy_is_scored_again_and_can_stay(tmp_path):
    before = train_briefly(tmp_path, eval__objective="info/cost", eval__minimize=True, **OFTEN).best
    after = stampede.resume(tmp_path, {"eval.env_kwargs.length": 40, "run.steps": 900}).best
    assert (after.env_steps, after.updates) == (before.env_steps, before.updates)
    assert after.objective > 5 * before.objective


def test_the_final_policy_waits_until_the_earlier_best_is_scored_again(tmp_path):
    before = train_briefly(tmp_path, eval__objective="info/cost", eval__minimize=True, **OFTEN).best
    with mock.patch("stampede.actors.worker.INTERVAL_SECONDS", 1e-3):  # so that the evaluation outlasts the training
        after = stampede.resume(tmp_path, {"eval.env_kwargs.length": 200}).best
    assert (after.env_steps, after.updates) == (before.env_steps, before.updates)


def test_a_damaged_best_policy_is_taken_from_its_checkpoint(tmp_path):
    before = train_briefly(tmp_path, eval__objective="info/cost", eval__minimize=True, **OFTEN).best
    (tmp_path / "checkpoints" / "policy-best.safetensors").write_bytes(b"torn")
    assert stampede.resume(tmp_path, {"run.steps": 900}).best.updates == before.updates


def test_overrides_change_the_conditions_and_win_over_the_run_s_own(trained):
    def level(overrides):
        return stampede.evaluate(trained.run_dir, 2, overrides=overrides).info["level"]

    assert [level({}), level({"env.kwargs.level": 5}), level(["eval.env_kwargs.level=7"])] == [3, 5, 7]
    assert level({"eval.env_kwargs": {}}) == 1
    assert "The conditions were env.kwargs.level=3" in describe_score(stampede.evaluate(trained.run_dir, 1))
    assert stampede.evaluate(trained.run_dir, overrides={"eval.episodes": 3}).episodes == 3
    with pytest.raises(BadInput, match=r"optimizer\.lr has no effect on an evaluation"):
        level({"optimizer.lr": 1})
    with pytest.raises(BadInput, match=r"unexpected keyword argument 'level'.*env\.kwargs=\{\}"):
        level({"env.id": "CartPole-v1"})
    with pytest.raises(BadInput, match="has changed"):
        level({"env.id": "CartPole-v1", "env.kwargs": {}})


def test_conditions_that_change_the_spaces_are_refused_before_the_run(tmp_path):
    with pytest.raises(BadInput, match=r"eval\.env_kwargs must leave the spaces"):
        train_briefly(tmp_path, env="Echo", eval__env_kwargs={"actions": 9})
    assert not any(tmp_path.iterdir())


def test_one_seed_gives_the_same_episodes_to_runs_that_evaluate_in_other_batches(tmp_path):
    settings = {"env__kwargs": {"level": 0, "noise": 1}, "run__steps": 100}
    runs = [train_briefly(tmp_path / str(envs), seed=envs, eval__envs=envs, **settings).run_dir for envs in (2, 5)]
    first, second = (stampede.evaluate(run, 7, seed=1) for run in runs)
    assert first.returns == second.returns != stampede.evaluate(runs[0], 7, seed=2).returns
    assert len(set(first.returns)) == 7


def test_the_same_holds_for_a_vector_class_with_one_generator(tmp_path):
    run = train_briefly(tmp_path, env=None, run__steps=100).run_dir
    before, config = stampede.evaluate(run, 30).returns, tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("envs: 2", "envs: 7"))
    assert stampede.evaluate(run, 30).returns == before and len(set(before)) > 1


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (0.0412, "0.0412"), (-9.87654, "-9.88"), (12345.6, "12,346")])
def test_a_small_score_keeps_its_digits(value, text):
    assert figure(value) == text
