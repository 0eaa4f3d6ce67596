"""The ways in which people write numbers, as SQL. `mark` is the decimal mark, and `text` names a column."""

from collections.abc import Iterable

from stampede.envs.spaces.names import FLAGS

_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|kr|zł|Kč)"
_REWRITES = (
    (r"[\x{2212}\x{2013}]", "-"),
    (rf"^{_CURRENCY}\p{{Zs}}*-$|^-\p{{Zs}}*{_CURRENCY}$", "0"),  # as accounts write zero
    (r"[\p{Zs}''\x{2019}](\d{3})\b", r"\1"),  # thousands that are set apart by a space or an apostrophe
    (rf"^([-+(]?)\p{{Zs}}*{_CURRENCY}\p{{Zs}}*", r"\1"),
    (rf"\p{{Zs}}*(?:{_CURRENCY}|%)(\)?)$", r"\1"),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),  # as accounts write what is negative
)


def rewritten(sql: str, rewrites: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rewrites:
        sql = f"regexp_replace({sql}, '{pattern}', '{replacement}', 'g')"
    return sql


MACROS = f"""
    CREATE MACRO bare(text) AS {rewritten("text", _REWRITES)};
    CREATE MACRO currency(text) AS nullif(regexp_extract(text, '{_CURRENCY}'), '');
    CREATE MACRO flag(text) AS CASE lower(text) {" ".join(f"WHEN '{word}' THEN {n}" for word, n in FLAGS.items())} END;
"""


def other(mark: str) -> str:
    return "," if mark == "." else "."


def fits(mark: str) -> str:
    """Whether `text` is a number with that decimal mark. The other may group thousands, also as in India."""
    plain = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    grouped = rf"[1-9]\d{{0,2}}([{other(mark)}]\d{{2,3}})*[{other(mark)}]\d{{3}}([{mark}]\d*)?"
    return f"regexp_full_match(bare(text), '[-+]?({plain}|{grouped})')"


def shows_mark(mark: str) -> str:
    """Whether `text` leaves no doubt that this is the decimal mark."""
    dollars = " OR regexp_matches(text, '[$£¥₹].*,')" if mark == "." else ""
    return f"({fits(mark)} AND (NOT {fits(other(mark))}{dollars}))"


def is_finite(number: str) -> str:
    """Whether float32 can hold it."""
    return f"coalesce(abs({number}) <= 3.4028235e38, false)"


def value(text: str, mark: str) -> str:
    """The number that a flag stands for, or text that `fits`."""
    digits = f"replace(replace({{}}, '{other(mark)}', ''), '{mark}', '.')"
    plain, written = (f"try_cast({digits.format(form)} AS DOUBLE)" for form in (text, f"bare({text})"))
    return f"coalesce({plain}, flag({text}), {written} / if(contains({text}, '%'), 100, 1))"
