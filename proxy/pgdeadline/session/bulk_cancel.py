"""A session's part in a storm: once its own statement is stopped, it stops many others at once.

Postgres starts a process for each CancelRequest, so a thousand of them take seconds. A role may
also cancel its own backends with pg_cancel_backend, and one SELECT does that for all of them.
"""

from enum import Enum, auto
from typing import Final

from pgdeadline.protocol.own_sql import Sql
from pgdeadline.session.execution import Execution
from pgdeadline.session.limit_sql import SERVER, microseconds
from pgdeadline.wire import quick

# A role's default of SERIALIZABLE DEFERRABLE could have the SELECT wait for those it is to stop.
# So could a lock on a catalog, which holds up no CancelRequest. No session has a tighter limit.
BEGIN: Final = Sql((b"BEGIN ISOLATION LEVEL READ COMMITTED", b"SET LOCAL lock_timeout=1"))
ROLLBACK: Final = Sql((b"ROLLBACK",))
# A process id alone could name another's backend: a pooler makes them up, one address can lead to
# several servers, and a server uses them again. So each comes with a proof.
_PROOF: Final = b"(%b::int8[])[pg_catalog.array_position(%b::int4[],pid)]"
_SELECT: Final = (
    b"SELECT pg_catalog.string_agg(pid::text,',') FILTER(WHERE pg_catalog.pg_cancel_backend(pid)"
    # A thousand backends that all wake and exit at once spend seconds on each other's locks.
    b" AND(pg_catalog.mod(pid,4)>0 OR pg_catalog.pg_sleep(0.001)IS NOT NULL))"
    b" FROM pg_catalog.pg_stat_activity"
    b" WHERE usename=current_user AND state='active' AND pg_catalog.pg_backend_pid()=%b AND "
)
# Ours had this pid on this server when it was asked, so no other that is as old can have it.
_BY_AGE: Final = (
    _SELECT + microseconds(b"backend_start") + b"<=" + _PROOF + b" AND " + SERVER + b"=%b",
)
# For a session that has asked nothing. A balancer changes the port, and then this finds no backend.
_BY_PORT: Final = (
    _SELECT + b"client_addr IS NOT DISTINCT FROM pg_catalog.inet_client_addr()"
    b" AND client_port=" + _PROOF,
)

# A backend's process id, and when it was asked or else the port of our end of its connection.
Victim = tuple[int, int]


def select(victims: list[Victim], own_pid: int, server: int) -> Sql:
    """All have the same `Backend.server`. Its row lists the backends that it signalled."""
    pids = b"{%b}" % b",".join([b"%d" % victim[0] for victim in victims])
    proofs = b"{%b}" % b",".join([b"%d" % victim[1] for victim in victims])
    values = (b"%d" % own_pid, proofs, pids)
    return Sql(_BY_AGE, (*values, b"%d" % server)) if server else Sql(_BY_PORT, values)


class Phase(Enum):
    NONE = auto()
    OFFERED = auto()  # its own statement is being stopped, and then it is free to help
    RUNNING = auto()


class BulkCancel:
    def __init__(self) -> None:
        self._phase = Phase.NONE
        self._signalled: list[int] | None = None

    def is_offered(self) -> bool:
        return self._phase is Phase.OFFERED

    def is_running(self) -> bool:
        return self._phase is Phase.RUNNING

    def needs_attention(self) -> bool:
        return self._phase is Phase.OFFERED or self._signalled is not None

    def offer(self) -> None:
        if self._phase is Phase.NONE:
            self._phase = Phase.OFFERED

    def withdraw(self) -> None:
        self._phase = Phase.NONE

    def note_sent(self) -> None:
        self._phase = Phase.RUNNING

    def note_finished(self, execution: Execution) -> None:
        """If it failed there is no row, and the caller has to send every cancel again."""
        values = quick.row_values(execution.own_rows[0]) if execution.own_rows else []
        pids = ((values[0] if values else None) or b"").split(b",")
        self._phase, self._signalled = Phase.NONE, [int(pid) for pid in pids if pid.isdigit()]

    def take_signalled(self) -> list[int] | None:
        signalled, self._signalled = self._signalled, None
        return signalled
