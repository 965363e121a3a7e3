"""Codecs for the data path, where construct is too slow. Tests hold them to its definitions.

`start` is the offset of a message's type byte in `data`, and `stop` the offset just past the
message, which may not have arrived in full. A malformed request is relayed for the server to
object to, so its decoders never raise: a string without a NUL ends where the message does.
"""

from struct import Struct
from typing import Final

from pgdeadline.wire.framing import (
    FAILED,
    HEADER,
    IDLE,
    IN_BLOCK,
    ProtocolError,
    frame,
    length_at,
    write_length,
)

NAME_BYTES: Final = 63  # the server looks at no more of a name

_SHORT_NAME: Final = 24
_STATEMENT: Final = 83  # S, where a portal is P
_NULL: Final = 0xFFFFFFFF  # a length of -1
_write_count: Final = Struct("!H").pack


def query_text(data: bytes, start: int, stop: int) -> bytes:
    if start + HEADER < stop <= len(data) and data[stop - 1] == 0:
        text = data[start + HEADER : stop - 1]
        if 0 not in text:
            return text
    return _string(data, start + HEADER, stop)


def parse_name(data: bytes, start: int, stop: int) -> bytes:
    return _name(data, start + HEADER, stop)


def parse_text(data: bytes, start: int, stop: int) -> bytes:
    return _string(data, _string_end(data, start + HEADER, stop) + 1, stop)


def bind_names(data: bytes, start: int, stop: int) -> tuple[bytes, bytes]:
    """The portal and the statement."""
    at = start + HEADER
    return _name(data, at, stop), _name(data, _string_end(data, at, stop) + 1, stop)


def execute_portal(data: bytes, start: int, stop: int) -> bytes:
    return _name(data, start + HEADER, stop)


def has_row_limit(data: bytes, start: int, stop: int) -> bool:
    """Of an Execute. The server takes a negative limit for none, like zero."""
    at = _string_end(data, start + HEADER, stop) + 1
    return at + 4 <= min(stop, len(data)) and data[at] < 0x80 and length_at(data, at) != 0


def target(data: bytes, start: int, stop: int) -> tuple[bool, bytes]:
    """Whether a Describe or Close is of a statement and not a portal, and its name."""
    at = start + HEADER
    return at < min(stop, len(data)) and data[at] == _STATEMENT, _name(data, at + 1, stop)


def ready_status(data: bytes, start: int, stop: int) -> int:
    """Raises ProtocolError."""
    if stop - start == HEADER + 1 and stop <= len(data):
        status = data[stop - 1]
        if status == IDLE or status == IN_BLOCK or status == FAILED:
            return status
    raise ProtocolError("invalid transaction status")


def command_tag(data: bytes, start: int, stop: int) -> bytes:
    return _string(data, start + HEADER, stop)


def row_values(message: bytes, at_least: int = 0) -> list[bytes | None]:
    """The columns of a DataRow, with None for NULL. Raises ProtocolError."""
    at, stop = HEADER + 2, len(message)
    count = message[HEADER] << 8 | message[HEADER + 1] if at <= stop else 0
    values: list[bytes | None] = []
    while len(values) < count and at + 4 <= stop:
        size = length_at(message, at)
        at += 4
        if size == _NULL:
            values.append(None)
        else:
            values.append(message[at : at + size])
            at += size
    if at != stop or len(values) != count:
        raise ProtocolError("invalid message of type D")
    if count < at_least:
        raise ProtocolError("a row has too few columns")
    return values


def backend_key(message: bytes) -> bytes:
    """The process id and the secret of a BackendKeyData, as a CancelRequest repeats them."""
    return message[HEADER:]


def backend_pid(key: bytes) -> int:
    """0 if the server sent no key."""
    return int.from_bytes(key[:4], "big")


def query(sql: bytes) -> bytes:
    return b"".join([b"Q", write_length(len(sql) + 5), sql, b"\0"])


def parse(name: bytes, sql: bytes) -> bytes:
    """The server infers the types of the parameters."""
    return b"".join([b"P", write_length(len(name) + len(sql) + 8), name, b"\0", sql, b"\0\0\0"])


def bind(portal: bytes, statement: bytes, parameters: tuple[bytes, ...]) -> bytes:
    """Parameters and results are in text format."""
    parts = [portal, b"\0", statement, b"\0\0\0", _write_count(len(parameters))]
    for value in parameters:
        parts.append(write_length(len(value)))
        parts.append(value)
    parts.append(b"\0\0")
    return frame(b"B", b"".join(parts))


def copy_data(data: bytes) -> bytes:
    return frame(b"d", data)


def _string_end(data: bytes, at: int, stop: int) -> int:
    # Most names are short, and compiled code indexes far quicker than it calls `find`.
    near = min(min(stop, len(data)), at + _SHORT_NAME)
    while at < near:
        if data[at] == 0:
            return at
        at += 1
    end = data.find(0, at, stop)
    return stop if end < 0 else end


def _string(data: bytes, at: int, stop: int) -> bytes:
    return data[at : _string_end(data, at, stop)]


def _name(data: bytes, at: int, stop: int) -> bytes:
    end = _string_end(data, at, min(stop, at + NAME_BYTES))
    return data[at:end] if end > at else b""
