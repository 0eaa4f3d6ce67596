"""Matching the names of a table's columns, categories and actions, however people spell them.

The client imports this file, so it needs only the standard library.
"""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from stampede.errors import BadInput, nearest

FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
FLAGS_AND_DIGITS = FLAGS | {"1": 1, "0": 0}
_TYPED = str.maketrans("\u2010\u2013\u2212\u2019", "---'")  # dashes and the apostrophe, as a keyboard has them


@functools.lru_cache(4096)
def name_key(name: str) -> str:
    """A key that is the same for names that differ only in letter case, Unicode form or spacing, or as 7.0 and 7 do."""
    text = unicodedata.normalize("NFKC", name).casefold().translate(_TYPED)
    text = " ".join(re.sub("[\0\u200b\u200e\u200f\u2060\ufeff\xad]", "", text).split())  # these have no width
    return re.sub(r"^(-?\d+|\d\d:\d\d:\d\d)(\.0+|,00?)$", r"\1", text)


@functools.lru_cache(1024)
def index_of(names: tuple[Any, ...]) -> Callable[[Any], int | None]:
    """A function that finds a value's index among `names`.

    The exact spelling is tried first, since a stored policy may know several of one name, or have kept its quotes.
    """
    exact = {str(name): place for place, name in enumerate(names)}
    by_key = {name_key(form): place for name, place in exact.items() for form in (name.strip('"'), name)}
    return lambda value: exact.get(text := str(value).strip(), by_key.get(name_key(text)))


def by_name(row: Any) -> Any:
    """A row or a table as a dictionary, if it has names for its columns in any library's way. Otherwise as it is."""
    if hasattr(row, "_asdict"):  # named tuples, and the rows of SQLAlchemy
        return row._asdict()
    if hasattr(row, "keys"):  # pandas, and the rows of sqlite3
        return dict(row)
    fields = getattr(getattr(row, "dtype", None), "names", None)  # of numpy's records
    names = fields or getattr(row, "column_names", None) or getattr(row, "columns", None)  # Arrow, and polars
    return {name: row[name] for name in names} if names else row


def plain(name: Any) -> str:
    """A column's name in lower case, without spaces and underscores."""
    return re.sub(r"[\s_]+", "", str(name).casefold())


def find_column(name: str, header: list[Any], where: str) -> Any:
    """The entry of `header` that is `name`, or else that differs from it only in letter case and spaces."""
    found = [key for key in header if key == name] or [key for key in header if plain(key) == plain(name)]
    if len(found) > 1:
        raise BadInput(f"{where} has {len(found)} columns that could be {name}: {', '.join(map(repr, found))}.")
    if not found:
        known = [str(key).strip() for key in header]
        hint = " A list is written as [a, b]." if "," in name else nearest(name, known)
        raise BadInput(f"{where} has no column {name}.{hint} Its columns are {', '.join(known):.500}.")
    return found[0]
