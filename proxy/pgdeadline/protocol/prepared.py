"""The client's prepared statements and portals, so that an Execute is known by its statement."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from pgdeadline.protocol.request import Request, RequestType
from pgdeadline.sql.fingerprint import Fingerprint
from pgdeadline.sql.statement import Kind, SetLocal, Statement, Tags

MAX_NAMES: Final = 50_000  # statements, and again portals, for one connection
TEXT_KEPT: Final = 1024
MAX_TEXTS: Final = 1000  # further named statements of a connection keep no text
_FEW: Final = 100  # names, which take no time to free


class Prepared:
    """A statement, and the start of its text for the log."""

    __slots__ = ("fingerprint", "statement", "text")

    def __init__(
        self, statement: Statement, text: bytes, fingerprint: Fingerprint | None = None
    ) -> None:
        self.statement = statement
        self.fingerprint = fingerprint
        self.text = text[:TEXT_KEPT]


Names = dict[bytes, Prepared]

# A name that we did not see made: by PREPARE or DECLARE in a function, so a data statement.
UNSEEN: Final = Prepared(Statement(Kind.DATA, SetLocal.ANYWHERE, takes_snapshot=False), b"")


class NameChange:
    """A change that the server has yet to make. Only PreparedNames looks inside."""

    def __init__(self, name: bytes, before: Prepared | None) -> None:
        self.name = name
        self.before = before
        self.later: NameChange | None = None  # the next change of the same name
        self.settled = False


class PreparedNames:
    """A name changes when its request is sent, and changes back if that fails or is skipped."""

    def __init__(self, discard: Callable[[Names], None] | None = None) -> None:
        """`discard` is given tables that are done with, and may take its time to free them."""
        self._discard = discard
        self._statements: Names = {}
        self._portals: Names = {}
        self._begun: set[bytes] = set()  # the portals that were executed with a row limit
        self._unsettled: dict[bytes, NameChange] = {}  # the last of each name
        self._unnamed_may_differ = False

    def size(self) -> int:
        return len(self._statements) + len(self._portals)

    def find(self, request: Request) -> Prepared | None:
        """What an extended request is about. None for any other, and for a Close."""
        if request.parses is not None:
            # A lock retry needs the text of its BEGIN.
            keeps = not request.parses or request.statement.in_block_after or self._keeps_text()
            fingerprint = request.fingerprint
            if not keeps and fingerprint is not None:
                fingerprint = Fingerprint(fingerprint.id, "", fingerprint.is_read)
            return Prepared(request.statement, request.text if keeps else b"", fingerprint)
        if request.uses_statement is not None:
            return self._statements.get(request.uses_statement, UNSEEN)
        if request.uses_portal is not None:
            return self._portals.get(request.uses_portal, UNSEEN)
        return None

    def has_begun(self, request: Request) -> bool:
        return request.uses_portal is not None and request.uses_portal in self._begun

    def is_unsettled(self, request: Request) -> bool:
        """Whether the name that it uses means another statement should an earlier request fail."""
        if request.uses_portal is not None:
            return bool(self._unsettled)
        return request.uses_statement is not None and request.uses_statement in self._unsettled

    def has_room(self, request: Request, statement: Statement) -> bool:
        if len(self._statements) >= MAX_NAMES and (
            request.parses or (request.executes and statement.prepares)
        ):
            return False
        return len(self._portals) < MAX_NAMES or not request.binds

    def note_request(self, request: Request, prepared: Prepared | None) -> NameChange | None:
        if request.binds is not None and prepared is not None:
            self._portals[request.binds] = prepared
            self._begun.discard(request.binds)
        elif request.closes_portal is not None:
            self._portals.pop(request.closes_portal, None)
            self._begun.discard(request.closes_portal)
        if request.row_limit:
            portal = request.uses_portal if request.binds is None else request.binds
            if portal is not None and portal in self._portals:
                self._begun.add(portal)
        if request.parses is not None:
            return self._change(request.parses, prepared)
        if request.closes_statement is not None:
            return self._change(request.closes_statement, None)
        if request.type is RequestType.QUERY and b"" in self._statements:
            return self._change(b"", None)
        return None

    def confirm(self, change: NameChange) -> None:
        if not change.settled:
            change.settled = True
            if change.later is None:
                del self._unsettled[change.name]

    def undo(self, change: NameChange, failed: bool) -> None:
        """Oldest first. A request that `failed`, and was not just skipped, destroys the unnamed."""
        if change.settled:
            return
        self.confirm(change)
        before = None if failed and not change.name else change.before
        if change.later is not None:
            change.later.before = before
        else:
            self._set(change.name, before)

    def forget_unnamed(self) -> None:
        """The client has had an answer to a Query or an unnamed Parse that the server never got."""
        self.confirm(self.note_refused_unnamed())

    def note_refused_unnamed(self) -> NameChange:
        """The same, where an earlier error may yet skip that request."""
        self._unnamed_may_differ = True
        return self._change(b"", None)

    def forget_portals(self) -> None:
        if self._portals:
            self._portals = self._emptied(self._portals)
            self._begun.clear()

    def forget_all(self) -> None:
        self._statements = self._emptied(self._statements)
        self.forget_portals()

    def is_unnamed_free(self, ahead_of: Request | None) -> bool:
        """Whether the client has no unnamed statement, or is about to replace it."""
        if ahead_of is not None and (ahead_of.parses == b"" or ahead_of.uses_statement == b""):
            return ahead_of.parses == b""
        return b"" not in self._statements

    def borrow_unnamed(self, ahead_of: Request | None) -> bool:
        """Whether SQL of ours may be the unnamed statement. Else the client's Bind could run it."""
        free = self.is_unnamed_free(ahead_of)
        self._unnamed_may_differ |= free
        return free

    def is_unnamed_portal_free(self, ahead_of: Request | None) -> bool:
        if ahead_of is not None and (ahead_of.binds == b"" or ahead_of.uses_portal == b""):
            return ahead_of.binds == b""
        return b"" not in self._portals

    def must_close_unnamed(self, request: Request) -> bool:
        """Whether it asks for an unnamed statement that it has not got, and the server may have."""
        return (
            self._unnamed_may_differ
            and request.uses_statement == b""
            and b"" not in self._statements
        )

    def note_sql(self, statement: Statement, text: bytes, succeeded: bool) -> None:
        """Follows a statement's PREPARE and DEALLOCATE commands, which no rollback undoes."""
        names = self._statements
        several, tags = len(statement.commands) > 1, statement.tags
        if several and tags is not None:
            tags = replace(tags, deadline=None)  # it may be meant for another of the commands
        text = text if self._keeps_text() else b""
        prepared = Prepared(Statement(Kind.DATA, SetLocal.ANYWHERE, tags), text)
        if succeeded:
            for name in statement.deallocates:
                if name:
                    names.pop(name, None)
                else:
                    unnamed = names.get(b"")
                    names = self._statements = self._emptied(names)
                    self._set(b"", unnamed)
        for name in statement.prepares:
            # We cannot tell how far a Query got. A name too many does no harm.
            if succeeded or (several and name not in names):
                names[name] = prepared

    def with_prepared_tags(self, statement: Statement) -> Statement:
        """An EXECUTE, with the tags of what it runs beneath its own."""
        set_local, tags = statement.set_local, statement.tags
        for name in statement.executes:
            inner = self._statements.get(name, UNSEEN).statement
            if inner.set_local is not SetLocal.ANYWHERE:
                set_local = SetLocal.NEVER
            if inner.tags is not None:
                if tags is None or tags is statement.tags:
                    tags = replace(tags or Tags())  # a copy, since statements are shared
                _merge(inner.tags, tags)
        if set_local is statement.set_local and tags is statement.tags:
            return statement
        return replace(statement, set_local=set_local, tags=tags)

    def _emptied(self, names: Names) -> Names:
        if self._discard is not None and len(names) > _FEW:
            self._discard(names)
            return {}
        names.clear()
        return names

    def _keeps_text(self) -> bool:
        return len(self._statements) < MAX_TEXTS

    def _change(self, name: bytes, prepared: Prepared | None) -> NameChange:
        change = NameChange(name, self._statements.get(name))
        earlier = self._unsettled.get(name)
        if earlier is not None:
            earlier.later = change
        self._unsettled[name] = change
        self._set(name, prepared)
        return change

    def _set(self, name: bytes, prepared: Prepared | None) -> None:
        if prepared is None:
            self._statements.pop(name, None)
        else:
            self._statements[name] = prepared


def _merge(inner: Tags, outer: Tags) -> None:
    outer.deadline = _smaller(inner.deadline, outer.deadline)
    outer.timeout = _smaller(inner.timeout, outer.timeout)
    outer.lock_timeout = _smaller(inner.lock_timeout, outer.lock_timeout)
    outer.route = outer.route or inner.route
    outer.tenant = outer.tenant or inner.tenant


def _smaller(one: float | None, other: float | None) -> float | None:
    return other if one is None else one if other is None else min(one, other)
