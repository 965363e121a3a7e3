"""Names a query whatever its values.

An id is the first 12 hex digits of the SHA-256 of the query's shape, which shape.py defines: its
tokens in UTF-8, each followed by a NUL. Users store ids, so none of this may change.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Final

from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.lexer import MAX_TOKEN, Lexer, unescape_name
from pgdeadline.sql.reader import SLICE
from pgdeadline.sql.shape import BEFORE_OPERAND, MAX_TOKENS, Shape
from pgdeadline.sql.shorten import MORE, cut_columns, cut_tail, shorten
from pgdeadline.sql.skimmer import Skimmer

__all__ = ["Fingerprint", "FingerprintReader", "fingerprint_of", "shorten"]

MAX_SHOWN: Final = 2000  # bytes of a fingerprint's text
_MAX_NAME: Final = 63
_MAX_SHOWN_TOKENS: Final = 16_384  # enough for the most columns that Postgres allows
_HASHED_AT_ONCE: Final = 2048  # tokens
_STANDS_FOR_ANY: Final = re.compile(r"(?i)(?:DO|EXECUTE|FETCH|MOVE)\b")
_STARTS_READ: Final = frozenset(["select", "with", "values", "table", "("])
_NOT_IN_READ: Final = frozenset(["insert", "update", "delete", "merge", "into", "share", ";"])
# Work is counted as the StatementReader counts it.
_TOKEN_COST: Final = 192
_SKIP_COST: Final = 256


class Fingerprint:
    """Shared between sessions and never changed. Two with the same id are equal."""

    __slots__ = ("id", "is_read", "text")

    def __init__(self, id: str, text: str, is_read: bool = False) -> None:
        self.id = id
        self.text = text  # one instance of the query, without values or comments
        self.is_read = is_read  # one query that writes and locks no rows, its functions aside

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Fingerprint({self.id!r}, {self.text!r})"


def stands_for_any(text: str) -> bool:
    """Whether a fingerprint's text leaves out the name or body that says what it runs."""
    return _STANDS_FOR_ANY.match(text) is not None


def fingerprint_of(text: bytes, dialect: Dialect) -> Fingerprint:
    """Reads a whole text at once. It never raises, and takes linear time."""
    reader = FingerprintReader(text, dialect)
    while True:
        fingerprint = reader.step()
        if fingerprint is not None:
            return fingerprint


class FingerprintReader:
    """Reads a text of any size in slices of a few milliseconds at most."""

    def __init__(self, text: bytes, dialect: Dialect, start: int = 0, end: int = -1) -> None:
        self._fingerprint: Fingerprint | None = None
        self._slices: Iterator[None] = self._read(text, dialect, start, end)
        self.last_work = 0  # of the last step
        self.hides_name = False  # of a savepoint, cursor or prepared statement

    def close(self) -> None:
        """Lets go of a text that is half read, which would otherwise wait for the collector."""
        self._slices = iter(())

    def step(self) -> Fingerprint | None:
        """Read one slice. The last step returns the fingerprint."""
        self.last_work = SLICE
        next(self._slices, None)
        return self._fingerprint

    def _read(self, text: bytes, dialect: Dialect, start: int, end: int) -> Iterator[None]:
        lexer = Lexer(text, dialect, _ignore, start, end)
        feeder = _Feeder(lexer)
        shape, skimmer = feeder.shape, Skimmer(text, lexer.end, dialect)
        pause_at = start + SLICE
        work = start
        for token in lexer.tokens():
            pause_at -= _TOKEN_COST
            if token:
                feeder.feed(token)
                if len(shape.tokens) >= MAX_TOKENS:
                    break
            group = shape.list_between_items() if token == b"," else None
            while True:
                work = lexer.position + shape.compared + skimmer.scanned
                if work >= pause_at:
                    pause_at = work + SLICE
                    yield None
                if group is None:
                    break
                position = skimmer.skip(group, lexer.position)
                if position == lexer.position:
                    break
                pause_at -= _SKIP_COST + position - lexer.position
                lexer.position = position
        shape.end_command()

        digest = sha256()
        for at in range(0, len(shape.tokens), _HASHED_AT_ONCE):
            tokens = "\0".join(shape.tokens[at : at + _HASHED_AT_ONCE]) + "\0"
            digest.update(tokens.encode("utf-8", "replace"))
            if len(shape.tokens) > _HASHED_AT_ONCE:
                yield None
        self.last_work = SLICE + work - pause_at
        self.hides_name = shape.hides_name
        is_read = 0 < len(shape.tokens) < MAX_TOKENS and _is_read(shape.tokens)
        self._fingerprint = Fingerprint(digest.hexdigest()[:12], feeder.text(), is_read)


class _Feeder:
    """Hands the lexer's tokens to a Shape, and knows how much of it is safe to show."""

    def __init__(self, lexer: Lexer) -> None:
        self.shape = Shape()
        self._lexer = lexer
        self._end = lexer.position  # of the last token
        self._after_number = self._after_string = False
        # A stray quote turns literals into what look like names. These count tokens of the shape.
        self._safe = _MAX_SHOWN_TOKENS
        self._safe_if_unterminated = _MAX_SHOWN_TOKENS

    def feed(self, token: bytes) -> None:
        lexer, shape = self._lexer, self.shape
        start, first = lexer.start, token[0]
        # A string's token takes in the space behind it.
        spaced = start > self._end or (self._after_string and lexer.text[start - 1] <= 0x20)
        space = " " if spaced else ""
        is_word = 0x61 <= first <= 0x7A or first == 0x5F or first >= 0x80
        is_string = first == 0x27
        is_number = 0x30 <= first <= 0x39 or (len(token) > 1 and (first == 0x24 or first == 0x2E))
        if is_word and self._after_number and not spaced:
            is_number = True  # the rest of one that is too long for a token, or cut short
        elif is_word:
            word = self._decode(token)
            if self._after_string and not spaced and word not in BEFORE_OPERAND and word != "as":
                self._distrust()
            shape.add_name(word, self._decode(self._written()), space)
        elif is_string or is_number or lexer.unterminated:
            shape.add_value(space)
            if not is_number:
                self._doubt()
        elif first == 0x22:
            self._feed_quoted_name(token, space)
        else:
            shape.add_symbol(token.decode("ascii"), space)
        # What is left out of the shape must not make room for what comes after the doubt.
        if self._safe < _MAX_SHOWN_TOKENS:
            self._distrust()
        if self._safe_if_unterminated < _MAX_SHOWN_TOKENS:
            self._doubt()
        self._end, self._after_number, self._after_string = lexer.position, is_number, is_string

    def text(self) -> str:
        shown = self.shape.shown
        count = self._safe
        if self._lexer.unterminated:
            count = min(count, self._safe_if_unterminated)
        pieces = cut_columns(shown[:count], MAX_SHOWN, _size)
        text = "".join(pieces).lstrip() + (" " + MORE if count < len(shown) else "")
        text = cut_tail(text, MAX_SHOWN, _size)
        if text.isprintable():
            return text
        return "".join([each if each.isprintable() else "?" for each in text])

    def _feed_quoted_name(self, token: bytes, space: str) -> None:
        lexer = self._lexer
        if lexer.text[lexer.start] == 0x22:
            name = self._decode(token[1:])
        else:  # the token has only the characters that the client's encoding has
            written = self._written()[3:].removesuffix(b'"').replace(b'""', b'"')
            name = unescape_name(lexer.dialect.decode(written))[:_MAX_NAME]
        if "'" in name:
            self._distrust()
        elif not name.isidentifier():
            self._doubt()
        self.shape.add_name('"' + name, '"' + name.replace('"', '""') + '"', space)

    def _distrust(self) -> None:
        self._safe = min(self._safe, len(self.shape.tokens))

    def _doubt(self) -> None:
        self._safe_if_unterminated = min(self._safe_if_unterminated, len(self.shape.tokens))

    def _written(self) -> bytes:
        lexer = self._lexer
        return lexer.text[lexer.start : min(lexer.position, lexer.start + MAX_TOKEN)]

    def _decode(self, name: bytes) -> str:
        decoded = name.decode("ascii") if name.isascii() else self._lexer.dialect.decode(name)
        return decoded[:_MAX_NAME]


def _is_read(tokens: list[str]) -> bool:
    return tokens[0] in _STARTS_READ and _NOT_IN_READ.isdisjoint(tokens)


def _ignore(comment: bytes) -> None:
    pass


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))
