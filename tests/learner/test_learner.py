"""The update loop, captured: on a GPU for real, and on a CPU by the tape."""

import dataclasses
import warnings
from unittest import mock

import pytest
import torch

from stampede.actors.parameter_server import Published
from stampede.actors.replay_actor import ReplayActor
from stampede.capture.graph import Speedups
from stampede.errors import BadInput, RunFailure
from stampede.learner.accumulator import MOST_METRICS, MetricAccumulator
from stampede.learner.budget import Budget
from stampede.learner.iterators import slices
from stampede.replay.messages import Idle, NewSteps
from stampede.service.launchers.local import LocalFuture, LocalServer
from tests.harness import LocalRun, assert_same_state, plan_for, state_of

PLAIN = Speedups("learner")
KINDS = {
    "dqn": ("dqn-cartpole", {"algorithm__target_every": 3}),
    "dqn-served": (
        "dqn-cartpole",
        {"replay__mirror": False, "algorithm__target_every": 1, "algorithm__target_tau": 0.1},
    ),
    "dqn-dropout": ("dqn-cartpole", {"model__encoder": "tests.envs:RegularisedEncoder", "algorithm__target_every": 3}),
    "dqn-cut": ("dqn-cartpole", {"algorithm__cut_traces": 0.01, "algorithm__target_every": 3}),
    "dqn-general": ("dqn", {"env__id": "CartPole-v1"}),
    "dqn-tf32": ("dqn-cartpole", {"learner__tf32": True}),
    "iqn": ("dqn-cartpole", {"algorithm__quantiles": 4, "algorithm__munchausen": 0.9, "algorithm__target_every": 3}),
    "sac": ("sac", {"env": "Sampled", "kwargs": {"observations": "nested", "actions": "vector"}}),
    "flash-sac": ("flash-sac", {"env": "Sampled", "kwargs": {"actions": "vector"}, "learner__bf16": False}),
    "r2d2-lstm": ("r2d2-memory", {"algorithm__sequence": 3}),
    "r2d2-gru": ("r2d2-memory", {"algorithm__sequence": 3, "model__memory": "gru"}),
    "cql-discrete": ("cql-cartpole", {}),
    "cql-box": ("cql-pendulum", {"algorithm__cloning_updates": 10, "algorithm__draws": 3}),
    "cql-lagrange": ("cql-pendulum", {"algorithm__gap_threshold": 1, "algorithm__cloning_updates": 0}),
    "ppo-categorical": ("ppo-cartpole", {"algorithm__value_clip": 0.2, "algorithm__clip_end": 0.0}),
    "ppo-general": ("ppo", {"env__id": "CartPole-v1"}),
    "ppo-normal": ("ppo-pendulum", {"algorithm__max_kl": 0.5}),
    "ppo-tanh": ("ppo-pendulum", {"model__distribution": "tanh_normal", "algorithm__entropy": 0.01}),
    "ppo-beta": ("ppo-pendulum", {"model__distribution": "beta", "algorithm__entropy": 0.01}),
    "ppo-lstm": ("ppo-cartpole", {"model__memory": "lstm", "algorithm__sequence": 4}),
    "ppo-gru": ("ppo-cartpole", {"model__memory": "gru", "algorithm__sequence": 4}),
    "mappo-shared": ("mappo-spread", {"env": "Relay"}),
    "mappo-separate": ("mappo-spread", {"env": "Relay", "kwargs": {"continuous": True}, "model__agents": "separate"}),
    "dqn-separate": ("dqn-cartpole", {"env": "Relay", "model__agents": "separate"}),
}


def plan_of(kind, device, **more):
    preset, settings = KINDS[kind]
    epochs = {"algorithm__epochs": 2} if "ppo" in preset else {}
    return plan_for(preset, device=device, run__steps=500, model__memory_size=8, **epochs | settings | more)


@pytest.mark.parametrize("kind", KINDS)
def test_captured_updates_equal_eager_ones_from_the_very_start(kind, device, capturing, monkeypatch):
    # cuDNN sums gradients in a changing order. Now and then that tips a ReLU or a minimum, which Adam magnifies.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    plan = plan_of(kind, device)
    eager, captured = LocalRun(plan, PLAIN), LocalRun(plan, capturing).learner
    assert_same_state(state_of(captured.state), state_of(eager.learner.state))  # no warm-up call was an update
    assert captured.algorithm.optimizer.steps == 0
    for seed in range(3):
        eager.collect()
        message = eager.store.take() or Idle(0)
        for learner in (eager.learner, captured):
            torch.manual_seed(seed)
            learner.learn(message)
        eager.server.publish(Published(eager.learner.version + 1, eager.learner.start_publishing()()), {})
    assert captured.updates >= 20
    assert_same_state(state_of(captured.state), state_of(eager.learner.state), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_and_captured_roles_pass_their_audits_and_train(kind):
    torch.compiler.reset()
    learner = LocalRun(plan_of(kind, "cuda")).run(4).learner
    assert learner.algorithm.optimizer.steps >= 20
    assert learner.skipped == 0


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["dqn-atari", "ppo-atari", "iqn-atari"])
def test_pixels_in_bf16_pass_their_audits_and_train(preset):
    torch.compiler.reset()
    run = LocalRun(plan_for(preset, device="cuda")).run(4)  # PPO takes no step until the first point is scored
    steps, updates = int(run.learner.algorithm.optimizer.steps), run.learner.updates
    learner = run.run(4).learner
    assert learner.algorithm.optimizer.steps - steps == learner.updates - updates > 20 and not learner.skipped


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_holds_in_an_update_on_a_gpu_and_nowhere_else(tf32, device, monkeypatch):
    learner = LocalRun(plan_for(device=device, learner__tf32=tf32), PLAIN).learner
    monkeypatch.setattr(learner.algorithm, "update", lambda _: torch.get_float32_matmul_precision())
    assert learner.update({}) == ("high" if tf32 and device.type == "cuda" else "highest")
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(("where", "given", "used"), [("cpu", None, 32), ("cuda", None, 256), ("cuda", 64, 64)])
def test_blocks_and_publications_suit_the_device_unless_set(where, given, used):
    plan = plan_for(device=where, learner__publish_every=given).learner
    assert plan.config.updates_per_version == plan.experience.buffer.block == used


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dqn", "ppo-normal"])
def test_a_block_of_updates_reads_the_device_once(kind, monkeypatch):
    run = LocalRun(plan_of(kind, "cuda", learner__compile=False, actors__compile=False)).run(2)
    run.collect()
    updates = run.learner.iterator.load(run.store.take())
    monkeypatch.setattr(run.learner.iterator, "load", lambda _: updates)
    waits, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # of every other way to wait
        run.learner.learn(NewSteps(100, updates))
        torch.cuda.set_sync_debug_mode("default")
    assert updates > 1
    assert len(waits) + sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def one_update(learner, env_steps=0):
    learner.learn(NewSteps(env_steps, updates=1))
    return learner.take_metrics()


def test_a_learner_that_runs_ahead_publishes_the_same_weights_and_metrics(device, capturing):
    def published(runs_ahead):
        """The weights that the replay actor gets, the updates that were queued by then, and the metrics."""
        run = LocalRun(plan_of("dqn", device, replay__samples_per_insert=64), capturing)
        worker, sent = run.group.learner.process.role, []
        assert worker.runs_ahead == (device.type == "cuda")
        worker.runs_ahead = runs_ahead
        run.server.parameters.publish = lambda each: sent.append((each.weights, run.learner.updates))
        run.collect()
        run.collect()
        waiting = [LocalFuture(message) for message in iter(run.store.take, None)]
        worker._message, call = waiting.pop(0), LocalServer.call

        def answer(server, method, *args):
            if method is ReplayActor.next_message:
                return waiting.pop(0) if waiting else LocalFuture(settled=False)
            return call(server, method, *args)

        torch.manual_seed(0)
        with mock.patch.object(LocalServer, "call", answer), mock.patch("stampede.actors.worker.INTERVAL_SECONDS", 60):
            metrics = worker.work(run.group.replay.process).report.metrics
        assert sent[-1][0].updates == run.learner.updates
        return *zip(*sent, strict=True), metrics

    (weights, queued, metrics), (expected, done, expected_metrics) = published(True), published(False)
    assert [each.updates for each in weights] == list(done) and queued != done
    for ours, theirs in zip(weights, expected, strict=True):
        assert_same_state(ours.arrays, theirs.arrays, rtol=1e-3, atol=1e-4)
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=1e-3)


def test_schedules_move_after_capture(device, capturing):
    plan = plan_for(device=device, run__steps=1000, optimizer__lr=1e-3, optimizer__lr_end=0, replay__beta=0)
    learner = LocalRun(plan, capturing).run(2).learner
    learner.take_metrics()
    assert one_update(learner, 250)["lr"] == pytest.approx(7.5e-4)
    assert one_update(learner, 0)["importance"] == 1
    before = state_of(learner.policy.network)
    assert one_update(learner, 1000)["importance"] < 0.99
    assert_same_state(state_of(learner.policy.network), before)


def test_the_hard_target_is_copied_every_so_many_updates_after_capture(device, capturing):
    encoder = "tests.envs:RegularisedEncoder"
    learner = (
        LocalRun(plan_for(device=device, algorithm__target_every=3, model__encoder=encoder), capturing).run(2).learner
    )
    for _ in range(7):
        before = state_of(learner.algorithm.target.network)
        one_update(learner)
        expected = before if learner.updates % 3 else state_of(learner.policy.network)
        assert_same_state(state_of(learner.algorithm.target.network), expected)


def test_the_soft_target_moves_its_share_with_each_update(device, capturing):
    learner = LocalRun(plan_of("dqn-served", device, replay__mirror=True), capturing).run(2).learner
    before = state_of(learner.algorithm.target.network)
    one_update(learner)
    expected = {name: 0.9 * before[name] + 0.1 * value for name, value in state_of(learner.policy.network).items()}
    assert_same_state(state_of(learner.algorithm.target.network), expected, rtol=1e-5, atol=1e-7)


def test_non_finite_updates_are_skipped_and_counted_and_a_streak_stops_the_run(device, capturing):
    learner = LocalRun(plan_of("dqn", device, learner__max_skipped=5), capturing).run(2).learner
    learner._statistics = {}  # which go on, whatever becomes of the updates
    rewards = learner.iterator.sampler.table.columns["reward"]
    for _ in range(2):  # a sound update ends a streak
        one_update(learner)
        before = state_of(learner.algorithm), state_of(learner.iterator)
        rewards.fill_(torch.nan)
        learner.learn(NewSteps(0, updates=4))
        assert_same_state((state_of(learner.algorithm), state_of(learner.iterator)), before)
        rewards.fill_(1)
    assert learner.skipped == 8
    rewards.fill_(torch.nan)
    with pytest.raises(RunFailure, match=r"5 updates in a row were skipped.*NaN or infinite: loss, td_error"):
        one_update(learner)


def test_the_mirror_equals_the_record_once_priorities_are_returned(device, monkeypatch):
    monkeypatch.setattr(slices, "_FEEDBACK_SECONDS", 0)
    run = LocalRun(plan_for(device=device, actors__count=2, replay__capacity=400), PLAIN).run(8)
    mirror, record = run.learner.iterator.sampler, run.store.buffer.played
    assert len(record.tree.leaves.unique()) > 100
    torch.testing.assert_close(mirror.table.columns, record.table.columns, check_device=False, rtol=0, atol=0)
    torch.testing.assert_close(mirror.tree.leaves, record.tree.leaves, check_device=False)


def test_served_batches_each_get_an_update_and_return_their_own_errors(device, capturing):
    run = LocalRun(plan_for(device=device, replay__mirror=False, optimizer__lr=1e-12, optimizer__lr_end=0), capturing)
    run.learner._statistics = {}  # or each update would have other scales
    run.collect()
    run.collect()
    message = run.store.take()
    run.learner.learn(message)
    feedback = run.learner.iterator.feedback()
    batch = {key: torch.tensor(value, device=device) for key, value in message.parts[0].items()}
    errors = run.learner.algorithm.update(batch | {"weight": batch["priority"]}).errors
    assert message.updates > 5
    assert feedback["id"].tolist() == batch["id"].tolist()
    assert feedback["error"].tolist() == pytest.approx(errors.tolist(), abs=1e-4)


def test_served_batches_move_on_for_an_algorithm_that_returns_no_errors(monkeypatch):
    run, drawn = LocalRun(plan_for(replay__mirror=False, learner__capture=False)), []
    run.collect()
    run.collect()
    message, update = run.store.take(), run.learner.algorithm.update
    monkeypatch.setattr(
        run.learner.algorithm, "update", lambda batch: drawn.append(batch["id"]) or update(batch)._replace(errors=None)
    )
    run.learner.learn(message)
    assert message.updates > 5 and torch.cat(drawn).tolist() == message.parts[0]["id"].tolist()


def test_the_update_budget_is_exact():
    learner = LocalRun(plan_for(run__updates=23)).run(4).learner
    assert (learner.updates, int(learner.algorithm.optimizer.steps), learner.finished) == (23, 23, True)


def test_progress_follows_the_nearest_limit_and_time_only_if_it_is_the_only_one():
    budget = Budget(steps=100, updates=10, seconds=1)
    assert budget.progress(steps=20, updates=5, seconds=9) == 0.5
    assert dataclasses.replace(budget, steps=None, updates=None).progress(20, 5, 0.25) == 0.25
    assert Budget().progress(20, 5, 9) == 0


def test_every_metric_is_summed_and_too_many_are_refused():
    accumulator, finite = MetricAccumulator(torch.device("cpu")), torch.tensor(True)
    metrics = {f"metric {number}": torch.tensor(float(number)) for number in range(MOST_METRICS)}
    accumulator.add(metrics, finite)
    assert list(accumulator.take({})().sums.values()) == list(range(MOST_METRICS))
    with pytest.raises(BadInput, match=f"at most {MOST_METRICS} metrics"):
        accumulator.add(metrics | {"one more": torch.tensor(1.0)}, finite)
