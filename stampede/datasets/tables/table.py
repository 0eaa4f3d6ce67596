"""The wanted columns of a table's files in a DuckDB database, which keeps on disk what does not fit its memory."""

import bisect
import contextlib
import functools
import itertools
import math
import resource
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from stampede.arrays import Array
from stampede.datasets.tables import number_forms
from stampede.datasets.tables.files import File, fetch_files
from stampede.datasets.tables.formats import Csv, Parquet, places_of
from stampede.envs.spaces.names import name_key
from stampede.errors import BadInput
from stampede.machine import usable_cpus, usable_memory

_MOST_MEMORY = 2_000_000_000
_MEMORY_FOR_A_THREAD = 250_000_000
_MOST_FRACTIONS = 100
_SAMPLED_CELLS = 200_000
_EMPTY_BYTES = 5  # an empty file may still have a byte order mark and a line break
_WHOLE = r"-?(0|[1-9]\d*)"
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # Unicode has none beyond
# Trimming is slow, so `trimmed` skips the cells that begin and end with a visible ASCII character.
# `whole` raises a conversion error for a cell such as 007 or 1.200, whose meaning depends on its column.
_MACROS = """CREATE MACRO trimmed(text) AS if(
    ascii(text) BETWEEN 33 AND 126 AND ascii(text[-1]) BETWEEN 33 AND 126,
    text, nullif(trim(text, '{spaces}'), ''));
    CREATE MACRO whole(text, point_is_decimal) AS if(
    ascii(text) <= 48 AND strlen(text) > 1 AND regexp_matches(text, '^ *0[0-9]')
    OR NOT point_is_decimal AND contains(text, '.'), 'no number', text)::DOUBLE"""
_NO_EXTENSIONS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class Table:
    """The view `cells` has each row's `id`, which counts through the files, and `c0`, `c1`, ... for the `names`.

    A column is text, without the spaces around it and null where it is empty, unless its name is among `numbers`.
    """

    def __init__(
        self,
        source: str,
        names: Sequence[str],
        as_text: Collection[str],
        action: Collection[str],
        trims_marks: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        """The columns `as_text` are never read as numbers. Those of the `action` are only if they clearly hold amounts,
        or if there are several and all hold plain numbers.

        With `trims_marks`, a byte order mark around a cell is trimmed as a space is.
        """
        self.origin, self.names, self.numbers = source, list(names), set[str]()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stampede-")))
        self.files = fetch_files(source, folder)
        self.database = stack.enter_context(_connect(folder))
        self.query(number_forms.MACROS + _MACROS.format(spaces=_SPACES + "\ufeff" * trims_marks))
        filled = [file for file in self.files if file.path.stat().st_size > _EMPTY_BYTES]
        self._readers = list(map(self._reader, filled or self.files))
        self.starts: list[int] = []  # the id of each file's first row

        self.decimal: str | None = "."
        self._whole = set[str]()  # the `numbers` that are text in the files, and integers in the first rows
        self._load(max(100, _SAMPLED_CELLS // len(names)))
        candidates = [name for name in names if name not in as_text]
        self.decimal = self._decimal_mark(candidates)
        # DuckDB parses numbers far quicker than it stores their text. If a later cell is no plain number, the
        # table is loaded again with fewer columns as numbers.
        plain = self._plain(candidates)
        if len(action) == 1 or not plain.issuperset(action):
            plain -= {name for name in action if not self._holds_amounts(name)}
        self._whole = self._matching([name for name in plain if self.type_of(name) == "VARCHAR"], _WHOLE)
        for numbers in dict.fromkeys(map(frozenset, (plain, plain - self._whole, ()))):
            self.numbers = set(numbers)
            with contextlib.suppress(duckdb.ConversionException):
                self._load()
                break
        self.rows: int = self.value("SELECT count(*) FROM cells")
        if not self.rows:
            raise BadInput(f"{source} has no rows below its header.")

    def column(self, name: str) -> str:
        return f"c{self.names.index(name)}"

    def type_of(self, name: str) -> str:
        """The column's SQL type in the first file."""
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
            cursor.execute("SET max_streaming_buffer_size = '64MB'")
            yield from cursor.sql(sql).to_arrow_reader(rows)

    @functools.cached_property
    def finite(self) -> set[str]:
        """The columns among `numbers` in which float32 can hold every cell."""
        return self._fulfilling(list(self.numbers), number_forms.is_finite)

    def locate(self, row: int) -> tuple[str, int]:
        """The file of the row with that id, and its number there."""
        index = bisect.bisect_right(self.starts, row) - 1
        return self._readers[index].file.name, self._readers[index].row_number(int(row) - self.starts[index])

    def _reader(self, file: File) -> Csv | Parquet:
        with _readable(file.name):
            inner = [name for name in self.names if name not in file.partitions]
            return (Parquet if file.path.suffix == ".parquet" else Csv)(self.database, file, inner)

    def _load(self, most: int | None = None) -> None:
        kinds = (f"{self.column(name)} {'DOUBLE' if name in self.numbers else 'VARCHAR'}" for name in self.names)
        self.query(f"CREATE OR REPLACE TABLE loaded ({', '.join(kinds)})")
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
                    reader.tidy()
                    rows += self._insert(reader, places, limit)
            if rows == most:
                break
        self._create_view()

    def _create_view(self) -> None:
        """The view `cells` leaves out empty rows, and the header where it is repeated, as in files that were joined."""
        reader, empty = self._readers[0], " AND ".join(f"{self.column(name)} IS NULL" for name in self.names)
        places = {} if self.numbers else dict(zip(self.names, places_of(self.names, reader), strict=True))
        header = {name: reader.header[place].strip() for name, place in places.items() if isinstance(place, int)}
        repeated = " AND ".join(f"{self.column(name)} = ?" for name in header) or "false"
        # A condition on all columns would slow every query of a wide table, so the rows are listed once.
        skipped = f"SELECT rowid AS id FROM loaded WHERE ({empty}) OR ({repeated})"
        self.query(f"CREATE OR REPLACE TABLE skipped AS {skipped}", *header.values())
        kept = "rowid NOT IN (FROM skipped)" if self.query("FROM skipped LIMIT 1") else "true"
        self.query(f"CREATE OR REPLACE VIEW cells AS SELECT rowid AS id, * FROM loaded WHERE {kept}")

    def _insert(self, reader: Csv | Parquet, places: list[int | str], limit: str) -> int:
        parsed = self.numbers - self._whole
        numbers = [place for name, place in zip(self.names, places, strict=True) if name in parsed]
        source, bound = reader.source([place for place in numbers if isinstance(place, int)], self.decimal or ".")
        cells = []
        for name, place in zip(self.names, places, strict=True):
            if isinstance(place, str):
                cell, bound = f"${self.column(name)}", bound | {self.column(name): place}
            else:
                cell = reader.cell(place, name in parsed)
            cells.append(f"{cell} AS {self.column(name)}")
        forms = dict.fromkeys(self.numbers, f"whole({{}}, {self.decimal == '.'})") | dict.fromkeys(parsed, "{}")
        kept = (forms.get(name, "trimmed({})").format(self.column(name)) for name in self.names)
        insert = f"INSERT INTO loaded SELECT {', '.join(kept)} FROM (SELECT {', '.join(cells)} FROM {source} {limit})"
        return self.database.execute(insert, bound).fetchall()[0][0]

    def _decimal_mark(self, names: list[str]) -> str | None:
        """The mark that the first rows show. It is empty if they show none, and None if that leaves it in doubt."""
        cells = f"(SELECT unnest([{', '.join(map(self.column, names))}]::VARCHAR[]) AS text FROM cells)"
        marks = [mark for mark in ".," if self.value(f"SELECT bool_or({number_forms.shows_mark(mark)}) FROM {cells}")]
        if len(marks) == 1:
            return marks[0]
        return None if marks or any(reader.delimiter == ";" for reader in self._readers) else ""

    def _plain(self, names: list[str]) -> set[str]:
        """The columns whose first rows hold only plain numbers."""
        commas_clash = self.decimal == "," and any(reader.delimiter in ("", ",") for reader in self._readers)
        if not self.decimal or commas_clash:
            return self._matching(names, _WHOLE)
        return self._matching(names, rf"{_WHOLE}([{self.decimal}]\d+)?([eE][-+]?\d+)?")

    def _matching(self, names: list[str], pattern: str) -> set[str]:
        return self._fulfilling(names, lambda column: f"regexp_full_match({column}, '{pattern}')")

    def _fulfilling(self, names: list[str], condition: Callable[[str], str]) -> set[str]:
        """The columns in which every cell fulfils the SQL that `condition` gives for that column."""
        tests = (f"bool_and({condition(self.column(name))})" for name in names)
        return set(itertools.compress(names, self.query(f"SELECT {', '.join(tests)} FROM cells")[0] if names else ()))

    def _holds_amounts(self, name: str) -> bool:
        """Whether the first rows have too many different fractions for choices."""
        column = self.column(name)
        fractions = f"SELECT count(DISTINCT {column}) FROM cells WHERE regexp_matches({column}, '[.,]0*[1-9]')"
        return bool(self.value(fractions) > _MOST_FRACTIONS)


@contextlib.contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.ConversionException:
        raise
    except (duckdb.Error, OSError, EOFError) as error:
        raise BadInput(f"Cannot read {name}: {str(error).splitlines()[0]:.300}") from None


def _connect(folder: Path) -> duckdb.DuckDBPyConnection:
    """DuckDB gets a quarter of the memory, since the steps that it hands over may be kept in the rest."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    memory = min(_MOST_MEMORY, min([usable_memory(), *(limit for limit in limits if limit > 0)]) // 4)
    threads = max(1, min(usable_cpus(), memory // _MEMORY_FOR_A_THREAD))
    room: dict[str, Any] = {"memory_limit": f"{memory}B", "threads": threads, "temp_directory": str(folder / "spilled")}
    database = duckdb.connect(config={**_NO_EXTENSIONS, **room})
    # A cache could hold a file that has since been rewritten, and a progress bar would garble the run's output.
    database.execute("SET enable_external_file_cache = false; SET enable_progress_bar = false")
    database.create_function("name_key", name_key, ["VARCHAR"], "VARCHAR")
    database.create_function("text_of_bytes", lambda data: data.decode(errors="backslashreplace"), ["BLOB"], "VARCHAR")
    return database
