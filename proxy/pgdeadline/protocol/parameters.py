"""The settings that the server reports, and how much of that the client has been told."""

from functools import lru_cache
from typing import Final

from pgdeadline.sql.reader import Dialect, dialect
from pgdeadline.wire import messages

MAX_PARAMETERS: Final = 100  # Postgres reports about 15
APPLICATION_NAME: Final = b"application_name"

_ENCODING: Final = b"client_encoding"
_STANDARD_STRINGS: Final = b"standard_conforming_strings"
# The proxy goes by these, so there is always room for them.
_NEEDED: Final = frozenset([_ENCODING, _STANDARD_STRINGS, APPLICATION_NAME])
_MAX_SHARED: Final = 128  # a longer ParameterStatus is not worth keeping for other sessions


class Parameters:
    """Postgres reports a change just ahead of a ReadyForQuery. Where that one is the proxy's, the
    report waits for the client's next, and is dropped if the change has been undone by then.
    """

    def __init__(self, at_login: dict[bytes, bytes]) -> None:
        self._told = at_login
        self._untold: dict[bytes, bytes] = {}
        self._own_names: set[bytes] = set()  # what the proxy has put into application_name
        self._dialect = self._read_dialect()
        self._application = self._read_application()

    def dialect(self) -> Dialect:
        return self._dialect

    def application(self) -> str:
        """The client's own application_name."""
        return self._application

    def note(self, message: bytes, early: bool) -> bool:
        """Whether to pass a ParameterStatus on now. Raises ProtocolError."""
        name, value = read_parameter(message)
        hidden = name == APPLICATION_NAME and value in self._own_names
        waits = (early or hidden or name in self._untold) and name in self._told
        if waits:
            self._untold[name] = value
        else:
            keep_parameter(self._told, name, value)
        self._dialect = self._read_dialect()
        if not hidden:
            self._application = self._read_application()
        return not waits

    def hide_application_name(self, name: bytes) -> None:
        self._own_names.add(name)

    def hidden_names(self) -> int:
        return len(self._own_names)

    def catch_up(self, between_transactions: bool) -> bytes:
        """The reports that go ahead of the client's ReadyForQuery."""
        if between_transactions and self._own_names:
            self._own_names.clear()
        if not self._untold:
            return b""
        reports = b""
        for name, value in list(self._untold.items()):
            if name != APPLICATION_NAME or value not in self._own_names:
                del self._untold[name]
                if value != self._told[name]:
                    self._told[name] = value
                    reports += messages.ParameterStatus.build(name=name, value=value)
        return reports

    def unchanged_report(self) -> bytes:
        """A ParameterStatus that tells the client nothing new, or b""."""
        value = self._told.get(_STANDARD_STRINGS)
        if value is None:
            return b""
        return messages.ParameterStatus.build(name=_STANDARD_STRINGS, value=value)

    def _value(self, name: bytes, default: bytes) -> bytes:
        return self._untold.get(name, self._told.get(name, default))

    def _read_dialect(self) -> Dialect:
        encoding = self._value(_ENCODING, b"UTF8").decode("ascii", "replace")
        return dialect(encoding, self._value(_STANDARD_STRINGS, b"on") != b"off")

    def _read_application(self) -> str:
        name = self._value(APPLICATION_NAME, b"")
        if name in self._own_names:
            name = self._told.get(APPLICATION_NAME, b"")
        return name.decode("utf-8", "replace")


def read_parameter(message: bytes) -> tuple[bytes, bytes]:
    """The name and value in a ParameterStatus. Raises ProtocolError."""
    return _read_shared(message) if len(message) <= _MAX_SHARED else _read(message)


def keep_parameter(parameters: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Unless its name is one too many."""
    if name in parameters or name in _NEEDED or len(_NEEDED.union(parameters)) < MAX_PARAMETERS:
        parameters[name] = value


def _read(message: bytes) -> tuple[bytes, bytes]:
    status = messages.ParameterStatus.parse(message)
    return status.name, status.value


# Sessions are told much the same, so they can share the objects and the work.
_read_shared: Final = lru_cache(maxsize=256)(_read)
