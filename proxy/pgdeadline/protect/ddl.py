"""DDL that waits for a lock holds up all that comes after it, so its wait is kept short."""

from collections.abc import Collection
from typing import Final

from pgdeadline.durations import show_duration
from pgdeadline.protect.restraint import Action, Kind, Restraint, Restraints
from pgdeadline.protect.work import Query, Run, Stage

LOCK_WAIT: Final = 0.16  # the monitor needs most of this to find the blocker
# Postgres cancels an autovacuum for a waiter only after deadlock_timeout, which is 1 s unless set.
LONG_LOCK_WAIT: Final = 1.2
LONG_ATTEMPTS: Final = (2, 8, 32)  # after so many that failed
FIRST_PAUSE: Final = 0.4
LONGEST_PAUSE: Final = 2.0
_HELD_UP_AFTER: Final = 0.1


class Ddl:
    """One statement, over all its attempts."""

    def __init__(self, query: Query, enforced: bool, now: float) -> None:
        self.query: Final = query
        self.enforced: Final = enforced
        self.began: Final = now
        self.restraint: Restraint | None = None


class GivingWay:
    def __init__(self, restraints: Restraints) -> None:
        self._restraints = restraints
        self._observed: dict[Ddl, None] = {}

    def begin(self, query: Query, enforced: bool, now: float) -> Ddl:
        ddl = Ddl(query, enforced, now)
        if not enforced:
            self._observed[ddl] = None
        return ddl

    def note_no_lock(self, ddl: Ddl, blocker: str, is_retried: bool, now: float) -> None:
        evidence = f"it got no lock within {show_duration(LOCK_WAIT)}{blocker}"
        restraint = ddl.restraint or self._restrain(ddl, evidence, now)
        self._restraints.count(restraint, Action.DELAYED if is_retried else Action.STOPPED)

    def end(self, ddl: Ddl, ok: bool, now: float) -> None:
        self._observed.pop(ddl, None)
        if ddl.restraint is not None:
            self._restraints.end(ddl.restraint, "it succeeded" if ok else "it failed", now)

    def tick(self, runs: Collection[Run], now: float) -> None:
        """Without a lock timeout, only those who wait behind it show that it may be waiting."""
        for ddl in self._observed:
            if ddl.restraint is None and now - ddl.began >= LOCK_WAIT:
                behind = sum(
                    run.is_quick
                    and run.stage is Stage.RUNNING
                    and run.query.login.database == ddl.query.login.database
                    and ddl.began < run.began < now - _HELD_UP_AFTER
                    for run in runs
                )
                if behind:
                    ran = f"it had run for {show_duration(now - ddl.began)}"
                    evidence = f"{ran}, and {behind} quick statements had stalled since it began"
                    self._restraints.count(self._restrain(ddl, evidence, now), Action.DELAYED)

    def _restrain(self, ddl: Ddl, evidence: str, now: float) -> Restraint:
        restraint = ddl.restraint = ddl.query.restraint(Kind.DDL, ddl.enforced, evidence, now)
        restraint.timeout = LOCK_WAIT
        self._restraints.begin(restraint)
        return restraint
