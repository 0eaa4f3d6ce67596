"""A replay buffer in shards behaves as one buffer does."""

import collections
from unittest import mock

import numpy as np
import pytest
import torch

from stampede.actors.rpc import NotReady
from stampede.actors.worker import WorkInterval
from stampede.errors import BadInput
from stampede.learner.shards import ShardClient
from stampede.replay import snapshot
from stampede.replay.buffer import ReplayBuffer
from stampede.replay.chunks import Chunk
from stampede.replay.messages import NewSteps
from stampede.replay.priorities import importance_weights
from stampede.service.files.checkpoints import Checkpoints
from stampede.service.files.storage import Storage
from stampede.service.training.placement import Resources
from stampede.service.training.plan import plan_run
from stampede.service.training.task import inspect_task
from tests.harness import LocalRun, collector_for, plan_for


def sharded(shards, read_replay=None, **settings):
    """Two actors with four lanes each, so that with three shards an actor writes to two of them."""
    settings = {"actors__count": 2, "replay__capacity": 400, "replay__mirror": False} | settings
    return LocalRun(plan_for(replay__shards=shards, **settings), read_replay=read_replay)


def buffers_of(run):
    return [shard.process.role.buffer for shard in run.group.shards] or [run.store.buffer]


def slices_of(buffers):
    """The priority of each slice, by its anchor's observation, which in CartPole is unique."""
    found = {}
    for sampler in (buffer.played for buffer in buffers):
        for slot in sampler.tree.leaves.nonzero().flatten().tolist():
            found[sampler.table.columns["observation"][slot].numpy().tobytes()] = float(sampler.tree.leaves[slot])
    return found


def draw(client, updates):
    interval = WorkInterval(None, 1)
    client.begin(NewSteps(0, updates), interval)
    parts = client.finish(interval).parts
    order = np.concatenate([part["place"] for part in parts]).argsort()
    return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}


def anchors_of(slices):
    return [observations[0].tobytes() for observations in slices["observation"]]


def error_of(slices):
    """Depends only on the slice, and is far larger in some lanes than in others."""
    return np.exp(100 * slices["observation"][:, 0, 0]).clip(0.5, 50)


def test_shards_draw_and_weigh_slices_as_one_buffer_does():
    run = sharded(3, replay__capacity=240, replay__alpha=1)
    one = ReplayBuffer(run.plan.learner.experience.buffer, torch.device("cpu"))
    client, actors = ShardClient(16, seed=0, updates=0), [actor.process.role for actor in run.group.actors]
    client.shards = run.group.shards_of_learner()
    for actor in (0, 1, 0, 0):  # so that the shards hold unequal numbers of rows, and some have wrapped
        one.insert([chunk := actors[actor].collector.collect()])
        actors[actor]._send_to_shards(chunk)
        assert slices_of(buffers_of(run)) == slices_of([one])  # new slices enter at the highest priority of any shard
        slices, of_one = draw(client, 300), one.serve(4800, seed=0)
        client.update_priorities({"id": slices["id"], "error": error_of(slices)})
        one.update_priorities({"id": of_one["id"], "error": error_of(of_one)})
        draw(client, 1)

    priorities, slices = slices_of([one]), draw(client, 6000)
    masses = [buffer.played.mass() for buffer in buffers_of(run)]
    assert max(masses) > 1.5 * min(masses)
    counts, total = collections.Counter(anchors_of(slices)), sum(priorities.values())
    expected = np.array(list(priorities.values())) / total * counts.total()
    chi_square = (np.square([counts[anchor] for anchor in priorities] - expected) / expected).sum()
    assert set(counts) <= set(priorities) and chi_square < len(expected) + 4 * np.sqrt(2 * len(expected))
    first_in_batch = np.bincount(slices["id"][::16] % 3) / 6000
    assert first_in_batch == pytest.approx(np.array(masses) / total, abs=0.025)

    weights = np.array([len(priorities) * priorities[anchor] / total for anchor in anchors_of(slices)[:16]]) ** -0.5
    computed = importance_weights(torch.tensor(slices["priority"][:16]), torch.tensor(0.5))
    np.testing.assert_allclose(computed, weights / weights.max(), rtol=1e-5)


def test_a_sharded_run_keeps_its_replay_ratio_and_returns_priorities_to_each_shard(device, capturing):
    run = LocalRun(plan_for(device=device, replay__shards=3, actors__count=2), capturing).run(3)
    assert run.learner.updates == (run.store.env_steps - 50) * 4 // 16 > 50
    assert all(len(buffer.played.tree.leaves.unique()) > 20 for buffer in buffers_of(run))


def saved(run, folder):
    checkpoints = Checkpoints(Storage(folder), keep=2)
    checkpoints.write_replay(*(buffer.snapshot() for buffer in buffers_of(run)))
    return checkpoints


@pytest.mark.parametrize(("before", "after"), [(3, 3), (3, 2), (1, 3), (3, 1)])
def test_a_buffer_comes_back_whole_in_any_number_of_shards(before, after, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "PIECE_BYTES", 1000)
    run = sharded(before).run(4)
    resumed = sharded(after, saved(run, tmp_path).read_replay)
    assert slices_of(buffers_of(resumed)) == slices_of(buffers_of(run)) != {}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_checkpoint_that_is_damaged_midway_leaves_no_slice_without_its_rows(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "PIECE_BYTES", 1000)
    checkpoints = saved(run := sharded(shards).run(2), tmp_path)
    min(tmp_path.rglob("rows-000002.safetensors")).write_bytes(b"")
    damaged, *others = buffers_of(sharded(shards, checkpoints.read_replay))
    assert not damaged.played.has_slices() and slices_of(others) == slices_of(buffers_of(run)[1:])


def test_an_empty_successor_is_not_drawn_from_by_the_mass_of_the_shard_before_it():
    run, client = sharded(2).run(2), ShardClient(16, seed=0, updates=0)
    client.shards = run.group.shards_of_learner()
    client.begin(NewSteps(0, 4), mock.Mock(wait=mock.Mock(side_effect=NotReady)))
    run.replace(run.group.shards[0])
    client.shards = run.group.shards_of_learner()
    assert all(part["priority"].all() for part in client.finish(WorkInterval(None, 1)).parts)


def test_shards_come_back_with_other_actors(tmp_path):
    run = sharded(3, replay__capacity=2000).run(6)
    resumed = sharded(2, saved(run, tmp_path).read_replay, replay__capacity=2000, actors__count=1)
    known, found = slices_of(buffers_of(run)), slices_of(buffers_of(resumed))
    assert found.items() <= known.items() and len(found) > 0.9 * len(known)


def test_a_lost_shard_costs_only_its_own_rows_since_its_checkpoint(tmp_path):
    run = sharded(3, replay__capacity=8000).run(2)
    run.checkpoints.read_replay, kept = saved(run, tmp_path).read_replay, slices_of(buffers_of(run)[:1])
    run.run(2).collect()
    others, updates = slices_of(buffers_of(run)[1:]), run.learner.updates

    run.group.shards[0].process.kill()
    run.learn()
    assert run.learner.updates > updates
    run.replace(run.group.shards[0])
    assert slices_of(buffers_of(run)[:1]) == kept
    assert slices_of(buffers_of(run)[1:]).keys() >= others.keys()
    table = buffers_of(run)[0].played.table
    first_new = table.head.clone()
    run.run(2)
    assert table.holds(first_new).all() and not table.read("step", first_new).any()  # its actor has started over


def test_a_shard_drops_the_rows_of_an_actor_that_has_a_successor():
    run = sharded(2)
    shard, chunk = run.group.shards[0].process.role, collector_for(run.plan).collect()
    for incarnation in (1, 0):
        shard.insert(0, incarnation, Chunk(0, 0, 0, chunk.rows, chunk.lanes))
    assert shard.contents().rows == len(chunk.lanes)


def shards_on(nodes, device="cpu", **settings):
    config = plan_for(device=device, **settings).config
    plan = plan_run(config, inspect_task(config), Resources(64, 1, max(nodes), tuple(nodes)))
    return len(plan.learner.experience.shards)


def test_a_buffer_is_sharded_when_one_node_or_one_process_is_too_small(monkeypatch):
    size = plan_for().learner.experience.bytes
    assert [shards_on([memory] * 4) for memory in (3 * size, 1.1 * size, 0.8 * size)] == [0, 2, 4]
    with pytest.raises(BadInput, match=r"in 2 shards\. Set replay\.shards=4"):
        shards_on([0.8 * size] * 4, replay__shards=2)
    monkeypatch.setattr("stampede.service.training.shards._BATCH_BYTES_PER_SHARD", 1)
    assert [shards_on([1e12], "cuda", replay__mirror=mirror) for mirror in (None, False)] == [0, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay__shards": 5}, "cannot have 5 shards"),
        ({"replay__shards": 2, "replay__mirror": True}, r"replay\.mirror=true"),
        ({"replay__shards": 2, "env__vector_factory": "tests.batches:Tensors"}, r"env\.vector_factory"),
    ],
)
def test_what_cannot_be_sharded_is_refused(settings, message):
    with pytest.raises(BadInput, match=message):
        plan_for(**settings)
