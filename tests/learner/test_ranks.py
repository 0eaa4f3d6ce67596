"""Several ranks against one learner. The test's process is rank 0."""

import contextlib
import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from stampede.actors.parameter_server import Published
from stampede.capture.graph import Speedups
from stampede.errors import BadInput
from stampede.learner.ranks import group
from stampede.learner.ranks.rank import Rank, follow
from stampede.networks.torso import Torso
from stampede.replay.messages import Idle, SnapshotPiece
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.task import inspect_task
from tests.harness import LocalRun, assert_same_state, plan_for, state_of, with_speedups
from tests.learner.test_colocated import worker_for
from tests.tape import record_tape

PLAIN, TAPED = Speedups("learner"), Speedups("learner", recorder=record_tape)
ROUNDING = {"rtol": 1e-3, "atol": 1e-4}
BOX = {"env": "Sampled", "kwargs": {"actions": "vector"}}
OWN = {"env__id": "CartPole-v1", "algorithm__name": "tests.own_algorithm"}
KINDS = {
    "dqn": ("dqn", {"env__id": "CartPole-v1", "algorithm__target_every": 3}),
    "served": ("dqn-cartpole", {"replay__mirror": False, "learner__batch_size": 15}),
    "iqn": ("dqn-cartpole", {"algorithm__quantiles": 4, "model__hidden": [16, 16]}),
    "r2d2": ("r2d2-memory", {"algorithm__sequence": 3, "model__memory_size": 8}),
    "sac": ("sac", BOX),
    "flash-sac": ("flash-sac", BOX | {"learner__bf16": False, "learner__batch_size": 15}),
    "cql": ("cql-pendulum", {"algorithm__draws": 3}),
    "ppo": ("ppo", {"env__id": "CartPole-v1", "algorithm__epochs": 2}),
    "ppo-kl": ("ppo-pendulum", {"algorithm__epochs": 3, "algorithm__max_kl": 2e-4, "algorithm__desired_kl": 1e-5}),
    "team": ("mappo-spread", {"env": "Relay", "algorithm__epochs": 2, "model__agents": "separate"}),
    "own": ("dqn", OWN),
    "skipping": ("dqn", OWN | {"algorithm__poisoned": True}),
}


def plan_of(kind, device="cpu", **more):
    preset, settings = KINDS[kind]
    # With Adam's usual epsilon, a gradient that is 0 but for rounding gives a whole step.
    return plan_for(preset, device=device, run__steps=500, optimizer__eps=1e-4, **settings | more)


@pytest.fixture(scope="module")
def pools():
    """A process for each rank after the first, which starts when it is first used."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
    yield pools
    for pool in pools:
        for process in pool._processes.values():
            process.kill()
        pool.shutdown()


def follow_with(speedups, plan):
    torch.set_num_threads(1)
    with with_speedups(speedups):
        follow(plan)


@contextlib.contextmanager
def other_ranks(pools, plan, speedups):
    """Connects this process to a rank in each of the `pools`. Yields the plan for several ranks, and their calls."""
    plan = copy.deepcopy(plan)
    count = plan.learner.config.count = len(pools) + 1
    where, entries, connected = ("127.0.0.1", plan.config.learner.device), {}, [False]
    for rank, pool in enumerate(pools, 1):
        pool.submit(group.join, rank, count, *where).result()
    group.join(0, count, *where)
    while not all(connected):
        answers = [group.exchange(entries), *(pool.submit(group.exchange, entries).result() for pool in pools)]
        entries = {key: value for known, _ in answers for key, value in known.items()}
        connected = [done for _, done in answers]
    try:
        yield plan, [pool.submit(follow_with, speedups, plan.learner) for pool in pools]
    finally:
        del group.current  # which closes the connections, and so frees a rank that still waits


def assert_ranks_learn_as_one(pools, plan, speedups):
    run = LocalRun(plan, PLAIN)
    one = run.learner
    with other_ranks(pools, plan, speedups) as (plan, calls), with_speedups(speedups):
        first = Rank(plan.learner)
        for of_dataset, piece in run.store.buffer.snapshot_for_mirror() if one.iterator.mirrored else ():
            first.learn(SnapshotPiece(0, piece, of_dataset))
        start = state_of(first.policy)
        for seed in range(3):
            run.collect()
            message = run.store.take() or Idle(0)
            for learner in (one, first):
                torch.manual_seed(seed)
                learner.learn(message)
            run.server.publish(Published(one.version + 1, one.start_publishing()()), {})
        first.run_block(range(0))
        assert [call.result() for call in calls] == [None] * len(pools)
    assert one.algorithm.optimizer.steps >= 4 and first.skipped == one.skipped
    assert any(
        (start[name] - weights).abs().max() > 5 * ROUNDING["atol"] for name, weights in one.policy.named_parameters()
    )
    assert_same_state(state_of(first.state), state_of(one.state), **ROUNDING)
    return first


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.thorough] * (kind in ("sac", "cql", "team"))) for kind in KINDS]
)
def test_two_ranks_learn_what_one_learns_from_the_whole_batch(kind, device, pools):
    """On a GPU both ranks share it, and use gloo."""
    first = assert_ranks_learn_as_one(pools[:1], plan_of(kind, device), PLAIN)
    assert (first.skipped > 0) == (kind == "skipping")
    if kind == "ppo-kl":
        assert first.algorithm.optimizer.steps < first.updates and first.algorithm.rate_factor != 1


@pytest.mark.parametrize("kind", ["ppo", pytest.param("flash-sac", marks=pytest.mark.thorough)])
def test_ranks_capture_and_audit_together(kind, pools):
    assert_ranks_learn_as_one(pools[:1], plan_of(kind), TAPED)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["flash-sac", "own"])
def test_three_ranks_learn_what_one_learns(kind, pools):
    assert_ranks_learn_as_one(pools, plan_of(kind), PLAIN)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "compiled"), [("dqn", False), ("flash-sac", False), ("ppo", False), ("own", False), ("dqn", True)]
)
def test_nccl_is_captured_in_the_update(kind, compiled, monkeypatch):
    torch.compiler.reset()
    captured, backend_for = [], group.Group.backend_for

    def noting(self, tensor):
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            captured.append(type(backend_for(self, tensor)))
        return backend_for(self, tensor)

    monkeypatch.setattr(group.Group, "backend_for", noting)
    assert_ranks_learn_as_one([], plan_of(kind, "cuda", learner__compile=compiled), None)
    assert set(captured) == {torch.distributed.ProcessGroupNCCL}


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_compile_but_do_not_capture(pools, caplog):
    torch.compiler.reset()
    assert_ranks_learn_as_one(pools[:1], plan_of("served", "cuda"), None)
    assert "share a GPU" in caplog.text


@pytest.mark.parametrize("preset", ["ppo-vector", "dqn-cartpole"])
def test_a_learner_that_plays_for_itself_learns_the_same_with_two_ranks(preset, device, pools):
    factory = "stampede.envs.batched.classic:CartPole"
    plan = plan_for(preset, device=device, env__vector_factory=factory, actors__total_envs=4, optimizer__eps=1e-4)
    one = worker_for(plan, PLAIN, chunks=3).learner
    with other_ranks(pools[:1], plan, PLAIN) as (plan, _):
        first = worker_for(plan, PLAIN, chunks=3).learner
        first.run_block(range(0))
    assert isinstance(first, Rank) and one.algorithm.optimizer.steps >= 10
    assert_same_state(state_of(first.state), state_of(one.state), **ROUNDING)


def test_a_rank_passes_only_its_own_rows_through_the_networks(pools):
    with other_ranks(pools[:1], plan_of("sac", learner__batch_size=24), PLAIN) as (plan, _):
        first, rows = Rank(plan.learner), set()
        (torso,) = (module for module in first.policy.modules() if isinstance(module, Torso))
        for layer in (torso.layers[0], first.algorithm.critics.activation):
            layer.register_forward_hook(lambda _, inputs, __: rows.add(len(inputs[0].flatten(0, -2))))
        first.run_block(range(1))
        first.run_block(range(0))
    assert rows == {12, 24, 36}  # the policy sees each slice's two ends, and the three observations between them


def test_outside_an_update_rank_0_steps_without_the_others(pools):
    """As an algorithm may when it prepares a rollout."""
    with other_ranks(pools[:1], plan_of("served"), PLAIN) as (plan, calls):
        first = Rank(plan.learner)
        first.run_block(range(0))
        calls[0].result()
        with mock.patch.object(group.Group, "backend_for", side_effect=AssertionError):
            values, _ = first.policy.network(first.iterator.draw(), None)
            assert first.algorithm.optimizer.step(values.mean()).finite


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dqn", {"model__encoder": "tests.envs:RegularisedEncoder"}),
        ("dqn", {"model__encoder": "tests.envs:BatchStatisticsEncoder"}),
        ("own", {"algorithm__sgd": True}),
    ],
    ids=["dropout", "mixed rows", "another optimizer"],
)
def test_every_rank_refuses_an_update_that_splitting_would_change(kind, settings, pools):
    with other_ranks(pools[:1], plan_of(kind, **settings), PLAIN) as (plan, calls):
        with pytest.raises(BadInput, match=r"With learner\.count=2, an update differs"):
            Rank(plan.learner)
        assert isinstance(calls[0].exception(), BadInput)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"learner__count": 2, "run__backend": "local"}, "run.backend=ray"), ({"learner__count": 17}, "batch_size=16")],
)
def test_ranks_that_cannot_work_are_refused_by_the_plan(settings, words):
    with pytest.raises(BadInput, match=words):
        plan_for(**settings)


@pytest.mark.parametrize(("gpus", "first", "actor"), [(1, 0.25, 0.25), (2, 0.25, 0.25), (3, 1, 0.3333)])
def test_actors_share_the_gpus_that_the_ranks_leave(gpus, first, actor):
    config = plan_for(device="cuda", learner__count=2, actors__count=2).config
    plan = plan_run(config, inspect_task(config), Resources(cpus=8, gpus=gpus, memory=1e12))
    assert (plan.rank_share.gpus, plan.learner_share.gpus, plan.actor_share.gpus) == (1, first, actor)
