"""Finding the wanted columns in a file as a database or a spreadsheet has saved it."""

import csv
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from stampede.datasets.tables.cells import Cells, dot_is_decimal
from stampede.envs.columns import find_column, plain
from stampede.errors import BadInput

_HEADER_LINES = 50  # among which the header is looked for
_LONGEST_LINE = 1 << 20  # bytes
_DELIMITERS = ",;\t|"
_MEMORY_FOR_A_BYTE = 8  # of a CSV file
_MEMORY_FOR_A_CELL = 32  # of a Parquet file


def read_columns(path: Path, names: Sequence[str]) -> dict[str, Cells]:
    """By the names that were asked for, without the rows in which all of them are empty."""
    try:
        with path.open("rb") as file:
            columns = _parquet(path, file, names) if path.suffix.lower() == ".parquet" else _csv(path, file, names)
    except (OSError, csv.Error, pa.ArrowException) as error:
        advice = " Save it as UTF-8." if "UTF8" in str(error) else ""
        raise BadInput(f"Cannot read {path}: {str(error).splitlines()[0]:.300}.{advice}") from None
    empty = np.logical_and.reduce([np.asarray(pc.is_null(cells.values)) for cells in columns.values()])
    if empty.all():
        raise BadInput(f"{path} has no rows below its header.")
    return {name: cells.without(empty) for name, cells in columns.items()} if empty.any() else columns


def _parquet(path: Path, file: IO[bytes], names: Sequence[str]) -> dict[str, Cells]:
    parquet = pyarrow.parquet.ParquetFile(file)
    found, rows = (
        [find_column(name, parquet.schema_arrow.names, str(path)) for name in names],
        parquet.metadata.num_rows,
    )
    _check_size(path, _MEMORY_FOR_A_CELL * rows * len(names))
    table = parquet.read(list(dict.fromkeys(found)))
    numbers = np.arange(1, rows + 1)
    return {name: Cells.of(str(path), name, table[own], numbers) for name, own in zip(names, found, strict=True)}


def _csv(path: Path, file: IO[bytes], names: Sequence[str]) -> dict[str, Cells]:
    """Every cell is read as text, and rows are numbered as a spreadsheet shows them."""
    _check_size(path, _MEMORY_FOR_A_BYTE * path.stat().st_size)
    number, delimiter, header = _find_header(path, file, names)
    places = [str(header.index(find_column(name, header, str(path)))) for name in names]
    if (start := file.tell()) == path.stat().st_size:
        raise BadInput(f"{path} has no rows below its header.")
    blank: list[int] = []
    ragged: list[Any] = []

    def on_odd_row(row: Any) -> str:
        if row.text.strip(f' \t"{delimiter}'):
            ragged.append(row)
            return "error"
        blank.append(row.number - 1)
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            file,
            pyarrow.csv.ReadOptions(use_threads=False, column_names=list(map(str, range(len(header))))),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_odd_row
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(places, pa.string()), include_columns=list(dict.fromkeys(places))
            ),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise BadInput(
            f"{path}, row {number + ragged[0].number}: it has {ragged[0].actual_columns} cells, but the header has "
            f"{len(header)}. Is it a footer, or does a {delimiter!r} in a value lack quotes? {ragged[0].text!r:.200}"
        ) from None
    rows = number + 1 + np.delete(np.arange(len(table) + len(blank)), blank)
    file.seek(start)
    if sum(block.count(b"\n") for block in iter(lambda: file.read(_LONGEST_LINE), b"")) > len(table) + len(blank):
        _check_quotes(path, number, delimiter)
    columns = {name: Cells.of(str(path), name, table[place], rows) for name, place in zip(names, places, strict=True)}
    decimal = dot_is_decimal(columns.values(), delimiter)
    return {name: dataclasses.replace(cells, dot_is_decimal=decimal) for name, cells in columns.items()}


def _check_quotes(path: Path, header: int, delimiter: str) -> None:
    """For a file in which a value spans lines. Arrow lets a quote that is never closed swallow the rows after it."""
    row = header
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        try:
            for _ in csv.reader(itertools.islice(file, header, None), delimiter=delimiter, strict=True):
                row += 1
        except csv.Error:
            raise BadInput(f"{path}, row {row + 1}: a quote is not closed where its value ends.") from None


def _find_header(path: Path, file: IO[bytes], names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most of the `names`. Leaves `file` after that line."""
    lines = file.read(_LONGEST_LINE).splitlines(keepends=True)[:_HEADER_LINES] or [b""]
    wanted, candidates = set(map(plain, names)), []
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        cells = next(csv.reader([line.decode("utf-8-sig", "replace")], delimiter=delimiter, skipinitialspace=True), [])
        candidates.append((len(wanted & set(map(plain, cells))), len(cells), -index, delimiter, cells))
    matches, _, index, delimiter, header = max(candidates)
    if matches < len(wanted) and any(sign in "".join(header) for sign in "\ufffd\0"):
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    file.seek(sum(map(len, lines[: 1 - index])))
    return 1 - index, delimiter, header


def _check_size(path: Path, needed: int) -> None:
    if needed > (memory := psutil.virtual_memory().total):
        raise BadInput(
            f"Reading {path} could take {needed / 1e9:,.1f} GB of memory, but this machine has {memory / 1e9:,.1f} GB. "
            "Use fewer rows or columns, or save it in D4RL's layout, which is read in pieces."
        )
