"""Compiling in the course of a run: on a GPU for real, and on a CPU with the tape and a stand-in for the compiler."""

import logging
from unittest import mock

import pytest
import torch

from stampede.actors.report import Effort
from stampede.capture import compiler
from stampede.capture.audit import Audit
from stampede.capture.compiler import DeferredCompiler
from stampede.capture.graph import Speedups
from stampede.learner.budget import Budget
from stampede.learner.compile_schedule import CompileSchedule
from stampede.learner.plan import LearnerConfig
from stampede.learner.saved import Counters
from tests.harness import LocalRun, assert_same_state, collector_for, state_of
from tests.learner import test_colocated
from tests.learner.test_learner import plan_of
from tests.tape import record_tape


def deferring(monkeypatch, compiled=lambda function, options: function):
    monkeypatch.setattr(compiler, "compiled", compiled)
    monkeypatch.setattr("stampede.capture.graph.compiled", compiled)
    monkeypatch.setattr(torch.compiler, "set_stance", mock.MagicMock())  # which would import the compiler
    return Speedups("learner", recorder=record_tape, deferred=DeferredCompiler())


def compile_now(run):
    """Returns the seconds that the learner has reported for it."""
    worker, seconds = run.group.learner.process.role, 0
    worker._compiling = True
    while worker._compiling:
        with mock.patch.object(run.learner, "learn"):
            seconds += run.take_turns([run.group.learner])[0].report.metrics.get("compile_seconds", 0)
    return seconds


@pytest.mark.parametrize(
    ("budget", "waited", "due_after"),
    [
        (Budget(updates=100_000), 0, 4),
        (Budget(), 0, 4),
        (Budget(steps=10**6), 0.5, 8),
        (Budget(steps=10**6), 0.8, None),  # it waits for the actors
        (Budget(updates=3000), 0, None),
        (Budget(steps=30_000, updates=100_000), 0, None),
        (Budget(steps=10**6, seconds=30), 0, None),
    ],
)
def test_only_a_busy_learner_with_much_left_to_do_compiles(budget, waited, due_after):
    schedule, effort = CompileSchedule(budget), Effort(1, waited, 0)
    due = (second for second in range(30) if schedule.is_due(effort, Counters(1000 * second, 100 * second, 0, second)))
    assert next(due, None) == due_after


@pytest.mark.parametrize(
    ("autotune", "updates", "autotunes"), [(None, 10**4, False), (None, 10**6, True), (False, 10**6, False)]
)
def test_only_a_long_run_autotunes_its_update_and_its_step(autotune, updates, autotunes, monkeypatch):
    tuned = set()
    speedups = deferring(monkeypatch, lambda function, options: tuned.add("max_autotune_gemm" in options) or function)
    plan = test_colocated.plan_of("ppo-cartpole", "Tensors", learner__autotune=autotune)
    worker = test_colocated.worker_for(plan, speedups, chunks=1)
    worker._compile_schedule = CompileSchedule(Budget(updates=updates))
    while not worker._compiling:
        worker.learner.updates, worker.learner.seconds = worker.learner.updates + 100, worker.learner.seconds + 1
        worker._schedule_compiling(Effort(1, 0, 0))
    while worker._compile_more():
        pass
    assert tuned == {autotunes} and worker.collector._speedups.autotune == autotunes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, None),
        ({"learner__compile": True}, True),
        ({"learner__autotune": True}, True),
        ({"learner__compile": True, "actors__compile": False}, False),
    ],
)
def test_a_policy_is_compiled_at_the_start_if_the_learner_is(settings, expected):
    settings = {"learner__compile": None, "actors__compile": None} | settings
    plan = test_colocated.plan_of("ppo-cartpole", "Tensors", **settings).make_collector(0).args[0]
    assert (plan.config.compile, plan.autotune) == (expected, "learner__autotune" in settings)


@pytest.mark.parametrize("tf32", [False, True])
def test_the_audits_of_an_update_and_a_step_allow_for_the_rounding_of_tf32(tf32, monkeypatch):
    """Autotuned kernels round TF32 otherwise, which has moved PPO's gradient by a tenth."""
    accepted = {}
    monkeypatch.setattr(LearnerConfig, "uses_tf32", tf32)

    def run(audit):
        exact, rounded = (lambda _, value=value: {"y": torch.full((2,), value)} for value in (1.0, 1.1))
        accepted[audit.captured.name.split()[0]] = not audit.differences_beyond_rounding(exact, rounded)

    monkeypatch.setattr(Audit, "run", run)
    test_colocated.worker_for(test_colocated.plan_of("ppo-cartpole", "Tensors"))
    assert accepted["update"] == accepted["step"] == tf32


def test_kernels_that_autotuning_passes_over_are_not_reported_as_errors(caplog, monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock())
    compiler.compiled(min, compiler.AUTOTUNING)
    log = logging.getLogger("torch._inductor.select_algorithm")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    log.error("Runtime error during autotuning: \n%s. \nIgnoring this choice.", "out of resource")
    log.error("Something else")
    assert set(caplog.messages) == {"Something else"}


def test_a_run_whose_autotuning_fails_is_compiled_without(monkeypatch, caplog):
    def compiled(function, options):
        return mock.Mock(side_effect=RuntimeError("no kernel")) if "max_autotune_gemm" in options else function

    run = LocalRun(plan_of("ppo-categorical", "cpu"), deferring(monkeypatch, compiled)).run(2)
    run.learner.compiler.autotune = True
    compile_now(run)
    assert "without autotuning" in caplog.text and "uncompiled" not in caplog.text and not run.learner.can_compile


def test_functions_are_compiled_one_at_a_time_in_the_order_of_their_calls(monkeypatch):
    names = []
    speedups = deferring(monkeypatch, lambda function, options: names.append(function.__name__) or function)

    def caller():  # it wraps the functions anew in each call, as PPO does
        return speedups.compile(abs)(speedups.compile(min)(-2, 1))

    assert caller() == 2 and not names
    assert speedups.deferred.compile_one(caller) and names == ["min"]
    assert speedups.deferred.compile_one(caller) and not speedups.deferred.compile_one(caller)
    assert names == ["min", "abs"]


@pytest.mark.parametrize("kind", [pytest.param("dqn-served", marks=pytest.mark.thorough), "ppo-categorical"])
def test_compiling_leaves_no_trace_and_the_new_graphs_run(kind, monkeypatch):
    speedups = deferring(monkeypatch)
    run = LocalRun(plan_of(kind, "cpu"), speedups).run(2)
    learner, old = run.learner, run.learner._updates[0].replay
    before, generator = state_of(learner.state), torch.get_rng_state()
    while learner.can_compile:
        learner.compile_more()
    assert_same_state(state_of(learner.state), before)
    assert torch.equal(torch.get_rng_state(), generator) and learner._updates[0].replay is not old
    steps, updates = int(learner.algorithm.optimizer.steps), learner.updates
    assert run.run(1).learner.algorithm.optimizer.steps - steps == learner.updates - updates > 0


@pytest.mark.parametrize("cause", ["no C compiler", "CUDA error: out of memory"])
def test_a_run_goes_on_uncompiled_if_the_compiler_fails(cause, monkeypatch, caplog):
    def failing(*_):
        raise RuntimeError(cause)

    run = LocalRun(plan_of("dqn", "cpu"), deferring(monkeypatch, lambda *_: failing)).run(2)
    compile_now(run)
    updates = run.learner.updates
    assert "uncompiled graphs" in caplog.text and cause in caplog.text
    assert run.run(2).learner.updates > updates


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dqn-general", "iqn", "sac", "ppo-general", "ppo-normal", "r2d2-lstm"])
@pytest.mark.parametrize("autotune", [False, True], ids=["plain", "autotuned"])
def test_an_update_that_is_compiled_later_passes_its_audit_on_real_steps(kind, autotune, caplog):
    torch.compiler.reset()
    run = LocalRun(plan_of(kind, "cuda", learner__compile=None, actors__compile=None)).run(3)
    learner, before = run.learner, state_of(run.learner.state)
    learner.compiler.autotune = autotune
    assert learner.can_compile and compile_now(run) > 0
    assert not learner.can_compile and "The run" not in caplog.text
    assert_same_state(state_of(learner.state), before)
    updates = learner.updates
    assert run.run(2).learner.updates > updates and not learner.skipped


@pytest.mark.parametrize("preset", ["ppo-cartpole", pytest.param("dqn-cartpole", marks=pytest.mark.thorough)])
def test_a_learner_that_plays_also_compiles_its_step_and_plays_on(preset, device, monkeypatch):
    speedups = None if device.type == "cuda" else deferring(monkeypatch)
    plan = test_colocated.plan_of(preset, "Tensors", device=device, learner__compile=None, actors__compile=None)
    worker = test_colocated.worker_for(plan, speedups, chunks=2)
    seen, updates = (
        {key: value.clone() for key, value in worker.collector.groups[0].obs.items()},
        worker.learner.updates,
    )
    while worker._compile_more():
        pass
    assert worker.collector._speedups.compiled
    assert_same_state(worker.collector.groups[0].obs, seen)
    worker.play_and_learn()
    assert worker.learner.updates > updates and not worker.learner.skipped


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("preset", "name"), [("ppo-cartpole", "Tensors"), ("ppo-cartpole", "rsl_rl"), ("dqn-cartpole", "ArrayVector")]
)
def test_a_learner_that_plays_learns_the_same_with_and_without_the_pause(preset, name, monkeypatch):
    states = []
    for pauses in (False, True):
        worker = test_colocated.worker_for(test_colocated.plan_of(preset, name), deferring(monkeypatch), chunks=2)
        while pauses and worker._compile_more():
            pass
        torch.manual_seed(0)
        worker.play_and_learn()
        states.append(state_of(worker.learner.state))
    assert_same_state(*states)


def test_an_actor_compiles_its_policy_and_keeps_its_weights_and_memory(device, monkeypatch):
    plan = plan_of("r2d2-gru", device, actors__compile=None)
    collector = collector_for(plan, None if device.type == "cuda" else deferring(monkeypatch))
    collector.collect()
    before = state_of(collector.inference)
    collector.compile()
    assert collector.inference._step.speedups.compiled
    assert_same_state(state_of(collector.inference), before)
    assert collector.collect().steps
