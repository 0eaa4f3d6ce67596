"""A table of several files, on this disk or elsewhere."""

import gzip
import tempfile

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

from stampede.datasets.tables import reader, table
from stampede.errors import BadInput
from tests.datasets.reading import read, write_table
from tests.service.test_s3 import s3  # noqa: F401

COLUMNS = {"episode": ["shop"], "time": "day", "observations": ["x"], "action": ["a"], "reward": "r"}


def day(number):
    return {"shop": ["007", "07"], "day": [number] * 2, "x": [1, 2], "a": [0, 1], "r": [number, 100 + number]}


def rewards(path, **columns):
    return read(path, COLUMNS | columns, endings="terminated")[1]["reward"].tolist()


@pytest.fixture
def daily(tmp_path):
    folder = tmp_path / "it's [new] *"
    write_table(folder / "day-9.csv", **day(9))
    write_table(folder / "day-10.csv", ";", **dict(reversed(day(10).items())))
    write_table(folder / "day-12.csv", **{name: [] for name in day(12)})
    (folder / "_SUCCESS").touch()
    (folder / ".day-9.csv").write_text("an editor's copy")
    return folder


def test_a_folder_of_daily_files_is_one_table(daily, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 1)  # each row is a piece
    assert rewards(daily) == rewards(daily, time=None) == [9, 10, 109, 110]
    assert rewards(daily / "day-9.csv") == [9, 109]


def test_a_pattern_names_files_which_may_be_compressed_or_empty(tmp_path, daily):
    for file in daily.glob("day*"):
        (tmp_path / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    (tmp_path / "day-11.csv").touch()
    assert rewards(tmp_path / "day-*") == [9, 10, 109, 110]
    with pytest.raises(BadInput, match="there is no file"):
        rewards(tmp_path / "week-*")


def test_a_fault_is_named_with_its_file(daily):
    write_table(daily / "day-11.csv", **day(11) | {"day": [11, 9]})
    with pytest.raises(BadInput, match=r"day-11.csv, row 3, column day: '9' is also the time of row 3 in .*day-9.csv"):
        rewards(daily)


def test_files_whose_names_do_not_give_their_order_need_times(tmp_path):
    write_table(tmp_path / "31.01.2024.csv", **day(1))
    write_table(tmp_path / "01.02.2024.csv", **day(2))
    with pytest.raises(BadInput, match=r"Set dataset\.columns\.time"):
        rewards(tmp_path, time=None)


def test_partitioned_parquet_gets_columns_from_its_folders(tmp_path):
    table = pa.concat_tables([pa.table(day(10)), pa.table(day(9))])
    pyarrow.parquet.write_to_dataset(table, tmp_path / "r=5", partition_cols=["shop", "day"])
    assert rewards(tmp_path / "r=5") == rewards(tmp_path / "r=5/*/*/*.parquet") == [9, 10, 109, 110]


def test_a_folder_above_the_path_gives_a_column_too(tmp_path):
    (folder := tmp_path / "shop=north").mkdir()
    pyarrow.parquet.write_table(pa.table(day(1) | {"day": [2, 1]}).drop_columns("shop"), folder / "logs.pq")
    assert rewards(folder) == [101, 1]


def test_numbers_in_parquet_do_not_follow_the_decimal_comma_of_its_text(tmp_path):
    pyarrow.parquet.write_table(pa.table(day(1) | {"x": ["1,5", "2"], "r": [1.125, 2.375]}), tmp_path / "logs.parquet")
    assert rewards(tmp_path) == [1.125, 2.375]


@pytest.mark.parametrize(
    "text",
    [
        "{header}\r\n{one}\n{two}\r\n",
        '"Sales\nby day",,,,,\n{header}\n{one}\n{two}\n',
        '{header}"a long\nname"\n{one}\n{two}\n',
        '{header}size"\n{one}5"\n{two}\n',
        "\ufeff{header}\n{one}\n\ufeff{header}\n{two}\n",
    ],
)
def test_no_row_is_lost_with_the_header_and_no_header_becomes_a_row(tmp_path, text):
    text = text.format(header="shop,day,x,a,r,", one="A,1,0,0,1,", two="A,2,0,0,2,")
    (tmp_path / "1.csv").write_bytes(text.encode())
    (tmp_path / "2.csv").write_text("\n")  # as pandas saves a day without rows
    assert rewards(tmp_path) == [1, 2]


def test_a_uri_is_read_through_fsspec_and_leaves_no_copy(tmp_path, daily, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    files = fsspec.filesystem("memory")
    files.pipe({f"/daily-logs/{file.name}": file.read_bytes() for file in daily.iterdir()})
    assert rewards("memory://daily-logs") == rewards("memory://daily-logs/*.csv") == [9, 10, 109, 110]
    files.rm("/daily-logs", recursive=True)
    assert not list(scratch.iterdir())


def test_column_names_stay_text(tmp_path):
    name = "x\"'); DROP TABLE loaded; -- $path ?"
    write_table(tmp_path / "logs.csv", **day(1), **{name: [5, 6]})
    pyarrow.parquet.write_table(pa.table(day(2) | {name: [7, 8]}), tmp_path / "logs.parquet")
    _, rows, _ = read(tmp_path, COLUMNS | {"observations": [name]}, endings="terminated")
    assert rows["observation"][:, 0].tolist() == [5, 7, 6, 8]


def test_duckdb_may_not_fetch_or_load_extensions(daily):
    with table._connect(daily) as database:
        asked = "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
        assert database.execute(asked).fetchall() == [(False, False)]


@pytest.mark.thorough
def test_a_folder_in_s3(s3, daily):  # noqa: F811
    s3.mkdir("logs")
    s3.pipe({f"logs/daily/{file.name}": file.read_bytes() for file in daily.iterdir()})
    assert rewards("s3://logs/daily/") == rewards("s3://logs/daily/*.csv") == [9, 10, 109, 110]
    assert rewards("s3://logs/daily/day-9.csv") == [9, 109]
    with pytest.raises(BadInput, match="there is no file s3://mistyped/daily"):
        rewards("s3://mistyped/daily")


def test_links_are_followed_and_no_file_counts_twice(tmp_path):
    write_table(tmp_path / "logs/1/day.csv", **day(1))
    write_table(tmp_path / "archive/day.csv", **day(2))
    for link, target in {"logs/2": "archive", "logs/latest": "logs/1", "logs/1/up": "logs", "data": "logs"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    for path in ("logs", "data", "logs/*/*.csv"):
        assert rewards(tmp_path / path, time=None) == [1, 2, 101, 102]


@pytest.mark.parametrize("log", ["_delta_log/000.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_a_folder_that_keeps_old_versions_of_its_rows_is_refused(daily, log):
    (daily / log).parent.mkdir()
    (daily / log).touch()
    with pytest.raises(BadInput, match="keeps files of its old versions"):
        rewards(daily)


def test_a_packed_file_is_not_left_out_of_a_folder_in_silence(daily):
    (daily / "day-9.csv.zip").touch()  # it has been unpacked
    assert rewards(daily) == [9, 10, 109, 110]
    (daily / "day-8.csv.bz2").touch()
    with pytest.raises(BadInput, match=r"day-8\.csv\.bz2 would be left out"):
        rewards(daily)
