"""ErrorResponse and NoticeResponse, as a mapping from field code to text."""

from typing import Final

from pgdeadline.wire.framing import frame

Fields = dict[bytes, bytes]

CODE: Final = b"C"
MESSAGE: Final = b"M"
DETAIL: Final = b"D"
HINT: Final = b"H"
CONTEXT: Final = b"W"
ROUTINE: Final = b"R"

WARNING: Final = b"01000"
TRANSACTION_RESOLUTION_UNKNOWN: Final = b"08007"
PROTOCOL_VIOLATION: Final = b"08P01"
FEATURE_NOT_SUPPORTED: Final = b"0A000"
ACTIVE_TRANSACTION: Final = b"25001"
INVALID_AUTHORIZATION: Final = b"28000"
INSUFFICIENT_PRIVILEGE: Final = b"42501"
INSUFFICIENT_RESOURCES: Final = b"53000"
TOO_MANY_CONNECTIONS: Final = b"53300"
PROGRAM_LIMIT_EXCEEDED: Final = b"54000"
LOCK_NOT_AVAILABLE: Final = b"55P03"
QUERY_CANCELED: Final = b"57014"
ADMIN_SHUTDOWN: Final = b"57P01"
CANNOT_CONNECT_NOW: Final = b"57P03"


def read_fields(message: bytes) -> Fields:
    # Not construct, which is slow and strict: a malformed error must still be relayed.
    return {field[:1]: field[1:] for field in message[5:].split(b"\0") if field}


def write_fields(fields: Fields, notice: bool = False) -> bytes:
    # Not construct either: under overload most answers are errors, and must cost next to nothing.
    body = b"".join([code + text + b"\0" for code, text in fields.items()]) + b"\0"
    return frame(b"N" if notice else b"E", body)


def is_fatal(fields: Fields) -> bool:
    # V is never translated; poolers send only S.
    return fields.get(b"V", fields.get(b"S")) in (b"FATAL", b"PANIC")


def as_ascii(text: str) -> bytes:
    """Text that is valid in every client encoding."""
    return text.replace("\0", " ").encode("ascii", "backslashreplace")


def error(code: bytes, message: str, detail: str = "", hint: str = "") -> bytes:
    return write_fields(_fields(b"ERROR", code, message, detail, hint))


def fatal(code: bytes, message: str, detail: str = "", hint: str = "") -> bytes:
    return write_fields(_fields(b"FATAL", code, message, detail, hint))


def warning(message: str) -> bytes:
    return write_fields(_fields(b"WARNING", WARNING, message, "", ""), notice=True)


def notice(message: str) -> bytes:
    return write_fields(_fields(b"NOTICE", b"00000", message, "", ""), notice=True)


def _fields(severity: bytes, code: bytes, message: str, detail: str, hint: str) -> Fields:
    texts = {MESSAGE: message, DETAIL: detail, HINT: hint}
    said = {field: as_ascii(text) for field, text in texts.items() if text}
    return {b"S": severity, b"V": severity, CODE: code, **said}
