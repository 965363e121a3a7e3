"""Follows the tokens of one command: finds its end, and keeps the little that classifies it."""

from typing import Final

from pgdeadline.sql.release import ReleaseReader

MAX_HEAD: Final = 256
TIMEOUTS: Final = (b"statement_timeout", b"lock_timeout")
OPT_OUTS: Final = (b"statement_timeout", b"idle_in_transaction_session_timeout")
DIALECT_SETTINGS: Final = (b"client_encoding", b"standard_conforming_strings")
QUERY_WORDS: Final = frozenset(b"select insert update delete merge with values table (".split())

_BEFORE_EXECUTE: Final = frozenset(b"explain analyze analyse verbose ) as".split())
_ALL_SETTINGS: Final = (b"pg_settings", b"pg_show_all_settings")
_ROUTINES: Final = (b"function", b"procedure")
_MAX_CALL: Final = 64  # tokens of an argument
_MAX_CALLS: Final = 64  # past it the first is forgotten


def setting_name(token: bytes) -> bytes:
    """Names of settings and options match in any case, even when quoted."""
    return token.removeprefix(b'"').lower()


class CommandReader:
    def __init__(self, first: bytes) -> None:
        self.first = first
        self.head = [first]  # its first tokens, up to the first gap
        self.whole = True  # `head` holds every token
        self.skim = False  # only `;` and the lexer's WATCHED_WORDS matter for now
        self.uses_timeouts = False  # it may read or set statement_timeout or lock_timeout
        self.reads_start_time = False  # statement_timestamp(), which equals now() in autocommit
        self.changes_dialect = False
        self.concurrently = False
        self.stores_query = first == b"refresh"
        self.copy_in = False
        self.freeze = False
        self.executes: bytes | None = None
        # Each set_config of a timeout with its other arguments. The name is empty if it is unknown.
        self.set_configs: list[tuple[bytes, list[list[bytes]]]] = []
        self.mentions: set[bytes] = set()  # of TIMEOUTS, in the body of a DO
        self.release = ReleaseReader() if first == b"select" else None  # until it is ruled out
        self._is_query = first in QUERY_WORDS
        self._previous = first
        self._depth = 0
        self._in_body = False  # between BEGIN ATOMIC and END
        self._body_may_end = False
        self._execute_next = False
        self._query_began = False
        self._call: list[bytes] | None = None  # set_config or current_setting, and what follows
        self._arguments: list[list[bytes]] | None = None
        self._argument_depth = 0

    def ends_at_semicolon(self) -> bool:
        """The actions of a rule and the body of a routine have semicolons of their own."""
        return not (self.first == b"create" and (self._depth > 0 or self._in_body))

    def feed(self, token: bytes) -> None:
        if self.whole and len(self.head) < MAX_HEAD:
            self.head.append(token)
        else:
            self.whole = False
        self._watch_settings(token)
        if self.release is not None:
            self.release.feed(token)
            if not self.release.is_possible():
                self.release = None
        if not self._is_query:
            self._watch_utility(token)
        elif self.release is None:  # else every token counts
            self.whole = False
            self.skim = self._call is None and self._arguments is None
        self._previous = token

    def _watch_settings(self, token: bytes) -> None:
        name = token.removeprefix(b'"')
        if self._arguments is not None:
            self._read_argument(self._arguments, token)
        if self._call is not None:
            self._read_call(self._call, token)
        if name == b"set_config" or name == b"current_setting":
            self._call = [name]
        self.uses_timeouts |= name in _ALL_SETTINGS
        self.reads_start_time |= name == b"statement_timestamp"

    def _read_call(self, call: list[bytes], token: bytes) -> None:
        """Find out which setting a call names."""
        call.append(token)
        if call[1] != b"(":
            self._call = None
        elif token in (b",", b")") or len(call) > 5 or (len(call) == 3 and token[:1] != b"'"):
            self._call = None
            name = call[2][1:].lower()
            literal = call[2][:1] == b"'" and b"\\" not in name
            known = literal and call[3:-1] in ([], [b"::", b"text"])
            self.uses_timeouts |= not known or name in TIMEOUTS
            if call[0] != b"set_config":
                return
            self.changes_dialect |= known and name in DIALECT_SETTINGS
            if not known:
                self._begin_arguments(b"", call[2:])
            elif (name in OPT_OUTS or name in TIMEOUTS) and token == b",":
                self._begin_arguments(name, [])

    def _begin_arguments(self, name: bytes, tokens: list[bytes]) -> None:
        arguments: list[list[bytes]] = [[]]
        self._arguments, self._argument_depth = arguments, 0
        self.set_configs.append((name, arguments))
        del self.set_configs[:-_MAX_CALLS]
        for token in tokens:
            self._read_argument(arguments, token)

    def _read_argument(self, arguments: list[list[bytes]], token: bytes) -> None:
        if self._argument_depth == 0 and token == b")":
            self._arguments = None
        elif self._argument_depth == 0 and token == b"," and len(arguments) < 3:
            arguments.append([])
        else:
            self._argument_depth += (token == b"(") - (token == b")")
            if len(arguments[-1]) < _MAX_CALL:
                arguments[-1].append(token)

    def _watch_utility(self, token: bytes) -> None:
        previous = self._previous
        if self._execute_next:
            self._execute_next = False
            self.executes = token
        if self._body_may_end and token == b"end":
            self._in_body = False
        # The END of a CASE never follows a semicolon, and the END of a body always does.
        self._body_may_end = self._in_body and token == b";"
        if previous in (b"set", b"reset", b"show"):
            self.uses_timeouts |= setting_name(token) in TIMEOUTS or token == b"all"
        if token == b"(":
            self._depth += 1
        elif token == b")":
            self._depth -= 1
        elif token == b"concurrently" or token == b'"concurrently':
            self.concurrently |= token == b"concurrently" or self.first == b"reindex"
        elif token == b"freeze":
            self.freeze = True
        elif self._depth == 0:
            self._watch_top_level(previous, token)

    def _watch_top_level(self, previous: bytes, token: bytes) -> None:
        first = self.first
        if token == b"stdin" or token == b"stdout":  # the grammar takes either after FROM
            self.copy_in |= first == b"copy" and previous == b"from"
        elif token == b"as" and first == b"create":
            self.stores_query |= b"table" in self.head[1:4] or self.head[1] == b"materialized"
        elif token == b"execute" and not self._query_began:
            if first == b"explain":
                self._execute_next = previous in _BEFORE_EXECUTE
            elif first == b"create":
                self._execute_next = previous == b"as" and b"table" in self.head[1:4]
        elif token == b"atomic" and previous == b"begin" and not self._in_body:
            created = self.head[3] if self.head[1] == b"or" and len(self.head) > 3 else self.head[1]
            self._in_body = self._body_may_end = first == b"create" and created in _ROUTINES
        elif token in QUERY_WORDS and (token != b"table" or previous == b"as"):
            self._query_began = True
