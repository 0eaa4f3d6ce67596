"""Snapshots of a table that is being written to, and moving a table into other lanes."""

import copy
import random
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from stampede.replay import snapshot
from stampede.replay.reshard import reshard
from stampede.replay.sampler import Slices, SliceSampler
from stampede.replay.snapshot import Snapshot, restore
from stampede.replay.table import Table
from tests.replay.test_sampler import LAYOUT, any_slices, as_chunk, episode_rows


def sampler_of(lanes, depth, slices=Slices(2, right=1), frames=1):  # noqa: B008
    return SliceSampler(Table(LAYOUT, lanes, depth, frames, torch.device("cpu")), slices, alpha=1.0)


def play(sampler, rows, seed, longest=9):
    """Stamped episodes in every lane, with random priorities."""
    rng, lanes = random.Random(seed), []
    for lane in range(sampler.table.lanes):
        episodes = (episode_rows(lane, 1000 * seed + n, rng.randint(1, longest), "truncated") for n in range(rows))
        lanes.append([row for episode in episodes for row in episode][:rows])
    for start in range(0, rows, 3):
        sampler.insert(*as_chunk([lane[start : start + 3] for lane in lanes]))
    ids = sampler.table.resident(torch.arange(sampler.table.capacity))
    sampler.update(ids, torch.tensor([rng.uniform(0.5, 2) for _ in ids]))


def slices_of(sampler):
    """Every slice that can be drawn, by the stamp of its anchor."""
    slots = sampler.tree.leaves.nonzero().flatten()
    if not len(slots):
        return {}
    with mock.patch.object(sampler.tree, "draw", lambda _: slots):
        batch = sampler.draw(len(slots))
    stamps = sampler.table.read("action", batch.pop("id")).tolist()
    return {tuple(stamp): {key: value[n].tolist() for key, value in batch.items()} for n, stamp in enumerate(stamps)}


@given(st.integers(1, 90), st.lists(st.integers(0, 12), min_size=40, max_size=40))
def test_a_snapshot_is_the_table_as_it_was_whatever_is_inserted_meanwhile(rows, inserted):
    sampler, other = sampler_of(3, 20), sampler_of(3, 20)
    play(sampler, rows, seed=0)
    play(other, 30, seed=1)  # what a restored table held must go
    expected, head = slices_of(sampler), sampler.table.head.clone()
    with mock.patch.object(snapshot, "PIECE_BYTES", 7 * sampler.table.row_bytes):
        pieces = Snapshot(sampler)
    for piece, more in zip(pieces, inserted, strict=False):
        restore(other, copy.deepcopy(piece))
        play(sampler, more, seed=2)
    assert slices_of(other) == expected
    assert other.table.head.equal(head)


def test_a_snapshot_copies_only_what_is_about_to_be_lost():
    sampler = sampler_of(2, 100)
    play(sampler, 150, seed=0)
    with (
        mock.patch.object(snapshot, "PIECE_BYTES", 20 * sampler.table.row_bytes),
        mock.patch.object(Snapshot, "_copy", autospec=True, side_effect=Snapshot._copy) as copied,
    ):
        pieces = Snapshot(sampler)
        play(sampler, 3, seed=1)
        assert copied.call_count == 1
        assert len(list(pieces)) == 1 + 10


@given(any_slices(), st.integers(1, 3), st.integers(1, 5), st.integers(1, 5), st.integers(20, 200), st.integers(1, 120))
def test_relaned_slices_never_join_two_episodes_even_after_more_inserts(slices, frames, before, after, depth, rows):
    old, new = sampler_of(before, 60, slices, frames), sampler_of(after, depth, slices, frames)
    play(old, rows, seed=0, longest=30)
    known = slices_of(old)
    reshard(old, new)
    for stamp, drawn in slices_of(new).items():
        assert drawn["priority"] == known[stamp]["priority"]
    for seed in (1, 2):
        play(new, 4, seed)
        for stamp, drawn in slices_of(new).items():
            observed = torch.tensor(drawn["observation"]).flatten(0, -2)
            assert (observed[:, :2] == torch.tensor(stamp[:2])).all()
            if stamp in known:
                assert drawn["observation"][0] == known[stamp]["observation"][0]


def test_relaning_keeps_nearly_all_slices_and_in_a_smaller_table_the_newest():
    old = sampler_of(4, 300)
    play(old, 450, seed=0, longest=200)
    known = slices_of(old)
    for lanes in (1, 3, 8):
        reshard(old, new := sampler_of(lanes, 1200 // lanes))
        assert len(slices_of(new)) > 0.95 * len(known)
    reshard(old, new := sampler_of(2, 100))
    for lane in range(4):
        newest = sorted(stamp for stamp in known if stamp[0] == lane)[-50:]
        assert 40 < len({stamp for stamp in slices_of(new) if stamp[0] == lane}) <= 50
        assert {stamp for stamp in slices_of(new) if stamp[0] == lane} <= set(newest)
