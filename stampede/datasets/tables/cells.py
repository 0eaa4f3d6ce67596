"""What the cells of one column mean: numbers, categories or times. Whatever could mean two things is refused."""

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stampede.envs.columns import FLAGS
from stampede.errors import BadInput
from stampede.tensors import Array

MOST_CATEGORIES = 1000
_MISSING = ["null", "\\n", "nan", "n/a", "#n/a", "<na>", "nat"]  # in lower case. `none` and `NA` may be names.
_MISSING_NUMBER = ["na", "none", "-", "--", "?", "."]
_FLAG_PAIRS = ({"yes", "no"}, {"t", "f"}, {"y", "n"})  # beside true and false
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_WITH_COMMA = r"^[-+]?\d+,\d+([eE][-+]?\d+)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_DOTTED_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_DATE_LIKE_NUMBER = r"^((0?[1-9]|1[0-2])\.|[0-3]?\d[0-3]\d)(19|20)\d\d$"  # 11.2023 and 30012024
_LIKE_A_NUMBER = r"^[-+(−$€£ ]*\d[\d.,' \x{a0}]*([eE][-+]?\d+)?[%$€£) ]*$"  # noqa: RUF001
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%Y-%m")
_UNSURE_SEPARATOR = "may have a decimal {} or a thousands separator. Save numbers as in 1234.5"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass(frozen=True)
class Cells:
    """`values` is an Arrow column, and `rows` says where in the file each cell stands."""

    origin: str
    name: str
    values: Any
    rows: Array
    dot_is_decimal: bool = True  # if not, 1.200 could be more than a thousand

    @classmethod
    def of(cls, origin: str, name: str, values: Any, rows: Array) -> "Cells":
        """Text loses the spaces around it, and is null where it is empty."""
        kind = values.type
        if pa.types.is_nested(kind):
            raise BadInput(f"{origin}: {name} holds {kind} values. Give each number a column of its own.")
        if isinstance(kind, pa.BaseExtensionType):  # such as a UUID
            return cls.of(origin, name, values.cast(kind.storage_type), rows)
        if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
            known = pc.unique(values.drop_null())
            texts = pa.array([each.decode(errors="backslashreplace") for each in known.to_pylist()], pa.string())
            values = pc.take(texts, pc.index_in(values, known))
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_timestamp(kind)):
            values = pc.utf8_trim_whitespace(values.cast(pa.string()))
            values = pc.if_else(pc.equal(values, ""), None, values)
        return cls(origin, name, values, rows)

    def without(self, dropped: Array) -> "Cells":
        return dataclasses.replace(self, values=self.values.filter(~dropped), rows=self.rows[~dropped])

    def is_text(self) -> bool:
        """Whether it holds names. One that is mostly numbers does not, and its other cells are mistakes."""
        if self.values.type != pa.string() or self._plain_numbers() is not None:
            return False
        known = self.values.drop_null()
        words = set(pc.unique(pc.utf8_lower(known))[:5].to_pylist())
        if any(words <= pair for pair in _FLAG_PAIRS):
            return False
        numeric = pc.match_substring_regex(known, _LIKE_A_NUMBER)
        if pc.any(numeric).as_py() and pc.all(pc.or_(numeric, _is_in(known, _MISSING + _MISSING_NUMBER))).as_py():
            return False
        return bool(pc.mean(pc.or_(numeric, _is_in(known, [*_MISSING, "true", "false"]))).as_py() <= 0.5)

    def numbers(self) -> Array:
        """Flags count as 0 and 1, and a comma may be the decimal point."""
        self._require_present()
        if pa.types.is_timestamp(self.values.type):
            raise BadInput(f"{self.origin}: {self.name} holds times. Derive numbers from them, such as the weekday.")
        if not self.dot_is_decimal and _all_match(dotted := _with_dot(self.values), _DOTTED_THOUSANDS):
            self.require(pc.invert(pc.is_in(self.values, dotted[:1])), _UNSURE_SEPARATOR.format("point"))
        numbers = self._plain_numbers()
        numbers = self._written_numbers() if numbers is None else numbers
        with np.errstate(over="ignore"):
            self.require(np.isfinite(numbers.astype(np.float32)), "is missing, infinite or too large")
        return numbers

    def flags(self) -> Array:
        numbers = self.numbers()
        self.require((numbers == 0) | (numbers == 1), "is not true or false")
        return numbers == 1

    def codes(self, most: int | None = MOST_CATEGORIES) -> tuple[Array, Any]:
        """Each cell's index among the names that occur, and those names in order."""
        self._require_present()
        text = self.values.cast(pa.string())
        names = pc.unique(text).sort()
        if most and len(names) > most:
            raise BadInput(
                f"{self.origin}: {self.name} holds text with {len(names):,} different values, such as "
                f"{names[0].as_py()!r:.60}. A column may have {most:,} categories. Group them, or leave it out."
            )
        return pc.index_in(text, names).to_numpy(), names

    def codes_among(self, names: list[str]) -> Array:
        self._require_present()
        codes = pc.index_in(self.values.cast(pa.string()), pa.array(names))
        self.require(codes.is_valid(), f"is new to the policy, which knows {', '.join(names):.300}")
        return codes.to_numpy()

    def times(self) -> Array:
        """Numbers that are in the times' order."""
        self._require_present()
        values = self.values
        if values.type != pa.string():
            return (values if pa.types.is_floating(values.type) else values.cast(pa.int64())).to_numpy()
        if _all_match(values[:1], _DATE_LIKE_NUMBER) and _all_match(values, _DATE_LIKE_NUMBER):
            self.refuse(0, "may be a number or a date. Save dates as in 2024-12-31")
        values = pc.replace_substring(values, " UTC", "Z")
        for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):
                return values.cast(kind).cast(pa.int64()).to_numpy()
        if _all_match(values[:1], f"{_NUMBER}|{_WITH_COMMA}"):
            return self.numbers()
        return self._written_dates()

    def require(self, fine: Any, problem: str) -> None:
        if not (fine := np.asarray(fine)).all():
            self.refuse(int(fine.argmin()), problem)

    def refuse(self, index: int, problem: str) -> NoReturn:
        value = self.values[index].as_py()
        shown = "the value" if value is None else f"{value!r:.60}" if isinstance(value, str) else value
        raise BadInput(f"{self.origin}, row {self.rows[index]}, column {self.name}: {shown} {problem}.")

    def _require_present(self) -> None:
        self.require(pc.invert(pc.is_null(self.values, nan_is_null=True)), "is missing")
        if self.values.type == pa.string():
            self.require(pc.invert(_is_in(self.values, _MISSING)), "stands for a missing value")

    def _plain_numbers(self) -> Array | None:
        try:
            return self.values.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            return None

    def _written_numbers(self) -> Array:
        text = self.values
        flag = pc.take(pa.array(map(str, FLAGS.values())), pc.index_in(pc.utf8_lower(text), pa.array(FLAGS)))
        text, comma = pc.coalesce(flag, text), pc.match_substring_regex(text, _WITH_COMMA)
        self.require(pc.or_(comma, pc.match_substring_regex(text, _NUMBER)), "is not a plain number")
        if pc.any(comma).as_py():
            unsure = _all_match(text.filter(comma), _THOUSANDS)
            if unsure or pc.any(pc.match_substring(text, ".")).as_py():
                self.refuse(int(np.asarray(comma).argmax()), _UNSURE_SEPARATOR.format("comma"))
        return pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy()

    def _written_dates(self) -> Array:
        """As a spreadsheet shows them. Which of day and month comes first must be plain, or make no difference."""
        codes, names = self.codes(None)
        year = "%Y" if _all_match(names[:1], r"\d{4}") else "%y"
        readings = [
            pc.coalesce(
                *(pc.strptime(names, date.replace("%Y", year) + clock, "s", error_is_null=True) for clock in _CLOCKS)
            )
            for date in _DATES
        ]
        nearest = min(readings, key=lambda reading: reading.null_count)
        self.require(np.asarray(nearest.is_valid())[codes], "is not a number, nor a date as in 2024-12-31 23:59")
        first, *others = (reading.cast(pa.int64()).to_numpy() for reading in readings if not reading.null_count)
        for other in others:
            same = first.argsort(kind="stable").argsort() == other.argsort(kind="stable").argsort()
            self.require(same[codes], "may begin with the day or with the month. Save dates as in 2024-12-31")
        return first[codes]


def dot_is_decimal(columns: Iterable[Cells], delimiter: str) -> bool:
    """By a file's first rows. Semicolons suggest decimal commas, unless a number shows otherwise."""
    text = pa.chunked_array([chunk for cells in columns for chunk in cells.values[:1000].chunks], pa.string())
    if pc.any(pc.match_substring_regex(text, _WITH_COMMA)).as_py():
        return False
    numbers = _with_dot(text.filter(pc.match_substring_regex(text, _NUMBER)))
    return delimiter != ";" or (len(numbers) > 0 and not _all_match(numbers, _DOTTED_THOUSANDS))


def _with_dot(text: Any) -> Any:
    return text.filter(pc.match_substring(text, "."))


def _all_match(text: Any, pattern: str) -> bool:
    """False if there is no text."""
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


def _is_in(text: Any, words: list[str]) -> Any:
    return pc.is_in(pc.utf8_lower(text), pa.array(words))
