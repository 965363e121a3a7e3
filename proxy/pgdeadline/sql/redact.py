"""A statement without its literals and comments, fit for a log or a screen."""

from typing import Final

from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.lexer import Lexer

_DIGITS: Final = b"0123456789"


def _ignore(comment: bytes) -> None:
    pass


def redact(text: bytes, dialect: Dialect) -> str:
    """Each string and number becomes `?`. The text may have been cut anywhere.

    Only tokens that are known to be harmless are copied, and all else is left out.
    """
    lexer = Lexer(text, dialect, _ignore)
    parts: list[bytes] = []
    end = 0
    in_number = False
    for token in lexer.tokens():
        if not token:
            continue
        start = lexer.start
        first = token[0]
        if in_number and start == end and (token[:1].isalnum() or token[:1] == b"_"):
            end = lexer.position  # the rest of a number too long for one token, or cut short
            continue
        # A string's token takes in the space behind it.
        if parts and (start > end or text[start - 1 : start].isspace()):
            parts.append(b" ")
        end = lexer.position
        in_number = first in _DIGITS or (token.startswith(b".") and len(token) > 1)
        parts.append(b"?" if in_number or token.startswith(b"'") else text[start:end])
        # Where this string ends hangs on a setting, which may have changed since the Parse.
        if text.startswith(b"'", start) and b"\\'" in text[start:end]:
            parts.append(b" ...")
            break
    return dialect.decode(b"".join(parts))
