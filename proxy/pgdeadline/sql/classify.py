"""Decides what each command is, and sums the commands of a text up as one Statement."""

import re
from dataclasses import dataclass
from typing import Final

from pgdeadline.durations import parse_duration
from pgdeadline.sql.command import (
    DIALECT_SETTINGS,
    OPT_OUTS,
    QUERY_WORDS,
    TIMEOUTS,
    CommandReader,
    setting_name,
)
from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.lexer import name_of
from pgdeadline.sql.statement import Command, Kind, SetLocal, Statement, Tags, Value

MAX_COMMANDS: Final = 16
MAX_NAMES: Final = 1000


@dataclass(frozen=True, slots=True)
class _Rule:
    kind: Kind
    alone: SetLocal  # as the only command of a text
    # Among others, and so in an implicit block already. None leaves the choice to the others.
    among_others: SetLocal | None


_QUERY: Final = _Rule(Kind.DATA, SetLocal.ANYWHERE, SetLocal.ANYWHERE)
_ROUTINE: Final = _Rule(Kind.DATA, SetLocal.IN_BLOCK, SetLocal.ANYWHERE)
_DDL: Final = _Rule(Kind.UTILITY, SetLocal.ANYWHERE, SetLocal.ANYWHERE)
_BLOCK_AWARE: Final = _Rule(Kind.UTILITY, SetLocal.IN_BLOCK, SetLocal.ANYWHERE)
_HARMLESS: Final = _Rule(Kind.UTILITY, SetLocal.NEVER, None)
_UNSAFE: Final = _Rule(Kind.UTILITY, SetLocal.NEVER, SetLocal.NEVER)
_CLEANUP: Final = _Rule(Kind.CLEANUP, SetLocal.NEVER, None)
_UNSAFE_CLEANUP: Final = _Rule(Kind.CLEANUP, SetLocal.NEVER, SetLocal.NEVER)
_RELEASING: Final = _Rule(Kind.RELEASING, SetLocal.NEVER, None)
_REPLICATION: Final = _Rule(Kind.REPLICATION, SetLocal.NEVER, SetLocal.NEVER)
_QUERY_IN_BLOCK: Final = _Rule(Kind.DATA, SetLocal.IN_BLOCK, SetLocal.IN_BLOCK)
_DECLARE: Final = _Rule(Kind.DATA, SetLocal.IN_BLOCK, SetLocal.ANYWHERE)

_BY_FIRST_WORD: Final = {
    word: rule
    for rule, words in (
        (_QUERY, b" ".join(QUERY_WORDS) + b" explain copy execute fetch move"),
        (_ROUTINE, b"call do"),
        (_DECLARE, b"declare"),
        (_DDL, b"prepare"),
        (_DDL, b"create alter drop truncate grant revoke comment refresh security import reassign"),
        (_BLOCK_AWARE, b"lock analyze analyse reindex cluster"),
        (_HARMLESS, b"begin start show listen notify"),
        (_CLEANUP, b"commit end rollback abort set reset discard close deallocate unlisten"),
        (_UNSAFE_CLEANUP, b"release"),
        (
            _REPLICATION,
            b"identify_system base_backup start_replication timeline_history upload_manifest"
            b" create_replication_slot alter_replication_slot drop_replication_slot"
            b" read_replication_slot",
        ),
    )
    for word in words.split()
}
_CONTROL: Final = {
    b"begin": Command.BEGIN,
    b"start": Command.BEGIN,
    b"commit": Command.COMMIT,
    b"end": Command.COMMIT,
    b"rollback": Command.ROLLBACK,
    b"abort": Command.ROLLBACK,
    b"savepoint": Command.SAVEPOINT,
    b"release": Command.RELEASE,
}
# With transaction control, the commands for which PlannedStmtRequiresSnapshot is false.
_NO_SNAPSHOT: Final = frozenset(
    b"lock set reset show fetch move listen notify unlisten checkpoint".split()
)
_CHANGES_SCHEMA: Final = frozenset(b"create alter drop truncate reindex cluster".split())
# Some or all commands on these call PreventInTransactionBlock.
_OUTSIDE_BLOCKS: Final = frozenset(b"database tablespace subscription system".split())

_INTEGER: Final = rb"(?:pg_catalog \. )?(?:bigint|integer|int[248]?|smallint) "
_KEY: Final = rb"(?:[+-] )?(?:0|null) (?::: %b)?|cast \( (?:- )?0 as %b\) " % (_INTEGER, _INTEGER)
_UNLOCK: Final = (
    rb"(?:pg_catalog \. )?pg_advisory_unlock(?:_shared|_all)? "
    rb"\( (?:(?:%b)(?:, (?:%b))?)?\) (?:(?:as )?\w+ )?" % (_KEY, _KEY)
)
_UNLOCKS: Final = re.compile(rb"select %b(?:, %b)*" % (_UNLOCK, _UNLOCK))
_WORD: Final = re.compile(rb"\w+")
_PREFIXED_ZERO: Final = re.compile(r"[+-]?0[xob][0_]+\s*(?:us|ms|s|min|h|d)?")


def _only_unlocks(reader: CommandReader) -> bool:
    """Whether it is a SELECT of pg_advisory_unlock calls on constants and parameters."""
    if not reader.whole:
        return False
    shape = b""
    for token in reader.head:
        if token[:1] in b"'$0123456789":
            token = b"0"
        elif token[:1] == b'"':
            token = token[1:] if _WORD.fullmatch(token, 1) else b"name"
        shape += token + b" "
    return _UNLOCKS.fullmatch(shape) is not None


def _constant(tokens: list[bytes]) -> str:
    """The text of a lone word, number or string, in lower case; else an empty string."""
    if tokens and tokens[0] in (b"+", b"-"):
        tokens = tokens[1:]
    if len(tokens) == 1 or (len(tokens) == 3 and tokens[1] == b"::"):
        return tokens[0].lstrip(b"'\"").strip().lower().decode("latin1")
    return ""


def _is_zero(tokens: list[bytes]) -> bool:
    value = _constant(tokens)
    if _PREFIXED_ZERO.fullmatch(value):
        return True
    try:
        seconds = parse_duration(value if value[-1:].isalpha() else value.replace("_", "") + "ms")
    except ValueError:
        return False
    return round(seconds * 1000) == 0  # Postgres rounds to whole milliseconds


def _value(tokens: list[bytes]) -> Value:
    if tokens == [b"default"] or tokens == [b"null"]:
        return Value.DEFAULT
    return Value.ZERO if _is_zero(tokens) else Value.OTHER


def _control(head: list[bytes]) -> Command:
    command = _CONTROL.get(head[0], Command.OTHER)
    if head[:2] == [b"prepare", b"transaction"] and len(head) > 2 and head[2][:1] == b"'":
        return Command.COMMIT
    if command is Command.COMMIT or command is Command.ROLLBACK:
        if head[1:2] == [b"prepared"]:
            return Command.OTHER
        if command is Command.ROLLBACK and b"to" in head[1:3]:
            return Command.ROLLBACK_TO
    return command


def _builds_concurrently(reader: CommandReader) -> bool:
    """REFRESH MATERIALIZED VIEW CONCURRENTLY differs: it runs in one transaction."""
    return reader.concurrently and reader.first in (b"create", b"alter", b"drop", b"reindex")


def _rule(reader: CommandReader, command: Command) -> _Rule:
    first, head = reader.first, reader.head
    second = head[1] if len(head) > 1 else b""
    if reader.release is not None and reader.release.only_releases():
        return _CLEANUP if _only_unlocks(reader) else _RELEASING
    if reader.reads_start_time and first in QUERY_WORDS:
        return _QUERY_IN_BLOCK
    if command is Command.COMMIT:
        return _CLEANUP
    if command is Command.ROLLBACK_TO or (first in _CONTROL and second == b"prepared"):
        return _UNSAFE if command is Command.SAVEPOINT else _UNSAFE_CLEANUP
    if first == b"discard" and second == b"all":
        return _UNSAFE_CLEANUP
    if first == b"set" and second == b"constraints" and head[2:3] != [b"."]:
        return _BLOCK_AWARE
    if _builds_concurrently(reader):
        return _UNSAFE
    if first in (b"create", b"alter", b"drop") and second in _OUTSIDE_BLOCKS:
        return _UNSAFE
    if first == b"reindex":
        at = head.index(b")") + 1 if second == b"(" and b")" in head else 1
        return _BLOCK_AWARE if head[at : at + 1] in ([b"table"], [b"index"]) else _UNSAFE
    return _BY_FIRST_WORD.get(first, _UNSAFE)


class Classifier:
    """Takes the commands of one text in order."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._statement = Statement(Kind.CLEANUP, SetLocal.NEVER, None, (), takes_snapshot=False)
        self._count = 0
        self._among_others: SetLocal | None = None
        self._unsafe = False
        self._has_releasing = False
        self._releases = self._resets = 0  # counts of commands
        self._prepares: list[bytes] = []
        self._executes: list[bytes] = []
        self._deallocates: list[bytes] = []

    def add(self, reader: CommandReader) -> Command:
        statement = self._statement
        command = _control(reader.head)
        rule = _rule(reader, command)
        self._count += 1
        if self._count == 1:
            statement.kind = rule.kind
            statement.set_local = rule.alone
            statement.takes_snapshot = not (
                command is not Command.OTHER
                or reader.first in _CONTROL
                or reader.first in _NO_SNAPSHOT
                or rule is _REPLICATION
            )
        elif rule.kind is not statement.kind and rule.kind.value > statement.kind.value:
            statement.kind = rule.kind
        if self._count <= MAX_COMMANDS:
            statement.commands += (command,)
        if rule.among_others is SetLocal.NEVER or reader.uses_timeouts:
            self._unsafe = True
        elif rule.among_others is not None and self._among_others is not SetLocal.IN_BLOCK:
            self._among_others = rule.among_others
        # COPY FREEZE fails after other activity in its transaction, such as an open portal.
        self._unsafe |= reader.first == b"copy" and reader.freeze
        statement.stores_query |= reader.stores_query
        statement.changes_schema |= reader.first in _CHANGES_SCHEMA
        statement.copies |= reader.first == b"copy"
        statement.copy_in |= reader.copy_in
        statement.changes_dialect |= reader.changes_dialect
        statement.commits_midway |= rule is _ROUTINE or _builds_concurrently(reader)
        self._note_release(reader, rule)
        self._note_control(reader.head, command)
        if command is Command.OTHER:
            self._note_names(reader)
            self._note_settings(reader)
        return command

    def finish(self, tags: Tags | None, unterminated: bool) -> Statement:
        statement = self._statement
        statement.tags = tags
        if self._count > 1:
            statement.set_local = self._among_others or SetLocal.NEVER
            statement.commits_midway |= statement.commits
        if self._has_releasing and statement.kind is Kind.UTILITY:
            statement.kind = Kind.DATA  # beside other work it is a query like any other
        statement.only_releases = 0 < self._releases == self._count - self._resets
        if self._unsafe or unterminated:
            statement.set_local = SetLocal.NEVER
        statement.prepares = tuple(self._prepares)
        statement.executes = tuple(self._executes)
        statement.deallocates = tuple(self._deallocates)
        return statement

    def _note_release(self, reader: CommandReader, rule: _Rule) -> None:
        first = reader.first
        self._has_releasing |= rule is _RELEASING
        unlocks = rule is _RELEASING or (rule is _CLEANUP and first == b"select")
        if unlocks or first in (b"deallocate", b"unlisten"):
            self._releases += 1
        elif first in (b"close", b"reset") and reader.head[1:] == [b"all"]:
            self._resets += 1  # a pool sends these with its unlock

    def _note_control(self, head: list[bytes], command: Command) -> None:
        statement = self._statement
        if command is Command.BEGIN:
            statement.in_block_after = True
        elif command is Command.COMMIT or command is Command.ROLLBACK:
            statement.in_block_after = head[-2:] == [b"and", b"chain"]
            statement.ends_transaction = True
        statement.commits |= command is Command.COMMIT or head[0] == b"commit"

    def _note_names(self, reader: CommandReader) -> None:
        first, head = reader.first, reader.head
        if len(head) < 2:
            return
        if reader.executes is not None:
            self._note_name(self._executes, reader.executes)
        elif first == b"execute":
            self._note_name(self._executes, head[1])
        elif first == b"prepare":
            self._note_name(self._prepares, head[1])
        elif first in (b"deallocate", b"discard") and head[-1] == b"all":
            self._deallocates = [b""]  # covers the earlier names, so it always has room
        elif first == b"deallocate":
            self._note_name(self._deallocates, head[-1])

    def _note_name(self, names: list[bytes], token: bytes) -> None:
        name = name_of(token, self._dialect)
        if name and len(names) < MAX_NAMES:
            names.append(name)

    def _note_settings(self, reader: CommandReader) -> None:
        first, rest = reader.first, reader.head[1:]
        for name in reader.mentions:
            self._note_choice(name, Value.OTHER)
        if first != b"create" or reader.stores_query:  # a routine's body does not run now
            for name, arguments in reader.set_configs:
                self._note_set_config(name, arguments, first in QUERY_WORDS)
        if first in (b"reset", b"discard") and rest == [b"all"]:
            self._statement.changes_dialect = True
            self._note_choice(b"", Value.DEFAULT)
            for name in OPT_OUTS:
                self._note_opt_out(name, Value.DEFAULT, False)
        elif first in (b"set", b"reset") and rest:
            local = rest[0] == b"local"
            if (local or rest[0] == b"session") and len(rest) > 1:
                rest = rest[1:]
            name = b"" if rest[1:2] == [b"."] else setting_name(rest[0])
            self._unsafe |= name in TIMEOUTS
            self._statement.changes_dialect |= name in DIALECT_SETTINGS or name == b"names"
            if name in OPT_OUTS or name in TIMEOUTS:
                value = Value.DEFAULT if first == b"reset" else _value(rest[2:])
                if name in OPT_OUTS:
                    self._note_opt_out(name, value, local)
                if not local:
                    self._note_choice(name, value)

    def _note_set_config(self, name: bytes, arguments: list[list[bytes]], runs: bool) -> None:
        """An opt-out has to be certain, and a choice only possible."""
        flag = _constant(arguments[-1]) if len(arguments) == (2 if name else 3) else ""
        value = _value(arguments[0]) if name else Value.OTHER
        local = flag in ("true", "t", "on", "yes", "y", "1")
        is_certain = runs and (local or flag in ("false", "f", "off", "no", "n", "0", "null"))
        if is_certain and name in OPT_OUTS:
            self._note_opt_out(name, value, local)
        if not local:
            self._note_choice(name, value)

    def _note_choice(self, name: bytes, value: Value) -> None:
        """An empty name stands for both. A value stays, since what follows it may fail."""
        choices = dict(self._statement.limit_choices)
        for which, each in enumerate(TIMEOUTS):
            if name in (each, b"") and choices.get(which) is not Value.OTHER:
                choices[which] = value
        self._statement.limit_choices = tuple(choices.items())

    def _note_opt_out(self, name: bytes, value: Value, local: bool) -> None:
        statement = self._statement
        statement.set_at = self._count - 1
        if name == b"statement_timeout":
            self._unsafe = True
            statement.timeout_set_locally = value if local else None
            statement.timeout_set = statement.timeout_set if local else value
        else:
            statement.idle_set_locally = value if local else None
            statement.idle_set = statement.idle_set if local else value
