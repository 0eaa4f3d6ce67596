"""The wanted columns of a table's files in a DuckDB database, which keeps on disk what does not fit its memory."""

import bisect
import contextlib
import math
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from stampede.datasets.tables import number_forms
from stampede.datasets.tables.files import File, fetch_files
from stampede.datasets.tables.formats import Csv, Parquet, places_of
from stampede.envs.columns import name_key
from stampede.errors import BadInput
from stampede.tensors import Array

_MEMORY = "1GB"
_MOST_THREADS = 8  # each needs a share of that memory
_SAMPLED_CELLS = 200_000
_SPACE = " \t\r\n\xa0\u2007\u202f\u3000"
_NO_EXTENSIONS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class Table:
    """The view `cells` has each row's `id`, which counts through the files, and `c0`, `c1`, ... for the `names`.

    A column is text, without the spaces around it and null where it is empty, unless its name is among `numbers`.
    """

    def __init__(
        self, source: str, names: Sequence[str], as_text: Collection[str], stack: contextlib.ExitStack
    ) -> None:
        self.origin, self.names, self.numbers = source, list(names), set[str]()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stampede-")))
        self.files = fetch_files(source, folder)
        self.database = stack.enter_context(_connect(folder))
        self._readers = [self._reader(file) for file in self.files if file.path.stat().st_size or len(self.files) == 1]
        self.starts: list[int] = []  # the id of each file's first row

        most = max(100, _SAMPLED_CELLS // len(names))
        self.decimal: str | None = "."
        sampled = self._load(most) == most
        self.decimal = self._decimal_mark([name for name in names if name not in as_text])
        if sampled:
            # DuckDB parses numbers far quicker than it stores their text. A cell that is no plain number undoes this.
            self.numbers = {name for name in names if name not in as_text and self._is_plain(name)}
            try:
                self._load()
            except duckdb.ConversionException:
                self.numbers = set()
                self._load()
        self.rows: int = self.value("SELECT count(*) FROM cells")
        if not self.rows:
            raise BadInput(f"{source} has no rows below its header.")

    def column(self, name: str) -> str:
        return f"c{self.names.index(name)}"

    def type_of(self, name: str) -> str:
        """In the first file."""
        (place,) = places_of([name], self._readers[0])
        return self._readers[0].types[place] if isinstance(place, int) else "VARCHAR"

    def query(self, sql: str, *bound: Any) -> list[tuple[Any, ...]]:
        with _readable(self.origin):
            return self.database.execute(sql, bound).fetchall()

    def value(self, sql: str, *bound: Any) -> Any:
        return self.query(sql, *bound)[0][0]

    def arrays(self, sql: str) -> list[Array]:
        with _readable(self.origin):
            return [np.asarray(column) for column in self.database.sql(sql).to_arrow_table().columns]

    def sample(self, columns: list[str], rows: int) -> Array:
        """[row, column] of those SQL values, for about that many rows from all over the table."""
        chosen = f"hash(id) % {math.ceil(self.rows / rows)} = 0"
        return np.column_stack(self.arrays(f"SELECT {', '.join(columns)} FROM cells WHERE {chosen}"))

    def stream(self, sql: str, rows: int) -> Iterator[Any]:
        """Arrow batches of at most that many rows."""
        with _readable(self.origin), self.database.cursor() as cursor:
            yield from cursor.sql(sql).to_arrow_reader(rows)

    def locate(self, row: int) -> tuple[str, int]:
        """The file of the row with that id, and its number there."""
        index = bisect.bisect_right(self.starts, row) - 1
        return self._readers[index].file.name, self._readers[index].row_number(int(row) - self.starts[index])

    def _reader(self, file: File) -> Csv | Parquet:
        with _readable(file.name):
            inner = [name for name in self.names if name not in file.partitions]
            return (Parquet if file.path.suffix == ".parquet" else Csv)(self.database, file, inner)

    def _load(self, most: int | None = None) -> int:
        columns = list(map(self.column, self.names))
        kinds = (f"{self.column(name)} {'DOUBLE' if name in self.numbers else 'VARCHAR'}" for name in self.names)
        self.query(f"CREATE OR REPLACE TABLE loaded ({', '.join(kinds)})")
        filled = " OR ".join(f"{column} IS NOT NULL" for column in columns)
        self.query(f"CREATE OR REPLACE VIEW cells AS SELECT rowid AS id, * FROM loaded WHERE {filled}")
        self.starts, rows = [], 0
        for reader in self._readers:
            self.starts.append(rows)
            places, limit = places_of(self.names, reader), f"LIMIT {most - rows}" if most else ""
            with _readable(reader.file.name):
                try:
                    rows += self._insert(reader, places, limit)
                except duckdb.InvalidInputException:
                    if not isinstance(reader, Csv):
                        raise
                    reader.tidy([place for place in places if isinstance(place, int)])
                    rows += self._insert(reader, places, limit)
            if rows == most:
                break
        return rows

    def _insert(self, reader: Csv | Parquet, places: list[int | str], limit: str) -> int:
        numbers = [place for name, place in zip(self.names, places, strict=True) if name in self.numbers]
        source, bound = reader.source([place for place in numbers if isinstance(place, int)], self.decimal or ".")
        cells = []
        for name, place in zip(self.names, places, strict=True):
            if isinstance(place, str):
                cell, bound = f"${self.column(name)}", bound | {self.column(name): place}
            else:
                cell = reader.cell(place, name in self.numbers)
            cells.append(cell if name in self.numbers else f"nullif(trim({cell}, '{_SPACE}'), '')")
        insert = f"INSERT INTO loaded SELECT {', '.join(cells)} FROM {source} {limit}"
        return self.database.execute(insert, bound).fetchall()[0][0]

    def _decimal_mark(self, names: list[str]) -> str | None:
        """As the first rows show it. Empty if they show none, and None if they show both or have semicolons."""
        cells = f"(SELECT unnest([{', '.join(map(self.column, names))}]::VARCHAR[]) AS text FROM cells)"
        marks = [mark for mark in ".," if self.value(f"SELECT bool_or({number_forms.shows_mark(mark)}) FROM {cells}")]
        if len(marks) == 1:
            return marks[0]
        return None if marks or any(reader.delimiter == ";" for reader in self._readers) else ""

    def _is_plain(self, name: str) -> bool:
        if self.decimal is None or (self.decimal == "," and any(each.delimiter in ("", ",") for each in self._readers)):
            return False
        pattern = rf"-?(0|[1-9]\d*)({re.escape(self.decimal or '.')}\d+)?([eE][-+]?\d+)?"
        return bool(self.value(f"SELECT bool_and(regexp_full_match({self.column(name)}, ?)) FROM cells", pattern))


@contextlib.contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.ConversionException:
        raise
    except (duckdb.Error, OSError, EOFError) as error:
        raise BadInput(f"Cannot read {name}: {str(error).splitlines()[0]:.300}") from None


def _connect(folder: Path) -> duckdb.DuckDBPyConnection:
    config = _NO_EXTENSIONS | {"memory_limit": _MEMORY, "temp_directory": str(folder / "spilled")}
    database = duckdb.connect(config=config)
    (threads,) = database.execute("SELECT current_setting('threads')").fetchall()[0]
    database.execute(f"SET threads = {min(threads, _MOST_THREADS)}")
    # Files of one name are written anew, and a progress bar would land among the run's own lines.
    database.execute("SET enable_external_file_cache = false; SET enable_progress_bar = false")
    database.create_function("name_key", name_key, ["VARCHAR"], "VARCHAR")
    database.create_function("text_of_bytes", lambda data: data.decode(errors="backslashreplace"), ["BLOB"], "VARCHAR")
    database.execute(number_forms.MACROS)
    return database
