"""A learner and a table that come back from real files go on as if nothing had happened."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from stampede.errors import BadInput
from stampede.replay.snapshot import is_index
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from stampede.service.training.task import inspect_task
from tests.envs import SPACES, Relay
from tests.harness import LocalRun, assert_same_state, plan_for, state_of
from tests.logs import clean_log, saved

KINDS = {
    "dqn": ("dqn-cartpole", {"algorithm__target_every": 7}),
    "served": ("dqn-cartpole", {"replay__mirror": False}),
    "r2d2": ("r2d2-memory", {"model__memory_size": 8}),
    "ppo": ("ppo-pendulum", {"algorithm__max_lag": 0}),
    "sac": ("sac", {"env__id": "Pendulum-v1"}),
    "flash-sac": ("flash-sac", {"env__id": "Pendulum-v1"}),
    "iqn": ("dqn-cartpole", {"algorithm__quantiles": 4, "algorithm__munchausen": 0.9}),
    "team": ("mappo-spread", {"env": "Relay", "model__agents": "separate", "algorithm__max_lag": 0}),
    "cql": ("cql-pendulum", {"algorithm__gap_threshold": 1, "dataset__offline_updates": 20, "run__updates": 9999}),
}


def plan_of(kind, device, folder, **overrides):
    preset, settings = KINDS[kind]
    data = {"dataset__path": saved(folder, clean_log())} if kind == "cql" else {}
    return plan_for(preset, device=device, **settings | data | overrides)


def through_files(run, folder):
    checkpoints = Checkpoints(Storage(folder), keep=2)
    checkpoints.write_learner(run.save())
    checkpoints.write_replay(iter(run.server.whole_snapshot()))
    return checkpoints.read_learner(), list(checkpoints.read_replay())


def go_on(run, chunk):
    run.store.insert(dataclasses.replace(chunk, version=run.weights.version))
    run.learn()


@pytest.mark.parametrize("kind", KINDS)
def test_updates_after_a_resume_equal_uninterrupted_ones(kind, device, capturing, tmp_path):
    plan = plan_of(kind, device, tmp_path)
    whole = LocalRun(plan, capturing)
    whole.learn()
    whole.run(3)
    collector = whole.collectors[0]
    collector.start_over()  # as episodes do when a run resumes
    collector.load(whole.weights)
    chunk, before = collector.collect(), whole.learner.updates
    learner, pieces = through_files(whole, tmp_path)
    go_on(whole, chunk)

    resumed = LocalRun(plan, capturing, learner, pieces)
    go_on(resumed, chunk)
    assert resumed.learner.counters[:3] == whole.learner.counters[:3]
    assert resumed.learner.updates > before
    tolerance = {"rtol": 1e-4, "atol": 1e-6} if device.type == "cuda" else {}  # its sums have no fixed order
    assert_same_state(state_of(resumed.learner.algorithm), state_of(whole.learner.algorithm), **tolerance)


def test_a_learner_that_comes_back_finds_the_table_intact_and_makes_up_its_lost_updates(device, capturing, tmp_path):
    plan = plan_of("dqn", device, tmp_path)
    run = LocalRun(plan, capturing).run(2)
    learner, _ = through_files(run, tmp_path)
    reached = run.run(3).learner.counters

    run.checkpoints.saved = learner
    run.replace(run.group.learner)
    run.learn()
    assert run.learner.counters[:2] == reached[:2]
    mirror, record = run.learner.iterator.sampler, run.store.buffer.played
    rows = record.table.size()
    assert_same_state(*({key: t[:rows].cpu() for key, t in s.table.columns.items()} for s in (mirror, record)))


def test_actors_play_the_weights_of_the_checkpoint(device, capturing, tmp_path):
    plan = plan_for("dqn-cartpole", "Echo", device=device, algorithm__epsilon__steps=0, algorithm__epsilon__end=0)
    first = LocalRun(plan, capturing)
    with torch.no_grad():
        first.learner.policy.network.head.bias[1 + 2] = 1000
    resumed = LocalRun(plan, capturing, through_files(first, tmp_path)[0])
    resumed.collect()
    assert (resumed.collectors[0].collect().rows["action"] == 2).all()


@pytest.mark.parametrize("kind", ["dqn", "ppo", "cql"])
def test_a_checkpoint_goes_on_with_other_actors_on_a_cpu(kind, device, capturing, tmp_path):
    first = LocalRun(plan_of(kind, device, tmp_path), capturing)
    first.learn()
    learner, pieces = through_files(first.run(3), tmp_path)
    second = LocalRun(plan_of(kind, "cpu", tmp_path, actors__count=3), None, learner, pieces)
    expected = {name: tensor.cpu() for name, tensor in state_of(first.learner.algorithm).items()}
    assert_same_state(state_of(second.learner.algorithm), expected)
    if kind != "ppo":
        assert second.store.buffer.played.table.size() > 0.9 * first.store.buffer.played.table.size()
    assert second.run(2).learner.algorithm.optimizer.steps > first.learner.updates


@pytest.mark.parametrize(("batch_size", "table_is_kept"), [(16, True), (8, True), (16, False)])
def test_the_logged_replay_ratio_is_right_after_a_resume(batch_size, table_is_kept, tmp_path):
    run = LocalRun(plan_for()).run(5)
    run.collect()
    run.learner.env_steps = run.store.env_steps  # for which it is still owed updates
    learner, pieces = through_files(run, tmp_path)
    resumed = LocalRun(plan_for(learner__batch_size=batch_size), None, learner, pieces * table_is_kept).run(5)
    assert resumed.store.metrics()["samples_per_insert"] == pytest.approx(4, abs=0.1)


def test_a_table_whose_pieces_stop_short_is_not_used(tmp_path):
    plan = plan_of("dqn", "cpu", tmp_path)
    learner, pieces = through_files(LocalRun(plan).run(3), tmp_path)
    assert is_index(pieces[0])
    assert not LocalRun(plan, None, learner, pieces[:1]).store.buffer.played.has_slices()


def test_a_learner_that_comes_back_to_a_refilling_table_waits_for_its_warm_up(tmp_path):
    plan = plan_for(replay__warmup=200)
    run = LocalRun(plan).run(5)
    early, _ = through_files(run, tmp_path)
    run.run(20).replace(run.group.replay)
    run.collect()
    assert run.store.buffer.played.table.size() < 200

    run.checkpoints.saved = early
    run.replace(run.group.learner)
    run.learn()
    assert run.learner.updates == early.counters.updates
    assert run.run(5).learner.updates > early.counters.updates


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (2,))),
        (spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,), np.uint8)),
        (spaces.Discrete(5), spaces.Discrete(7)),
        (spaces.Discrete(5), spaces.Discrete(5, start=1)),
        (spaces.Dict(x=spaces.Discrete(5)), spaces.Dict(x=spaces.Discrete(5), action_mask=spaces.MultiBinary(3))),
    ],
)
def test_changed_observations_are_refused(before, now, monkeypatch):
    monkeypatch.setitem(SPACES, "vector", before)
    plan = plan_for(env="Sampled")
    monkeypatch.setitem(SPACES, "vector", now)
    with pytest.raises(BadInput, match=r"has changed\. The run was trained on (.*), but it is now (?!\1\.$)"):
        inspect_task(plan.config, earlier=plan.spec)


def test_a_changed_state_is_refused_if_the_critic_sees_it(monkeypatch):
    seeing, blind = (plan_for("mappo-spread", "Relay", algorithm__critic=critic) for critic in ("state", "own"))
    monkeypatch.setattr(Relay, "state_space", spaces.Box(0, 1, (3,)))
    inspect_task(blind.config, earlier=blind.spec)
    with pytest.raises(BadInput, match=r"state\[2\].*now.*state\[3\]"):
        inspect_task(seeing.config, earlier=seeing.spec)


def test_other_bounds_do_not_change_what_the_weights_mean(monkeypatch):
    monkeypatch.setitem(SPACES, "vector", spaces.Box(0, 9, (1,), np.uint8))
    plan = plan_for(env="Sampled")
    before = inspect_task(plan.config).policy
    monkeypatch.setitem(SPACES, "vector", spaces.Box(0, 255, (1,), np.uint8))
    resumed = inspect_task(plan.config, earlier=plan.spec).policy
    obs = {"observation": torch.full((1, 1), 9, dtype=torch.uint8), "step": torch.zeros(1)}
    assert torch.equal(resumed.network(obs, None)[0], before.network(obs, None)[0])


def test_a_changed_network_is_refused():
    with pytest.raises(BadInput, match="does not fit the network's code"):
        LocalRun(plan_for(model__hidden=[5]), saved=LocalRun(plan_for(model__hidden=[4])).learner.save())


class TwoLayers(nn.Module):
    """Both have the same shape, so nothing but their names tells their moments apart."""

    order = ("first", "second")

    def __init__(self, space):
        super().__init__()
        for name in self.order:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, observation):
        return self.second(self.first(observation).tanh())


def test_adam_s_moments_follow_their_parameters_when_those_are_reordered(monkeypatch):
    def moments(run):
        names = {parameter: name for name, parameter in run.learner.policy.named_parameters()}
        return {(moment, names[each]): part for moment, each, part in run.learner.algorithm.optimizer.moments()}

    plan = plan_for(model__encoder=f"{__name__}:TwoLayers")
    before = LocalRun(plan).run(2)
    monkeypatch.setattr(TwoLayers, "order", ("second", "first"))
    after = LocalRun(plan, saved=before.save())
    assert list(moments(after)) != list(moments(before))
    assert_same_state(moments(after), moments(before))
