"""How a connection opens: packets without a type byte, and answers of a single byte."""

from typing import Final

from pgdeadline.wire.framing import Inbox, ProtocolError, length_at

MAX_STARTUP: Final = 10_000  # Postgres's own limit

# The answers to an SSLRequest. DECLINE answers a GSSENCRequest too.
ACCEPT_TLS: Final = b"S"
DECLINE: Final = b"N"

_HANDSHAKE_RECORD: Final = 0x16  # no startup packet is long enough to start with this byte


def is_direct_tls(inbox: Inbox) -> bool:
    """Whether a client's first bytes begin a TLS handshake, with no SSLRequest before it."""
    return inbox.size > 0 and inbox.gather()[inbox.position] == _HANDSHAKE_RECORD


def take_first_packet(inbox: Inbox) -> tuple[int, bytes] | None:
    """The request code or protocol version and the whole packet, once it is all here."""
    if inbox.size < 4:
        return None
    buffer, start = inbox.gather(), inbox.position
    size = length_at(buffer, start)
    if not 8 <= size <= MAX_STARTUP + 4:
        raise ProtocolError(f"invalid length of startup packet; the limit is {MAX_STARTUP} bytes")
    if inbox.size < size:
        return None
    inbox.advance(start + size)
    return length_at(buffer, start + 4), buffer[start : start + size]


def split_version(version: int) -> tuple[int, int]:
    """The major and the minor number."""
    return version >> 16, version & 0xFFFF


def accepts_tls(answer: bytes) -> bool:
    """Reads what a server sent after an SSLRequest. Raises ProtocolError."""
    if answer in (ACCEPT_TLS, DECLINE):
        return answer == ACCEPT_TLS
    if answer.startswith(ACCEPT_TLS):
        raise ProtocolError("received unencrypted data after the answer to SSLRequest")
    # The text of an error is not shown: nothing has proved yet who sent it.
    if answer.startswith(b"E"):
        raise ProtocolError("the server answered SSLRequest with an error")
    raise ProtocolError("the answer to SSLRequest is not that of a Postgres server")
