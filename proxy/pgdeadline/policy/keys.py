"""The keys of a tenant file, and a reader for each. A reader raises ValueError with the fix."""

import re
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, Final

from pgdeadline.durations import parse_duration
from pgdeadline.policy.rule import Mode, Priority

MAX_PATTERNS: Final = 1000  # in one list
MAX_REASON: Final = 200  # characters
_NAME_BYTES: Final = 63
_PERCENT: Final = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%")

Keys = Mapping[str, Callable[[object], object]]


class Share(float):
    """A fraction of the budget, for a key that also takes a duration."""


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError("takes one value, not a list or a table")
    return str(value).strip().lower()


def _span(value: object) -> float:
    seconds = 0.0 if _text(value) == "off" else parse_duration(_text(value))
    if seconds < 0:
        raise ValueError('is negative: write a duration such as "5s", or "off"')
    return seconds


def _limit(value: object) -> float:
    if _text(value) == "off":
        return inf
    if _text(value) == "0" or (seconds := _span(value)) == 0:
        raise ValueError('zero leaves no time at all: write "off" for no limit')
    return seconds


def _lock(value: object) -> float:
    if "%" not in _text(value):
        return _limit(value)
    percent = _PERCENT.fullmatch(_text(value))
    if not percent or not 0 < float(percent[1]) < 100:
        raise ValueError(
            'must be below the budget: write a share above 0% and below 100%, as "25%"'
        )
    return Share(float(percent[1]) / 100)


def _count(value: object) -> int | None:
    if _text(value) == "off":
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,8}", _text(value)):
        raise ValueError('write a whole number above 0, or "off" for no limit')
    return int(_text(value))


def _length(value: object) -> int | None:
    return 0 if _text(value) == "0" else _count(value)


def _attempts(value: object) -> int:
    try:
        return _count(value) or 1
    except ValueError:
        raise ValueError('write a whole number above 0, or "off" for no retries') from None


def _switch(value: object) -> bool:
    if _text(value) not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError("write true or false")
    return _text(value) in ("true", "on", "yes", "1")


def _set_local(value: object) -> bool | str:
    try:
        return "always" if _text(value) == "always" else _switch(value)
    except ValueError:
        raise ValueError('write true, false or "always"') from None


def _mode(value: object) -> Mode:
    if _text(value).upper() not in Mode.__members__:
        raise ValueError('write "enforce", "observe" or "off"')
    return Mode[_text(value).upper()]


def _priority(value: object) -> Priority:
    if _text(value).upper() not in Priority.__members__:
        raise ValueError('write "high", "normal" or "low"')
    return Priority[_text(value).upper()]


def _deny(value: object) -> str | None:
    try:
        return "" if _switch(value) else None
    except ValueError:
        if not isinstance(value, str) or not 0 < len(value.strip()) <= MAX_REASON:
            fix = f"write true, false, or a reason of at most {MAX_REASON} characters in quotes"
            raise ValueError(fix) from None
        return value.strip()


def _patterns(value: object) -> tuple[str, ...]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if len(items) > MAX_PATTERNS:
        raise ValueError(f"lists more than {MAX_PATTERNS} names: use a glob")
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise ValueError('write a name or a glob in quotes, or a list such as ["shop", "shop_*"]')
    if any("," in item.replace("[,]", "") for item in items):
        raise ValueError('has a comma in a name: write a list, ["a", "b"], or [,] for a real comma')
    return tuple(dict.fromkeys(item.strip() for item in items))


def _names(value: object) -> tuple[str, ...]:
    patterns = _patterns(value)
    if not patterns:
        raise ValueError("an empty list fits no login: name one, or remove the key")
    if any(len(re.sub(r"\*|\[.*\]", "", each).encode()) > _NAME_BYTES for each in patterns):
        raise ValueError(f"Postgres cuts names to {_NAME_BYTES} bytes: write the shortened name")
    return patterns


TOP: Final[Keys] = {"mode": _mode, "tenant_tags": _patterns}
BUDGET: Final[Keys] = {
    "default": _limit,
    "max": _limit,
    "margin": _span,
    "floor": _span,
    "lock": _lock,
    "transaction": _limit,
    "idle_in_transaction": _limit,
    "idle_blocking": _limit,
    "set_local": _set_local,
    "tag_application_name": _switch,
}
ROUTE: Final[Keys] = {  # and a query
    "mode": _mode,
    **BUDGET,
    "concurrency": _count,
    "deny": _deny,
    "priority": _priority,
}
TABLES: Final[Mapping[str, Keys]] = {
    "match": {"user": _names, "database": _names},
    "budget": BUDGET,
    "limits": {
        "connections": _count,
        "concurrency": _count,
        "queue": _length,
        "queue_timeout": _limit,
        "idle_session": _limit,
        "max_lifetime": _limit,
        "priority": _priority,
    },
    "lock_retry": {"attempts": _attempts, "backoff": _span},
}


def show(value: object) -> str:
    """A value as a tenant file would give it."""
    if isinstance(value, Mode | Priority):
        return value.name.lower()
    if value is None or value == inf:
        return "off"
    if not isinstance(value, float):
        return str(value).lower()
    if value >= 60 and value % 60 == 0:
        return f"{value / 60:.0f}min"
    number, unit = (value, "s") if abs(value) >= 1 else (value * 1000, "ms")
    return f"{number:.3f}".rstrip("0").rstrip(".") + unit
