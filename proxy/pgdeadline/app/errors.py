"""The HTTP answer to a database error. Imports no driver and no framework."""

import logging
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final

_MAX_DEPTH: Final = 16  # of wrappers and groups; a chain of causes can be a circle
_log: Final = logging.getLogger("pgdeadline.app")


@dataclass(frozen=True, slots=True)
class Answer:
    status: HTTPStatus
    body: bytes
    retry_after: int | None = None

    @property
    def headers(self) -> list[tuple[str, str]]:
        headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(self.body))),
            ("Cache-Control", "no-store"),
        ]
        if self.retry_after is not None:
            headers.append(("Retry-After", str(self.retry_after)))
        return headers

    def log(self, route: str | None) -> None:
        """Without the exception, whose text may hold SQL and parameters."""
        level = logging.ERROR if self is UNKNOWN else logging.WARNING
        _log.log(level, "%d on route %r: %s", self.status, route, self.body.decode().strip())


TIMED_OUT: Final = Answer(HTTPStatus.GATEWAY_TIMEOUT, b"The request ran out of time.\n")
BUSY: Final = Answer(HTTPStatus.SERVICE_UNAVAILABLE, b"The database is busy.\n", retry_after=1)
# Not 502, 503 or 504, which gateways are often told to retry.
UNKNOWN: Final = Answer(
    HTTPStatus.INTERNAL_SERVER_ERROR, b"The request may or may not have taken effect.\n"
)
_ANSWERS: Final = {"57014": TIMED_OUT, "55P03": BUSY, "53000": BUSY, "08007": UNKNOWN}


def answer_for(error: BaseException | None) -> Answer | None:
    """None leaves the error to the framework: it is not a deadline's doing."""
    return _answer(error, _MAX_DEPTH)


def _answer(error: BaseException | None, depth: int) -> Answer | None:
    if not isinstance(error, Exception) or depth == 0:
        return None
    if isinstance(error, ExceptionGroup):
        answers = {_answer(member, depth - 1) for member in error.exceptions}
        # The most cautious one, and a bug is not hidden behind a timeout.
        return next(each for each in (None, UNKNOWN, TIMED_OUT, BUSY) if each in answers)
    if code := _sqlstate(error):
        answer = _ANSWERS.get(code)
        return UNKNOWN if answer and _follows_a_loss(error) else answer
    if _is_lost(error):
        return None
    return _answer(getattr(error, "orig", None) or error.__cause__, depth - 1)


def _sqlstate(error: BaseException) -> str | None:
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return code if isinstance(code, str) else None


def _is_lost(error: BaseException) -> bool:
    """psycopg gives a lost connection no code."""
    if code := _sqlstate(error):
        return code.startswith(("08", "57P"))
    from_driver = hasattr(error, "sqlstate") or hasattr(error, "pgcode")
    return from_driver and type(error).__name__ in ("OperationalError", "InterfaceError")


def _follows_a_loss(error: BaseException) -> bool:
    """An app that lost its connection and tried again may have committed the first time."""
    for _ in range(_MAX_DEPTH):
        if error.__context__ is None:
            break
        error = error.__context__
        if _is_lost(error):
            return True
    return False
