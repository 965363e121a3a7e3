"""Deadlines for Django, in settings:

MIDDLEWARE = ["pgdeadline.app.django.middleware.DeadlineMiddleware", ...]
PGDEADLINE = {"timeout": 2}
"""

import contextvars
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import got_request_exception
from django.http import HttpRequest, HttpResponse

from pgdeadline.app.django import db
from pgdeadline.app.errors import Answer, answer_for
from pgdeadline.app.headers import HeaderReader
from pgdeadline.app.wsgi import Stream

Deadline = Callable[[], AbstractContextManager[object]]


class DeadlineMiddleware:
    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        try:
            self._reader = HeaderReader(**getattr(settings, "PGDEADLINE", {}))
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(
                f'The PGDEADLINE setting must look like {{"timeout": 2}}: {error}'
            ) from None
        self._get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        got_request_exception.connect(_note_error)
        db.install()

    def __call__(self, request: HttpRequest) -> Any:
        if self._is_async:
            return self._call_async(request)
        deadline = self._deadline(request)
        with deadline():
            return _finish(request, self._get_response(request), deadline)

    async def _call_async(self, request: HttpRequest) -> Any:
        deadline = self._deadline(request)
        with deadline():
            return _finish(request, await self._get_response(request), deadline)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        answer = answer_for(error)
        return None if answer is None else _respond(request, answer)

    def _deadline(self, request: HttpRequest) -> Deadline:
        read = self._reader.read(request.headers.get, time.time())
        return lambda: read.block(lambda: _route(request))


def _route(request: HttpRequest) -> str | None:
    match = request.resolver_match
    return None if match is None else "/" + str(match.route).removeprefix("^").removesuffix("$")


def _note_error(request: HttpRequest | None = None, **_: object) -> None:
    """An error in other middleware skips process_exception, and reaches us as a 500."""
    if request is not None:
        request._pgdeadline_answer = answer_for(sys.exception())


def _respond(request: HttpRequest, answer: Answer) -> HttpResponse:
    answer.log(_route(request))
    return HttpResponse(answer.body, status=answer.status.value, headers=dict(answer.headers))


def _finish(request: HttpRequest, response: Any, deadline: Deadline) -> Any:
    if response.status_code == 500 and (answer := getattr(request, "_pgdeadline_answer", None)):
        return _respond(request, answer)
    # Replacing a file's content would switch sendfile off.
    if response.streaming and getattr(response, "file_to_stream", None) is None:
        content = response.streaming_content
        if response.is_async:
            response.streaming_content = _stream_async(content, deadline)
        else:
            response.streaming_content = Stream(content, contextvars.copy_context())
    return response


async def _stream_async(chunks: AsyncIterator[bytes], deadline: Deadline) -> AsyncIterator[bytes]:
    while True:
        with deadline():  # not across the yield, where the server's code runs
            chunk = await anext(chunks, None)
        if chunk is None:
            return
        yield chunk
