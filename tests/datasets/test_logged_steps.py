"""What tables and D4RL files share: the last steps of episodes, and the bounds of actions."""

import numpy as np
import pytest
from gymnasium import spaces

from stampede.errors import BadInput
from tests.datasets.reading import read, read_table
from tests.logs import clean_log, saved


def episodes(folder, kind, reward, **settings):
    """`reward` is [episode, step]. No episode is terminated, and only a D4RL file calls them truncated."""
    episode, step = np.indices(reward.shape).reshape(2, -1)
    if kind == "table":
        return read_table(folder, {"id": episode, "r": reward.ravel()}, **{"endings": None} | settings)[1]
    log = {"observations": step[:, None] + 1.0, "actions": step % 2, "rewards": reward.ravel(), "terminals": step < 0}
    return read(saved(folder, log | {"timeouts": step == step.max()}), action_count=2, **settings)[1]


@pytest.mark.parametrize("kind", ["table", "d4rl"])
def test_outcomes_in_the_last_steps_are_learnt_from_whatever_their_offset(tmp_path, kind):
    reward = 1000 + np.random.default_rng(0).normal(size=(30, 10))
    reward[:, -1] += 20 * (np.arange(30) % 2)
    reward[3, 3] = 1e7
    rows = episodes(tmp_path, kind, reward)
    assert (len(rows["reward"]), rows["terminated"].sum()) == (300, 30)
    assert len(episodes(tmp_path, kind, reward, endings="truncated")["reward"]) == 270


@pytest.mark.parametrize("kind", ["table", "d4rl"])
def test_a_glitch_in_a_last_step_leaves_long_episodes_truncated(tmp_path, kind):
    reward = np.random.default_rng(0).normal(size=(30, 10))
    reward[3, -1] = 1e7
    assert not episodes(tmp_path, kind, reward)["terminated"].any()


def test_short_episodes_are_whole_ones_unless_the_data_says_otherwise(tmp_path):
    reward = np.random.default_rng(0).normal(size=(30, 2))
    assert len(episodes(tmp_path, "table", reward)["reward"]) == 60
    with pytest.raises(BadInput, match=r"are 50% of the data.*Do the episodes end there\?"):
        episodes(tmp_path, "d4rl", reward)
    assert len(episodes(tmp_path, "d4rl", reward, endings="terminated")["reward"]) == 60


def test_timeouts_that_are_all_marked_terminal_are_asked_about(tmp_path):
    log = clean_log([10] * 10, ["timeouts"] * 10)
    path = saved(tmp_path, log | {"terminals": log["timeouts"]})
    with pytest.raises(BadInput, match="every timeout is also marked terminal"):
        read(path)
    assert read(path, endings="terminated")[1]["terminated"].sum() == 10
    assert read(path, timeouts_win=True)[1]["terminated"].sum() == 0


def amounts(folder, kind, actions, trained=None, **settings):
    """The space, and the actions as the policy learns them."""
    if kind == "table":
        given = {f"a{place}": column.tolist() for place, column in enumerate(actions.T)}
        spec, rows, _ = read_table(folder, given, {"action": list(given)}, trained=trained, **settings)
    else:
        ones = np.ones(len(actions))
        log = {"observations": ones[:, None], "actions": actions, "rewards": ones, "terminals": ones}
        spec, rows, _ = read(saved(folder, log), trained=trained, **settings)
    return spec, rows["action"]


DOSES = np.random.default_rng(0).uniform(1, 9, (200, 1))


@pytest.mark.parametrize("kind", ["table", "d4rl"])
def test_a_unit_an_offset_a_glitch_or_a_constant_changes_no_other_action(tmp_path, kind):
    actions = np.c_[DOSES, DOSES * 1e-6, DOSES + 1e9, np.full(200, 0.1), DOSES, np.full(200, 5.0)]
    actions[77, -2:] = 9999
    spec, learnt = amounts(tmp_path, kind, actions)
    clean = (DOSES - DOSES.min()) / np.ptp(DOSES) * 2 - 1
    np.testing.assert_allclose(np.delete(learnt - clean * [1, 1, 1, 0, 1, 0], 77, 0), 0, atol=1e-5)
    assert (spec.actions.high[-1], learnt[77, -2]) == (5, 1)
    assert (amounts(tmp_path, kind, actions, spec)[1] == learnt).all()


@pytest.mark.parametrize("kind", ["table", "d4rl"])
def test_given_bounds_stand_unless_they_are_far_wider_than_the_logs(tmp_path, kind):
    assert amounts(tmp_path, kind, DOSES, action_low=[0], action_high=[20])[0].actions == spaces.Box(0, 20, (1,))
    spec, _ = amounts(tmp_path, kind, DOSES, action_low=[0], action_high=[9999])
    assert spec.actions == amounts(tmp_path, kind, DOSES)[0].actions
    assert amounts(tmp_path, kind, DOSES, spec, action_low=[0], action_high=[9999])[0] == spec


def test_rare_amounts_beside_many_zeros_are_no_glitches(tmp_path):
    actions = np.r_[np.zeros((30_000, 1)), DOSES]
    assert amounts(tmp_path, "d4rl", actions)[0].actions.high == np.float32(DOSES.max())


def test_a_far_value_in_many_rows_is_asked_about(tmp_path):
    with pytest.raises(BadInput, match=r"a0 is 9999 in 9\.1% of the rows"):
        amounts(tmp_path, "table", np.r_[DOSES, np.full((20, 1), 9999)])


def test_a_d4rl_files_float64_observations_keep_their_digits(tmp_path):
    ones = np.ones(2)
    log = {"observations": 1.7e9 + np.arange(2)[:, None], "actions": ones, "rewards": ones, "terminals": ones}
    assert np.diff(read(saved(tmp_path, log), action_count=2)[1]["observation"][:, 0]) == 1
