"""A request's deadline, from the app's timeout and the caller's headers. Reads no clock."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final, NotRequired, TypedDict

from pgdeadline.app.blocks import Block, deadline_at
from pgdeadline.app.context import Name
from pgdeadline.app.tracing import active_traceparent
from pgdeadline.durations import parse_duration

_MAX_LENGTH: Final = 200  # of a header's value
_MAX_WAIT: Final = 60.0  # a longer wait in front of the app is taken for a wrong clock
_NAME: Final = re.compile(r"[A-Za-z0-9-]+")
_GRPC: Final = re.compile(r"([0-9]{1,8})([HMSmun])")
_GRPC_UNITS: Final = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_NUMBER: Final = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_START: Final = re.compile(r"(?:t\s*=\s*)?([0-9]+(?:\.[0-9]+)?)(?:\s.*)?", re.IGNORECASE)
_TRACEPARENT: Final = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")

Headers = Callable[[str], str | None]  # asked with names in lower case


class Options(TypedDict):
    """The keywords that every middleware takes.

    `request_start` reads X-Request-Start as Unix time in s, ms, us or ns, with or without `t=`,
    which covers nginx, Heroku and Apache. A time in the future is ignored.
    """

    timeout: float | str
    header: NotRequired[str | None]
    request_start: NotRequired[bool]
    request_id_header: NotRequired[str]


@dataclass(frozen=True, slots=True)
class Request:
    deadline: float
    request_id: str | None
    traceparent: str | None

    def block(self, route: Name) -> Block:
        return deadline_at(
            self.deadline,
            route=route,
            request_id=self.request_id,
            # The service's own span continues the caller's trace, or has replaced it on purpose.
            traceparent=self.traceparent and (lambda: active_traceparent() or self.traceparent),
        )


class HeaderReader:
    def __init__(
        self,
        *,
        timeout: float | str,
        header: str | None = None,
        request_start: bool = True,
        request_id_header: str = "X-Request-Id",
    ) -> None:
        seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise ValueError(
                f"timeout must be seconds above 0 or a duration such as '2s', not {timeout!r}"
            )
        self._timeout = seconds
        self._header = None if header is None else _name(header)
        self._request_start = request_start
        self._request_id_header = _name(request_id_header)

    def read(self, headers: Headers, now: float) -> Request:
        timeout = min(self._timeouts(headers))
        waited = max(_waits(headers, now), default=0.0) if self._request_start else 0.0
        trace = next(_values(headers, "traceparent"), "").lower()
        return Request(
            deadline=now + max(timeout - waited, 0.0),
            request_id=next(_values(headers, self._request_id_header), None),
            traceparent=trace if _TRACEPARENT.fullmatch(trace) else None,
        )

    def _timeouts(self, headers: Headers) -> Iterator[float]:
        yield self._timeout
        for value in _values(headers, "grpc-timeout"):
            yield grpc_seconds(value)
        for value in _values(headers, "x-envoy-expected-rq-timeout-ms"):
            if _NUMBER.fullmatch(value) and float(value) > 0:  # to Envoy, 0 is no limit
                yield float(value) / 1000
        if self._header is None:
            return
        for value in _values(headers, self._header):
            unit = "ms" if self._header.endswith("-ms") and _NUMBER.fullmatch(value) else ""
            try:
                yield parse_duration(value + unit)
            except ValueError:
                continue


def grpc_seconds(value: str) -> float:
    """A value that cannot be read is no limit."""
    match = _GRPC.fullmatch(value)
    return int(match[1]) * _GRPC_UNITS[match[2]] if match else math.inf


def _name(header: str) -> str:
    if not _NAME.fullmatch(header.strip()):
        raise ValueError(f"{header!r} is not a header name; write one such as X-Request-Timeout")
    return header.strip().lower()


def _values(headers: Headers, name: str) -> Iterator[str]:
    """Servers join repeated headers with commas."""
    text = headers(name)
    if text and len(text) <= _MAX_LENGTH:
        yield from filter(None, map(str.strip, text.split(",")))


def _waits(headers: Headers, now: float) -> Iterator[float]:
    for value in _values(headers, "x-request-start"):
        if match := _START.fullmatch(value):
            # At most one unit puts the number within the last minute.
            for per_second in (1, 1e3, 1e6, 1e9):
                waited = now - float(match[1]) / per_second
                if 0 <= waited <= _MAX_WAIT:
                    yield waited
