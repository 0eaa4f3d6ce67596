"""Keeping passwords and tokens out of whatever is shown, uploaded or handed on, and escape codes off the terminal."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

T = TypeVar("T")

MASK = "***"

# Names are matched in snake case. `token`, `secret` and `key` also name things in games, so their values count too.
_PASSWORD = re.compile(r"pass_?(word|wd|phrase|code)|(^|_)(pwd|api_?key)(_|$)")
_TOKEN = re.compile(
    r"(secrets?|token|credentials?|(^|_|db|user)(pass|pw|creds|auth|authorization|bearer|cookies?|sig|signature|jwt))"
    r"(_value|_string)?_?$|(access|account|private|secret|auth|licen[cs]e|encryption|signing|subscription)_?key"
)
# Any other name that ends in `key` is secret if its value has a digit, or is long and has a capital. The exceptions
# are these names, whose values are the keys of a dictionary.
_ENTRY_KEY = re.compile(r"(obs|observation|action|reward|info|state|goal|image|camera|data|dataset|column|sort)_key$")
_SHORTEST_TOKEN = 6
_VALUE = r"""(?P<value>"[^"\n]*"|'[^'\n]*'|\{[^}\n]*\}|[^\s;&"']+)"""
_IN_TEXT = [
    re.compile(r"://[^\s/:]*:(?!\d+/)(?P<value>[^\s'\"]+)@(?=[\w\[/])"),  # postgres://user:password@host
    re.compile(r"://(?P<value>[\w%-]{16,})@"),  # https://token@host
    # user:password@host, unlike the module:name@0123abcd of a Python object
    re.compile(r"(?<![\w/:.-])[\w.-]+:(?P<value>[^\s/]+)@(?![0-9a-f]{8}\b|sha256:)(?=[a-zA-Z]|\d+\.\d+\.)"),
    re.compile(r"(\bBearer +|(?i:authorization): *(Basic|Token) +)(?P<value>[\w.~+/=-]{6,})"),
    re.compile(r"(hooks\.slack\.com/\w+/|/webhook\w*/|/bot(?=\d+:))(?P<value>[\w/:@-]{12,})"),
    re.compile(r"(?<![\w-])(?P<value>((sk|glpat|xox.)-|AIza|eyJ)[\w.-]{20,}|(gh._|hf_|AKIA)[^\W_]{16,})"),
    re.compile(r"PRIVATE KEY-----\s*(?P<value>[\w+/=][\w+/=\s]*)"),
]
_NAMED_IN_TEXT = [
    re.compile(rf"(?<![\w-])(?=(?P<name>[\w-]+) ?= ?{_VALUE})"),  # connection strings, queries and command lines
    re.compile(rf"""(?<![\w-])(?=(?P<name>[\w-]+)["']: ?{_VALUE})"""),  # JSON, and Python's dictionaries
    re.compile(rf"(?<![\w-])(?=(?P<name>[A-Z]\w*(-\w+)+|Cookie): ?{_VALUE})"),  # headers of HTTP
    re.compile(rf"(?<![\w-])(?=--(?P<name>[\w-]+) +{_VALUE})"),
]
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_known: set[str] = set()


def remember_secrets(settings: Any) -> None:
    """From now on, this process also hides the secrets in `settings` where they appear without their names."""
    _known.update(secrets_in(settings))


def redacted(value: T, known: Collection[str] = _known) -> T:
    """A copy of text, or of nested dictionaries and lists, with `***` in place of each secret.

    A secret is a value under a name like `password`, a password in a URL or a connection string, or one of `known`.
    """
    pattern = "|".join(map(_pattern_for, sorted({*known, *secrets_in(value)}, key=len, reverse=True)))

    def hide(inner: Any, name: str) -> Any:
        items = itertools.starmap(hide, _named_items(inner, name))
        if isinstance(inner, Mapping):
            return dict(zip(inner, items, strict=True))
        if isinstance(inner, list | tuple):
            return (tuple if isinstance(inner, tuple) else list)(items)
        if _is_secret(name, inner):
            return MASK
        if not isinstance(inner, str):
            return inner
        inner = re.sub(pattern, MASK, inner) if pattern else inner
        while span := next(_spans(inner), None):
            inner = inner[: span.start] + MASK + inner[span.stop :]
        return inner

    return hide(value, "")


def holds_secrets(value: Any) -> bool:
    return repr(redacted(value, ())) != repr(value)


def printable(text: str) -> str:
    """`text` for a terminal: without secrets, and with control characters but newline and tab spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redacted(text))


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """The secrets in `value` that are long enough to be told from other text."""
    if isinstance(value, Mapping | list | tuple):
        for item, inner_name in _named_items(value, name):
            yield from secrets_in(item, inner_name)
    else:
        found = [value[span] for span in _spans(value)] if isinstance(value, str) else []
        for secret in found + [str(value)] * _is_secret(name, value):
            yield from (form for form in {secret, unquote(secret), repr(secret)[1:-1]} if len(form) > len(MASK))


def _named_items(value: Any, name: str) -> Iterator[tuple[Any, str]]:
    """Each item with its name: its key, or the word beside it in `{name: TOKEN, value: x}` and `[--token, x]`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield item, _inner_name(name, value.get("name", key) if key == "value" else key)
    elif isinstance(value, list | tuple):
        for before, item in itertools.pairwise([None, *value]):
            is_option = isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before)
            yield item, _inner_name(name, before) if is_option else name


def _inner_name(outer: str, key: Any) -> str:
    """An item inside a secret name such as `credentials` inherits that name. A `module:Name` key is ignored."""
    name = "" if ":" in str(key) else str(key).rpartition(".")[2]
    return outer if _is_secret(outer, "any text") and not _is_secret(name, 0) else name


def _is_secret(name: str, value: Any) -> bool:
    if not name or value is None or isinstance(value, bool) or value in ("", MASK):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d]+", "_", name).lower()
    if _PASSWORD.search(name):
        return True
    if not isinstance(value, str | int) or len(str(value)) < _SHORTEST_TOKEN:
        return False
    is_key = isinstance(value, str) and name.endswith("key") and not _ENTRY_KEY.search(name)
    return bool(_TOKEN.search(name) or (is_key and re.search(r"\d|[A-Z]\S{11}", str(value))))


def _spans(text: str) -> Iterator[slice]:
    """Where `text` holds a secret that its surroundings give away."""
    for pattern in _IN_TEXT + _NAMED_IN_TEXT:
        for match in pattern.finditer(text):
            quoted = match["value"][0] + match["value"][-1] in ('""', "''", "{}") and len(match["value"]) > 1
            span = slice(match.start("value") + quoted, match.end("value") - quoted)
            if not text[span].startswith(MASK) and _is_secret(match.groupdict().get("name", "password"), text[span]):
                yield span


def _pattern_for(secret: str) -> str:
    """A short secret, such as `test`, is hidden only where it is a whole word."""
    return re.escape(secret) if len(secret) >= 8 else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
