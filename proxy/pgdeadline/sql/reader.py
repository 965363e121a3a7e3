"""From the text of a Query or Parse message to a Statement."""

import re
from collections.abc import Iterator
from typing import Final

from pgdeadline.sql.classify import Classifier
from pgdeadline.sql.command import TIMEOUTS, CommandReader
from pgdeadline.sql.dialects import Dialect, dialect
from pgdeadline.sql.lexer import WINDOW, Lexer
from pgdeadline.sql.statement import Command, Statement
from pgdeadline.sql.tags import TagReader

__all__ = ["COMMENT_BYTE_COST", "SLICE", "Dialect", "StatementReader", "dialect", "read_in_full"]

# Work is counted in bytes scanned. A slice takes about a millisecond.
SLICE: Final = 65_536
_TOKEN_COST: Final = 128
COMMENT_BYTE_COST: Final = 32

# What a DO body has to say to change a timeout without naming it, or to change the dialect.
_RESET_ALL: Final = re.compile(rb"reset\s{1,32}all")
_DIALECT_MENTION: Final = re.compile(
    rb"client_encoding|standard_conforming_strings|set\s{1,32}names|reset\s{1,32}all"
)
_MENTION_LENGTH: Final = 64


class StatementReader:
    """Reads a text of any size in slices of a few milliseconds at most."""

    def __init__(self, text: bytes, dialect: Dialect, start: int = 0, end: int = -1) -> None:
        self._statement: Statement | None = None
        self._slices: Iterator[None] = self._read(text, dialect, start, end)
        self.last_work = 0  # of the last step

    def close(self) -> None:
        """Lets go of a text that is half read, which would otherwise wait for the collector."""
        self._slices = iter(())

    def step(self) -> Statement | None:
        """Read one slice. The last step returns the statement."""
        self.last_work = SLICE
        next(self._slices, None)
        return self._statement

    def _read(self, text: bytes, dialect: Dialect, start: int, end: int) -> Iterator[None]:
        tags = TagReader(dialect)
        lexer = Lexer(text, dialect, tags.read_comment, start, end)
        classifier = Classifier(dialect)
        command: CommandReader | None = None
        on_begin = False
        pause_at = start + SLICE
        work = start
        for token in lexer.tokens():
            pause_at -= _TOKEN_COST
            if not token:
                pass
            elif command is None:
                if token != b";":
                    command = CommandReader(token)
            elif token == b";" and command.ends_at_semicolon():
                on_begin = classifier.add(command) is Command.BEGIN
                tags.assign(on_begin)
                command = None
                lexer.skim = False
                pause_at -= 4 * _TOKEN_COST
            else:
                command.feed(token)
                lexer.skim = command.skim
                if command.first == b"do" and token[:1] == b"'":
                    yield from _read_do_body(command, text, lexer.start, lexer.position)
            work = lexer.position + lexer.comment_bytes * COMMENT_BYTE_COST
            if work >= pause_at:
                pause_at = work + SLICE
                yield None
        if command is not None:
            on_begin = classifier.add(command) is Command.BEGIN
        tags.assign(on_begin)  # comments after the last `;` belong to the last command
        self.last_work = SLICE + work - pause_at
        self._statement = classifier.finish(tags.finish(), lexer.unterminated)


def _read_do_body(command: CommandReader, text: bytes, start: int, end: int) -> Iterator[None]:
    for at in range(start, end, WINDOW):
        if at > start:
            yield None
        before = min(at - start, _MENTION_LENGTH)  # windows overlap, for words on their edge
        window = text[at - before : min(at + WINDOW, end)].lower()
        command.mentions.update([name for name in TIMEOUTS if name in window])
        command.uses_timeouts |= len(command.mentions) > 0 or _RESET_ALL.search(window) is not None
        command.changes_dialect |= _DIALECT_MENTION.search(window) is not None


def read_in_full(text: bytes, dialect: Dialect) -> Statement:
    """Reads a text that has no trailing NUL. It never raises, and takes linear time."""
    reader = StatementReader(text, dialect)
    while True:
        statement = reader.step()
        if statement is not None:
            return statement
