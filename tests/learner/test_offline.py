"""A dataset in the replay actor: alone, and then beside played steps."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from stampede.errors import BadInput
from tests.harness import (
    LocalRun,
    assert_captured_offline_updates_equal_eager_ones,
    assert_same_state,
    plan_for,
    state_of,
)
from tests.logs import clean_log, saved


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path, clean_log([30, 20], ["timeouts", "terminals"]))


def blended(path, device, **overrides):
    settings = {"dataset__path": path, "dataset__offline_updates": 40, "dataset__share": 0.25, "replay__alpha": 0.6}
    return plan_for("cql-pendulum", device=device, **settings | overrides)


@pytest.mark.parametrize("mirror", [True, False])
def test_actors_wait_for_the_offline_updates_and_then_each_batch_has_its_share(path, mirror, device, capturing):
    run = LocalRun(blended(path, device, replay__mirror=mirror), capturing)
    assert not run.store.admits(0, 0, spent=False)
    run.learn()
    assert (run.learner.updates, run.metrics["dataset_share"]) == (40, 1)
    assert run.store.admits(0, 0, spent=False)

    run.run(3)
    assert run.learner.updates == 40 + (3 * 64 - 50) * 4 // 16
    assert run.metrics["dataset_share"] == 0.25
    run.collect()
    run.learner.iterator.load(run.store.take())
    batch = run.learner.iterator.draw()
    logged = batch["observation"][:, 0, 1] == 7  # the dataset's constant column, which Pendulum cannot show
    assert logged.tolist() == [True] * 4 + [False] * 12
    assert (batch["weight"][logged] == 1).all()
    assert (run.learner.skipped, batch["weight"].min() < 1) == (0, True)


def test_a_learner_that_plays_for_itself_goes_online_after_its_offline_updates(path, device, capturing):
    plan = blended(path, device, env__vector_factory="stampede.envs.batched.classic:Pendulum")
    worker = LocalRun(plan, capturing).group.learner.process.role
    learner = worker.learner
    for _ in range(2):
        worker.play_and_learn()
    assert (learner.env_steps, learner.updates, learner.take_metrics()["dataset_share"]) == (0, 40, 1)
    for _ in range(4):
        worker.play_and_learn()
    assert (learner.env_steps, learner.updates) == (4 * 64, 40 + (3 * 64 - 50) * 4 // 16)
    assert learner.take_metrics()["dataset_share"] == 0.25


def test_played_steps_never_push_the_dataset_out(path):
    run = LocalRun(blended(path, "cpu", replay__capacity=100))
    run.learn()
    before = run.learner.iterator.buffer.dataset.table.columns["observation"].clone()
    run.run(4)
    assert torch.equal(run.learner.iterator.buffer.dataset.table.columns["observation"], before)
    assert run.learner.iterator.buffer.dataset.tree.leaves.sum() == 50  # all of it, and still uniformly


def test_captured_offline_updates_equal_eager_ones(path, device, capturing):
    plan = plan_for(
        "cql-pendulum", device=device, dataset__path=path, algorithm__gap_threshold=1, algorithm__cloning_updates=9
    )
    assert_captured_offline_updates_equal_eager_ones(plan, capturing)


def test_schedules_follow_the_time_in_an_offline_run_that_only_time_ends(path):
    budget = plan_for("cql-pendulum", dataset__path=path, run__updates=None, run__seconds=10).learner.budget
    assert budget.progress(steps=0, updates=99, seconds=5) == 0.5


@pytest.mark.gpu
def test_compiled_offline_and_online_updates_pass_the_audit_and_train(path):
    torch.compiler.reset()
    run = LocalRun(blended(path, "cuda"))
    run.learn()
    assert run.run(2).learner.algorithm.optimizer.steps > 40


def test_the_penalty_keeps_the_policy_on_the_datas_action(tmp_path):
    """Action 0 was never logged. It looks better than action 1's true value of -1 until it is penalised."""
    log = clean_log([1] * 40, ["terminals"] * 40, discrete=True)
    log |= {
        "actions": 0 * log["actions"] + 1,
        "rewards": 0 * log["rewards"] - 1,
        "observations": 0 * log["observations"],
    }
    played = []
    for penalty in (0, 1):
        settings = {"run__updates": 200, "optimizer__lr": 0.01, "algorithm__dueling": False}
        run = LocalRun(
            plan_for("cql-cartpole", dataset__path=saved(tmp_path, log), algorithm__penalty=penalty, **settings)
        )
        run.learn()
        played += run.learner.policy.mode({"observation": torch.zeros(1, 4), "step": torch.ones(1)}, None)[0].tolist()
    assert played == [0, 1]


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("ppo-pendulum", {}, "only from its own play"),
        ("cql-pendulum", {"dataset__action_low": -1}, "environment gives the spaces"),
        ("r2d2-memory", {}, "no recurrent state"),
        ("cql-pendulum", {"run__updates": None}, r"Set run\.updates or run\.seconds"),
        ("cql-pendulum", {"env__id": None, "dataset__offline_updates": 5}, r"needs env\.id"),
        ("cql-pendulum", {"env__id": None, "run__target_return": 5}, "need an environment"),
        ("cql-pendulum", {"dataset__offline_updates": 1e6}, "before it goes online"),
        ("cql-cartpole", {"algorithm__gap_threshold": 5}, "is for Box actions"),
    ],
)
def test_settings_that_cannot_work_with_a_dataset_are_refused(path, preset, overrides, message):
    with pytest.raises(BadInput, match=message):
        plan_for(preset, dataset__path=path, **overrides)


def test_on_disk_a_run_learns_the_same_and_leaves_no_files(path, tmp_path):
    states = []
    for directory in (None, tmp_path / "tables"):
        torch.manual_seed(0)
        run = LocalRun(blended(path, "cpu", replay__directory=directory and str(directory), replay__mirror=False))
        run.learn()
        states.append(state_of(run.run(3).learner.state))
        mapped = [each.path for each in psutil.Process().memory_maps() if each.path.startswith(str(tmp_path))]
        assert bool(mapped) == bool(directory)
    assert_same_state(*states)
    assert list(directory.iterdir()) == []


def test_a_dataset_that_memory_cannot_hold_is_refused_unless_it_is_to_live_on_disk(path, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(BadInput, match=r"Set replay\.directory to keep it on disk"):
        plan_for("cql-pendulum", dataset__path=path)
    assert not plan_for("cql-pendulum", dataset__path=path, replay__directory=str(tmp_path)).dataset.pieces
