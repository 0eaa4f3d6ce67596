"""Numbers, times, codes and masks, as people write them."""

import numpy as np
import pytest
from gymnasium import spaces

from stampede.datasets.tables import table
from stampede.envs.spaces.columns import allowed_actions
from stampede.errors import BadInput
from stampede.player import Player
from stampede.policies.decider import Decider
from stampede.service.config.load import load_config
from stampede.service.legacy.versions import DatasetV2
from tests.datasets.reading import read_table


def test_numbers_as_people_write_them(tmp_path):
    written = {
        "grouped": ["1,296.6", "-1,000", "12,34,567"],
        "german": ["1.296,6", "-1.000", "1.234.567"],
        "french": ["1\u202f296,6", "\u22121 000", "1 234 567 €"],
        "swiss": ["CHF 1'296.60", "1'000-", "1\u2019234\u2019567"],
        "dollars": ["$1,296.60", "($1,000.00)", "$ 1234567"],
        "swedish": ["1 296,60 kr", "-1 000 kr", "1234567"],
        "pesos": ["$1.296,60", "-$1.000", "$1234567"],
        "percent": ["129660%", "-100000 %", "1.234567e8%"],
    }
    _, rows, _ = read_table(tmp_path, written, {"observations": list(written)})
    np.testing.assert_allclose(rows["observation"].T, [[1296.6, -1000, 1234567]] * len(written))


@pytest.mark.parametrize(("other", "number"), [("0,5", 1200), ("0.5", 1.2)])
def test_other_columns_settle_what_a_separator_means(tmp_path, other, number):
    _, rows, _ = read_table(tmp_path, {"x": ["1.200"], "r": [other]}, delimiter=";")
    assert rows["observation"].tolist() == [[number]]


@pytest.mark.parametrize(
    ("usual", "late", "number"), [("0.5", "7", 7), ("0.5", "1,200.5", 1200.5), ("0,5", "1.200", 1200)]
)
def test_a_cell_after_the_first_rows_is_read_by_the_same_rules(tmp_path, monkeypatch, usual, late, number):
    monkeypatch.setattr(table, "_SAMPLED_CELLS", 0)
    _, rows, _ = read_table(tmp_path, {"x": [usual] * 150 + [late]}, delimiter=";")
    assert rows["observation"][-2:, 0].tolist() == [0.5, number]


@pytest.mark.parametrize("padding", ["", " "])
def test_codes_that_first_appear_after_the_first_rows_stay_apart(tmp_path, monkeypatch, padding):
    monkeypatch.setattr(table, "_SAMPLED_CELLS", 0)
    spec, _, _ = read_table(tmp_path, {"x": [12] * 150 + [padding + "007", padding + "07"]})
    assert spec.columns.categories == {"x": ["007", "07", "12"]}


@pytest.mark.parametrize("before", [1, 150])
def test_a_point_among_whole_numbers_may_group_thousands(tmp_path, monkeypatch, before):
    monkeypatch.setattr(table, "_SAMPLED_CELLS", 0)
    with pytest.raises(BadInput, match="may have a decimal point or a thousands separator"):
        read_table(tmp_path, {"x": [950] * before + ["1.200"]})


def test_a_dash_in_an_account_is_zero_and_a_spreadsheets_error_is_no_category(tmp_path):
    assert read_table(tmp_path, {"x": [" $-   ", "$5.00"]})[1]["observation"].tolist() == [[0], [5]]
    with pytest.raises(BadInput, match="stands for a missing value"):
        read_table(tmp_path, {"x": ["#DIV/0!", "#DIV/0!", 5]})


def test_a_number_without_a_percent_sign_is_refused_among_percentages(tmp_path):
    with pytest.raises(BadInput, match="row 4, column x: '15' has no percent sign"):
        read_table(tmp_path, {"x": ["12%", "0", "15"]})


@pytest.mark.parametrize("cells", ["Yes No Y N", "yes no 1 0", "true false y n"])
def test_flags_may_be_spelt_in_several_ways(tmp_path, cells):
    assert read_table(tmp_path, {"x": cells.split()})[1]["observation"].ravel().tolist() == [1, 0, 1, 0]


def test_names_that_would_be_one_flag_stay_apart(tmp_path):
    assert read_table(tmp_path, {"x": ["N", "NO"]})[0].columns.categories == {"x": ["N", "NO"]}


def test_ids_match_with_a_decimal_comma_or_a_typeset_dash(tmp_path):
    assert read_table(tmp_path, {"id": ["7", "7,0", "A-1", "A\u20131"]})[2].episodes == 2


def test_a_fault_after_the_first_rows_is_refused_with_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_SAMPLED_CELLS", 0)
    with pytest.raises(BadInput, match="row 152, column x: the value is missing"):
        read_table(tmp_path, {"x": [1] * 150 + [""]})


def test_timestamps_keep_their_digits(tmp_path):
    spec, rows, _ = read_table(tmp_path, {"x": [1_700_000_000, 1_700_000_001]})
    assert (rows["observation"][:, 0] - 1_700_000_000).tolist() == [0, 1]
    assert (spec.columns.row_type, read_table(tmp_path, {"x": [40, 50]})[0].columns.row_type) == ("float64", "float32")


def order_of(folder, times, **settings):
    """The rows are saved backwards, and each one's reward is its place among `times`."""
    given = {"id": ["one"] * len(times), "t": times[::-1], "r": range(len(times))[::-1]}
    return read_table(folder, given, {"time": "t"}, **settings)[1]["reward"].tolist()


@pytest.mark.parametrize(
    "times",
    [
        "2024.9|2024.10|2024.11|2025.1",
        "0.25|0.5|1.75|10",
        "1700000000000000001|1700000000000000002",
        "20240131|20240201",
        "29 Jan 2024|Thu, 1 February 2024|Sept 3rd, 2024|01-Jan-25",
        "2024-01-01 00:00:00.123 +0100|2023-12-31T23:00:00.124Z|2023-12-31 18:30 -05:00",
        "1/31/2024 12:05 AM|1/31/2024 11:00 AM|1/31/2024 12:00 PM|1/31/2024 1:00:01 PM|2/1/2024",
        "2024-01-01 00:00:00.000000001|2024-01-01 00:00:00.000000002",
        "2024-W9|2024-W10|2025-W01",
        "31.1.2024|1.2.2024",
        "20240129T235959Z|20240130T010000+0100",
        "29JAN2024|29/Jan/2024:10:00:00|Mon Jan 29 10:00:01 2024|2024-01-29_10-00-02",
        "Q4 2023|Q1 2024",
        "\u22122|\u22121|0",
        "2024-01-01T09|2024-01-01T10",
    ],
)
def test_times_are_put_in_order(tmp_path, times):
    assert order_of(tmp_path, times := times.split("|")) == list(range(len(times)))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ("31.01|01.02", "may be a number or a date"),
        ("12.31|01.01", "before or after the January"),
        ("1.9|1.10", "may be a number or a date"),
        ("2024.9|2024.13", "may be a number or a date"),
        ("202412|20251", "may be a number or a date"),
        ("52.2024|1.2025", "may be a number or a date"),
        ("202452|20251", "may be a number or a date"),
        ("310124|010224", "may be a number or a date"),
        ("2024-01-01 10:00+02:00|2024-01-01 09:00", "row 2, column t: '2024-01-01 09:00' has no time zone"),
        ("2024-01-01 10:00 CET|2024-01-01 09:30 GMT", "is not a number, nor a date"),
        ("2024-02-30|2024-03-01", "'2024-02-30' is not a number, nor a date"),
    ],
)
def test_times_whose_order_is_in_doubt_are_refused(tmp_path, times, message):
    with pytest.raises(BadInput, match=message):
        order_of(tmp_path, times.split("|"))


@pytest.mark.parametrize(
    ("times", "is_even"),
    [
        ("Q3 2023|Q4 2023|Q1 2024|Q2 2024", True),
        ("2023-W51|2023-W52|2024-W01|2024-W02", True),
        ("20240130|20240131|20240201|20240202", True),
        ("2024-01-01|2024-01-02|2024-01-05|2024-01-06", False),
        ("1|2|5|6", False),
    ],
)
def test_only_real_gaps_between_times_are_reported(tmp_path, caplog, times, is_even):
    order_of(tmp_path, times.split("|"))
    assert ("not evenly spaced" not in caplog.text) == is_even


def test_a_stored_run_keeps_its_order_of_times_and_its_episodes(tmp_path):
    assert order_of(tmp_path, ["2024.9", "2024.10"], kind=DatasetV2) == [1, 0]
    assert read_table(tmp_path, {"id": ["a", "A"]}, kind=DatasetV2)[2].episodes == 2


ARTICLES = sorted(np.random.default_rng(0).choice(np.arange(10_000, 99_999), 40, replace=False).tolist())


@pytest.mark.parametrize(
    ("codes", "categories"),
    [(ARTICLES, []), (["007", "010", "07", "120"], []), (["1.1", "1.10", "2.0"], ["a"]), ([*range(0, 100, 2)], ["a"])],
)
def test_an_action_that_is_a_code_is_answered_as_the_table_writes_it(tmp_path, codes, categories):
    spec, rows, _ = read_table(tmp_path, {"a": codes * 10}, {"categories": categories})
    assert spec.columns.choices == codes
    assert rows["action"].tolist() == [*range(len(codes))] * 10


def test_versions_that_are_one_number_are_asked_about(tmp_path):
    with pytest.raises(BadInput, match=r"row 3, column a: '1.10' may be the number 1.1 or another code.*categories"):
        read_table(tmp_path, {"a": ["1.1", "1.10", "2.0"] * 10})


def test_whole_amounts_are_answered_with_whole_numbers(tmp_path):
    assert read_table(tmp_path, {"a": [*range(40)] * 10})[0].actions == spaces.Box(0, 39, (1,), np.int64)


def test_observed_codes_are_categories_and_a_row_is_matched_by_the_same_rule(tmp_path):
    given = {
        "x": ["007", "07", "7"],
        "hour": ["07", "08", "10"],
        "shop": [1, "2.0", 2],
        "town": ["Le  Puy", "le puy", "É"],
    }
    columns = read_table(tmp_path, given, {"observations": list(given), "categories": ["shop"]})[0].columns
    assert columns.categories == {"x": ["007", "07", "7"], "shop": ["1", "2"], "town": ["Le  Puy", "É"]}
    assert columns.encode({"x": "07", "hour": 9, "shop": 2.0, "town": "e\u0301"}).tolist() == [1, 9, 1, 1]
    assert columns.encode([7, 9, 1, "LE PUY"]).tolist() == [2, 9, 0, 0]


MASKS = {
    "a list": {"allowed": ["buy|wait", "Sell", "['wait', 'sell', 'other']"]},
    "flags in one cell": {"allowed": ["101", "0 1 0", "[false, true, true]"]},
    "named columns": {"can_wait": [1, 0, 1], "can_buy": [1, 0, 0], "can_sell": ["no", "yes", "yes"]},
    "columns in order": {"m0": [1, 0, 0], "m1": [0, 1, 1], "m2": [1, 0, 1]},
}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_is_read_from_the_table_and_from_a_players_row(tmp_path, form):
    masks = MASKS[form]
    spec, rows, _ = read_table(tmp_path, {"a": ["buy", "sell", "wait"]} | masks, {"action_mask": list(masks)})
    assert rows["action_mask"].tolist() == [[1, 0, 1], [0, 1, 0], [0, 1, 1]]
    config = load_config("iql", {"dataset.path": "logs.csv"})
    player = Player(Decider(config.algorithm.policy(spec, config.model)))
    assert player.act({"x": 0} | {name: cells[1] for name, cells in masks.items()}) == "sell"
    assert player.act({"x": [0] * 3} | masks)[1] == "sell"
    assert player.act([0], {"action_mask": [1, 0, 0]}) == "buy"


@pytest.mark.parametrize("form", [str, lambda names: str(list(names))])
@pytest.mark.parametrize("names", [["buy now", "sell", "wait"], [0, 50, 100]])
def test_a_mask_is_read_as_numpy_prints_it(form, names):
    assert allowed_actions(form(np.array(names[::2])), names).tolist() == [True, False, True]


@pytest.mark.parametrize("flags", [np.array([1.0, 0, 1]), list(np.array([True, False, True]))])
def test_flags_are_read_as_numpy_prints_them(flags):
    assert allowed_actions(str(flags), ["buy", "sell", "wait"]).tolist() == [True, False, True]


def test_a_misspelt_action_in_a_mask_is_reported_but_not_each_of_many_unknown_ones(caplog):
    assert allowed_actions("buy;wiat;express", ["buy", "sell", "wait"]).tolist() == [True, False, False]
    assert "Did you mean wait?" in caplog.text and "express" not in caplog.text
    for number in range(100):
        allowed_actions(f"sell;wait{number}", ["buy", "sell", "wait"])
    assert len(caplog.records) < 10


def test_a_logged_action_that_its_mask_forbids_is_refused(tmp_path):
    with pytest.raises(BadInput, match="row 3, column a: '50' is not allowed by that row's allowed"):
        read_table(tmp_path, {"a": [100, 50, 0], "allowed": ["100", "0;100", "0"]}, {"action_mask": ["allowed"]})


def test_a_stored_run_reads_the_cells_that_it_learnt_from_as_it_did(tmp_path):
    assert read_table(tmp_path, {"x": [950, "1.200"]}, kind=DatasetV2)[1]["observation"].tolist() == [[950], [1.2]]
    spec = read_table(tmp_path, {"x": ["#DIV/0!", "#DIV/0!", "low"]}, kind=DatasetV2)[0]
    assert spec.columns.categories == {"x": ["#DIV/0!", "low"]}
