"""One small table, saved in all the ways that people save them."""

import collections
import contextlib
import csv
import datetime
import io
import random
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces

from stampede.datasets.config import ColumnsConfig, DatasetConfig
from stampede.datasets.dataset import Dataset, open_dataset
from stampede.errors import BadInput

HEADER = ["shop", "day", "in_stock", "weather", "open", "decision", "profit", "closed_down"]
ROWS = [
    ["north", "2024-01-30", "1.5", "sun", "true", "wait", "10", "false"],
    ["north", "2024-01-31", "2.25", "rain", "false", "buy", "-2.5", "false"],
    ["north", "2024-02-01", "3", "sun", "true", "sell", "7", "true"],
    ["south", "2024-01-30", "4", "rain", "true", "buy", "1", "false"],
    ["south", "2024-01-31", "5", "sun", "true", "buy", "2", "false"],
]
COLUMNS = {
    "episode": ["shop"],
    "time": "day",
    "observations": ["in_stock", "weather", "open"],
    "action": ["decision"],
    "reward": "profit",
    "terminal": "closed_down",
}


def text_of(rows=ROWS, header=HEADER, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def changed(column, change, rows=ROWS):
    """`change` is a function of each cell, or the column's new cells."""
    place = HEADER.index(column)
    cells = [change(row[place]) for row in rows] if callable(change) else change
    return [[*row[:place], cell, *row[place + 1 :]] for row, cell in zip(rows, cells, strict=True)]


def with_cell(row, column, cell):
    return text_of(changed(column, [cell if each is ROWS[row] else each[HEADER.index(column)] for each in ROWS]))


@pytest.fixture
def read(tmp_path):
    def read(content, trained=None, **columns):
        path = tmp_path / ("logs.parquet" if isinstance(content, pa.Table) else "logs.csv")
        if isinstance(content, pa.Table):
            pyarrow.parquet.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_dataset(DatasetConfig(str(path), columns=ColumnsConfig(**COLUMNS | columns)), trained) as reader:
            dataset, spec = Dataset(clip_reward=False), reader.spec(1)
            dataset.pieces.extend(dataset.read(reader, spec))
        rows = {key: np.concatenate([piece[key][:, 0] for piece in dataset.pieces]) for key in dataset.pieces[0]}
        return spec, {key: column[:-1].tolist() for key, column in rows.items()}, dataset

    return read


def test_a_clean_table_by_hand(read):
    spec, rows, dataset = read(text_of())
    assert spec.columns.categories == {"weather": ["rain", "sun"]}
    assert (spec.actions, spec.columns.choices) == (spaces.Discrete(3), ["buy", "sell", "wait"])
    assert rows == {
        "observation.categories": [[1], [0], [1], [1], [0], [1]],
        "observation.numbers": [[1.5, 1], [2.25, 0], [3, 1], [3, 1], [4, 1], [5, 1]],
        "step": [0, 1, 2, 3, 0, 1],
        "action": [2, 0, 1, 1, 0, 0],
        "reward": [10, -2.5, 7, 0, 1, 2],
        "terminated": [False, False, True, False, False, False],
        "truncated": [False] * 5 + [True],  # no flag means a cut
        "final": [False, False, False, True, False, True],
    }
    assert (dataset.episodes, dataset.mean_return) == (2, (14.5 + 3) / 2)
    told = " ".join(dataset.description)
    assert "5 rows in 2 episodes of 2 to 3 steps: 1 terminated and 1 truncated" in told
    assert "buy 60.0%, sell 20.0%, wait 20.0%" in told


def _dates(form):
    return changed("day", lambda day: datetime.date.fromisoformat(day).strftime(form))[::-1]


def _typed_table():
    columns = dict(zip(HEADER, zip(*ROWS[::-1], strict=True), strict=True))
    types = {"day": pa.date32(), "in_stock": pa.decimal128(9, 2), "open": pa.bool_(), "profit": pa.float32()}
    table = {name: pa.array(cells).cast(types.get(name, pa.string())) for name, cells in columns.items()}
    return pa.table(table | {"weather": table["weather"].dictionary_encode(), "notes": pa.array([[1]] * 5)})


def _comma(cell):
    return cell.replace(".", ",")


SAVED = {
    "semicolons": text_of(delimiter=";"),
    "decimal commas": text_of(changed("profit", _comma, changed("in_stock", _comma)), delimiter=";"),
    "tabs": text_of(delimiter="\t"),
    "byte-order mark": "\ufeff" + text_of(),
    "UTF-16": text_of(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "CRLF": text_of(lineterminator="\r\n"),
    "CR": text_of(lineterminator="\r"),
    "all quoted": text_of(quoting=csv.QUOTE_ALL),
    "other headers": text_of(header=[f" {name.replace('_', ' ').title()} " for name in HEADER]),
    "spaces after commas": text_of().replace(",", ", "),
    "empty rows": text_of([[], ROWS[0], [""] * 8, *ROWS[1:], [""] * 3, []]),
    "a title": "Decisions, all shops\n\n" + text_of(),
    "no last newline": text_of().rstrip(),
    "TRUE": text_of().replace("true", "TRUE").replace("false", "False"),
    "flags as numbers": text_of().replace("true", "1").replace("false", "0"),
    "flags as letters": text_of().replace("true", "t").replace("false", "f"),
    "shuffled": text_of(random.Random(0).sample(ROWS, 5)),
    "dates by day": text_of(_dates("%d.%m.%Y")),
    "dates by month": text_of(_dates("%m/%d/%Y")),
    "timestamps": text_of(_dates("%Y-%m-%dT08:00:00Z")),
    "timestamps in UTC": text_of(_dates("%Y-%m-%d 08:00:00 UTC")),
    "years of two digits": text_of(changed("day", ["30.12.99", "31.12.99", "01.01.00", "30.12.99", "31.12.99"])),
    "times as numbers": text_of(changed("day", ["9", "10", "11", "9", "10"])[::-1]),
    "other columns": text_of([[*row, "two\nlines, and é"] for row in ROWS], [*HEADER, "notes"]),
    "mixed line ends": text_of().replace("\n", "\r\n", 2),
    "other spellings of names": text_of(
        changed(
            "shop",
            ["North", "north ", "NORTH", "sou\u0301th", "so\u00fath"],
            changed("weather", ["sun", "rain", "SUN", "rain", "sun"]),
        )
    ),
    "ids as 7 and 7.0": text_of(changed("shop", ["7", "7.0", "7.00", "8", "8.0"])),
    "ids that differ in their zeros": text_of(changed("shop", ["007", "007", "007", "07", "07"])),
    "Parquet": _typed_table(),
    "UUIDs": _typed_table().set_column(0, "shop", pa.array([b"\xff" * 16] * 2 + [b"\xfe" * 16] * 3, pa.uuid())),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_rows_of_a_clean_one(read, way):
    assert read(SAVED[way])[:2] == read(text_of())[:2]


def test_without_times_interleaved_episodes_keep_the_files_order(read):
    assert read(text_of([ROWS[i] for i in (3, 0, 1, 4, 2)]), time=None)[1] == read(text_of())[1]


REFUSED = {
    "row 3, column in_stock: the value is missing": with_cell(1, "in_stock", ""),
    "row 4, column profit: 'NULL' stands for a missing value": with_cell(2, "profit", "NULL"),
    "row 2, column shop: the value is missing": with_cell(0, "shop", " "),
    "row 6, column weather: the value is missing": "Title\n\n" + with_cell(2, "weather", ""),
    "row 3, column in_stock: '2 pcs' is not a plain number": with_cell(1, "in_stock", "2 pcs"),
    "row 3, column in_stock: 'inf' is missing, infinite": with_cell(1, "in_stock", "inf"),
    "row 5, column profit: '1,200' may have a decimal comma or a thousands": text_of(
        changed("profit", ["10", "2", "7", "1,200", "2"], changed("in_stock", "12345"))
    ),
    "row 5, column profit: '1,2' has a decimal comma, unlike others": with_cell(3, "profit", "1,2"),
    "row 3, column profit: '€2' is in another currency": text_of(changed("profit", ["$1", "€2", "$3", "4", "$5"])),
    "row 3, column day: '2024-01-30' is also the time of row 2": with_cell(1, "day", "2024-01-30"),
    "row 3, column day: 'soon' is not a number, nor a date": with_cell(1, "day", "soon"),
    "may begin with the day or with the month": text_of(
        changed("day", [f"{d}/2024" for d in ("01/02", "02/01", "03/03", "01/02", "02/01")])
    ),
    "row 2, column closed_down: 'true' ends the episode, but row 3 goes on": with_cell(0, "closed_down", "true"),
    "has no column profit. Did you mean profits?": text_of().replace("profit", "profits"),
    "has 2 columns that could be profit": text_of([[*row, "0"] for row in ROWS], [*HEADER, "profit"]),
    "row 7: it has 2 cells, but the header has 8": text_of([*ROWS, ["Total", "17.5"]]),
    "row 3, column profit: '1.200' may have a decimal point or a thousands": text_of(
        changed("profit", ["950", "1.200", "12.500", "1", "2"], changed("in_stock", "12345")), delimiter=";"
    ),
    "row 2, column in_stock: 'NA' is not a plain number": text_of(changed("in_stock", ["NA", "1.5", "NA", "NA", "2"])),
    "'11.2023' may be a number or a date": text_of(
        changed("day", ["11.2023", "12.2023", "01.2024", "1.2024", "2.2024"])
    ),
    "row 3: a quote is not closed": text_of(
        [[*row, "big" if row is ROWS[1] else ""] for row in ROWS], [*HEADER, "notes"]
    ).replace("big", '"big'),
    "row 5, column weather: 'NULL'": text_of([ROWS[0], [], [""] * 3, changed("weather", lambda _: "NULL")[1]]),
    "row 3: it has 9 cells": with_cell(1, "profit", "1,5").replace('"', ""),
    "row 4, column shop: 'n/a'": with_cell(2, "shop", "n/a").replace("\n", "\r\n", 2),
    "'NORTH' and 'north' name one episode": text_of([*ROWS[:2], ["NORTH", *ROWS[1][1:]]]),
    "has no rows below its header": text_of([]),
    "logs.csv is empty": "",
    "is not UTF-8 text": text_of().encode("utf-16-le"),
    "row 2, column shop: '1.23457E+15' is a code": text_of().replace("north", "1.23457E+15"),
    "row 3, column weather: '4,00638E+12' is a code": with_cell(1, "weather", "4,00638E+12"),
    "row 2, column decision: '4.00638E+12' is a code": text_of(changed("decision", ["4.00638E+12", *"1122"])),
    "Save it as UTF-8": text_of().replace("sun", "été").encode("latin-1"),
    "row 2, column profit: the value is missing": _typed_table().set_column(6, "profit", pa.array([1, None, 2, 3, 4])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_fault_is_refused_with_its_place(read, message):
    with pytest.raises(BadInput) as refusal:
        read(REFUSED[message])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": None, "episode": []}, "Set dataset.columns.episode, reward"),
        ({"observations": ["in_stock", "profit"]}, "names profit twice"),
        ({"observations": [f"c{number}" for number in range(1000)]}, "at most 1,000"),
    ],
)
def test_columns_that_cannot_work_are_refused(read, columns, message):
    with pytest.raises(BadInput, match=message):
        read(text_of(), **columns)


@pytest.mark.parametrize(
    ("cells", "space", "choices", "stored"),
    [
        ("1 2 3 3 2", spaces.Discrete(3, start=1), [], [0, 1, 2]),
        ("0 50 200 0 0", spaces.Discrete(3), [0, 50, 200], [0, 1, 2]),
        ("40012345 40012346 40012349 40012345 40012345", spaces.Discrete(3), [40012345, 40012346, 40012349], [0, 1, 2]),
        ("0.5 1 2.5 1.25 1.5", spaces.Box(0.5, 2.5, (1,)), [], [[-1], [-0.5], [1]]),
    ],
)
def test_numbers_are_choices_or_amounts(read, cells, space, choices, stored):
    spec, rows, _ = read(text_of(changed("decision", cells.split())))
    assert (spec.actions, spec.columns.choices, rows["action"][:3]) == (space, choices, stored)


def test_names_keep_the_meaning_that_they_have_for_a_trained_policy(read):
    trained = read(text_of())[0]
    spec, rows, _ = read(text_of([ROWS[0], ROWS[2]]), trained)  # alone, sun would be 0, and wait 1
    assert (spec, rows["observation.categories"], rows["action"][:2]) == (trained, [[1]] * 3, [2, 1])
    with pytest.raises(BadInput, match="row 3, column weather: 'snow' is new to the policy, which knows rain, sun"):
        read(with_cell(1, "weather", "snow"), trained)
    with pytest.raises(BadInput, match="in its order: in_stock, weather, open"):
        read(text_of(), trained, observations=["open", "weather", "in_stock"])

    trained = read(text_of(changed("decision", ["0", "50", "200", "0", "0"])))[0]
    with pytest.raises(BadInput, match=r"decision, row 4: 100.0 is not among the policy's actions"):
        read(text_of(changed("decision", ["0", "50", "100", "0", "0"])), trained)


def test_a_few_amounts_beyond_a_trained_policys_bounds_are_clipped_and_many_are_refused(read):
    def table(amounts):
        return text_of([["a", day, 1, "sun", 1, amount, 0, 0] for day, amount in enumerate(amounts)])

    trained = read(table(np.linspace(1, 2, 100)))[0]
    assert read(table([2.1, *np.linspace(1, 2, 99)]), trained)[1]["action"][:2] == [[1], [-1]]
    with pytest.raises(BadInput, match="is outside Box"):
        read(table(np.linspace(1, 3, 100)), trained)


def test_rows_that_have_names_are_never_read_by_position(read):
    columns = read(text_of())[0].columns
    frame = pd.DataFrame({"open": [1, 0], "weather": ["sun", "rain"], "in_stock": [2, 3]})
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("logs", database, index=False)
        database.row_factory = sqlite3.Row
        fetched = database.execute("SELECT * FROM logs").fetchall()

    class AsPolars(collections.UserDict):
        columns, keys = list(frame), property()

    tuples, records = list(frame.itertuples(index=False)), frame.to_records(index=False)
    for rows in (frame, tuples, fetched, records, pa.table(frame), AsPolars(frame.to_dict("list"))):
        assert columns.encode(rows).tolist() == [[2, 1, 1], [3, 0, 0]]
    for row in (frame.iloc[0], tuples[0], fetched[0], records[0]):
        assert columns.encode(row).tolist() == [2, 1, 1]


def test_a_row_by_names_takes_categories_by_name_and_an_array_also_by_index(read):
    columns = read(text_of())[0].columns
    for row in (
        {"Open": "TRUE", "weather": "sun", "in_stock": 2, "notes": ""},
        [2, "sun", True],
        np.array([2.0, 1, 1]),
    ):
        assert columns.encode(row).tolist() == [2, 1, 1]
    with pytest.raises(BadInput, match="weather is 1, but the logs had only rain, sun"):
        columns.encode({"open": 1, "weather": 1, "in_stock": 2})
