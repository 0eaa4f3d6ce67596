"""No estimate judges a policy on rows that it has learnt from."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import stampede
from stampede.datasets.episodes import Holdout
from stampede.estimation.fingerprints import Fingerprints, TrainingRows
from stampede.service.dashboard.readouts import describe_estimate
from stampede.service.training.logged_data import pieces_of_dataset
from tests.harness import logged, plan_for, train_briefly
from tests.logs import clean_log, saved

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def quick_fits(monkeypatch):
    monkeypatch.setattr("stampede.actors.estimation._FIRST_UPDATES", 10)
    monkeypatch.setattr("stampede.service.trained.estimate.UPDATES", 10)
    monkeypatch.setattr("stampede.service.trained.estimate.FITS", 1)


def piece_of(numbers, length=1):
    """Episodes of that length, whose rows have `numbers` [row, 3] as observation, action and reward."""
    count = len(numbers)
    rows = {"observation": numbers[:, :1], "action": numbers[:, 1], "reward": numbers[:, 2]}
    rows |= {"step": np.arange(count) % length, "final": np.zeros(count, bool), "truncated": np.zeros(count, bool)}
    return {key: column[:, None] for key, column in rows.items()}


@pytest.mark.parametrize(
    ("episodes", "length", "expected"), [(3, 50, 0), (10, 50, 5), (1000, 3, 250), (100_000, 4, 12_500)]
)
def test_a_quarter_is_held_out_but_more_of_few_and_less_of_many_however_the_pieces_are_cut(episodes, length, expected):
    piece = piece_of(np.zeros((total := episodes * length, 3)), length)
    held, in_two = Holdout(0.25, total).of(piece), Holdout(0.25, total)
    parts = [in_two.of({key: column[part] for key, column in piece.items()}) for part in (np.s_[:77], np.s_[77:])]
    assert np.array_equal(held, np.concatenate(parts))
    assert np.array_equal(held, held[::length].repeat(length))
    assert in_two.episodes == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("length", [1, 10])
@pytest.mark.parametrize("kind", ["measurements", "few different rows"])
def test_learnt_episodes_are_found_in_logs_that_overlap_and_new_ones_are_not(kind, length):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(4000, 3)) if kind == "measurements" else rng.integers(2, size=(4000, 3)).astype(float)
    learnt = (np.arange(4000) < 2000) & (np.arange(4000) // length % 4 > 0)
    training = TrainingRows(Fingerprints.of(piece_of(numbers[:2000], length)).codes, learnt[:2000])
    episodes = np.arange(4000).reshape(-1, length)
    orders = [episodes[: 2000 // length], episodes[1000 // length :], episodes[2000 // length :]]
    for rows in orders + [rng.permutation(episodes)] * (kind == "measurements"):
        found = training.episodes_in(Fingerprints.of(piece_of(numbers[rows.ravel()] * [1, 1, 100], length)))
        assert found[learnt[rows[:, 0]]].all()
        assert found[~learnt[rows[:, 0]]].mean() <= (0 if kind == "measurements" else 0.01)


def test_a_held_out_copy_of_a_learnt_row_counts_as_learnt():
    logs = Fingerprints.of(piece_of(np.tile(np.random.default_rng(0).normal(size=(100, 3)), (2, 1))))
    found = TrainingRows(logs.codes, np.arange(200) < 60).episodes_in(logs)
    assert np.array_equal(found, np.arange(200) % 100 < 60)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_replay_gets_exactly_the_episodes_that_the_estimate_does_not_judge(tmp_path, on_disk):
    path, directory = saved(tmp_path, clean_log([5] * 40, ["timeouts"] * 40)), str(tmp_path) if on_disk else None
    plan = plan_for(
        "bc", dataset__path=path, dataset__action_low=-2, dataset__action_high=2, replay__directory=directory
    )
    (piece,) = pieces_of_dataset(plan.config, plan.spec, plan.dataset)
    trained = set(piece["observation"][~piece["final"]][:, 0] // 100)
    judged = set(plan.sample["observation"][~plan.sample["learnt"], 0] // 100)
    assert (len(judged), trained, len(piece["step"])) == (9, set(range(40)) - judged, plan.dataset.rows)


def test_a_run_with_an_environment_learns_from_all_episodes_unless_it_is_told(tmp_path):
    settings = {"dataset__path": saved(tmp_path, clean_log([5] * 40, ["timeouts"] * 40)), "env__id": "Pendulum-v1"}
    rows = [plan_for("bc", dataset__holdout=share, **settings).dataset.rows for share in (None, 0.25)]
    assert rows == [40 * 6 + 1, 31 * 6 + 1]


def lucky(count):
    """Each decision has its own state, which lets a policy learn the noise in the rewards by heart."""
    rng = [np.random.default_rng(seed) for seed in range(3)]
    log = {"observations": rng[0].normal(size=(count, 16)), "actions": rng[1].integers(2, size=count)}
    return log | {"rewards": rng[2].normal(size=count), "terminals": np.ones(count, bool)}


def train_on(path, folder, updates=1, preset="iql", **settings):
    settings |= {"dataset__path": path, "dataset__action_count": 2, "run__steps": None, "run__updates": updates}
    return train_briefly(folder, preset, None, **settings).run_dir


def test_noise_that_was_learnt_by_heart_is_no_gain_even_in_a_file_that_has_grown(tmp_path):
    settings = {"model__hidden": [64], "optimizer__lr": 0.01, "learner__batch_size": 128}
    run = train_on(path := saved(tmp_path, log := lucky(400)), tmp_path / "run", 150, "dqn", **settings)
    agrees = stampede.load_policy(run).act(log["observations"]) == log["actions"]
    assert log["rewards"][agrees].mean() > 0.3
    found = stampede.estimate(run)
    assert (found.verdict, found.episodes) == ("cannot tell", 99)
    assert found.policy_value_low < 0 < found.policy_value_high
    assert logged(run, "estimate/data_value")[-1] == pytest.approx(found.data_value)

    assert saved(tmp_path, lucky(450)) == path
    assert stampede.estimate(run).episodes == 149


def test_a_warm_start_remembers_what_the_earlier_run_learnt_also_after_a_resume(tmp_path):
    first = train_on(saved(tmp_path, lucky(100)), tmp_path / "first", dataset__holdout=0)
    assert stampede.estimate(first).in_sample
    then = train_on(saved(tmp_path, lucky(200)), tmp_path / "then", run__init_from=first)
    shutil.rmtree(first)
    stampede.resume(then, {"run.updates": 2})
    found = stampede.estimate(then)
    assert found.episodes == 26
    assert logged(then, "estimate/data_value")[-1] == pytest.approx(found.data_value)


def test_a_run_without_a_record_is_judged_only_on_rows_that_are_known_to_be_new(tmp_path):
    log = lucky(300)
    log["rewards"] += 9 * (log["actions"] == 1)
    part = {key: column[:100] for key, column in log.items()}
    run = train_on(path := saved(tmp_path, part), tmp_path / "run", 60, dataset__holdout=0, optimizer__lr=0.02)
    Path(run, "learnt-rows.safetensors").unlink()
    grown = {"dataset.path": saved(tmp_path, log, "grown.npz")}
    found = stampede.estimate(run, overrides=grown)
    assert (found.verdict, found.episodes, found.in_sample) == ("better", 200, False)

    moved = Path(path).rename(tmp_path / "moved.npz")
    assert stampede.estimate(run, overrides=grown).verdict == "cannot tell"
    own = stampede.estimate(run, overrides={"dataset.path": moved})
    saved(tmp_path, log)
    for found in (own, stampede.estimate(run)):
        assert (found.verdict, found.in_sample, found.policy_value_low > found.data_value) == (
            "cannot tell",
            True,
            True,
        )


def test_a_run_of_the_last_release_gets_figures_but_no_verdict_on_its_own_logs():
    found = stampede.estimate(FIXTURES / "format-2-iql", overrides={"dataset.path": FIXTURES / "readings.npz"})
    lines = "\n".join(describe_estimate(found))
    assert "(in-sample)" in lines and "Verdict: cannot tell" in lines and "dataset.holdout" in lines


def write_rows(folder, rows):
    (folder / "logs.csv").write_text("\n".join(rows))
    return folder / "logs.csv"


def train_on_table(path, folder, **settings):
    columns = {"episode": "id", "observations": "x", "action": "action", "reward": "reward"}
    settings |= {f"dataset__columns__{key}": name for key, name in columns.items()}
    return train_on(path, folder, dataset__holdout=0, dataset__endings="terminated", **settings)


@pytest.mark.parametrize("length", [1, 3])
def test_learnt_episodes_of_a_table_with_few_different_rows_are_found_by_their_names(tmp_path, length):
    """A table is sorted by its episodes' names, so new episodes come to lie between the old ones."""

    def write(episodes, seed):
        cells = np.random.default_rng(seed).integers(2, size=(episodes * length, 3))
        rows = [f"{row // length},{x},{action},{reward}" for row, (x, action, reward) in enumerate(cells)]
        return write_rows(tmp_path, ["id,x,action,reward", *rows])

    run = train_on_table(write(200, seed=0), tmp_path / "run")
    write(1200, seed=0)
    assert stampede.estimate(run).episodes == pytest.approx(1000, abs=5)
    write(1200, seed=1)
    assert stampede.estimate(run).episodes == pytest.approx(1200, abs=5)


@pytest.mark.parametrize("later", [[10, 11, 12], [9, 10, 11, 13]], ids=["older rows dropped", "dates read anew"])
def test_learnt_rows_are_found_when_their_numbers_or_their_times_have_changed(tmp_path, later):
    cells = np.random.default_rng(0).integers(2, size=(300, 14, 3))

    def write(episodes, days):
        rows = [
            ",".join(map(str, [name, f"3/{day}/2024", *cells[name, day]])) for name in range(episodes) for day in days
        ]
        return write_rows(tmp_path, ["id,day,x,action,reward", *rows])

    run = train_on_table(write(100, [9, 10, 11]), tmp_path / "run", dataset__columns__time="day")
    write(300, later)
    assert stampede.estimate(run).episodes == 200
