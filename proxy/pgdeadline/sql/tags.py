"""Reads tags from the text of block comments."""

import re
from datetime import datetime
from typing import Final
from urllib.parse import unquote

from pgdeadline.durations import parse_duration
from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.lexer import MAX_COMMENT
from pgdeadline.sql.statement import Tags

MAX_VALUE: Final = 200
_YEAR_2001: Final = 978_307_200

_LIMITS: Final = frozenset({"deadline", "timeout", "lock_timeout"})
_NAMES: Final = frozenset({"route", "controller", "action", "tenant", "request_id", "traceparent"})
_KEY: Final = r"[A-Za-z_][\w.%-]*+"
_PAIR: Final = re.compile(
    rf"""({_KEY}) \s*+ (?:
        = (?=\s++{_KEY}=)  # an empty value, then the next pair
      | [=:] \s*+ (?:
          '((?>(?:[^'\\]++|\\.|'')*))'
        | "([^"]*+)"
        # A bare value has no space, except before a unit or a time of day.
        | ([^\s,'"]*+ (?:(?<=\d)[ ](?:(?i:us|ms|s|min|m|h|d)(?![^\s,])|\d\d:[^\s,]++))?)
      )) (?:[\s,]++|\Z)
    | .+  # prose""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
# Rails's older form quotes nothing, so `application:My Shop,controller:orders` has a space.
_RAILS: Final = re.compile(rf"{_KEY}:[^\s,][^,]*+(?:,{_KEY}:(?!\s)[^,]*+)+", re.ASCII)
_STARTS_WITH_PAIR: Final = re.compile(rf"{_KEY}(?:=|:\S)", re.ASCII)
_QUOTE_ESCAPE: Final = re.compile(r"\\(['\\])|'(')")
_NUMBER: Final = re.compile(r"[+-]?\d++(?:\.\d*+)?(?:[eE][+-]?\d\d?)?", re.ASCII)
# Go writes a space as `+`, so one may stand between the date and the time.
_RFC_3339: Final = re.compile(
    r"(\d{4}-\d\d-\d\d)[T +](\d\d:\d\d:\d\d(?:\.\d++)?)(Z|[+-]\d\d(?::?\d\d)?)?", re.ASCII
)


def unix_seconds(number: float) -> float:
    """A Unix time in s, ms, us or ns as seconds; 0 if it is no time between 2001 and 5138."""
    if number >= 1e17:
        number /= 1e9
    elif number >= 1e14:
        number /= 1e6
    elif number >= 1e11:
        number /= 1e3
    return number if _YEAR_2001 <= number < 1e11 else 0.0


def _parse_deadline(value: str) -> float:
    cause = "is not a time"
    seconds = 0.0
    if len(value) <= MAX_VALUE and _NUMBER.fullmatch(value):
        seconds = unix_seconds(float(value))
        cause = "is before 2001, like a monotonic clock's time"
        if float(value) >= 1e20:
            cause = "is too large"
    elif (parts := _RFC_3339.fullmatch(value.upper())) is not None:
        if parts[3] is None:
            cause = "has no UTC offset"
        else:
            try:
                seconds = datetime.fromisoformat(f"{parts[1]}T{parts[2]}{parts[3]}").timestamp()
                cause = "is before 2001"
            except ValueError:
                cause = "is not a valid date and time"
    if seconds >= _YEAR_2001:
        return seconds
    shown = repr(value if len(value) <= 40 else value[:40] + "...")
    raise ValueError(
        f"{shown} {cause}; write Unix time in s, ms, us or ns, "
        "or RFC 3339 with an offset, such as 2030-01-31T12:00:00Z"
    )


def _pairs(comment: str) -> list[tuple[str, str]]:
    """The comment's keys and values, or none if any part of it is something else."""
    found: list[tuple[str, str, str, str]] = _PAIR.findall(comment)
    if not found or found[-1][0]:
        return [(key, single or double or bare) for key, single, double, bare in found]
    if _RAILS.fullmatch(comment):
        split = [pair.partition(":") for pair in comment.split(",")]
        return [(key, value) for key, _, value in split]
    return []


def _decode(key: str, value: str) -> str:
    if "\\" in value or "'" in value:
        value = _QUOTE_ESCAPE.sub(r"\1\2", value)
    # In an offset or a base64 id, a plus is a plus.
    if "+" in value and key != "deadline" and key != "request_id":
        value = value.replace("+", " ")
    if "%" in value:
        value = unquote(value.replace("%%", "%"))
    return value.strip()


def _printable(value: str) -> str:
    if value.isprintable():
        return value
    return "".join([char if char.isprintable() else "\ufffd" for char in value])


def _smaller(a: float | None, b: float | None) -> float | None:
    return b if a is None or (b is not None and b < a) else a


class TagReader:
    """Gathers the tags of one text. The smallest limit wins, and the first of each name."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._tags: Tags | None = None
        self._names: dict[str, str] = {}
        # Their meaning depends on the command, which may come after the comment.
        self._timeout: float | None = None
        self._lock_timeout: float | None = None

    def read_comment(self, comment: bytes) -> None:
        text = self._dialect.decode(comment)
        if "=" not in text and ":" not in text:
            return
        text = text.strip("*, \t\r\n\f\v")
        if len(comment) > MAX_COMMENT:
            if _STARTS_WITH_PAIR.match(text):
                self._complain(
                    f"a comment of more than {MAX_COMMENT} bytes was not read for tags; "
                    "put the tags in a comment of their own"
                )
            return
        for key, value in _pairs(text):
            key = key.lower()
            if key in _LIMITS:
                self._read_limit(key, _decode(key, value))
            elif key in _NAMES and key not in self._names:
                name = _printable(_decode(key, value)[:MAX_VALUE])
                if name:
                    self._names[key] = name

    def assign(self, on_begin: bool) -> None:
        """Give the timeouts read since the last call to a BEGIN, or to any other command."""
        tags = self._tags
        if tags is None:
            return
        if on_begin:
            tags.transaction_timeout = _smaller(tags.transaction_timeout, self._timeout)
            tags.transaction_lock_timeout = _smaller(
                tags.transaction_lock_timeout, self._lock_timeout
            )
        else:
            tags.timeout = _smaller(tags.timeout, self._timeout)
            tags.lock_timeout = _smaller(tags.lock_timeout, self._lock_timeout)
        self._timeout = self._lock_timeout = None

    def finish(self) -> Tags | None:
        names = self._names
        if "route" not in names and "controller" in names and "action" in names:
            names["route"] = f"{names['controller']}#{names['action']}"[:MAX_VALUE]
        names.pop("controller", None)
        names.pop("action", None)
        if names:
            tags = self._found()
            tags.route = names.get("route")
            tags.tenant = names.get("tenant")
            tags.request_id = names.get("request_id")
            tags.traceparent = names.get("traceparent")
        return self._tags

    def _found(self) -> Tags:
        if self._tags is None:
            self._tags = Tags()
        return self._tags

    def _complain(self, problem: str) -> None:
        tags = self._found()
        tags.problem = tags.problem or problem

    def _read_limit(self, key: str, value: str) -> None:
        tags = self._found()
        try:
            if key == "deadline":
                tags.deadline = _smaller(tags.deadline, _parse_deadline(value))
            elif key == "timeout":
                self._timeout = _smaller(self._timeout, parse_duration(value))
            else:
                self._lock_timeout = _smaller(self._lock_timeout, parse_duration(value))
        except ValueError as error:
            self._complain(f"the {key} tag was ignored: {error}")
