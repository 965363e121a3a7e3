"""What is left of a text when a regular expression takes out its values and comments.

That costs far less than lexing. Texts of one sound outline have one shape, so an outline serves
to know a text again.
"""

import re
from typing import Final

from pgdeadline.sql.dialects import Dialect

# The parts that are left. Between two is the first byte of what was taken out, or None for a
# number or parameter.
Outline = tuple[bytes | None, ...]

# These follow a first byte that has been matched: a pattern that starts with one set of bytes is
# searched for fastest. The string is one that ends in the same place in every dialect.
STRING: Final = rb"""[^'\\]*+(?>(?:(?:''|\\(?<![\x80-\xff].)[\x00-&(-\x7f])[^'\\]*+)*)'"""
NUMBER: Final = rb"""(?: (?<=\d)\d*+(?>(?:\.\d++)?) | (?<=\$)\d++ ) (?![\w$.\x80-\xff])"""
NUMBER_MAY_START: Final = rb"""(?<![\w$.\x80-\xff].) (?<![\d._][eE][+-].)"""
_TAKEN_OUT: Final = re.compile(
    rb"""['/($0-9-](?: %(may_start)b %(number)b | (?<=(.)) (?:
        (?<=') %(string)b
      | (?<=/) \* [^*]*+ (?>(?:(?<!/)\*(?!/)[^*]*+)*) (?<!/)\*/
      | (?<=-) - [^\n\r]*+
      | (?<=[ ][Ii][Nn][ ]\() (?>(?:(?:[-$]?\d++|'%(string)b)(?:,[ ]?(?!\))|(?=\))))+) \) ))"""
    % {b"string": STRING, b"number": NUMBER, b"may_start": NUMBER_MAY_START},
    re.VERBOSE,
)
_MISREAD: Final = re.compile(rb"['$]|--|/\*")
_match_taken_out: Final = _TAKEN_OUT.match

BETWEEN_COMMENTS: Final = b"*/"  # which no comment holds
_ZERO: Final = 0x30
_DOLLAR: Final = 0x24
_QUOTE: Final = 0x27
_STAR: Final = 0x2A
_SLASH: Final = 0x2F
_BACKSLASH: Final = 0x5C
_SHORT_GAP: Final = 256
# 1 for each byte that can go on with a number or a word.
_GOES_ON: Final = bytes([re.match(rb"[\w$.\x80-\xff]", bytes([n])) is not None for n in range(256)])
UNKNOWN: Final = -1


def outline_of(text: bytes) -> Outline:
    return tuple(_TAKEN_OUT.split(text))


def is_sound(outline: Outline, dialect: Dialect) -> bool:
    """Whether the lexer would agree with all that was taken out, in any text of this outline."""
    for part in outline[::2]:
        assert part is not None
        if part.count(b'"') % 2 or _MISREAD.search(part):
            return False
        if dialect.wide is not None and not part.isascii():
            return False
    return True


class _Node:
    def __init__(self, text: bytes) -> None:
        self.text = text  # which has to come next
        self.number = UNKNOWN  # of the outline that ends there
        self.by_byte: dict[int, _Node] | None = None
        self.by_gap: dict[int, _Node] | None = None  # by its first byte; numbers are _ZERO


class OutlineTree:
    """Finds the outline that a text has, in a few comparisons of whole parts.

    It takes something out only where an outline has a gap, so most bytes are never scanned.
    """

    def __init__(self) -> None:
        self._root = _Node(b"")

    def add(self, outline: Outline, number: int) -> None:
        """The outline must be sound."""
        node = self._root
        for place, part in enumerate(outline):
            if place % 2:
                gaps = node.by_gap = node.by_gap or {}
                node = gaps.setdefault(_ZERO if part is None else part[0], _Node(b""))
            else:
                node = _node_after(node, part or b"")
        node.number = number

    def find(self, text: bytes) -> tuple[int, bytes]:
        """Its number, and what is inside the text's block comments, joined by BETWEEN_COMMENTS."""
        node, at, end, comments = self._root, 0, len(text), b""
        while True:
            if node.text:
                start, at = at, at + len(node.text)
                if text[start:at] != node.text:
                    return UNKNOWN, b""
            if at == end:
                return node.number, comments
            first, following = text[at], None
            if node.by_gap is not None:
                is_number = _ZERO <= first <= _ZERO + 9 or first == _DOLLAR
                following = node.by_gap.get(_ZERO if is_number else first)
                stop = at if following is None else _end_of_gap(text, at, is_number)
                if stop == at:
                    following = None
                elif first == _SLASH:
                    inside = text[at + 2 : stop - 2]
                    comments = comments + BETWEEN_COMMENTS + inside if comments else inside
                at = stop
            if following is None and node.by_byte is not None:
                following = node.by_byte.get(first)
            if following is None:
                return UNKNOWN, b""
            node = following


def _end_of_gap(text: bytes, start: int, is_number: bool) -> int:
    """`start` if nothing is taken out there. The plainest of each kind are quicker to read here."""
    first, at, end = text[start], start + 1, len(text)
    last = min(end, start + _SHORT_GAP) - 1
    if is_number:
        while at < end and _ZERO <= text[at] <= _ZERO + 9:
            at += 1
        if text[at - 1] != _DOLLAR and (at == end or not _GOES_ON[text[at]]):
            return at
    elif first == _QUOTE and at <= last:
        while at < last and text[at] != _QUOTE and text[at] != _BACKSLASH:
            at += 1
        if text[at] == _QUOTE and (at + 1 == end or text[at + 1] != _QUOTE):
            return at + 1
    elif first == _SLASH and at < last and text[at] == _STAR:
        at += 1
        while at < last and text[at] != _STAR:
            at += 1
        if at < last and text[at + 1] == _SLASH and text[at - 1] != _SLASH:
            return at + 2
    match = _match_taken_out(text, start)
    return start if match is None else match.end()


def _node_after(node: _Node, text: bytes) -> _Node:
    """From the start of a node to the one that ends with this text, which it makes if need be."""
    if node.number == UNKNOWN and node.by_byte is None and node.by_gap is None:
        node.text = text
        return node
    while True:
        shared = _shared_length(node.text, text)
        if shared < len(node.text):
            rest = _Node(node.text[shared:])
            rest.number, rest.by_byte, rest.by_gap = node.number, node.by_byte, node.by_gap
            node.text, node.by_byte = text[:shared], {rest.text[0]: rest}
            node.number = UNKNOWN
            node.by_gap = None
        text = text[shared:]
        if not text:
            return node
        following = node.by_byte = node.by_byte or {}
        node = following.setdefault(text[0], _Node(text))


def _shared_length(one: bytes, other: bytes) -> int:
    if other.startswith(one):
        return len(one)
    at, end = 0, min(len(one), len(other))
    while at < end and one[at] == other[at]:
        at += 1
    return at
