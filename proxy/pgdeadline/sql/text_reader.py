"""Reads both the Statement and the Fingerprint of a text, a slice at a time."""

from pgdeadline.sql.dialects import Dialect
from pgdeadline.sql.fingerprint import Fingerprint, FingerprintReader
from pgdeadline.sql.known import MAX_KNOWN_TEXT, known_texts
from pgdeadline.sql.reader import SLICE, StatementReader
from pgdeadline.sql.statement import Statement


class TextReader:
    """It reads only what the caller has not filled in. An empty text gets no fingerprint."""

    def __init__(self, text: bytes, dialect: Dialect, start: int = 0, end: int = -1) -> None:
        self.statement: Statement | None = None
        self.fingerprint: Fingerprint | None = None
        self.last_work = 0  # of the last step
        self._text = text
        self._dialect = dialect
        self._start = start
        self._end = end
        self._statement_reader: StatementReader | None = None
        self._fingerprint_reader: FingerprintReader | None = None

    def close(self) -> None:
        """Lets go of a text that is half read, which would otherwise wait for the collector."""
        self._text = b""
        if self._statement_reader is not None:
            self._statement_reader.close()
        if self._fingerprint_reader is not None:
            self._fingerprint_reader.close()

    def step(self) -> Statement | None:
        """Read one slice. The last step returns the statement."""
        self.last_work = 0
        if self.statement is None:
            reader = self._statement_reader
            if reader is None:
                reader = StatementReader(self._text, self._dialect, self._start, self._end)
                self._statement_reader = reader
            self.statement = reader.step()
            self.last_work = reader.last_work
        if self.statement is None or not self.statement.commands or self.fingerprint is not None:
            return self.statement
        if self.last_work >= SLICE:
            return None
        shaper = self._fingerprint_reader
        if shaper is None:
            shaper = FingerprintReader(self._text, self._dialect, self._start, self._end)
            self._fingerprint_reader = shaper
        self.fingerprint = shaper.step()
        self.last_work += shaper.last_work
        if self.fingerprint is None:
            return None
        # Drivers make up a new name for each savepoint or cursor, which would flood the cache.
        if self._end < 0 and len(self._text) <= MAX_KNOWN_TEXT and not shaper.hides_name:
            known_texts.add(self._text, self._dialect, self.statement, self.fingerprint)
        return self.statement


def read_text(text: bytes, dialect: Dialect) -> tuple[Statement, Fingerprint | None]:
    """All at once, and without lexing if the text is known."""
    reader = TextReader(text, dialect)
    known, comments = known_texts.find(text, dialect)
    if known is not None:
        reader.statement, reader.fingerprint = known.statement(comments, dialect), known.fingerprint
    while True:
        statement = reader.step()
        if statement is not None:
            return statement, reader.fingerprint
