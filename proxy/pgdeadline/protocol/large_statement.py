"""A large Query or Parse, which is lexed where it lies."""

from pgdeadline.sql.reader import Dialect, StatementReader
from pgdeadline.sql.statement import Statement
from pgdeadline.wire.large import LargeText


class LargeStatement(LargeText):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._lexer: StatementReader | None = None

    def step(self, dialect: Dialect) -> Statement | None:
        """Lexes one slice of the complete message."""
        lexer = self._lexer
        if lexer is None:
            start, end = self.bounds()
            lexer = self._lexer = StatementReader(self.data(), dialect, start, end)
        return lexer.step()

    def read_again(self) -> None:
        lexer, self._lexer = self._lexer, None
        if lexer is not None:
            lexer.close()

    def drop(self) -> None:
        super().drop()
        self.read_again()
