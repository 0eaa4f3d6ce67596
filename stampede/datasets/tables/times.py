"""The order of a column of times. Every reading that fits all its cells must give the same order."""

import re

from stampede.datasets.tables import number_forms
from stampede.datasets.tables.cells import Cells

_HOW_TO_WRITE = "Save dates as in 2024-12-31, and other times as whole numbers"
_YEAR, _MONTH, _DAY = r"((?:19|20)\d\d)", "(0?[1-9]|1[0-2])", r"(0?[1-9]|[12]\d|3[01])"
_MM, _DD, _YY = "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])", r"(\d\d)"
_PADDED, _ENDS_IN_ZERO = "starts_with(text, '0')", r"regexp_matches(text, '[.,]\d+0$')"
_WEEK = r"([1-9]|[0-4]\d|5[0-3])"  # or a month
_YEAR_AND_PERIOD = f"{_YEAR}[.,]?{_WEEK}"

# Dates that also look like numbers. Each has a pattern that all cells must fit, the order of its groups from the year
# to the day, and a condition that at least one cell must fulfil.
_NUMERIC_DATES = (
    (f"{_DAY}{_MM}{_YEAR}", (3, 2, 1), "true"),
    (f"{_MONTH}{_DD}{_YEAR}", (3, 1, 2), "true"),
    (f"{_DD}{_MM}{_YY}", (3, 2, 1), _PADDED),
    (f"{_MM}{_DD}{_YY}", (3, 1, 2), _PADDED),
    (f"{_WEEK}[.,]?{_YEAR}", (2, 1), "true"),
    (f"{_DAY}[.,]{_MONTH}", (2, 1), "true"),
    (f"{_DD}{_MM}", (2, 1), _PADDED),
    (f"{_MONTH}[.,]{_DAY}", (1, 2), _ENDS_IN_ZERO),
    (_YEAR_AND_PERIOD, (1, 2), "true"),
    (r"(\d+)[.,]([1-9]\d?)", (1, 2), _ENDS_IN_ZERO),  # as in season 1.9 and 1.10
)

_DOTTED_DATE = r"regexp_full_match(text, '\d\d?\.\d\d?\.\d+\.?|\d{4}\.\d\d?\.\d\d?|\d\d?\.\d\d?\.')"
_ISO = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d+)?)?"
_ZONE = r"Z| UTC| ?[-+]\d\d:?\d\d"
_CLOCK = (
    r"^(.*?)(?:(?:t|,? +| at )(\d\d?):(\d\d?)(?::(\d\d?(?:[.,]\d+)?))? *(?:([ap])\.?m\.?)?"
    r" *((?:z|utc|gmt)?(?:([-+])(\d\d?):?(\d\d)?)?))?$"
)
# These bring other forms, in lower case, into those that `_CLOCK` and the formats below describe.
_REWRITES = (
    (r"\p{Zs}", " "),
    (r"^(\d{4}-\d\d-\d\d[t ]\d\d)(z|[-+]\d\d(?::?\d\d)?)?$", r"\1:00\2"),
    (r"^(\d{8}|\d{4}-\d\d-\d\d)[t _](\d\d)-?(\d\d)-?(\d\d)", r"\1 \2:\3:\4"),  # 20240129T103000
    (r"^(\d\d?)/?([a-z]{3})/?(\d+):?", r"\1 \2 \3 "),  # 29JAN2024, and 29/Jan/2024:10:30:00
    (r"^(.+) (\d\d:\d\d:\d\d.*) (\d{4})$", r"\1 \3 \2"),  # Mon Jan 29 10:30:00 2024
    (r"^(q\d)\W(\d{4})$", r"\2 \1"),
)
_PARTS = "['date', 'hour', 'minute', 'second', 'half', 'zone', 'sign', 'zone_hours', 'zone_minutes']"
_FILLERS = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(\d)(?:st|nd|rd|th)\b|(sep)t\b|\.$"
# The forms that can be read in one way only, once their separators have become spaces:
_YEAR_FIRST = ["%Y %m %d", "%Y %b %d", "%Y %B %d", "%Y %m", "%Y %b"]
_YEAR_LAST = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%m %Y", "%b %Y", "%B %Y"]
_SHORT_YEAR = ["%d %b %y", "%d %B %y", "%b %d %y"]
_PERIOD = r"(\d{4}) ?[qwm] ?(\d\d?)"  # a quarter, a week or a month
# Codes such as 20240131, 2024-W05, Q1 2024 and 31012024 leap at the end of a month or a year.
_CALENDAR_CODE = rf"(?i){_YEAR}\W?[qwm]?\W?\d\d?(\d\d)?|(q\d\W|\d\d?[.,]?|\d{{3,4}}){_YEAR}"


def time_values(cells: Cells, literal: bool) -> str:
    """The name of a table with each `text`, its `time`, that time's rank as `value`, and an `even_time` for gaps.

    If times are `literal`, no number is a date, and 24-01 is a year and its month.
    """
    spellings = cells.spellings
    if cells.all(r"regexp_full_match(text, '[-+\x{2212}]?[\d.,]+([eE][-+]?\d+)?')") and not cells.any(_DOTTED_DATE):
        source, readings = spellings, _of_numbers(cells, literal)
        doubt = "may be a number or a date"
    elif literal and cells.all(f"regexp_full_match(text, '{_YY}-{_MONTH}')"):
        source, readings, doubt = spellings, ["epoch(strptime(text, '%y-%m'))"], ""
    elif _is_iso_in_one_zone(cells):
        source, readings, doubt = spellings, ["epoch_ns(text::TIMESTAMP_NS)"], ""
    else:
        source, readings = _of_dates(cells)
        doubt = "may begin with the day or with the month, or with the year"
    first, *others = readings
    for other in others:
        ranks = f"dense_rank() OVER (ORDER BY {first}) = dense_rank() OVER (ORDER BY {other})"
        cells.require("same", f"{doubt}. {_HOW_TO_WRITE}", f"(SELECT text, {ranks} AS same FROM {source})")
    ranked = f"SELECT text, ({first})::DOUBLE AS time, dense_rank() OVER (ORDER BY {first})::INT AS value FROM {source}"
    even = "value" if cells.all(f"regexp_full_match(text, '{_CALENDAR_CODE}')") else "time"
    cells.table.query(f"CREATE TABLE times AS SELECT *, {even} AS even_time FROM ({ranked})")
    return "times"


def _is_iso_in_one_zone(cells: Cells) -> bool:
    """Whether DuckDB's quick cast will do, which reads ISO times but disregards their zone."""
    zone = cells.table.value(f"SELECT regexp_extract(text, '^{_ISO}({_ZONE})$', 3) FROM {cells.spellings} LIMIT 1")
    fits = f"regexp_full_match(text, '{_ISO}{re.escape(zone)}')"
    return cells.all(f"{fits} AND try_cast(text AS TIMESTAMP_NS) IS NOT NULL")


def _of_numbers(cells: Cells, only_numbers: bool) -> list[str]:
    whole = cells.all(r"regexp_full_match(text, '[-+]?\d{1,30}')")
    number = "text::HUGEINT" if whole else number_forms.value("text", cells.decimal_mark())
    if only_numbers:
        return [number]
    # No program writes the decimals 2024.9 and 2024.10 side by side.
    if _fits(cells, _YEAR_AND_PERIOD, _ENDS_IN_ZERO) and cells.any(r"regexp_matches(text, '[.,]\d$')"):
        return [_by_groups(_YEAR_AND_PERIOD, (1, 2))]
    if _fits(cells, f"{_MM}[.,]?{_DD}", "starts_with(text, '01')"):
        cells.require("NOT starts_with(text, '12')", f"may come before or after the January. {_HOW_TO_WRITE}")
    return [number, *(_by_groups(form, order) for form, order, sign in _NUMERIC_DATES if _fits(cells, form, sign))]


def _fits(cells: Cells, pattern: str, sign: str) -> bool:
    return cells.all(f"regexp_full_match(text, '{pattern}')") and cells.any(sign)


def _by_groups(pattern: str, order: tuple[int, ...]) -> str:
    groups = (f"regexp_extract(text, '^{pattern}$', {group})::HUGEINT" for group in order)
    return " + ".join(f"{group} * {100**power}" for power, group in enumerate(reversed(list(groups))))


def _of_dates(cells: Cells) -> tuple[str, list[str]]:
    """A table of each `text` and its parts, and the readings of those that fit all of them."""
    part = "coalesce(try_cast(replace(parts.{}, ',', '.') AS DECIMAL(18, 9)), 0)".format
    hour = f"if(parts.half = '', {part('hour')}, {part('hour')} % 12 + if(parts.half = 'p', 12, 0))"
    zone = f"if(parts.sign = '-', -1, 1) * ({part('zone_hours')} * 60 + {part('zone_minutes')})"
    minutes = f"({hour} * 60 + {part('minute')} - {zone})::BIGINT"
    parts = f"regexp_extract(rtrim({number_forms.rewritten('lower(text)', _REWRITES)}), '{_CLOCK}', {_PARTS})"
    cells.table.query(
        rf"""CREATE TABLE dates AS SELECT text, parts.zone <> '' AS zoned, contains(parts.date, '.') AS dotted,
            regexp_replace(regexp_replace(parts.date, '{_FILLERS}', '\1\2', 'g'), '[-/., ]+', ' ', 'g') AS date,
            {minutes} * 60000000000 + ({part("second")}::DOUBLE * 1e9)::BIGINT AS clock
        FROM (SELECT text, {parts} AS parts FROM {cells.spellings})"""
    )
    readings = [_reading(order) for order in ("%d %m %Y", "%m %d %Y", "%Y %m %d")]
    unread = [cells.table.value(f"SELECT count(*) - count({reading}) FROM dates") for reading in readings]
    problem = "is not a number, nor a date as in 2024-12-31 23:59"
    cells.require(f"{readings[unread.index(min(unread))]} IS NOT NULL", problem, "dates")
    if cells.table.value("SELECT bool_or(zoned) FROM dates"):
        cells.require("zoned", "has no time zone, unlike other rows. Give all of them one, or none", "dates")
    return "dates", [reading for reading, count in zip(readings, unread, strict=True) if not count]


def _reading(order: str) -> str:
    """SQL for nanoseconds, with a date of three numbers read in this `order`. With dots, the month is never first."""
    fits = "true" if order.startswith("%d") else "NOT dotted"
    date = rf"""CASE
        WHEN regexp_full_match(date, '{_PERIOD}')
            THEN make_date(regexp_extract(date, '{_PERIOD}', 1)::INT, 1, 1) + regexp_extract(date, '{_PERIOD}', 2)::INT
        WHEN regexp_full_match(date, '\d{{8}}') THEN try_strptime(date, '%Y%m%d')
        WHEN regexp_matches(date, '^\d{{4}}') THEN try_strptime(date, {_YEAR_FIRST})
        WHEN regexp_matches(date, '\d{{4}}$')
            THEN coalesce(try_strptime(date, {_YEAR_LAST}), if({fits}, try_strptime(date, '{order}'), NULL))
        ELSE coalesce(try_strptime(date, {_SHORT_YEAR}), if({fits}, try_strptime(date, '{order.lower()}'), NULL))
    END"""
    return f"(epoch_us({date})::HUGEINT * 1000 + clock)"
