"""Deadlines for any WSGI app: `app = DeadlineMiddleware(app, timeout=2)`."""

import contextvars
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from pgdeadline.app.errors import answer_for
from pgdeadline.app.headers import HeaderReader, Options
from pgdeadline.app.libraries import hook_imported

ROUTE_KEY = "pgdeadline.route"


class DeadlineMiddleware:
    """WSGI knows no routes: the app may put its pattern in `environ["pgdeadline.route"]`."""

    def __init__(self, app: WSGIApplication, **options: Unpack[Options]) -> None:
        self.app = app
        self._reader = HeaderReader(**options)
        hook_imported()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = self._reader.read(
            lambda name: environ.get("HTTP_" + name.upper().replace("-", "_")), time.time()
        )
        with request.block(lambda: environ.get(ROUTE_KEY)):
            # The thread's own context never holds the deadline, even if nobody closes the body.
            context = contextvars.copy_context()
        head = _Head(start_response)
        try:
            body = _begin(context.run(self.app, environ, head.hold), context, environ)
        except Exception as error:
            answer = None if head.sent else answer_for(error)
            if answer is None:
                raise
            answer.log(environ.get(ROUTE_KEY))
            start_response(f"{answer.status:d} {answer.status.phrase}", answer.headers)
            return [answer.body]
        head.send()
        return body


def _begin(
    body: Iterable[bytes], context: contextvars.Context, environ: WSGIEnvironment
) -> Iterable[bytes]:
    # Servers know these by type, to set Content-Length or to use sendfile.
    if type(body) in (list, tuple, environ.get("wsgi.file_wrapper")):
        return body
    stream = Stream(body, context)
    try:
        stream.read_ahead()  # until the first chunk, an error can still choose the status
    except BaseException:
        stream.close()
        raise
    return stream


class _Head:
    """Keeps the status and headers from the server until the body begins."""

    def __init__(self, start_response: StartResponse) -> None:
        self.sent = False
        self._start_response = start_response
        self._held: tuple[str, list[tuple[str, str]]] | None = None

    def hold(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        if self.sent:
            return self._start_response(status, headers, exc_info)
        self._held = (status, headers)
        return self._write

    def send(self) -> None:
        if not self.sent and self._held is not None:
            self._server_write = self._start_response(*self._held)
        self.sent = True

    def _write(self, data: bytes) -> object:
        self.send()
        return self._server_write(data)


class Stream:
    """A body that is iterated and closed in its request's context."""

    def __init__(self, body: Iterable[bytes], context: contextvars.Context) -> None:
        self._body = body
        self._context = context
        self._chunks = self._read()

    def _read(self) -> Iterator[bytes]:
        chunks = self._context.run(iter, self._body)
        while True:
            try:
                yield self._context.run(next, chunks)
            except StopIteration:
                return

    def read_ahead(self) -> None:
        self._chunks = itertools.chain(list(itertools.islice(self._chunks, 1)), self._chunks)

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        if close := getattr(self._body, "close", None):
            self._context.run(close)
