"""What all sessions of a process share, and what one session knows from its login."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import Final

from pgdeadline.policy.bans import Bans
from pgdeadline.policy.gate import Gatekeeper, Gates
from pgdeadline.policy.policies import Policies
from pgdeadline.protect.protector import Protector
from pgdeadline.protocol.login import Login
from pgdeadline.session.account import AccountTraits
from pgdeadline.session.tally import Tally
from pgdeadline.wire import quick

MAX_PID: Final = 2**22  # Linux's PID_MAX_LIMIT; other systems stay far below it
UNIX_SOCKET: Final = -1  # the client_port of a backend that is reached over one
MAX_ACCOUNTS: Final = 10_000  # past it the oldest is forgotten
_FLUSH_TRIES: Final = 3
_SAME_WRITE: Final = 0.02  # replies this close together may have left the server in one write


class UpstreamTraits:
    """What sessions have found out about one host of the upstream."""

    def __init__(self) -> None:
        self._makes_up_keys = False
        self._passes_on_pids = True
        self._flush_honoured_at = inf  # for the first time
        self._accounts: dict[tuple[str, str], AccountTraits] = {}
        self._answers_reservations = False
        self._has_failed_cancel = False
        self._ignored = 0
        self._reserve_again_at = 0.0

    def is_known_to_honour_flush(self) -> bool:
        return self._flush_honoured_at < inf

    def passes_on_pids(self) -> bool:
        """Where one key was not its backend's, another that is may be so by chance."""
        return self._passes_on_pids

    def account(self, user: str, database: str) -> AccountTraits:
        accounts, key = self._accounts, (user, database)
        if key not in accounts:
            if len(accounts) >= MAX_ACCOUNTS:
                del accounts[next(iter(accounts))]
            accounts[key] = AccountTraits(database)
        return accounts[key]

    def takes_reservations(self, now: float) -> bool:
        """Poolers that make up random keys queue their clients, PgBouncer above all."""
        return self._makes_up_keys and self._reserve_again_at <= now

    def may_be_pgbouncer(self) -> bool:
        return self._makes_up_keys and (self._answers_reservations or self._ignored < _FLUSH_TRIES)

    def answers_reservations(self) -> bool:
        return self._answers_reservations

    def has_failed_cancel(self) -> bool:
        return self._has_failed_cancel

    def note_failed_cancel(self) -> None:
        self._has_failed_cancel = True

    def note_reservation_answered(self) -> None:
        self._answers_reservations, self._reserve_again_at = True, 0.0

    def note_flush_ignored(self, sent_at: float, now: float) -> None:
        """It may be chance, so those that overlap count once. After a few we seldom ask."""
        if self._reserve_again_at <= sent_at and not self._answers_reservations:
            self._ignored += 1
            pause = 2.0 ** min(self._ignored, 12) if self._ignored >= _FLUSH_TRIES else 0.0
            self._reserve_again_at = now + pause

    def note_flush_honoured(self, now: float) -> None:
        self._flush_honoured_at = min(self._flush_honoured_at, now)

    def note_report(self, now: float) -> None:
        """An error or notice pushes out the replies before it, and those may be read apart."""
        if now - self._flush_honoured_at < _SAME_WRITE:
            self._flush_honoured_at = inf

    def note_other_pid(self) -> None:
        self._passes_on_pids = False

    def note_key(self, pid: int) -> bool:
        """Whether it makes up keys. One in a thousand of those looks real, so we remember."""
        self._makes_up_keys |= pid > MAX_PID
        return self._makes_up_keys


@dataclass(slots=True)
class Context:
    """The caller sets the fields. Sessions only call the objects in them."""

    cancel_grace: float = 0.05
    give_up_after: float = 1.0
    goodbye_grace: float = 0.25
    epoch: float = 0.0  # Unix time minus `now`
    gates: Gatekeeper = field(default_factory=Gates)
    random: Callable[[], float] = field(default_factory=lambda: Random().random)  # for jitter
    tally: Tally = field(default_factory=Tally)
    policies: Policies = field(default_factory=Policies)  # replaced by a reload
    bans: Bans = field(default_factory=Bans)
    protector: Protector | None = None


class Backend:
    """The other end of one session."""

    def __init__(self, login: Login, upstream: UpstreamTraits, own_port: int) -> None:
        key, startup = login.key, login.startup
        self.own_port: Final = own_port  # of our end of the connection
        self.key: Final = key  # empty if the server sent none, and then nothing can be cancelled
        self.pid: Final = quick.backend_pid(key)
        self.replication: Final = startup.replication  # it takes no extended messages
        self.account: Final = upstream.account(startup.user, startup.database)
        self.upstream: Final = upstream
        self._pooled = upstream.note_key(self.pid)
        self._has_compared_pid = self._sees_own_port = False
        self._server = self._asked_at = 0

    def is_pooled(self) -> bool:
        return self._pooled

    def may_refuse_blocks(self) -> bool:
        """A ReadyForQuery within one could then cost the connection."""
        return self._pooled and self.account.allows_blocks() is not True

    def real_pid(self) -> int | None:
        """None if a pooler has made it up."""
        return None if self._pooled or not self.key else self.pid

    def is_known_to_be_direct(self) -> bool:
        """A pooler that numbers its clients looks like Postgres until the pids are compared."""
        return self._has_compared_pid and not self._pooled

    def takes_cancels(self) -> bool:
        """Whether they are known to work. Pgpool passes on the real key, but not our port."""
        is_direct = self._sees_own_port and self.is_known_to_be_direct()
        return is_direct and not self.upstream.has_failed_cancel()

    def server(self) -> int:
        """When its postmaster started, which tells it from others at one address. 0 if unknown."""
        return self._server if self.upstream.passes_on_pids() else 0

    def asked_at(self) -> int:
        """By that server's clock."""
        return self._asked_at

    def note_identity(self, columns: list[bytes | None]) -> None:
        """What pg_backend_pid() gave, then the server, the time there, and our port."""
        self._has_compared_pid = True
        if columns[0] != b"%d" % self.pid:
            self._pooled = True
            self.upstream.note_other_pid()
        self._sees_own_port = columns[3:4] == [b"%d" % self.own_port]
        numbers = [int(each) for each in columns[1:3] if each and each.isdigit() and len(each) < 19]
        if len(numbers) == 2:
            self._server, self._asked_at = numbers[0], numbers[1]
