import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from stampede.datasets import d4rl, dataset
from stampede.errors import BadInput
from tests.harness import LocalRun, plan_for
from tests.logs import clean_log, saved


def plan_with(path, preset="cql-pendulum", **overrides):
    return plan_for(preset, dataset__path=path, **overrides)


def contents(plan):
    pieces = plan.dataset.pieces
    return {key: np.concatenate([piece[key] for piece in pieces]).tolist() for key in pieces[0]}


def without(log, *keys):
    return {key: values for key, values in log.items() if key not in keys}


def transitions(plan):
    """All that the sampler draws, as (first number observed, the same a step later, reward, terminated)."""
    batch = LocalRun(plan).store.buffer.dataset.draw(3000)
    columns = *batch["observation"][:, :, 0].T, batch["reward"][:, 0], batch["terminated"][:, 0]
    return set(map(tuple, torch.stack(columns, 1).tolist()))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from(["terminals", "timeouts"])), min_size=1, max_size=6),
    st.booleans(),
    st.integers(1, 9),
)
def test_the_table_holds_exactly_the_logged_transitions_however_the_file_is_cut_up(
    tmp_path_factory, episodes, knows_next, rows
):
    log = clean_log(*zip((2, "timeouts"), *episodes, strict=True))
    after = log["next_observations"][:, 0] if knows_next else log["observations"][:, 0] + ~log["terminals"]
    logged = np.stack([log["observations"][:, 0], after, log["rewards"], log["terminals"]], 1)
    path = saved(tmp_path_factory.getbasetemp(), log if knows_next else without(log, "next_observations"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(d4rl, "PIECE_BYTES", 44 * rows)
        patch.setattr(dataset, "PIECE_BYTES", 100)
        plan = plan_with(path, replay__mirror=False, dataset__endings="truncated")
    known = logged[knows_next | ~log["timeouts"]]
    assert transitions(plan) == set(map(tuple, known.tolist()))
    assert plan.dataset.steps == len(known)
    assert plan.dataset.mean_return == pytest.approx(log["rewards"].sum() / (len(episodes) + 1))


AS_SAVED = {
    "float64": lambda log: {key: values.astype(np.float64) for key, values in log.items()},
    "flags as 0 and 1": lambda log: log | {key: log[key].astype(np.uint8) for key in ("terminals", "timeouts")},
    "columns": lambda log: {key: values.reshape(len(values), -1) for key, values in log.items()},
    "flat actions": lambda log: log | {"actions": log["actions"].ravel()},
    "extra keys": lambda log: log | {"infos/qpos": np.zeros((2, 2)), "seed": np.array(3)},
    "no timeouts": lambda log: without(log, "timeouts"),
    "both flags": lambda log: log | {"timeouts": log["timeouts"] | log["terminals"]},
    "unfinished": lambda log: log | {"timeouts": np.r_[log["timeouts"][:-1], False]},
    "by columns": lambda log: {key: np.asfortranarray(values) for key, values in log.items()},
    "big-endian": lambda log: log | {"observations": log["observations"].astype(">f4")},
}


@pytest.mark.parametrize("name", ["other.npz", "other é.HDF5"])
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, form, discrete, name):
    log, preset = clean_log(discrete=discrete), "cql-cartpole" if discrete else "cql-pendulum"
    other = saved(tmp_path, AS_SAVED[form](log), name, np.savez_compressed)
    assert contents(plan_with(other, preset)) == contents(plan_with(saved(tmp_path, log), preset))


def test_an_unfinished_episode_does_not_count_toward_the_mean_return(tmp_path):
    plan = plan_with(saved(tmp_path, AS_SAVED["unfinished"](clean_log())))
    assert (plan.dataset.episodes, plan.dataset.mean_return) == (2, (6 + 15) / 2)


def test_actions_on_their_bounds_and_constant_columns_train_and_the_statistics_are_the_datas(tmp_path):
    log = clean_log()
    assert {-2, 2} <= set(log["actions"].flat)
    run = LocalRun(plan_with(saved(tmp_path, log), run__updates=40))
    run.learn()
    assert (run.learner.algorithm.optimizer.steps, run.learner.skipped) == (40, 0)
    np.testing.assert_allclose(run.learner.policy.observations.moments[0].mean, log["observations"].mean(0), rtol=1e-5)


def test_shuffled_rows_are_single_steps_with_the_same_mean_return(tmp_path, caplog):
    log = clean_log([9, 8], ["terminals", "timeouts"])
    order = np.r_[np.random.default_rng(0).permutation(16), 16]
    clean, path = plan_with(saved(tmp_path, log)), saved(tmp_path, {key: log[key][order] for key in log}, "b.npz")
    assert not caplog.text
    shuffled = plan_with(path)
    assert transitions(shuffled) == transitions(clean)
    assert shuffled.dataset.mean_return == clean.dataset.mean_return
    assert "single step" in caplog.text
    with pytest.raises(BadInput, match="no frames to stack"):
        plan_with(path, env__frame_stack=2)


def test_next_observations_in_half_precision_cut_no_episodes(tmp_path):
    log = clean_log()
    plan = plan_with(saved(tmp_path, log | {"next_observations": log["next_observations"].astype(np.float16)}))
    assert contents(plan)["step"] == contents(plan_with(saved(tmp_path, log)))["step"]


def test_terminals_that_mark_every_ending_are_pointed_out_and_can_be_overruled(tmp_path, caplog):
    log = clean_log()
    path = saved(tmp_path, log | {"terminals": log["terminals"] | log["timeouts"]}, "done.npz")
    plan_with(path)
    assert "dataset.timeouts_win=true" in caplog.text
    assert contents(plan_with(path, dataset__timeouts_win=True)) == contents(plan_with(saved(tmp_path, log)))


def test_an_hdf5_file_whose_end_was_never_written_is_refused(tmp_path):
    path = Path(saved(tmp_path, clean_log(), "log.hdf5"))
    path.write_bytes(path.read_bytes()[:700].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(BadInput, match="is cut off or damaged"):
        plan_with(str(path))


def changed(log, key, row, value):
    values = log[key].astype(np.float64)
    values[row] = value
    return log | {key: values}


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda log: without(log, "rewards") | {"reward": log["rewards"]}, r"no key rewards\. Did you mean reward\?"),
        (lambda log: log | {"actions": log["actions"][:-1]}, "actions has 11 rows, but observations has 12"),
        (lambda log: changed(log, "rewards", 9, np.nan), "rewards, row 9: nan is NaN or infinite"),
        (lambda log: changed(log, "next_observations", 5, 1e300), "next_observations, row 5: 1e.300 is NaN or inf"),
        (lambda log: changed(log, "terminals", 7, 0.5), "terminals, row 7: 0.5 is not 0 or 1"),
        (lambda log: changed(log, "actions", 6, 2.5), "actions, row 6: 2.5 is outside Box.*dataset.clip_actions"),
        (
            lambda log: log | {"observations": np.zeros((12, 5))},
            r"observations, row 0: the shape is \(5,\).*needs \(3,\)",
        ),
        (lambda log: without(log, "next_observations") | {"next_obs": log["observations"]}, "has next_obs but no"),
        (lambda log: log | {"rewards": np.array([b"a"] * 12)}, "rewards holds .* instead of numbers"),
        (lambda log: {key: values[:0] for key, values in log.items()}, "holds no step"),
        (lambda log: without(log, "timeouts", "next_observations") | {"truncations": log["timeouts"]}, "Rename it"),
    ],
)
def test_a_bad_file_is_refused_with_key_and_row(tmp_path, monkeypatch, spoil, message, name):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", 44 * 4)
    with pytest.raises(BadInput, match=message):
        plan_with(saved(tmp_path, spoil(clean_log()), name))


@pytest.mark.parametrize(("action", "message"), [(2, r"outside Discrete\(2\)"), (0.5, "not a whole")])
def test_a_discrete_action_that_does_not_exist_is_refused(tmp_path, action, message):
    with pytest.raises(BadInput, match=f"actions, row 3: .* {message}"):
        plan_with(saved(tmp_path, changed(clean_log(discrete=True), "actions", 3, action)), "cql-cartpole")


def test_actions_are_clipped_on_request(tmp_path):
    plan = plan_with(saved(tmp_path, changed(clean_log(), "actions", 0, -9)), dataset__clip_actions=True)
    assert contents(plan)["action"][0] == [[-1]]


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.98])
def test_a_cut_off_file_is_refused(tmp_path, name, kept):
    path = Path(saved(tmp_path, clean_log(), name))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(BadInput, match="is cut off or damaged"):
        plan_with(str(path))


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    log = clean_log() | {"infos": np.array([{"a": 1}], object)}
    fine, pickled = saved(tmp_path, log), saved(tmp_path, log | {"rewards": log["rewards"].astype(object)}, "b.npz")
    monkeypatch.setattr(pickle, "load", None)
    assert plan_with(fine).dataset.steps == 12
    with pytest.raises(BadInput, match="rewards holds pickled Python objects"):
        plan_with(pickled)


def test_without_an_environment_the_action_space_comes_from_the_config_not_the_data(tmp_path):
    discrete, box = saved(tmp_path, clean_log(discrete=True)), saved(tmp_path, clean_log(), "box.npz")
    assert plan_with(discrete, env__id=None, dataset__action_count=5).spec.actions == spaces.Discrete(5)
    plan = plan_with(box, env__id=None, dataset__action_low=-4, dataset__action_high=[2])
    assert plan.spec.actions == spaces.Box(-4, 2, (1,))
    with pytest.raises(BadInput, match="does not say which actions exist"):
        plan_with(discrete, env__id=None)


def test_loading_holds_the_rows_and_little_else(tmp_path, monkeypatch):
    monkeypatch.setattr(d4rl, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(dataset, "PIECE_BYTES", 100_000)
    log = AS_SAVED["float64"](clean_log([1000] * 200, ["timeouts"] * 200))
    path = saved(tmp_path, log)
    plan_with(path)  # imports what it needs
    tracemalloc.start()
    plan = plan_with(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rows = sum(array.nbytes for piece in plan.dataset.pieces for array in piece.values())
    assert peak < 1.3 * rows + 12 * 200_000  # and a record of the learnt rows


def test_unused_rows_are_left_out_and_unknown_arrays_are_pointed_out(tmp_path, caplog):
    log = clean_log()
    padded = {key: np.concatenate([values, np.zeros_like(values[:1]).repeat(50, 0)]) for key, values in log.items()}
    padded["terminals"][-1] = True
    plan = plan_with(saved(tmp_path, padded | {"obs_next": padded["observations"]}))
    assert "Nothing is learnt from obs_next" in caplog.text
    assert "The last 50 rows are zeros" in caplog.text
    assert contents(plan) == contents(plan_with(saved(tmp_path, log)))
    stored = plan_with(saved(tmp_path, padded), dataset__input_version=2)
    assert stored.dataset.steps == 62
