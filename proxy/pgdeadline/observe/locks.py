"""Who blocks whom: the question for Postgres, and what follows from its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, TypedDict

from pgdeadline.observe.sessions import SessionRow
from pgdeadline.protocol.target import Row
from pgdeadline.session.blocker import Blocker
from pgdeadline.sql.dialects import dialect
from pgdeadline.sql.fingerprint import fingerprint_of
from pgdeadline.sql.redact import redact
from pgdeadline.sql.text_reader import read_text

MAX_WAITERS: Final = 500  # those that have waited longest
MAX_BLOCKERS: Final = 32  # of one waiter; first those that wait for nobody
TEXT_COMPARED: Final = 1000  # pg_stat_activity keeps a little more, unless it is set otherwise

# Any role may read pg_locks. pg_stat_activity hides much of other roles' backends.
ASK: Final = b"""SET LOCAL statement_timeout='2s';SET LOCAL search_path=pg_catalog;
SET LOCAL jit=off;
WITH waits AS MATERIALIZED (SELECT * FROM pg_locks WHERE NOT granted ORDER BY waitstart LIMIT %d),
edges AS MATERIALIZED (SELECT w.*, ARRAY(
  SELECT b FROM unnest(pg_blocking_pids(w.pid)) b LEFT JOIN waits o ON o.pid = b
  ORDER BY o.pid IS NOT NULL, o.waitstart LIMIT %d) AS blockers FROM waits w)
SELECT pid, array_to_string(blockers, ','), locktype, mode,
  CASE WHEN database = (SELECT oid FROM pg_database WHERE datname = current_database())
    THEN relation::regclass END,
  extract(epoch FROM clock_timestamp() - waitstart), usename, datname, application_name,
  host(client_addr), state, extract(epoch FROM clock_timestamp() - xact_start), left(query, %d)
FROM (SELECT pid FROM edges UNION SELECT unnest(blockers) FROM edges) pids
LEFT JOIN edges USING (pid) LEFT JOIN pg_stat_activity USING (pid)""" % (
    MAX_WAITERS,
    MAX_BLOCKERS,
    TEXT_COMPARED,
)

_UTF8: Final = dialect("UTF8", True)


class BackendRow(TypedDict):
    """A backend that waits for a lock, or is waited for."""

    pid: int  # 0 stands for prepared transactions
    server: str
    blocked_by: list[int]  # those that wait for nobody come first
    lock: str  # that it waits for, such as `AccessExclusiveLock on orders`
    waited: float | None
    user: str
    database: str
    application: str
    client: str
    state: str  # as Postgres words it; empty if it is hidden from the monitor's role
    transaction_age: float | None
    query: str | None
    text: str  # without its values
    # These are empty unless it is a session of this proxy.
    session: str
    tenant: str
    route: str


@dataclass(slots=True)
class Backend:
    row: BackendRow
    is_advisory: bool  # its wait
    sql: bytes  # with its literals: never show it as it is


@dataclass(frozen=True, slots=True)
class Blocking:
    """What a backend that waits for nobody does to others."""

    waiter: int  # the one that has waited longest
    waited: float
    lately: float  # since the monitor last asked, if it was blocking then too


@dataclass(slots=True)
class Findings:
    """For the proxy's own sessions, by their ids."""

    asked_at: float
    since_last: float = 0.0
    blocked: dict[str, tuple[Blocker, float]] = field(default_factory=dict)  # and for how long
    blocking: dict[str, Blocking] = field(default_factory=dict)
    # For sessions behind a pooler, by user and SQL. None where such waiters differ in their root.
    by_sql: dict[tuple[str, bytes], tuple[Blocker, float] | None] = field(default_factory=dict)


class Graph:
    def __init__(self, rows: list[Row], server: str) -> None:
        """Raises ValueError."""
        self.backends = {each.row["pid"]: each for each in (_read(row, server) for row in rows)}
        self._roots: dict[int, int | None] = {}

    def accounts(self) -> dict[int, tuple[str, str]]:
        return {pid: (b.row["user"], b.row["database"]) for pid, b in self.backends.items()}

    def add_sessions(self, sessions: Mapping[int, SessionRow]) -> None:
        """The proxy knows more of its own sessions than Postgres tells just any role."""
        for pid, session in sessions.items():
            row = self.backends[pid].row
            row["session"], row["client"] = session["session"], session["client"]
            row["tenant"], row["route"] = session["tenant"], session["route"]
            row["query"], row["text"] = session["query"], session["text"]
            row["transaction_age"] = session["transaction_age"]
            is_idle = session["state"] == "idle_in_transaction" or session["state"] == "queued"
            row["state"] = "idle in transaction" if is_idle else session["state"]

    def findings(self, asked_at: float, last: Findings) -> Findings:
        found = Findings(asked_at, asked_at - last.asked_at)
        for pid, backend in self.backends.items():
            row, blocker = backend.row, self._blocker(pid)
            waited = row["waited"] or 0.0
            if blocker is None:
                continue
            if row["session"]:
                found.blocked[row["session"]] = blocker, waited
            elif backend.sql:
                key = row["user"], backend.sql[:TEXT_COMPARED]
                other = found.by_sql.setdefault(key, (blocker, waited))
                if other is not None and other[0].pid != blocker.pid:
                    found.by_sql[key] = None
            # A rollback would not release a session's advisory lock, and such waits are meant.
            for holder in [] if backend.is_advisory else row["blocked_by"]:
                session = self.backends[holder].row["session"]
                longest = found.blocking.get(session)
                if session and (longest is None or longest.waited < waited):
                    lately = found.since_last if session in last.blocking else 0.0
                    found.blocking[session] = Blocking(pid, waited, min(lately, 1.0))
        return found

    def row(self, pid: int) -> BackendRow:
        """Lexes the text of a backend that is not ours, so it is only for those who look."""
        backend = self.backends[pid]
        row = backend.row
        if backend.sql and not row["text"]:
            if len(backend.sql) < TEXT_COMPARED:
                fingerprint = read_text(backend.sql, _UTF8)[1] or fingerprint_of(b"", _UTF8)
                row["query"], row["text"] = fingerprint.id, fingerprint.text
            else:
                row["text"] = redact(backend.sql[:TEXT_COMPARED], _UTF8)
        return row

    def _blocker(self, pid: int) -> Blocker | None:
        direct = self.backends[pid].row["blocked_by"]
        if not direct:
            return None
        root = self._root(pid)
        row = self.backends[direct[0] if root is None else root].row
        return Blocker(
            pid=row["pid"],
            state=row["state"],
            age=row["transaction_age"],
            behind=0 if row["pid"] in direct else direct[0],
            is_background=bool(row["pid"]) and not row["user"],
            session=row["session"],
            tenant=row["tenant"],
            route=row["route"],
            query=(row["query"] or "") if row["session"] else "",
        )

    def _root(self, pid: int) -> int | None:
        """None in a deadlock. Of several holders, it takes the oldest transaction."""
        path: dict[int, None] = {}
        while pid not in self._roots and pid not in path:
            path[pid] = None
            direct = self.backends[pid].row["blocked_by"]
            if not direct:
                self._roots[pid] = pid
            else:
                pid = max(direct, key=self._guilt)
        root = self._roots.get(pid)
        self._roots.update(dict.fromkeys(path, root))
        return root

    def _guilt(self, pid: int) -> tuple[bool, float]:
        row = self.backends[pid].row
        if row["blocked_by"]:
            return False, row["waited"] or 0.0
        return True, row["transaction_age"] or 0.0


def _read(row: Row, server: str) -> Backend:
    *fields, sql = row
    texts = [(value or b"").decode(errors="replace") for value in fields]
    pid, blockers, kind, mode, relation, waited = texts[:6]
    user, database, application, client, state, age = texts[6:]
    lock = f"{mode} on {relation or kind}" if mode else ""
    shown = BackendRow(
        pid=int(pid),
        server=server,
        blocked_by=list(dict.fromkeys(int(each) for each in blockers.split(",") if each)),
        lock="a row" if kind in ("tuple", "transactionid") else lock,
        waited=float(waited) if waited else None,
        user=user,
        database=database,
        application=application,
        client=client,
        state=state,
        transaction_age=float(age) if age else None,
        query=None,
        text="",
        session="",
        tenant="",
        route="",
    )
    return Backend(shown, kind == "advisory", (sql or b"") if state else b"")
