"""What the client asks for at one go."""

from enum import Enum, auto
from typing import Final

from pgdeadline.sql.fingerprint import Fingerprint
from pgdeadline.sql.statement import Kind, SetLocal, Statement

# For what has no SQL of its own.
NO_STATEMENT: Final = Statement(Kind.CLEANUP, SetLocal.NEVER, commands=())


class RequestType(Enum):
    QUERY = auto()
    FUNCTION_CALL = auto()
    EXTENDED = auto()  # the Parse, Bind, Describe and Execute of one statement, or a Close
    SYNC = auto()
    FLUSH = auto()
    COPY_DATA = auto()
    COPY_END = auto()  # CopyDone or CopyFail
    TERMINATE = auto()
    CONTINUATION = auto()  # more of a message that is too big to hold
    MALFORMED = auto()


class Request:
    """ClientReader fills one in. Nothing changes it after that.

    The defaults live on the class, so that making one costs next to nothing.
    """

    kinds: bytes = b""  # the type byte of each of its messages, such as b"PBDES"
    simple: bool = False  # a Query or FunctionCall
    executes: bool = False
    synced: bool = False  # a ReadyForQuery will end its replies
    row_limit: bool = False
    streams: bool = False  # a CONTINUATION follows
    too_long: bool = False  # its text was dropped unread
    no_room: bool = False  # that was for want of memory, and not for its size alone
    # Of its own Query or Parse.
    statement: Statement = NO_STATEMENT
    text: bytes = b""  # only the start of a long one
    text_size: int = 0
    is_only_text: bool = False  # a Query that holds `text`, its terminator and nothing more
    fingerprint: Fingerprint | None = None  # None for an empty text, and one dropped unread
    # Names. The unnamed statement and portal are b"".
    parses: bytes | None = None
    binds: bytes | None = None
    uses_statement: bytes | None = None  # which an earlier request has parsed
    uses_portal: bytes | None = None  # which an earlier request has bound
    closes_statement: bytes | None = None
    closes_portal: bytes | None = None

    def __init__(self, type: RequestType) -> None:
        self.type = type

    def replaces_unnamed(self) -> bool:
        """Whether it destroys the unnamed statement, which it does even if it fails."""
        return self.type is RequestType.QUERY or self.parses == b""

    def again(self, without_parse: bool, with_sync: bool) -> "Request":
        """The same statement, to be sent once more."""
        again = Request(self.type)
        again.kinds = self.kinds[int(without_parse) :] + (b"S" if with_sync else b"")
        again.simple, again.executes, again.row_limit = self.simple, self.executes, self.row_limit
        again.synced = self.synced or with_sync
        again.statement, again.text, again.binds = self.statement, self.text, self.binds
        again.text_size, again.fingerprint = self.text_size, self.fingerprint
        again.is_only_text = self.is_only_text
        again.parses = None if without_parse else self.parses
        again.uses_statement = self.parses if without_parse else self.uses_statement
        return again
