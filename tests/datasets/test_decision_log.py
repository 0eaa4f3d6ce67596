import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import stampede
from stampede.datasets.config import DatasetConfig
from stampede.datasets.dataset import Dataset, open_dataset
from stampede.datasets.decisions.files import LogFile
from stampede.envs.spec import Spec, Team
from stampede.errors import BadInput
from tests.datasets.reading import read
from tests.decision_logs import decision, end, frame, reward, write_log
from tests.harness import train_briefly

SPEC = Spec(spaces.Box(0, 1000, (1,)), spaces.Discrete(3, start=-1))


def at(number):
    return frame(SPEC, np.float32([number]))


def episode(name, first, length=3, terminated=False):
    """It observes `first` and the numbers after it, and each step pays what it has observed."""
    for step in range(length):
        yield decision(name, step, at(first + step), step % 3 - 1)
        yield reward(name, step, first + step, f"r{step}")
    yield end(name, length, at(first + length), terminated)


def columns(folder, *keys, **settings):
    _, rows, dataset = read(folder, **settings)
    return *(rows[key].ravel().tolist() for key in keys), dataset.description[1:]


def test_a_log_has_the_served_spaces_masks_and_frames(tmp_path):
    observations = spaces.Dict(
        stamp=spaces.Box(0, 2e9, (), np.float64), tile=spaces.Discrete(3, start=1), action_mask=spaces.MultiBinary(2)
    )
    spec = Spec(observations, spaces.Discrete(2, start=5), frames=3)
    seen = [
        frame(spec, {"stamp": 1.7e9 + step, "tile": step + 1, "action_mask": mask})
        for step, mask in enumerate([[0, 1], [1, 0], [0, 0]])
    ]
    events = [decision("a", 0, seen[0], 6), decision("a", 1, seen[1], 5), reward("a", 1, 2.5), end("a", 2, seen[2], 1)]
    found, rows, dataset = read(write_log(tmp_path, spec, events))
    assert (found, dataset.mean_return, dataset.pieces[0]["action_mask"][2].any()) == (spec, 2.5, True)
    assert {key: column.tolist() for key, column in rows.items()} == {
        "observation.stamp": [1.7e9, 1.7e9 + 1],
        "observation.tile": [1, 2],
        "action_mask": [[False, True], [True, False]],
        "step": [0, 1],
        "action": [1, 0],
        "reward": [0, 2.5],
        "terminated": [False, True],
        "truncated": [False, False],
        "final": [False, False],
    }


def test_amounts_are_encoded_by_the_served_bounds(tmp_path):
    spec = Spec(SPEC.observations, spaces.Box(0, 400, (2,)))
    write_log(tmp_path, spec, [decision("a", 0, at(0), [100, 400]), end("a", 1, at(1))])
    assert columns(tmp_path, "action") == ([-0.5, 1], [])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False))
def test_replicas_repeated_rewards_and_clocks_that_disagree_change_nothing(tmp_path_factory, random):
    events = [event for name, first in (("b", 10), ("a", 20), ("c", 30)) for event in episode(name, first)]
    events += [event for event in events if event.kind == "reward"]
    skewed = [each._replace(time=each.time + random.uniform(-50, 50) * (each.step > 0)) for each in events]
    random.shuffle(skewed)
    folder = tmp_path_factory.mktemp("log")
    for replica in range(3):
        write_log(folder, SPEC, skewed[replica::3])
    numbers = [10, 11, 12, 20, 21, 22, 30, 31, 32]
    assert columns(folder, "observation", "reward") == (numbers, numbers, ["Left out: 9 repeated rewards."])


def test_late_rewards_add_up_and_those_for_no_decision_are_counted(tmp_path):
    write_log(tmp_path, SPEC, episode("a", 10))
    write_log(tmp_path, SPEC, [reward("a", 0, 1), reward("a", 0, 1), reward("a", 3, 9), reward("z", 0, 9)])
    assert columns(tmp_path, "reward") == ([12, 11, 12], ["Left out: 2 rewards for no logged decision."])


def test_an_id_that_is_used_again_is_another_episode(tmp_path):
    write_log(tmp_path, SPEC, [*episode("a", 10), *episode("a", 20, length=2), reward("a", 2, 100)])
    assert columns(tmp_path, "step", "reward") == ([0, 1, 2, 0, 1], [10, 11, 112, 20, 21], [])


def test_a_step_keeps_its_label_when_the_log_grows_and_a_reused_id_has_another(tmp_path):
    events = [*episode("a", 10), *episode("a", 10)]
    write_log(tmp_path / "early", SPEC, events[:7])
    write_log(tmp_path / "late", SPEC, events)
    early, late = (read(tmp_path / name)[2].take_labels()[0].tolist() for name in ("early", "late"))
    assert early == late[:3] and len(set(late)) == 6


def test_a_decision_that_was_asked_for_again_replaces_the_one_whose_answer_was_lost(tmp_path):
    events = list(episode("a", 10))
    write_log(tmp_path, SPEC, [*events, decision("a", 2, at(12), -1)._replace(time=events[-3].time + 0.5)])
    assert columns(tmp_path, "action") == ([0, 1, 0], [])


def test_the_last_decision_of_an_unfinished_episode_is_not_learnt_from_and_its_return_does_not_count(tmp_path):
    write_log(tmp_path, SPEC, [*list(episode("a", 10))[:5], *episode("b", 20), decision("c", 0, at(30))])
    _, rows, dataset = read(tmp_path)
    assert dataset.pieces[0]["observation"].ravel().tolist()[:-1] == [10, 11, 12, 20, 21, 22, 23]
    assert (rows["reward"].tolist(), rows["terminated"].any(), dataset.mean_return) == ([10, 11, 20, 21, 22], 0, 63)


def test_an_episode_is_cut_where_a_replica_s_file_is_missing(tmp_path):
    events, lost = [*episode("a", 10, length=5), *episode("b", 20)], {("decision", "a", 3), ("decision", "b", 0)}
    write_log(tmp_path, SPEC, [each for each in events if (each.kind, each.episode, each.step) not in lost])
    rewards, said = columns(tmp_path, "reward")
    assert (rewards, "Left out: 3 decisions whose earlier steps are missing." in said) == ([10, 11], True)


def test_single_decisions_that_are_never_ended_need_a_word_and_then_count_with_or_without_a_reward(tmp_path):
    events = [decision(str(number), 0, at(number)) for number in range(40)]
    write_log(tmp_path, SPEC, [*events, *(reward(str(number), 0, 1) for number in range(0, 40, 2))])
    with pytest.raises(BadInput, match=r"dataset\.endings=terminated"):
        read(tmp_path)
    assert columns(tmp_path, "reward", "terminated", endings="terminated") == ([1, 0] * 20, [True] * 40, [])


@pytest.mark.parametrize("ended", [1, 30])
@pytest.mark.parametrize("paid", [False, True])
def test_single_decisions_are_not_lost_because_others_were_ended(tmp_path, ended, paid):
    events = [decision(str(number), 0, at(number)) for number in range(40)]
    events += [reward(str(number), 0, 1) for number in range(40 if paid else ended)]
    write_log(tmp_path, SPEC, [*events, *(end(str(number), 1, terminated=True) for number in range(ended))])
    with pytest.raises(BadInput, match=r"dataset\.endings=terminated"):
        read(tmp_path)
    assert columns(tmp_path, "observation", endings="terminated") == (list(range(40)), [])
    said = f"Left out: {40 - ended} last decisions of unfinished episodes."
    assert columns(tmp_path, "observation", endings="truncated") == (list(range(ended)), [said])


def test_one_ended_episode_does_not_cost_the_others_their_outcomes(tmp_path):
    events = [decision(str(number), step, at(step)) for number in range(20) for step in range(8)]
    events += [reward(str(number), 7, 1) for number in range(20)]
    write_log(tmp_path, SPEC, [*events, end("0", 8, terminated=True)])
    assert read(tmp_path)[1]["reward"].sum() == 20


@pytest.mark.parametrize(
    ("first", "between", "actions"),
    [
        (7, lambda: [], [2]),
        (7, lambda: [decision("a", 0, at(7), 0)], [2]),
        (6, lambda: [], [0, 2]),
        (7, lambda: [reward("a", 0, 0)], [0, 2]),
        (7, lambda: [end("a", 1, terminated=True)], [0, 2]),
        (7, lambda: [decision("a", 1, at(8), 0)], [0, 1, 2]),
    ],
)
def test_a_first_decision_that_was_asked_for_again_is_no_episode(tmp_path, first, between, actions):
    write_log(tmp_path, SPEC, [decision("a", 0, at(first), -1), *between()])
    write_log(tmp_path, SPEC, [decision("a", 0, at(7), 1), reward("a", 0, 1)])
    assert columns(tmp_path, "action", endings="terminated") == (actions, [])


def test_a_run_resumes_after_other_files_were_copied_in_and_names_one_that_has_gone(tmp_path):
    (own,) = (folder := write_log(tmp_path / "log", SPEC, episode("a", 10))).iterdir()
    train_briefly(run := tmp_path / "run", "bc", None, dataset__path=folder, run__steps=None, run__updates=4)
    for year, frames in ((2000, 1), (3000, 2)):
        spec = Spec(SPEC.observations, SPEC.actions, frames=frames)
        (other,) = write_log(tmp_path / "other", spec, episode(str(year), 20)).iterdir()
        other.rename(folder / f"decisions-{year}.sqlite")
    assert stampede.resume(run, {"run.updates": 8}).updates == 8
    own.unlink()
    with pytest.raises(BadInput, match=own.name):
        stampede.resume(run, {"run.updates": 12})


def test_a_run_resumes_on_the_same_steps_while_the_log_grows(tmp_path):
    folder, run = tmp_path / "log #1?", tmp_path / "run"
    with contextlib.closing(LogFile(folder, SPEC)) as server:
        server.append(list(episode("a", 10)))
        train_briefly(run, "bc", None, dataset__path=folder, run__steps=None, run__updates=4)
        server.append([reward("a", 0, 5), *episode("b", 20)])
        assert stampede.resume(run, {"run.updates": 8}).updates == 8
        stampede.train(run / "config.yaml", {"run.dir": tmp_path / "again"})
    assert ".sqlite:15" in (tmp_path / "again" / "config.yaml").read_text()


def test_other_spaces_are_refused_by_the_server_and_by_a_reader(tmp_path):
    other = Spec(SPEC.observations, spaces.Discrete(4))
    write_log(tmp_path / "log", SPEC, episode("a", 10))
    with pytest.raises(BadInput, match="Log to another folder"):
        LogFile(tmp_path / "log", other)
    rescaled = Spec(spaces.Box(-1, 1, (1,)), SPEC.actions)
    with (
        pytest.raises(BadInput, match=r"before env\.wrappers"),
        open_dataset(DatasetConfig(tmp_path / "log")) as reader,
    ):
        list(Dataset(False).read(reader, rescaled))
    shutil.copytree(write_log(tmp_path / "other", other, []), tmp_path / "log", dirs_exist_ok=True)
    with pytest.raises(BadInput, match="Move one of them"):
        read(tmp_path / "log")


def cut_off(path):
    path.write_bytes(path.read_bytes()[:5000])


def newer(path):
    with contextlib.closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA user_version=2")


@pytest.mark.parametrize(
    ("spec", "events", "change", "message"),
    [
        (SPEC, [], None, "no step whose outcome is known yet"),
        (SPEC, list(episode("a", 1)), cut_off, r"decisions-.*sqlite cannot be read"),
        (SPEC, list(episode("a", 1)), newer, "newer release"),
        (SPEC, [*episode("a", 1), reward("a", 1, 1e300)], None, "episode a: reward, row 1: .* is NaN or infinite"),
        (Spec(SPEC.observations, SPEC.actions, team=Team(("x", "y"), None)), [], None, "the log of a team"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused_by_name(tmp_path, spec, events, change, message):
    (path,) = write_log(tmp_path, spec, events).iterdir()
    if change:
        change(path)
    with pytest.raises(BadInput, match=message):
        read(tmp_path)
