"""The messages that the proxy builds or takes apart, under Postgres's own names.

construct costs microseconds a message, so whatever is only relayed never comes through here.
"""

from typing import Any, Final

from construct import (
    Bytes,
    Const,
    Construct,
    ConstructError,
    GreedyBytes,
    GreedyRange,
    If,
    Int16ub,
    Int32sb,
    Int32ub,
    NoneOf,
    NullTerminated,
    Prefixed,
    PrefixedArray,
    Struct,
    this,
)

from pgdeadline.wire.framing import ProtocolError

CANCEL_REQUEST_CODE: Final = 80877102
SSL_REQUEST_CODE: Final = 80877103
GSSENC_REQUEST_CODE: Final = 80877104

AUTHENTICATION_OK: Final = 0
AUTHENTICATION_CLEARTEXT: Final = 3
AUTHENTICATION_MD5: Final = 5
AUTHENTICATION_SASL: Final = 10
AUTHENTICATION_SASL_CONTINUE: Final = 11
AUTHENTICATION_SASL_FINAL: Final = 12

# Bytes, not str: text is in the client's encoding, and must come out as it went in.
_String = NullTerminated(GreedyBytes)
_Name = NoneOf(_String, [b""])
_End = Const(b"\0")


class Message:
    """A type byte (the first packet of a connection has none), a length, and these fields."""

    def __init__(self, kind: bytes, *fields: Construct) -> None:
        self._kind = kind
        self._layout = Prefixed(Int32ub, Struct(*fields), includelength=True)

    def build(self, **fields: object) -> bytes:
        return self._kind + bytes(self._layout.build(fields))

    def parse(self, message: bytes) -> Any:
        """The fields of one whole message. Raises ProtocolError if it is malformed."""
        try:
            return self._layout.parse(message[len(self._kind) :])
        except ConstructError:
            what = f"message of type {self._kind.decode()}" if self._kind else "startup packet"
            raise ProtocolError(f"invalid {what}") from None


StartupMessage = Message(
    b"",
    "version" / Int32ub,
    "parameters" / GreedyRange(Struct("name" / _Name, "value" / _String)),
    _End,
)
CancelRequest = Message(b"", Const(CANCEL_REQUEST_CODE, Int32ub), "key" / GreedyBytes)

Query = Message(b"Q", "sql" / _String)
Parse = Message(b"P", "name" / _String, "sql" / _String, Const(0, Int16ub))
Bind = Message(b"B", "portal" / _String, "statement" / _String, Const(bytes(6)))
Execute = Message(b"E", "portal" / _String, Const(0, Int32ub))
Close = Message(b"C", "kind" / Bytes(1), "name" / _String)
SASLInitialResponse = Message(b"p", "mechanism" / _String, "data" / Prefixed(Int32ub, GreedyBytes))
CopyFail = Message(b"f", "reason" / _String)

Authentication = Message(b"R", "code" / Int32ub, "data" / GreedyBytes)
AuthenticationSASL = Message(
    b"R", Const(AUTHENTICATION_SASL, Int32ub), "mechanisms" / GreedyRange(_Name), _End
)
ParameterStatus = Message(b"S", "name" / _String, "value" / _String)
CommandComplete = Message(b"C", "tag" / _String)
ReadyForQuery = Message(b"Z", "status" / Bytes(1))
_Column = Struct("size" / Int32sb, "value" / If(this.size >= 0, Bytes(this.size)))
DataRow = Message(b"D", "columns" / PrefixedArray(Int16ub, _Column))

SYNC: Final = Message(b"S").build()
FLUSH: Final = Message(b"H").build()
TERMINATE: Final = Message(b"X").build()
BIND_COMPLETE: Final = Message(b"2").build()
NO_DATA: Final = Message(b"n").build()
READY: Final = {status: ReadyForQuery.build(status=bytes([status])) for status in b"ITE"}
