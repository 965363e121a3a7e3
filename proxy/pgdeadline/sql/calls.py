"""Whether a statement names any code of the user's, which could change the session's settings."""

import re
from typing import Final

_MAX_TEXT: Final = 4096
_SELECT: Final = re.compile(rb"\s*(?:/\*[^*/]*\*/\s*)*select\b", re.IGNORECASE)
_BEFORE_PARENTHESIS: Final = re.compile(rb"(?<![^\s(),=<>+])([^\s(),=<>+]++)\s*+\(")
_HARMLESS: Final = frozenset(
    b"select from where and or not in on as by any all exists join using over filter case when "
    b"then else having distinct union values coalesce nullif cast count sum min max avg lower "
    b"upper now".split()
)


def is_plain_select(text: bytes) -> bool:
    """Whether a single command is a SELECT that calls no function. Any doubt gives False."""
    if len(text) > _MAX_TEXT or _SELECT.match(text) is None:
        return False
    if b"pg_prepared" in text.lower():
        return False
    if b"(" not in text:
        return True
    if b"--" in text:
        return False
    return all(word.lower() in _HARMLESS for word in _BEFORE_PARENTHESIS.findall(text))
