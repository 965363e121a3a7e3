"""The server's transaction and batch, as they will be once it has done all that was sent.

Within a batch the prediction is exact, because an error skips the rest. Each ReadyForQuery
corrects it.

    Block:  NONE --BEGIN--> OPEN --an error--> FAILED --ROLLBACK TO--> OPEN
            OPEN or FAILED --COMMIT, ROLLBACK--> NONE
    Batch:  NONE --> PARSED --> BOUND --> EXECUTED, or SUSPENDED if the portal has rows left
            any --an error--> FAILED,  any --a refusal that the server never saw--> REFUSED
            any --Sync--> NONE
"""

from enum import Enum, auto

from pgdeadline.protocol.prepared import TEXT_KEPT
from pgdeadline.protocol.request import Request
from pgdeadline.sql.statement import Command, Statement
from pgdeadline.wire.framing import IDLE, IN_BLOCK


class Block(Enum):
    """The client's own transaction block."""

    NONE = auto()
    OPEN = auto()
    FAILED = auto()


class Batch(Enum):
    """The client's extended messages since the last Sync or Query."""

    NONE = auto()
    EMPTY = auto()  # only Close messages, or nothing else since a COMMIT or ROLLBACK
    PARSED = auto()  # a Parse or Describe
    BOUND = auto()  # a portal is bound, and nothing has been executed
    SUSPENDED = auto()  # something has been executed, and the last portal has more to run
    EXECUTED = auto()
    FAILED = auto()  # the server ignores everything up to a Sync
    REFUSED = auto()  # the same for the client, but the server has no batch open


class ServerState:
    def __init__(self) -> None:
        self._block = Block.NONE
        self._batch = Batch.NONE
        self._status = IDLE
        self._predicted = False  # the open batch holds transaction control
        self._lone_begin = b""
        self._query_in_batch = False  # the last request is a Query behind an unsynced Execute

    def block(self) -> Block:
        return self._block

    def batch(self) -> Batch:
        return self._batch

    def status(self) -> int:
        """That of the last ReadyForQuery."""
        return self._status

    def lone_begin(self) -> bytes:
        """The text of the BEGIN that opened the block, if nothing has run since."""
        return self._lone_begin

    def in_block(self) -> bool:
        return self._block is not Block.NONE

    def has_executed(self) -> bool:
        return self._batch is Batch.EXECUTED or self._batch is Batch.SUSPENDED

    def in_transaction(self) -> bool:
        """In a block, or in the implicit transaction of a batch."""
        return self._block is not Block.NONE or self.has_executed()

    def has_work(self) -> bool:
        """Whether a rollback now would lose more than a BEGIN."""
        if self._block is not Block.NONE:
            return not self._lone_begin
        return self.has_executed() or self._batch is Batch.BOUND

    def is_batch_open(self) -> bool:
        """Whether the server is waiting for a Sync."""
        return self._batch is not Batch.NONE and self._batch is not Batch.REFUSED

    def is_skipping(self) -> bool:
        return self._batch is Batch.FAILED or self._batch is Batch.REFUSED

    def is_sync_harmless(self) -> bool:
        """Whether a Sync of ours would commit nothing, drop no portal and restart no timer."""
        batch = self._batch
        if self._block is Block.NONE:
            return batch is Batch.NONE or batch is Batch.EMPTY
        return batch is not Batch.BOUND and batch is not Batch.SUSPENDED

    def note_request(self, request: Request, statement: Statement, text: bytes) -> None:
        self._query_in_batch = request.simple and self.has_executed()
        if request.executes or request.binds is not None:
            # A BEGIN adopts what its batch has done so far.
            lone = request.executes and statement.is_only(Command.BEGIN) and len(text) < TEXT_KEPT
            lone = lone and not self.in_block() and not self.has_work()
            self._lone_begin = text if lone else b""
        if not request.synced:
            self._batch = self._batch_after(request)
        if request.executes and statement.controls_transaction():
            self._predicted = True
            if statement.in_block_after is False:
                self._block, self._batch = Block.NONE, Batch.EMPTY
            elif self._block is not Block.NONE or statement.in_block_after:
                self._block = Block.OPEN
        if request.synced:
            self.note_sync()

    def note_own_begin(self, text: bytes) -> None:
        self._block, self._lone_begin = Block.OPEN, text

    def note_sync(self) -> None:
        """The client's, a Query, or one of ours."""
        self._batch, self._predicted = Batch.NONE, False

    def note_ignored_sync(self) -> None:
        """COPY IN has begun, so the Sync that came with its Execute ends nothing."""
        self._batch = Batch.EXECUTED

    def note_portal_done(self) -> None:
        if self._batch is Batch.SUSPENDED:
            self._batch = Batch.EXECUTED

    def note_failed_batch(self, in_block: bool) -> None:
        """An error has come, and no Sync has been sent."""
        self._batch, self._predicted = Batch.FAILED, False
        self._block = Block.FAILED if in_block else Block.NONE

    def note_refused_batch(self) -> None:
        """The client has had an error, and has yet to send its Sync."""
        if self._batch is not Batch.FAILED:
            self._batch = Batch.REFUSED

    def note_ready(self, status: int, is_last: bool) -> None:
        """`is_last`: no other ReadyForQuery is owed."""
        self._status = status
        if not is_last or self._predicted:
            return
        if self._query_in_batch and self._block is Block.NONE and status == IN_BLOCK:
            self._batch = Batch.EXECUTED  # Postgres 18 leaves it for the next Sync to commit
        else:
            is_open = status == IN_BLOCK
            self._block = Block.OPEN if is_open else Block.NONE if status == IDLE else Block.FAILED

    def _batch_after(self, request: Request) -> Batch:
        if request.executes:
            return Batch.SUSPENDED if request.row_limit else Batch.EXECUTED
        if request.binds is not None:
            return Batch.SUSPENDED if self.has_executed() else Batch.BOUND
        if self._batch is not Batch.NONE and self._batch is not Batch.EMPTY:
            return self._batch
        return Batch.EMPTY if request.kinds == b"C" else Batch.PARSED
