"""How DuckDB reads one file. Columns are named by their place and all else is bound, so no text of a user's is SQL."""

import codecs
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import duckdb
import fsspec

from stampede.datasets.tables.files import File
from stampede.envs.spaces.names import find_column, plain
from stampede.errors import BadInput

_HEADER_LINES = 50  # the header is looked for among so many first lines
_LONGEST_LINE = 1 << 20
_QUOTES = "quote = '\"', escape = '\"', comment = ''"
_DELIMITERS = ",;\t|"
_OPEN_QUOTE = re.compile(r'(^|[,;|\t])"[^"]*$')
_PARQUET = "read_parquet($path, hive_partitioning = false)"

Query = tuple[str, dict[str, Any]]


class Parquet:
    delimiter = ""

    def __init__(self, database: duckdb.DuckDBPyConnection, file: File, names: Sequence[str]) -> None:
        self.file, self._bound = file, {"path": str(file.path)}
        described = database.execute(f"DESCRIBE FROM {_PARQUET}", self._bound).fetchall()
        self.header, self.types = [column[0] for column in described], [column[1] for column in described]

    def source(self, numbers: Collection[int], decimal: str) -> Query:
        return _PARQUET, self._bound

    def cell(self, place: int, number: bool) -> str:
        cell, kind = f"#{place + 1}", self.types[place]
        if number:
            return f"{cell}::DOUBLE"
        if kind in ("BLOB", "UUID"):
            return f"text_of_bytes({cell}::BLOB)"
        return f"make_timestamp(epoch_us({cell}))::VARCHAR" if kind.endswith("TIME ZONE") else f"{cell}::VARCHAR"

    def row_number(self, index: int) -> int:
        return index + 1


class Csv:
    def __init__(self, database: duckdb.DuckDBPyConnection, file: File, names: Sequence[str]) -> None:
        """The header is the first line that has all `names`, or else the one that has the most."""
        self.file, wanted = file, set(map(plain, names))
        with fsspec.open(file.path, "rb", "infer") as data:
            is_utf16 = data.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell and Excel may save
        self._encoding = "utf-16" if is_utf16 else "utf-8-sig"
        with self._open() as text:
            lines = list(itertools.islice(iter(lambda: text.readline(_LONGEST_LINE), ""), _HEADER_LINES))
        if not "".join(lines).strip():
            raise BadInput(f"{file.name} is empty.")
        found = []
        for start in range(len(lines)):
            end = _end_of_row(lines, start)
            for delimiter in _DELIMITERS:
                header = _cells("".join(lines[start:end]), delimiter)
                found.append((len(wanted & set(map(plain, header))), len(header), -end, delimiter, header))
            if max(found)[0] == len(wanted):
                break
        matches, _, end, self.delimiter, self.header = max(found)
        self._above, self._tidied = -end, False
        if matches < len(wanted) and any(sign in lines[self._above - 1] for sign in "\ufffd\0"):
            raise BadInput(f"{file.name} is not UTF-8 text. Save it as CSV in UTF-8.")
        self.types = ["VARCHAR"] * len(self.header)
        self._wanted = [place for place, name in enumerate(self.header) if plain(name) in wanted]
        # DuckDB would skip rows along with these lines if a quote spans them, or if they end in different ways.
        endings = {line[len(line.rstrip("\r\n")) :] for line in lines[: self._above + 1]}
        if is_utf16 or len(endings) > 1 or any(line.count('"') % 2 for line in lines[: self._above]):
            self.tidy()

    def source(self, numbers: Collection[int], decimal: str) -> Query:
        columns = {f"f{place}": "DOUBLE" if place in numbers else "VARCHAR" for place in range(len(self.header))}
        return (
            f"read_csv($path, auto_detect = false, header = false, hive_partitioning = false, {_QUOTES}, "
            "skip = $skip, delim = $delimiter, decimal_separator = $decimal, columns = $columns)"
        ), {
            "path": str(self.file.path.with_suffix(".tidy") if self._tidied else self.file.path),
            "skip": 0 if self._tidied else self._above,
            "delimiter": self.delimiter,
            "decimal": decimal,
            "columns": columns,
        }

    def cell(self, place: int, number: bool) -> str:
        return f"f{place}"

    def row_number(self, index: int) -> int:
        """The number that a spreadsheet shows for the row at `index`, which leaves empty lines uncounted."""
        return next(itertools.islice((number for number, cells in self._rows() if cells), index, None))

    def tidy(self) -> None:
        """For a file that DuckDB cannot read: names the row at fault, or else writes a copy with uniform lines."""
        width = len(self.header)
        # A quote that is not closed swallows the rows after it, so quotes are checked if a value spans lines.
        spans_lines = any("\n" in cell or "\r" in cell for _, cells in self._rows() for cell in cells)
        with self.file.path.with_suffix(".tidy").open("w", encoding="utf-8", newline="") as copy:
            writer = csv.writer(copy, delimiter=self.delimiter)
            for number, cells in self._rows(strict=spans_lines):
                where = f"{self.file.name}, row {number}"
                if "".join(cells).strip() and (len(cells) < width or "".join(cells[width:]).strip()):
                    raise BadInput(
                        f"{where}: it has {len(cells)} cells, but the header has {width}. Is it a footer, or does a "
                        f"{self.delimiter!r} in a value lack quotes? {self.delimiter.join(cells)!r:.200}"
                    )
                cells = cells and [*cells, *[""] * width][:width]
                if cells and any("\ufffd" in cells[place] for place in self._wanted):
                    raise BadInput(f"{where} has a character in another encoding. Save it as UTF-8.")
                writer.writerow(cells)
        self._tidied = True

    def _rows(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        number = self._above
        with self._open() as text:
            lines = itertools.islice(text, self._above, None)
            try:
                for cells in csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict):
                    yield (number := number + 1), cells
            except csv.Error:
                raise BadInput(
                    f"{self.file.name}, row {number + 1}: a quote is not closed where its value ends."
                ) from None

    def _open(self) -> Any:
        return fsspec.open(self.file.path, "rt", "infer", self._encoding, "replace", newline="")


def places_of(names: Sequence[str], reader: Csv | Parquet) -> list[int | str]:
    """For each name, its column's place in the file, or the value that the file's folders give it."""
    partitions = reader.file.partitions
    header = [*reader.header, *(key for key in partitions if key not in reader.header)]
    found = (find_column(name, header, reader.file.name) for name in names)
    return [reader.header.index(own) if own in reader.header else partitions[own] for own in found]


def _end_of_row(lines: list[str], start: int) -> int:
    """A row goes on in the next line if a quoted cell has a line break."""
    if not _OPEN_QUOTE.search(lines[start]):
        return start + 1
    quotes = itertools.accumulate(line.count('"') for line in lines[start:])
    return next((end for end, count in enumerate(quotes, start + 1) if count % 2 == 0), start + 1)


def _cells(row: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([row.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
