"""What the cells of one column mean: numbers, flags or names. Whatever could mean two things is refused."""

from collections import defaultdict
from functools import cached_property
from typing import Any, NoReturn

from stampede.datasets.tables import number_forms
from stampede.datasets.tables.table import Table
from stampede.envs.spaces.names import FLAGS_AND_DIGITS, index_of, name_key
from stampede.errors import BadInput

MOST_CATEGORIES = 1000
_PLACEHOLDERS = "'__hive_default_partition__', '#n/a', '#value!', '#div/0!', '#ref!', '#num!', '#name?'"
# `NA` and `None` may be names, so they stand for a missing value only among numbers.
_MISSING = "'null', '\\n', 'nan', 'n/a', '<na>', 'nat'"
_MISSING_NUMBER = "('na', 'none', '-', '--', '?', '.')"
_FLAG_PAIRS = ({"yes", "no"}, {"t", "f"}, {"y", "n"})  # beside true and false
_A_NUMBER = f"({number_forms.fits('.')} OR {number_forms.fits(',')})"
_LIKE_A_NUMBER = r"regexp_full_match(bare(text), '[-+]?[.,]?\d[\d.,'' ]*([eE][-+]?\d+)?')"
_NOT_FINITE = "is missing, infinite or too large"
_HOW_TO_WRITE = "Save numbers as in 1234.5"


class Cells:
    """One column. Its different cells are its *spellings*, and a `condition` is SQL about a spelling's `text`."""

    def __init__(self, table: Table, name: str, strict: bool) -> None:
        self.table, self.name, self.column = table, name, table.column(name)
        self._strict = strict  # whether to refuse a spreadsheet's error as a name, and 1.200 beside 950

    @cached_property
    def spellings(self) -> str:
        """The name of a table with each different `text` and its `uses`. Missing values are refused here."""
        name = f"spellings_{self.column}"
        self.table.query(f"CREATE TABLE {name} AS SELECT {self.column} AS text, count(*) AS uses FROM cells GROUP BY 1")
        self._require_in_rows(f"{self.column} IS NOT NULL", "is missing")
        missing = f"{_MISSING}, {_PLACEHOLDERS}" if self._strict else _MISSING
        self.require(f"lower(text) NOT IN ({missing})", "stands for a missing value", name)
        return name

    def all(self, condition: str) -> bool:
        return not self.any(f"({condition}) IS NOT TRUE")

    def any(self, condition: str) -> bool:
        return bool(self.table.query(f"FROM {self.spellings} WHERE {condition} LIMIT 1"))

    def require(self, condition: str, problem: str, among: str | None = None, *bound: Any) -> None:
        faulty = f"SELECT text FROM {among or self.spellings} WHERE ({condition}) IS NOT TRUE"
        if self.table.query(f"{faulty} LIMIT 1", *bound):
            self.refuse(
                self.table.value(f"SELECT min(id) FROM cells WHERE {self.column} IN ({faulty})", *bound), problem
            )

    def refuse(self, row: int, problem: str) -> NoReturn:
        value = self.table.value(f"SELECT {self.column} FROM cells WHERE id = {row}")
        shown = "the value" if value is None else f"{value!r:.60}"
        file, number = self.table.locate(row)
        raise BadInput(f"{file}, row {number}, column {self.name}: {shown} {problem}.")

    def holds_names(self, codes: bool = True) -> bool:
        """Whether the column holds names. If it is mostly numbers, its other cells count as mistakes instead."""
        if self.name in self.table.numbers:
            return False
        if self.all(r"regexp_full_match(text, '\d+(\.0+)?')"):
            return codes and self._holds_codes()
        if self.all("try_cast(text AS DOUBLE) IS NOT NULL AND NOT contains(text, '_')"):
            return False
        if self._holds_flags():
            return False
        if self.any(_LIKE_A_NUMBER) and self.all(f"{_LIKE_A_NUMBER} OR lower(text) IN {_MISSING_NUMBER}"):
            return False
        numeric = f"{_LIKE_A_NUMBER} OR lower(text) IN ('true', 'false')"
        return bool(self.table.value(f"SELECT 2 * sum(uses * ({numeric})::INT) <= sum(uses) FROM {self.spellings}"))

    @cached_property
    def numbers(self) -> str:
        """SQL for each row's number. Flags count as 0 and 1."""
        if self.name in self.table.finite:
            return self.column
        if self.name in self.table.numbers:
            self._require_in_rows(f"{self.column} IS NOT NULL", "is missing")
            self._require_in_rows(number_forms.is_finite(self.column), _NOT_FINITE)
        mark = self.decimal_mark()
        self.require(number_forms.is_finite(number_forms.value("text", mark)), _NOT_FINITE)
        return number_forms.value(self.column, mark)

    def flags(self) -> str:
        self._require_in_rows(f"{self.numbers} IN (0, 1)", "is not true or false")
        return f"({self.numbers} = 1)"

    def names(self) -> list[str]:
        """The column's different names, sorted, and each in its most frequent spelling."""
        self.refuse_rounded_codes()
        spellings = defaultdict(list)
        for text in self.texts():
            spellings[name_key(text)].append(text)
        if len(spellings) > MOST_CATEGORIES:
            raise BadInput(
                f"{self.table.origin}: {self.name} holds names, such as {self.texts()[0]!r:.60}, and a column may have "
                f"only {MOST_CATEGORIES:,} different ones. Group them, or leave it out."
            )
        return sorted(texts[0] for texts in spellings.values())

    def texts(self) -> list[str]:
        """The spellings, the most frequent first. The list is cut off if there are far too many to be names."""
        most = 20 * MOST_CATEGORIES
        return [
            text for (text,) in self.table.query(f"SELECT text FROM {self.spellings} ORDER BY -uses, 1 LIMIT {most}")
        ]

    def indices(self, names: list[str]) -> dict[str, int]:
        """For each spelling, its name's place among `names`."""
        find = index_of(tuple(names))
        indices = {text: index for text in self.texts() if (index := find(text)) is not None}
        problem = f"is new to the policy, which knows {', '.join(names):.300}"
        self.require("text IN (SELECT unnest(?::VARCHAR[]))", problem, None, list(indices))
        return indices

    def ranks(self, exact: bool) -> str:
        """A table of each `text`, with the `value` and the `hash` that all spellings of its name share."""
        self.refuse_rounded_codes()
        key = "text" if exact else "if(regexp_full_match(text, '[A-Za-z0-9_:-]*'), lower(text), name_key(text))"
        name = f"ranks_{self.column}"
        self.table.query(
            f"""CREATE OR REPLACE TABLE {name} AS
            SELECT text, dense_rank() OVER (ORDER BY key)::INT AS value, ('0x' || md5(key)[:8])::BIGINT AS hash
            FROM (SELECT text, {key} AS key FROM {self.spellings})"""
        )
        return name

    def refuse_rounded_codes(self) -> None:
        """A spreadsheet keeps only six digits of a code that has twelve or more, so different codes become one."""
        if self._strict:
            problem = "is a code that a spreadsheet has rounded. Format the column as text, and save it again"
            self.require(r"NOT regexp_full_match(text, '\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)')", problem)

    def _require_in_rows(self, condition: str, problem: str) -> None:
        if (row := self.table.value(f"SELECT min(id) FROM cells WHERE NOT ({condition})")) is not None:
            self.refuse(row, problem)

    def _holds_flags(self) -> bool:
        """Several spellings may be mixed, if one of them is a whole word and both values occur."""
        words = {word for (word,) in self.table.query(f"SELECT DISTINCT lower(text) FROM {self.spellings} LIMIT 11")}
        mixed = set(map(FLAGS_AND_DIGITS.get, words)) == {0, 1} and max(map(len, words)) > 1
        return any(words <= pair for pair in _FLAG_PAIRS) or (self._strict and mixed)

    def _holds_codes(self) -> bool:
        """Whether a column of digits holds codes. Zeros in front mark 007 as one, but 07 only if 7 occurs too."""
        if not self.any(r"regexp_matches(text, '^0\d')"):
            return False
        digits = "split_part(text, '.', 1)"
        ((written, meant, longest),) = self.table.query(
            f"SELECT count(DISTINCT {digits}), count(DISTINCT ltrim({digits}, '0')), max(length({digits})) "
            f"FROM {self.spellings}"
        )
        return bool(written > meant or (longest > 2 and written <= MOST_CATEGORIES))

    def _may_group_with_points(self) -> bool:
        """Whether points may separate thousands, as in 1.200 beside 950, which no program writes as decimals."""
        return self.any(r"regexp_matches(text, '\.\d\d0')") and self.any(r"bare(text) ~ '-?[1-9]\d*'")

    def decimal_mark(self) -> str:
        """A point or a comma, as the column's cells show it, or else as the table's other numbers do."""
        in_doubt = self.table.decimal is None or (
            self._strict and not self.table.decimal and self._may_group_with_points()
        )
        usual = not (in_doubt or self.table.decimal == ",") or self.table.type_of(self.name) != "VARCHAR"
        if usual and self.all("try_cast(text AS DOUBLE) IS NOT NULL"):
            return "."
        advice = "is not a plain number. If the column holds codes, list it in dataset.columns.categories"
        self.require(f"{_A_NUMBER} OR flag(text) IS NOT NULL OR isinf(try_cast(text AS DOUBLE))", advice)
        if sign := self.table.value(f"SELECT mode(currency(text)) FROM {self.spellings}"):
            problem = f"is in another currency than the column's {sign}. Convert it"
            self.require("coalesce(currency(text) = ?, true)", problem, None, sign)
        if self._strict and self.any("contains(text, '%')"):
            problem = "has no percent sign, unlike other rows. Give all of them one, or none"
            self.require("contains(text, '%') OR NOT regexp_matches(text, '[1-9]')", problem)
        marks = [mark for mark in ".," if self.any(number_forms.shows_mark(mark))]
        if len(marks) == 2:
            self.require(f"NOT {number_forms.shows_mark(',')}", f"has a decimal comma, unlike others. {_HOW_TO_WRITE}")
        if marks or self.table.decimal:
            return marks[0] if marks else str(self.table.decimal)
        for mark, word in ((",", "comma"), (".", "point"))[: 1 + in_doubt]:
            problem = f"may have a decimal {word} or a thousands separator. {_HOW_TO_WRITE}"
            self.require(f"NOT contains(text, '{mark}')", problem)
        return "."
