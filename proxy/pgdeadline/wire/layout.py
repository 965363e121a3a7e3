"""What the definitions in `messages` are made of: the protocol's data types, and the envelope."""

from typing import Any, BinaryIO, Final

from construct import (
    Bytes,
    Const,
    Construct,
    ConstructError,
    Default,
    FocusedSeq,
    If,
    Int16ub,
    Int32sb,
    Int32ub,
    Prefixed,
    PrefixedArray,
    Rebuild,
    StreamError,
    Struct,
    Terminated,
    ValidationError,
    this,
)

from pgdeadline.wire.framing import ProtocolError

_CHUNK: Final = 256


class Message:
    """A type byte (the first packet of a connection has none), a length, and these fields."""

    def __init__(self, kind: bytes, *fields: Construct) -> None:
        self.kind = kind
        body = Prefixed(Int32ub, Struct(*fields, Terminated), includelength=True)
        self._layout = FocusedSeq("body", Const(kind), "body" / body, Terminated)

    def build(self, **fields: object) -> bytes:
        return bytes(self._layout.build(fields))

    def parse(self, message: bytes) -> Any:
        """The fields of one whole message. Raises ProtocolError if it is malformed."""
        try:
            return self._layout.parse(message)
        except ConstructError:
            what = f"message of type {self.kind.decode()}" if self.kind else "startup packet"
            raise ProtocolError(f"invalid {what}") from None


class _String(Construct):  # type: ignore[misc]
    """NullTerminated reads a byte at a time, so a 64 kB password would hold up the event loop."""

    def _parse(self, stream: BinaryIO, context: object, path: str) -> bytes:
        start, parts = stream.tell(), []
        while chunk := stream.read(_CHUNK):
            part, end, _ = chunk.partition(b"\0")
            parts.append(part)
            if end:
                text = b"".join(parts)
                stream.seek(start + len(text) + 1)
                return text
        raise StreamError("a string has no end", path=path)

    def _build(self, text: bytes, stream: BinaryIO, context: object, path: str) -> bytes:
        stream.write(text + b"\0")
        return text


def _check_size(size: int, context: object) -> None:
    if size < -1:
        raise ValidationError("a value has a negative length")


# Bytes, not str: text is in the client's encoding, and must come out as it went in.
String = _String()
# A parameter, a column or the like. None stands for NULL, whose length is -1.
Value = FocusedSeq(
    "value",
    "size" / Rebuild(Int32sb, lambda c: -1 if c.value is None else len(c.value)) * _check_size,
    "value" / If(this.size >= 0, Bytes(this.size)),
)


def counted(item: Construct) -> Construct:
    """A list after its 16-bit count. It is empty unless given."""
    return Default(PrefixedArray(Int16ub, item), ())
