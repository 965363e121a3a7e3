"""Texts that have been read, so that the same query with other values and tags is not lexed."""

import re
from typing import Final

from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.fingerprint import Fingerprint
from pgdeadline.sql.lexer import WATCHED_WORDS
from pgdeadline.sql.outline import (
    BETWEEN_COMMENTS,
    UNKNOWN,
    Outline,
    OutlineTree,
    is_sound,
    outline_of,
)
from pgdeadline.sql.statement import Command, Statement, Tags
from pgdeadline.sql.tags import TagReader
from pgdeadline.sql.usual_tags import usual_tags

MAX_KNOWN_TEXT: Final = 8 << 10
MAX_CACHE: Final = 16 << 20  # bytes. A full cache starts afresh
_MAX_COMMENTS: Final = 32  # more take too long to read at one go
_MAX_KEPT_COMMENTS: Final = 256  # bytes
_ENTRY_SIZE: Final = 1200  # what Python adds to an entry, and to each part of its outline
_PART_SIZE: Final = 200

# One plain query, or plain transaction control. No value changes what the reader makes of those.
_PLAIN: Final = re.compile(
    rb"""\s*+ (?: (?:select|insert|update|delete|with|values|merge) (?![\w$\x80-\xff]) [^;\\]*+
                | (?:begin|start|commit|end|rollback) \b [a-z ,]*+ ) [\s;]*+""",
    re.VERBOSE,
)
_NOT_PLAIN: Final = (*WATCHED_WORDS, b"advisory_unlock", b"cancel_backend", b"terminate_backend")


class Known:
    """What all texts of one outline have in common."""

    def __init__(self, fingerprint: Fingerprint, untagged: Statement | None) -> None:
        self.fingerprint: Final = fingerprint
        self._untagged: Final = untagged  # None if it may depend on the values
        self._is_begin: Final = untagged is not None and Command.BEGIN in untagged.commands
        self._last_comments = b""
        self._last = untagged

    def statement(self, comments: bytes, dialect: Dialect) -> Statement | None:
        """For the text with these comments. None if that takes a StatementReader."""
        untagged = self._untagged
        if untagged is None or not comments:
            return untagged
        if comments == self._last_comments:
            return self._last
        tags = usual_tags(comments) or self._read(comments, dialect)
        statement = untagged if tags is None else untagged.with_tags(tags)
        if len(comments) <= _MAX_KEPT_COMMENTS:
            self._last_comments, self._last = comments, statement
        return statement

    def _read(self, comments: bytes, dialect: Dialect) -> Tags | None:
        reader = TagReader(dialect)
        for comment in comments.split(BETWEEN_COMMENTS):
            reader.read_comment(comment)
        reader.assign(self._is_begin)
        return reader.finish()


class KnownTexts:
    def __init__(self) -> None:
        self._trees: dict[str, OutlineTree] = {}  # by codec
        self._known: list[Known] = []  # by the number of its outline
        self._size = 0

    def clear(self) -> None:
        self._trees, self._known, self._size = {}, [], 0

    def find(self, text: bytes, dialect: Dialect) -> tuple[Known | None, bytes]:
        """Also the comments that `Known.statement` takes."""
        tree = self._trees.get(dialect.codec)
        if tree is None or len(text) > MAX_KNOWN_TEXT:
            return None, b""
        number, comments = tree.find(text)
        return None if number == UNKNOWN else self._known[number], comments

    def add(
        self, text: bytes, dialect: Dialect, statement: Statement, fingerprint: Fingerprint
    ) -> None:
        outline = outline_of(text)
        if outline[1::2].count(b"/") > _MAX_COMMENTS or not is_sound(outline, dialect):
            return
        size = _ENTRY_SIZE + _PART_SIZE * len(outline) + len(text) + len(fingerprint.text)
        if self._size + size > MAX_CACHE:
            self.clear()
        self._size += size
        untagged = statement.with_tags(None) if _is_plain(outline) else None
        tree = self._trees.setdefault(dialect.codec, OutlineTree())
        tree.add(outline, len(self._known))
        self._known.append(Known(fingerprint, untagged))


known_texts: Final = KnownTexts()


def _is_plain(outline: Outline) -> bool:
    parts = [
        part or b"" if place % 2 == 0 else b" " if part == b"/" or part == b"-" else b"?"
        for place, part in enumerate(outline)
    ]
    text = b"".join(parts).lower()
    return _PLAIN.fullmatch(text) is not None and not any(word in text for word in _NOT_PLAIN)
