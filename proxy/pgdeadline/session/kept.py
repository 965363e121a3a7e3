"""Our statement, kept prepared through a burst of the client's plain SELECTs.

Parsing and planning it costs the server more than the SELECT itself. It is closed ahead of any
other statement, so nothing can see it in pg_prepared_statements or deallocate it. Behind a pooler
there are no bursts.
"""

from functools import lru_cache
from typing import Final

from pgdeadline.session.limits import MAX_MS, NAMES
from pgdeadline.session.run import Run
from pgdeadline.session.state import State
from pgdeadline.wire import messages
from pgdeadline.wire.framing import frame, write_length

_NAME: Final = b"pgdeadline limits"
_CLOSE: Final = messages.Close.build(kind=b"S", name=_NAME)
_SQL: Final = (
    b"SELECT pg_catalog.set_config('%b',$1,true),pg_catalog.set_config('%b',$2,true)" % NAMES
)
_PREPARE: Final = _CLOSE + messages.Parse.build(name=_NAME, sql=_SQL)
_EXECUTE: Final = messages.Execute.build(portal=b"")


def send(s: State, run: Run, statement_timeout: int, lock_timeout: int) -> None:
    """Only ahead of a Bind of the unnamed portal, which replaces ours."""
    if not s.kept_usable:
        s.to_server.append(_PREPARE)
        run.hidden += 2
        s.kept = s.kept_usable = True
    s.to_server.append(_run(statement_timeout << 31 | lock_timeout))
    run.hidden += 2


def close(s: State, run: Run, at: int) -> None:
    """A Close begins no transaction, so it may go ahead of a Query too."""
    s.to_server.insert(at, _CLOSE)
    run.closes_kept = True
    s.kept = s.kept_usable = False


@lru_cache(maxsize=1024)
def _run(both: int) -> bytes:
    values = [b"%d" % value for value in (both >> 31, both & MAX_MS)]
    parameters = b"".join([write_length(len(value)) + value for value in values])
    return frame(b"B", b"\0" + _NAME + b"\0\0\0\0\2" + parameters + b"\0\0") + _EXECUTE
