"""A transaction that the proxy has rolled back, and that its client has yet to end."""

from pgdeadline.policy.budget import Transaction
from pgdeadline.wire.framing import IDLE


class AbortedTransaction:
    def __init__(self) -> None:
        self._transaction: Transaction | None = None
        self._error = b""
        self._status = IDLE
        self._begin = b""

    def is_open(self) -> bool:
        return self._transaction is not None

    def is_block(self) -> bool:
        """Otherwise it is the implicit transaction of a batch that had no Sync yet."""
        return self._status != IDLE

    def transaction(self) -> Transaction:
        assert self._transaction is not None
        return self._transaction

    def error(self) -> bytes:
        return self._error

    def begin(self) -> bytes:
        """The BEGIN that starts one like it."""
        return self._begin

    def status_for_client(self, server_status: int) -> int:
        return server_status if self._transaction is None else self._status

    def open(self, transaction: Transaction, error: bytes, status: int) -> None:
        self._transaction, self._error, self._status = transaction, error, status
        self._begin = b"BEGIN"

    def note_characteristics(self, isolation: bytes, read_only: bytes, deferrable: bytes) -> None:
        self._begin = b"BEGIN ISOLATION LEVEL %b READ %b %b" % (
            isolation,
            b"ONLY" if read_only == b"on" else b"WRITE",
            b"DEFERRABLE" if deferrable == b"on" else b"NOT DEFERRABLE",
        )

    def set_status(self, status: int) -> None:
        self._status = status

    def close(self) -> None:
        self._transaction = None
