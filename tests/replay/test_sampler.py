import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stampede.replay.chunks import PADDING
from stampede.replay.sampler import Slices, SliceSampler
from stampede.replay.table import Table
from stampede.tensors import to_device

FLAG = ((), np.dtype(bool))
LAYOUT = {
    "observation": ((3,), np.dtype(np.int64)),  # stamped: lane, episode, step
    "action": ((3,), np.dtype(np.int64)),  # the same
    "step": ((), np.dtype(np.int32)),
    "terminated": FLAG,
    "truncated": FLAG,
}


def episode_rows(lane, episode, steps, ending):
    """`steps` steps and one more observation. An `abandoned` episode's actor died before it ended."""
    return [
        {
            "observation": (lane, episode, t),
            "action": (lane, episode, t),
            "step": t,
            "terminated": t == steps - 1 and ending in ("terminated", "both"),
            "truncated": t == steps - 1 and ending in ("truncated", "both"),
        }
        for t in range(steps + 1)
    ]


def as_chunk(lanes, device="cpu", rng=None):
    """The lanes and the flat rows of a list of rows for each lane. With `rng`, lanes take random turns amid padding."""
    turns, left = [lane for lane, rows in enumerate(lanes) for _ in rows], [iter(rows) for rows in lanes]
    if rng:
        rng.shuffle(turns)
    rows = [next(left[lane]) for lane in turns]
    for place in rng.choices(range(len(rows) + 1), k=rng.randint(1, 3)) if rng else ():
        turns.insert(place, rng.randrange(len(lanes)))
        rows.insert(place, episode_rows(-1, -1, 0, "")[0] | {"step": PADDING})
    columns = {key: np.array([row[key] for row in rows], kind) for key, (_, kind) in LAYOUT.items()}
    return np.array(turns), columns if rng and rng.random() < 0.5 else to_device(columns, device)


def sampler_with(episodes, slices, depth=64, alpha=1.0, device="cpu"):
    sampler = SliceSampler(Table(LAYOUT, 1, depth, 1, torch.device(device)), slices, alpha)
    add(sampler, episodes)
    return sampler


def add(sampler, episodes, ending="terminated"):
    for episode, steps in enumerate(episodes):
        sampler.insert(*as_chunk([episode_rows(0, episode, steps, ending)], sampler.table.device))


def brute_force(written, depth, slices, frames):
    """Each slice that one lane should offer, as {anchor's row number: (its episode's rows, its real steps)}."""
    found = {}
    for first in (number for number, row in enumerate(written) if row["step"] == 0):
        rows = [row for row in written if row["observation"][1] == written[first]["observation"][1]]
        steps = len(rows) - 1
        over = first + len(rows) < len(written) or any(row["terminated"] or row["truncated"] for row in rows[:-1])
        starts = list(range(-slices.left, steps - slices.length + (slices.right if over else 0) + 1))
        if not starts and over and steps and not slices.strict:
            starts = [-slices.left]
        for start in starts:
            real = range(max(start, 0), min(start + slices.length, steps))
            if first + max(0, real[0] - frames + 1) >= len(written) - depth:
                found[first + start + slices.left] = rows, start, real
    return found


@st.composite
def any_slices(draw):
    length = draw(st.integers(1, 6))
    left = draw(st.integers(0, length - 1))
    return Slices(length, left, draw(st.integers(0, length - 1 - left)), draw(st.booleans()), draw(st.booleans()))


@given(any_slices(), st.integers(1, 4), st.integers(1, 7), st.integers(0, 12), st.integers(0, 10**6))
def test_sampler_agrees_with_brute_force_while_the_ring_wraps(slices, frames, longest_chunk, spare, seed):
    """Each insert gives the lanes unequal numbers of rows: none, a few, or more than a lane holds."""
    rng, lanes, depth = random.Random(seed), 4, sum(slices.reach(frames)) + 1 + spare
    sampler = SliceSampler(Table(LAYOUT, lanes, depth, frames, torch.device("cpu")), slices, alpha=1.0)
    endings = ["terminated", "truncated", "both", "abandoned"]
    streams = [[] for _ in range(lanes)]
    for lane, stream in enumerate(streams):
        for episode in range(150):
            ending = rng.choice(endings)
            stream += episode_rows(lane, episode, rng.choice([ending != "abandoned", 1, 2, 3, 5, 9, 20]), ending)

    written = [0] * lanes
    for _ in range(40):
        added = [
            rows[done:][: rng.choice([0, rng.randint(1, longest_chunk)])]
            for rows, done in zip(streams, written, strict=True)
        ]
        sampler.insert(*as_chunk(added, rng=rng))
        written = [done + len(rows) for done, rows in zip(written, added, strict=True)]

        expected = {
            number * lanes + lane: found
            for lane, stream in enumerate(streams)
            for number, found in brute_force(stream[: written[lane]], depth, slices, frames).items()
        }
        offered = sampler.table.resident(sampler.tree.leaves.nonzero().flatten())
        assert sorted(offered.tolist()) == sorted(expected)
        if expected:
            check_batch(sampler.draw(6), expected, slices, frames)


def check_batch(batch, expected, slices, frames):
    batch = {key: value.tolist() for key, value in batch.items()}
    for index, anchor in enumerate(batch["id"]):
        rows, start, real = expected[anchor]
        lane, episode, _ = rows[0]["observation"]
        times = range(start, start + slices.length)
        shown = [min(max(t, real[0]), real[-1] + 1) for t in range(start, start + slices.length + 1)]
        stacks = [[[lane, episode, max(0, t - age)] for age in reversed(range(frames))] for t in shown]
        stacks = [stack if frames > 1 else stack[0] for stack in stacks]
        last = rows[real[-1]]

        assert batch["observation"][index] == ([stacks[0], stacks[-1]] if slices.ends_only else stacks)
        assert batch["action"][index] == [[lane, episode, t] for t in shown[:-1]]
        assert batch["mask"][index] == [t in real for t in times]
        assert batch["is_init"][index] == [t == real[0] for t in times]
        assert batch["terminated"][index] == [t == real[-1] and last["terminated"] for t in times]
        cut = last["truncated"] or not last["terminated"]
        assert batch["truncated"][index] == [t == real[-1] and cut for t in times]


def drawn_stamps(sampler, count=2000):
    batch = sampler.draw(count)
    return {tuple(stamp[1:]) for stamp in batch["action"][batch["mask"]].tolist()}


def test_length_one_offers_every_step_and_no_final_observation(device):
    assert drawn_stamps(sampler_with([1, 2], Slices(1), device=device)) == {(0, 0), (1, 0), (1, 1)}


def test_short_episodes_are_dropped_if_strict_and_padded_if_not():
    assert {episode for episode, _ in drawn_stamps(sampler_with([2, 4], Slices(4)))} == {1}
    assert {episode for episode, _ in drawn_stamps(sampler_with([2, 4], Slices(4, strict=False)))} == {0, 1}


def test_a_right_span_anchors_the_last_step_and_no_slice_is_empty():
    batch = sampler_with([5], Slices(3, right=2)).draw(500)
    assert set(batch["step"][:, 0].tolist()) == {0, 1, 2, 3, 4}
    assert batch["mask"].sum(1).min() == 1


def test_spans_that_leave_no_real_step_are_refused():
    with pytest.raises(ValueError, match="at least one real step"):
        Slices(3, left=1, right=2)


def test_slices_are_drawn_in_proportion_to_absolute_error_to_the_alpha(device):
    sampler = sampler_with([4], Slices(1), alpha=0.5, device=device)
    sampler.update(torch.arange(4, device=device), torch.tensor([1.0, -4.0, 9.0, 16.0], device=device))
    shares = sampler.draw(40_000)["id"].bincount() / 40_000
    assert shares.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)


def test_the_last_error_of_a_slice_that_was_drawn_many_times_counts(device):
    sampler = sampler_with([4], Slices(1), device=device)
    sampler.update(torch.arange(2000, device=device) % 4, torch.arange(2000.0, device=device))
    assert sampler.tree.leaves[:4].tolist() == pytest.approx([1996, 1997, 1998, 1999])


def test_new_slices_enter_at_the_highest_priority_with_alpha_applied_once():
    sampler = sampler_with([2], Slices(1), alpha=0.5)
    sampler.update(torch.tensor([0, 1]), torch.tensor([81.0, 4.0]))
    add(sampler, [1])
    assert sampler.tree.leaves[:5].tolist() == pytest.approx([9, 2, 0, 9, 0], abs=1e-5)


def test_a_late_priority_does_not_land_on_the_row_that_replaced_its_slice(device):
    sampler = sampler_with([3, 3, 3], Slices(1), depth=8, device=device)  # row 8 has replaced row 0
    sampler.update(torch.tensor([9, 0, 1, 5], device=device), torch.tensor([3.0, 100, 100, 2], device=device))
    assert sampler.tree.leaves[:9].tolist() == pytest.approx([1, 3, 1, 0, 1, 2, 1, 0, 0], abs=1e-5)
    assert float(sampler.highest) == pytest.approx(3)


def test_a_priority_does_not_revive_a_slice_that_lost_its_history():
    sampler = sampler_with([4, 3], Slices(2, left=1), depth=8)  # row 1 is still there, row 0 is not
    sampler.update(torch.tensor([1]), torch.tensor([5.0]))
    assert sampler.tree.leaves[1] == 0


def test_errors_that_are_not_finite_change_no_priority():
    sampler = sampler_with([2], Slices(1))
    sampler.update(torch.tensor([0, 1]), torch.tensor([torch.nan, torch.inf]))
    assert sampler.tree.leaves[:3].tolist() == [1, 1, 0]
    assert sampler.highest == 1


def test_a_lane_that_gets_more_rows_than_it_holds_keeps_the_newest_and_no_padding(device):
    sampler = SliceSampler(Table(LAYOUT, 2, 8, 1, device), Slices(1), alpha=1.0)
    lanes = [episode_rows(0, 0, 3000, "terminated"), episode_rows(1, 1, 2, "terminated")]
    sampler.insert(*as_chunk(lanes, device, random.Random(0)))
    assert drawn_stamps(sampler) == {(0, step) for step in range(2993, 3000)} | {(1, 0), (1, 1)}
