"""A mirror of the server's prepared statements and portals, so that Execute knows its tags."""

from dataclasses import replace
from typing import Final

from pgdeadline.sql.statement import Kind, SetLocal, Statement, Tags

MAX_NAMES: Final = 50_000  # statements, and again portals, for one connection
NAME_BYTES: Final = 63  # the server looks at no more
TEXT_KEPT: Final = 1024


class Prepared:
    """A statement, the size of its text, and the start of that text for the log."""

    __slots__ = ("ordinary", "pending", "plain_select", "size", "statement", "text")

    def __init__(self, statement: Statement, text: bytes) -> None:
        self.statement = statement
        self.size = len(text)
        self.text = text[:TEXT_KEPT]
        self.ordinary = (  # the short path may run it
            statement.kind is Kind.DATA
            and statement.set_local is SetLocal.ANYWHERE
            and len(statement.commands) == 1
            and not (statement.copy_in or statement.executes or statement.changes_dialect)
        )
        self.pending = False  # its Parse is not yet answered
        self.plain_select: bool | None = None  # worked out when first needed


# A name that we did not see made: by PREPARE or DECLARE in a function, so a data statement.
UNSEEN: Final = Prepared(Statement(Kind.DATA, SetLocal.ANYWHERE, takes_snapshot=False), b"")


def apply_sql(
    names: dict[bytes, Prepared], statement: Statement, text: bytes, succeeded: bool
) -> None:
    """Follows a statement's PREPARE and DEALLOCATE commands, which no rollback undoes."""
    several, tags = len(statement.commands) > 1, statement.tags
    if several and tags is not None:
        tags = replace(tags, deadline=None)  # it may be meant for another of the commands
    prepared = Prepared(Statement(Kind.DATA, SetLocal.ANYWHERE, tags), text)
    if succeeded:
        for name in statement.deallocates:
            for gone in [name] if name else [named for named in names if named]:
                names.pop(gone, None)
    for name in statement.prepares:
        # We cannot tell how far a Query got. A name too many does no harm.
        if succeeded or (several and name not in names):
            names[name] = prepared


def with_prepared_tags(names: dict[bytes, Prepared], statement: Statement) -> Statement:
    """An EXECUTE, with the tags of what it runs beneath its own."""
    for name in statement.executes:
        inner = names.get(name, UNSEEN).statement
        if inner.set_local is not SetLocal.ANYWHERE:
            statement = replace(statement, set_local=SetLocal.NEVER)
        if inner.tags is not None:
            statement = replace(statement, tags=_merged(inner.tags, statement.tags or Tags()))
    return statement


def _merged(inner: Tags, outer: Tags) -> Tags:
    return replace(
        outer,
        deadline=_smaller(inner.deadline, outer.deadline),
        timeout=_smaller(inner.timeout, outer.timeout),
        lock_timeout=_smaller(inner.lock_timeout, outer.lock_timeout),
        route=outer.route or inner.route,
        tenant=outer.tenant or inner.tenant,
    )


def _smaller(one: float | None, other: float | None) -> float | None:
    return other if one is None else one if other is None else min(one, other)
