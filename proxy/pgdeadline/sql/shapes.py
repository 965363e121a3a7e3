"""Remembers ordinary statements by their shape: the text with every digit a zero.

In a text that the reader's short pattern takes, no digit outside a comment changes what we read.
So an app's next query, with another id or deadline, costs a lookup.
"""

from typing import Final

from pgdeadline.sql.calls import is_plain_select
from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.reader import DEADLINE, SHORT, read_statement
from pgdeadline.sql.statement import Statement
from pgdeadline.sql.tags import unix_seconds

MAX_TEXT: Final = 1024
MAX_SHAPES: Final = 2048  # a full cache starts afresh
_ZEROS: Final = bytes.maketrans(b"123456789", b"000000000")


class Shape:
    """One SELECT, INSERT, UPDATE, DELETE or the like, with a comment at either end or none."""

    def __init__(self, text: bytes, dialect: Dialect, body_start: int, body_end: int) -> None:
        self.statement: Statement = read_statement(text, dialect)  # its deadline is not to be used
        self.plain_select = is_plain_select(text)
        self.dialect = dialect
        self._text = text
        self._body_start, self._body_end = body_start, body_end
        self._digits_start = self._digits_end = 0
        self.usable = True
        tags = self.statement.tags
        if tags is not None and tags.deadline is not None:
            digits = DEADLINE.search(text, 0, body_start) or DEADLINE.search(text, body_end)
            if digits is not None:
                self._digits_start, self._digits_end = digits.span(1)
            # With the word there only once, no other part of the comments can be the deadline.
            once = text.lower().count(b"deadline") == 1
            self.usable = once and self.deadline(text) == tags.deadline

    def has_deadline(self) -> bool:
        return self._digits_end != 0

    def deadline(self, text: bytes) -> float:
        """That of this text, in Unix seconds; 0 if it has none that can be read."""
        if not self._digits_end:
            return 0.0
        return unix_seconds(float(text[self._digits_start : self._digits_end]))

    def fits(self, text: bytes) -> bool:
        """Whether a text of the same shape has the same comments too, but for the deadline."""
        return self._same(text, 0, self._body_start) and self._same(text, self._body_end, len(text))

    def _same(self, text: bytes, start: int, stop: int) -> bool:
        own = self._text
        for at in range(start, stop):
            if text[at] != own[at] and not self._digits_start <= at < self._digits_end:
                return False
        return True


_shapes: Final[dict[bytes, Shape]] = {}
_seen_once: Final[set[int]] = set()


def find_shape(text: bytes, dialect: Dialect) -> Shape | None:
    """None for anything that is not ordinary, or that has not come before."""
    if len(text) > MAX_TEXT:
        return None
    key = text.translate(_ZEROS)
    shape = _shapes.get(key)
    if shape is not None:
        return shape if shape.usable and shape.dialect is dialect and shape.fits(text) else None
    # Most texts with a string or a request id in them never come again.
    if hash(key) not in _seen_once:
        if len(_seen_once) >= 4 * MAX_SHAPES:
            _seen_once.clear()
        _seen_once.add(hash(key))
        return None
    match = SHORT.fullmatch(text)
    if match is None or match[2] is not None:
        return None
    if len(_shapes) >= MAX_SHAPES:
        _shapes.clear()
    shape = _shapes[key] = Shape(text, dialect, match.end(1), match.start(3))
    return shape if shape.usable else None
