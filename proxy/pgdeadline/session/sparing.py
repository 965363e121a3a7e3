"""Whether a session has itself set statement_timeout to 0, which spares it the `default`."""

import re
from typing import Final

from pgdeadline.sql.statement import Command, Statement

_ROLLBACK: Final = (Command.ROLLBACK,)
_ZERO: Final = re.compile(rb"\s*[+-]?0+(\.0*)?\s*(us|ms|s|min|h|d)?\s*")
_OPTION: Final = re.compile(rb"(?:^|\s)(?:-c\s*|--)statement[_-]timeout=((?:\\.|\S)*)", re.I)


class Sparing:
    """Follows SET, SET LOCAL and RESET, and the rollbacks that undo them."""

    __slots__ = ("_at_start", "_committed", "_session", "changed", "spared")

    def __init__(self, startup: dict[bytes, bytes]) -> None:
        values = [v.replace(b"\\", b"") for v in _OPTION.findall(startup.get(b"options", b""))]
        values += [value for name, value in startup.items() if name.lower() == b"statement_timeout"]
        self._at_start = bool(values) and _ZERO.fullmatch(values[-1]) is not None
        self.spared = self._session = self._committed = self._at_start
        self.changed = False  # in this transaction

    def follow(self, statement: Statement) -> None:
        """A statement has succeeded."""
        commands = statement.commands
        if commands[:1] == _ROLLBACK:
            self.end_transaction(False)
        self.changed |= sets_timeout(statement)
        if statement.disables_timeout is not None:
            self._session = statement.disables_timeout or (
                statement.resets_timeout and self._at_start
            )
            self.spared = self._session
        if statement.disables_timeout_locally is not None:
            self.spared = statement.disables_timeout_locally
        if commands[-1:] == _ROLLBACK and not statement.commits:
            self.end_transaction(False)

    def spares(self, statement: Statement) -> bool:
        """A Query may set it for its own later commands."""
        return self.spared or bool(statement.disables_timeout or statement.disables_timeout_locally)

    def end_transaction(self, committed: bool) -> None:
        self.spared = self._session = self._committed = (
            self._session if committed else self._committed
        )
        self.changed = False


def sets_timeout(statement: Statement) -> bool:
    return statement.disables_timeout is not None or statement.disables_timeout_locally is not None
