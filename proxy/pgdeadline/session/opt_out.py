"""What a session has said about its own timeouts, which spares it some of the policy's."""

import re
from typing import Final

from pgdeadline.sql.statement import Command, Statement, Value

_ZERO: Final = re.compile(rb"\s*[+-]?0+(\.0*)?\s*(us|ms|s|min|h|d)?\s*")
_OPTION: Final = re.compile(rb"(?:^|\s)(?:-c\s*|--)([\w-]+)=((?:\\.|\S)*)")


class _Setting:
    """Whether one setting opts out, through SET, SET LOCAL, RESET and what undoes them."""

    def __init__(self, at_start: bool, any_local_value: bool) -> None:
        self._at_start = at_start
        self._any_local_value = any_local_value  # else only 0 opts out
        self._now = self._session = self._committed = at_start
        # For each depth of savepoints at which it changed: that depth, `_now` and `_session`.
        self._before: list[tuple[int, bool, bool]] = []

    def opts_out(self) -> bool:
        return self._now

    def change(self, session: Value | None, local: Value | None, depth: int) -> None:
        if depth and not self._has_changed_at(depth):
            self._before.append((depth, self._now, self._session))
        if session is not None:
            self._now = self._session = self._is_zero(session)
        if local is not None:
            self._now = self._is_zero(local) or (self._any_local_value and local is Value.OTHER)

    def roll_back_to(self, depth: int) -> None:
        if self._has_changed_at(depth):
            _, self._now, self._session = self._before.pop()

    def release(self, depth: int) -> None:
        if self._has_changed_at(depth):
            _, now, session = self._before.pop()
            if depth > 1 and not self._has_changed_at(depth - 1):
                self._before.append((depth - 1, now, session))

    def end_transaction(self, committed: bool) -> None:
        self._now = self._session = self._committed = (
            self._session if committed else self._committed
        )
        self._before.clear()

    def _has_changed_at(self, depth: int) -> bool:
        return bool(self._before) and self._before[-1][0] == depth

    def _is_zero(self, value: Value) -> bool:
        return value is Value.ZERO or (value is Value.DEFAULT and self._at_start)


class OptOuts:
    """Savepoints are counted, not named, so ROLLBACK TO is taken to mean the innermost."""

    def __init__(self, startup: dict[bytes, bytes]) -> None:
        self._timeout = _Setting(_starts_at_zero(startup, b"statement_timeout"), True)
        self._idle = _Setting(
            _starts_at_zero(startup, b"idle_in_transaction_session_timeout"), False
        )
        self._depth = 0
        self._changed = False  # in this transaction

    def spares_default(self, statement: Statement) -> bool:
        """A Query may set statement_timeout for its own later commands."""
        local = statement.timeout_set_locally
        return (
            self._timeout.opts_out()
            or statement.timeout_set is Value.ZERO
            or local is Value.ZERO
            or (local is Value.OTHER and statement.set_at < len(statement.commands) - 1)
        )

    def spares_idle(self) -> bool:
        return self._idle.opts_out()

    def follow(self, statement: Statement, was_failed: bool) -> None:
        """A statement has succeeded. `was_failed`: it met a failed transaction."""
        commands = statement.commands
        if statement.set_at < 0 and statement.is_only(Command.OTHER):
            return
        for at, command in enumerate(commands):
            if at == statement.set_at:
                self._change(statement)
            else:
                self._follow_command(command, was_failed and at == 0)
        if statement.set_at >= len(commands):
            self._change(statement)

    def end_transaction(self, committed: bool) -> None:
        if self._changed:
            self._timeout.end_transaction(committed)
            self._idle.end_transaction(committed)
        self._depth, self._changed = 0, False

    def _change(self, statement: Statement) -> None:
        self._changed = True
        self._timeout.change(statement.timeout_set, statement.timeout_set_locally, self._depth)
        self._idle.change(statement.idle_set, statement.idle_set_locally, self._depth)

    def _follow_command(self, command: Command, failed: bool) -> None:
        if command is Command.COMMIT or command is Command.ROLLBACK:
            self.end_transaction(command is Command.COMMIT and not failed)
        elif command is Command.SAVEPOINT:
            self._depth += 1
        elif command is Command.ROLLBACK_TO:
            self._timeout.roll_back_to(self._depth)
            self._idle.roll_back_to(self._depth)
        elif command is Command.RELEASE and self._depth:
            self._timeout.release(self._depth)
            self._idle.release(self._depth)
            self._depth -= 1


def sets_timeout(statement: Statement) -> bool:
    return statement.timeout_set is not None or statement.timeout_set_locally is not None


def _starts_at_zero(startup: dict[bytes, bytes], setting: bytes) -> bool:
    options = _OPTION.findall(startup.get(b"options", b""))
    pairs = [(name.replace(b"-", b"_"), value.replace(b"\\", b"")) for name, value in options]
    values = [value for name, value in [*pairs, *startup.items()] if name.lower() == setting]
    return bool(values) and _ZERO.fullmatch(values[-1]) is not None
