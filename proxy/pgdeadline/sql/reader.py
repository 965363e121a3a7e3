"""From the text of a Query or Parse message to a Statement."""

import re
from collections.abc import Iterator
from typing import Final

from pgdeadline.sql.classify import Classifier
from pgdeadline.sql.command import CommandReader
from pgdeadline.sql.dialects import Dialect, dialect
from pgdeadline.sql.lexer import WATCHED_WORDS, WINDOW, Lexer
from pgdeadline.sql.statement import Command, Statement, Tags
from pgdeadline.sql.tags import TagReader, unix_seconds

__all__ = ["SLICE", "Dialect", "StatementReader", "dialect", "read_short", "read_statement"]

# Work is counted in bytes scanned. A slice takes about a millisecond.
SLICE: Final = 65_536
_TOKEN_COST: Final = 128
_COMMENT_BYTE_COST: Final = 32

# What a DO body has to say to read or change a timeout, or to change the dialect.
_TIMEOUT_MENTION: Final = re.compile(rb"statement_timeout|lock_timeout|reset\s{1,32}all")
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
            work = lexer.position + lexer.comment_bytes * _COMMENT_BYTE_COST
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
        command.uses_timeouts |= _TIMEOUT_MENTION.search(window) is not None
        command.changes_dialect |= _DIALECT_MENTION.search(window) is not None


def read_in_full(text: bytes, dialect: Dialect) -> Statement:
    """What `read_statement` returns, without its short path."""
    reader = StatementReader(text, dialect)
    while True:
        statement = reader.step()
        if statement is not None:
            return statement


# The short path takes one plain query, or plain transaction control, with at most one comment at
# each end. All plain queries read alike, so the three groups alone decide the result.
_COMMENT: Final = rb"(/\*[^*]{0,1024}+(?<!/)\*/|)"
# An underscore, unless it is the last one of a word that the full reader has to see.
_UNDERSCORE: Final = rb"_(?!(?i:%b))" % b"|".join(
    b"%b(?<=%b)" % (word.rpartition(b"_")[2], word)
    for word in (*WATCHED_WORDS, b"advisory_unlock", b"cancel_backend", b"terminate_backend")
)
SHORT: Final = re.compile(
    rb"""\s*+ %(comment)b \s*+
    (?: (?:SELECT|(?i:select|insert|update|delete|with|values|merge)) (?![\w$\x80-\xff])
        [^'"$;/_-]*+
        (?>(?:
            (?: %(underscore)b | \$\d | '[^'\\]*+' | -(?!-) | /(?!\*)
              | "[^"\\_]*+(?>(?:%(underscore)b[^"\\_]*+)*)" )
            [^'"$;/_-]*+
        )*)
      | ((?i:begin|start|commit|end|rollback)\b[A-Za-z ,]{0,100}+|) )
    [\s;]*+ %(comment)b [\s;]*+"""
    % {b"comment": _COMMENT, b"underscore": _UNDERSCORE},
    re.VERBOSE,
)
_MAX_SHORT: Final = 65_536
DEADLINE: Final = re.compile(rb"deadline='?(\d{10,19}+(?:\.\d{1,9}+)?)(?=[',*]|\s\*)")

# Keys are at most 2.2 kB. A full cache starts afresh, which costs each entry one more reading.
MAX_CACHED: Final = 2048
_Key = tuple[str, bytes, bytes | None, bytes]  # codec, first comment, control, last comment
_statements: Final[dict[_Key, Statement]] = {}
# Those with a deadline, by their key without its digits.
_templates: Final[dict[tuple[str, bytes, bytes, bytes | None], Statement]] = {}
_untagged: Final[dict[bytes, Statement]] = {}
_PLAIN_QUERY: Final = read_in_full(b"SELECT 1", dialect("UTF8", True))


def read_statement(text: bytes, dialect: Dialect) -> Statement:
    """Read a text that has no trailing NUL. It never raises, and takes linear time."""
    return read_short(text, dialect) or read_in_full(text, dialect)


def read_short(text: bytes, dialect: Dialect) -> Statement | None:
    """None if the text takes a StatementReader."""
    match = SHORT.fullmatch(text) if len(text) <= _MAX_SHORT else None
    if match is None:
        return None
    first, control, last = match.groups()
    if not first and not last:
        return _PLAIN_QUERY if control is None else _read_control(control, dialect)
    key = (dialect.codec, first, control, last)
    statement = _statements.get(key)
    if statement is not None:
        return statement

    comments = first + last
    digits = DEADLINE.search(comments)
    deadline = 0.0 if digits is None else unix_seconds(float(digits[1]))
    if digits is None or not deadline:
        statement = _read_comments(first, control, last, dialect)
    else:
        start, end = digits.span(1)
        template_key = (dialect.codec, comments[:start], comments[end:], control)
        template = _templates.get(template_key)
        if template is not None:
            return _with_deadline(template, deadline)
        statement = _read_comments(first, control, last, dialect)
        # With the word there only once, no other part of the comments can be the deadline.
        tags = statement.tags
        if tags and tags.deadline == deadline and comments.lower().count(b"deadline") == 1:
            if len(_templates) >= MAX_CACHED:
                _templates.clear()
            _templates[template_key] = statement
            return statement
    if len(_statements) >= MAX_CACHED:
        _statements.clear()
    _statements[key] = statement
    return statement


def _read_control(control: bytes, dialect: Dialect) -> Statement:
    statement = _untagged.get(control)
    if statement is None:
        if len(_untagged) >= MAX_CACHED:
            _untagged.clear()
        statement = _untagged[control] = read_in_full(control, dialect)
    return statement


def _read_comments(first: bytes, control: bytes | None, last: bytes, dialect: Dialect) -> Statement:
    untagged = _PLAIN_QUERY if control is None else _read_control(control, dialect)
    reader = TagReader(dialect)
    for comment in (first, last):
        if comment:
            reader.read_comment(comment[2:-2])
    reader.assign(Command.BEGIN in untagged.commands)
    tags = reader.finish()
    return untagged if tags is None else _with_tags(untagged, tags)


# These two copy by hand, as dataclasses.replace takes longer than all the rest of the short path.
def _with_deadline(template: Statement, deadline: float) -> Statement:
    old = template.tags
    assert old is not None
    tags = Tags(
        deadline,
        old.timeout,
        old.lock_timeout,
        old.transaction_timeout,
        old.transaction_lock_timeout,
        old.route,
        old.tenant,
        old.request_id,
        old.traceparent,
        old.problem,
    )
    return _with_tags(template, tags)


def _with_tags(old: Statement, tags: Tags) -> Statement:
    """For the short path only, whose statements leave the later fields at their defaults."""
    return Statement(
        old.kind,
        old.set_local,
        tags,
        old.commands,
        old.in_block_after,
        old.ends_transaction,
        old.commits,
        old.commits_midway,
        old.takes_snapshot,
    )
