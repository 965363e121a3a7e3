"""One line for each message of a stream, for debugging.

A line holds the message's type, its size, and the names of statements, portals and settings. It
never holds a value: no SQL, parameters, rows, error texts, payloads, passwords or keys.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Final

from pgdeadline.wire import errors, quick
from pgdeadline.wire.framing import HEADER, MAX_MESSAGE, ProtocolError, length_at

KEPT: Final = 256  # of each message: room for two names, or for an error as far as its code

_BOTH: Final = {"c": "CopyDone", "d": "CopyData"}
_FRONTEND: Final = _BOTH | {
    "B": "Bind",
    "C": "Close",
    "D": "Describe",
    "E": "Execute",
    "F": "FunctionCall",
    "H": "Flush",
    "P": "Parse",
    "Q": "Query",
    "S": "Sync",
    "X": "Terminate",
    "f": "CopyFail",
    "p": "PasswordMessage",
}
_BACKEND: Final = _BOTH | {
    "1": "ParseComplete",
    "2": "BindComplete",
    "3": "CloseComplete",
    "A": "NotificationResponse",
    "C": "CommandComplete",
    "D": "DataRow",
    "E": "ErrorResponse",
    "G": "CopyInResponse",
    "H": "CopyOutResponse",
    "I": "EmptyQueryResponse",
    "K": "BackendKeyData",
    "N": "NoticeResponse",
    "R": "Authentication",
    "S": "ParameterStatus",
    "T": "RowDescription",
    "V": "FunctionCallResponse",
    "W": "CopyBothResponse",
    "Z": "ReadyForQuery",
    "n": "NoData",
    "s": "PortalSuspended",
    "t": "ParameterDescription",
    "v": "NegotiateProtocolVersion",
}
_UNKNOWN: Final = "Unknown"
_FOLDED: Final = ("DataRow", "CopyData")
# Not PasswordMessage, whose size is that of the password.
_SIZED: Final = ("Query", "Parse", "Bind", "FunctionCall", "FunctionCallResponse", _UNKNOWN)
_SQLSTATE: Final = re.compile(rb"[0-9A-Z]{5}")


class Tracer:
    """Follows one direction of a connection that has logged in."""

    def __init__(self, frontend: bool) -> None:
        self._names = _FRONTEND if frontend else _BACKEND
        self._head = b""  # the start of the message that is arriving
        self._size = 0  # its size with the type byte, once its header is whole
        self._seen = 0
        self._lost = False

    def feed(self, data: bytes) -> list[str]:
        """A line for each message that ends in `data`. A run of rows or COPY data gets one."""
        if self._lost:
            return []
        lines = []
        for name, run in groupby(self._messages(data), self._name):
            if name in _FOLDED:
                sizes = [size for _, size in run]
                count = f" x{len(sizes)}" if len(sizes) > 1 else ""
                lines.append(f"{name}{count} ({sum(sizes)} bytes)")
            else:
                lines += [_line(name, head, size) for head, size in run]
        return [*lines, "Invalid message length; the trace ends"] if self._lost else lines

    def _name(self, message: tuple[bytes, int]) -> str:
        return self._names.get(chr(message[0][0]), _UNKNOWN)

    def _messages(self, data: bytes) -> Iterator[tuple[bytes, int]]:
        at = 0
        while at < len(data):
            step = min((self._size or HEADER) - self._seen, len(data) - at)
            self._head += data[at : at + min(step, KEPT - len(self._head))]
            self._seen += step
            at += step
            if not self._size and self._seen == HEADER:
                self._size = 1 + length_at(self._head, 1)
                if not HEADER <= self._size <= MAX_MESSAGE + 1:
                    # To guess where the next message starts could show a value as a name.
                    self._lost = True
                    return
            if self._seen == self._size:
                yield self._head, self._size
                self._head, self._size, self._seen = b"", 0, 0


def _line(name: str, head: bytes, size: int) -> str:
    return name + _details(name, head, size) + (f" ({size} bytes)" if name in _SIZED else "")


def _details(name: str, head: bytes, size: int) -> str:
    match name:
        case "Parse" | "ParameterStatus":
            return _strings(head, HEADER, "name")
        case "Bind":
            return _strings(head, HEADER, "portal", "statement")
        case "Execute":
            limited = " with a row limit" if quick.has_row_limit(head, 0, size) else ""
            return _strings(head, HEADER, "portal") + limited
        case "Describe" | "Close":
            is_statement, _ = quick.target(head, 0, size)
            return _strings(head, HEADER + 1, "statement" if is_statement else "portal")
        case "CommandComplete":
            return _strings(head, HEADER, "tag")
        case "ErrorResponse" | "NoticeResponse":
            code = errors.read_fields(head).get(errors.CODE, b"")
            return f" code={code.decode() if _SQLSTATE.fullmatch(code) else '?'}"
        case "ReadyForQuery":
            try:
                return f" status={chr(quick.ready_status(head, 0, size))}"
            except ProtocolError:
                return " status=?"
        case _:
            return f" type={head[0]:#04x}" if name == _UNKNOWN else ""


def _strings(head: bytes, at: int, *labels: str) -> str:
    """The strings from `at` on. One without an end is not shown: it may run on into a value."""
    ended = head[at:].split(b"\0", len(labels))[:-1]
    shown = [*map(_quoted, ended), *"?" * (len(labels) - len(ended))]
    return "".join(f" {label}={text}" for label, text in zip(labels, shown, strict=True))


def _quoted(name: bytes) -> str:
    text = name[: quick.NAME_BYTES].decode("latin-1").encode("unicode_escape").decode()
    return '"' + text.replace('"', r"\"") + '"'
