"""Whether a session has itself set statement_timeout to 0, which opts it out of `default`."""

import re
from typing import Final

from pgdeadline.sql.statement import Command, Statement

_ROLLBACK: Final = (Command.ROLLBACK,)
_ZERO: Final = re.compile(rb"\s*[+-]?0+(\.0*)?\s*(us|ms|s|min|h|d)?\s*")
_OPTION: Final = re.compile(rb"(?:^|\s)(?:-c\s*|--)statement[_-]timeout=((?:\\.|\S)*)", re.I)


class TimeoutOptOut:
    """Follows SET, SET LOCAL and RESET, and the rollbacks that undo them."""

    def __init__(self, startup: dict[bytes, bytes]) -> None:
        values = [v.replace(b"\\", b"") for v in _OPTION.findall(startup.get(b"options", b""))]
        values += [value for name, value in startup.items() if name.lower() == b"statement_timeout"]
        self._at_start = bool(values) and _ZERO.fullmatch(values[-1]) is not None
        self._now = self._session = self._committed = self._at_start
        self._changed = False  # in this transaction

    def follow(self, statement: Statement) -> None:
        """A statement has succeeded."""
        if not (self._changed or sets_timeout(statement)):
            return
        commands = statement.commands
        if commands[:1] == _ROLLBACK:
            self.end_transaction(False)
        self._changed |= sets_timeout(statement)
        if statement.disables_timeout is not None:
            self._session = statement.disables_timeout or (
                statement.resets_timeout and self._at_start
            )
            self._now = self._session
        if statement.disables_timeout_locally is not None:
            self._now = statement.disables_timeout_locally
        if commands[-1:] == _ROLLBACK and not statement.commits:
            self.end_transaction(False)

    def applies_to(self, statement: Statement) -> bool:
        """A Query may set it for its own later commands."""
        return self._now or bool(statement.disables_timeout or statement.disables_timeout_locally)

    def end_transaction(self, committed: bool) -> None:
        self._now = self._session = self._committed = (
            self._session if committed else self._committed
        )
        self._changed = False


def sets_timeout(statement: Statement) -> bool:
    return statement.disables_timeout is not None or statement.disables_timeout_locally is not None
