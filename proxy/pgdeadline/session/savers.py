"""The search for a function that could save our statement_timeout and restore it for the session.

It is for poolers that take the backend away before a leak can be mended.

A statement waits for it, on its own budget, and a database can have any number of functions. So
they are read a page at a time, oldest first. The search rests on the page that has such a function,
or else on the last, where new ones appear.
"""

from math import inf
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql

FUNCTIONS_PER_PAGE: Final = 250
FIRST_OID: Final = 16384  # the functions of Postgres itself come before it
_ROUND_EVERY: Final = 10.0
_PAGE_EVERY: Final = 0.1

# A saver reads the limit, and also names it in a way that is neither a read nor a local change.
# These patterns have no backslash, whose meaning depends on a setting.
_READS: Final = (
    b"(current_setting|show)[^a-z]*statement_timeout|current_setting[(] *[a-z_$]|pg_settings"
)
_HARMLESS: Final = (
    b"(current_setting|show|local|name *=)[^a-z]*statement_timeout"
    b"|set_config[^a-z]*statement_timeout[^a-z,]*,[^,]*,[^a-z]*true"
)
_NAMES_LIMIT: Final = (
    b"CASE WHEN pg_catalog.strpos(pg_catalog.lower(prosrc),'statement_timeout')>0"
    b" THEN prosrc~*'%b' AND pg_catalog.regexp_replace(prosrc,'%b','','gi')"
    b"~*'statement_timeout|update[^a-z]+(pg_catalog.)?pg_settings' END" % (_READS, _HARMLESS)
)
# A BEGIN ATOMIC body is stored parsed: the oids of the functions that it calls, and each byte of a
# constant. To print it as SQL would wait for its tables' locks.
_IS_ATOMIC: Final = (
    b" OR CASE WHEN prosrc='' THEN(SELECT p::text~'funcid 2078 ' AND p::text~'funcid (2077|3294) '"
    b" FROM pg_catalog.pg_proc AS p WHERE p.oid=page.oid"
    b" AND pg_catalog.strpos(p::text,' %b ')>0)END"
    % b" ".join([b"%d" % byte for byte in b"statement_timeout"])
)
# It reads and sets whichever setting it is told to.
_TAKES_NAME: Final = (
    b" OR CASE WHEN pg_catalog.strpos(pg_catalog.lower(prosrc),'current_setting')>0"
    b" THEN prosrc~*'current_setting[(] *[a-z_$]'"
    b" AND prosrc~*'set_config[(] *[a-z_$].*false|[^ a-z]set +[^a-z][is] ' END"
)
_FUNCTIONS: Final = b"FROM pg_catalog.pg_proc WHERE oid>=%b ORDER BY oid"
_IS_SAVER: Final = _NAMES_LIMIT + _IS_ATOMIC + _TAKES_NAME
_SEARCH: Final = (
    b"SELECT %%b::pg_catalog.oid,"
    b"(SELECT oid::pg_catalog.regproc FROM(SELECT oid,prosrc %b LIMIT %d)AS page"
    b" WHERE %b LIMIT 1),(SELECT oid %b OFFSET %d LIMIT 1)"
    % (_FUNCTIONS, FUNCTIONS_PER_PAGE, _IS_SAVER, _FUNCTIONS, FUNCTIONS_PER_PAGE)
    + NO_PLAIN_READ,
)


class Savers:
    def __init__(self) -> None:
        self._name = b""
        self._page = FIRST_OID  # where it starts
        self._has_more = False  # this round has yet to read that page
        self._has_verdict = self._has_had_ddl = False
        self._asked_at = self._round_began_at = -inf

    def has_any(self) -> bool:
        return len(self._name) > 0

    def has_verdict(self) -> bool:
        return self._has_verdict

    def _is_round_due(self, now: float) -> bool:
        return now - self._round_began_at > _ROUND_EVERY

    def is_due(self, is_new_query: bool, now: float) -> bool:
        """A new query is how a new function usually gets its first call."""
        if self._has_had_ddl or not self._has_verdict:
            return True
        is_wanted = is_new_query or self._has_more or self._is_round_due(now)
        return is_wanted and now - self._asked_at > _PAGE_EVERY

    def search(self, now: float) -> Sql:
        """Its row has the page, such a function on it, and the next page."""
        starts_again = self._is_round_due(now) and not (self._has_more or self._name)
        page = b"%d" % (FIRST_OID if starts_again else self._page)
        return Sql(_SEARCH, (page,) * 3)

    def note_asked(self, search: Sql, now: float) -> None:
        self._page, self._asked_at, self._has_had_ddl = int(search.values[0]), now, False
        if self._page == FIRST_OID or self._name:
            self._round_began_at = now

    def note_page(self, page: int, name: bytes, next_page: int) -> bool:
        """`name` and `next_page` are empty or 0 if there is none. Returns whether it is news."""
        if page != self._page:
            return False  # another session was quicker
        had, self._name = self._name, name
        self._has_more = next_page > 0 and not name
        self._has_verdict = not self._has_more or (self._has_verdict and not had)
        if self._has_more:
            self._page = next_page
        return len(name) > 0 and name != had

    def note_ddl(self) -> None:
        self._has_had_ddl = True

    def note_failure(self) -> None:
        """It may have cost a statement its budget, which must not happen to each one."""
        self._has_verdict, self._has_more = True, False
