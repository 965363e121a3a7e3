"""The HTTP endpoint for /metrics, /status, /healthz and /readyz: one request a connection."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Final, NamedTuple

import h11

from pgdeadline.observe.metrics import render
from pgdeadline.observe.snapshot import Source, to_json

MAX_REQUEST_BYTES: Final = 16 * 1024
MAX_CONNECTIONS: Final = 64
REQUEST_TIMEOUT: Final = 10.0
_WAIT_AT_EXIT: Final = 0.25

_PLAIN: Final = "text/plain; charset=utf-8"
_METRICS: Final = "text/plain; version=0.0.4; charset=utf-8"


class _Reply(NamedTuple):
    status: HTTPStatus
    body: bytes = b""  # the status's phrase if empty
    content_type: str = _PLAIN


class Endpoint:
    def __init__(self, snapshot: Source, ready: Callable[[], bool]) -> None:
        self._snapshot = snapshot
        self._ready = ready
        self._requests: set[asyncio.Task[None]] = set()
        self._rendering = asyncio.Lock()

    def take(self, client: socket.socket) -> bool:
        if len(self._requests) >= MAX_CONNECTIONS:
            with client, contextlib.suppress(OSError):
                client.send(_refusal(HTTPStatus.SERVICE_UNAVAILABLE))
            return True
        request = asyncio.create_task(self._serve(client))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return True

    async def stop(self) -> None:
        if self._requests:
            await asyncio.wait(self._requests, timeout=_WAIT_AT_EXIT)
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)

    async def _serve(self, client: socket.socket) -> None:
        writer = None
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                reader, writer = await asyncio.open_connection(sock=client, limit=MAX_REQUEST_BYTES)
                try:
                    response = await self._answer(await reader.readuntil(b"\r\n\r\n"))
                except asyncio.LimitOverrunError:
                    response = _refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
                if not writer.is_closing():
                    writer.write(response)
                    writer.close()
                    await writer.wait_closed()
        except (OSError, asyncio.IncompleteReadError):
            return  # the caller left or stalled; there is nobody to tell
        finally:
            if writer is not None:
                writer.transport.abort()

    async def _answer(self, head: bytes) -> bytes:
        http = h11.Connection(h11.SERVER)
        http.receive_data(_with_host(head))
        try:
            request = http.next_event()
        except h11.RemoteProtocolError:
            request = None
        if not isinstance(request, h11.Request):
            return _refusal(HTTPStatus.BAD_REQUEST)
        if request.method not in (b"GET", b"HEAD"):
            return _refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        return _encode(http, await self._get(request.target), request.method == b"GET")

    async def _get(self, target: bytes) -> _Reply:
        match target.partition(b"?")[0]:
            case b"/metrics":
                async with self._rendering:
                    body = await render(await self._snapshot())
                return _Reply(HTTPStatus.OK, body, _METRICS)
            case b"/status":
                async with self._rendering:
                    body = await to_json(await self._snapshot())
                return _Reply(HTTPStatus.OK, body, "application/json")
            case b"/healthz":
                return _Reply(HTTPStatus.OK)
            case b"/readyz":
                return _Reply(HTTPStatus.OK if self._ready() else HTTPStatus.SERVICE_UNAVAILABLE)
            case _:
                return _Reply(HTTPStatus.NOT_FOUND, b"Try /metrics, /status, /healthz or /readyz\n")


def _with_host(head: bytes) -> bytes:
    """h11 insists on a Host header, which hand-written health checks often leave out."""
    return head if b"\nhost:" in head.lower() else head.removesuffix(b"\r\n") + b"Host:\r\n\r\n"


def _refusal(status: HTTPStatus) -> bytes:
    return _encode(h11.Connection(h11.SERVER), _Reply(status), with_body=True)


def _encode(http: h11.Connection, reply: _Reply, with_body: bool) -> bytes:
    status = reply.status
    body = reply.body or f"{status.phrase}\n".encode()
    headers = [
        ("Content-Type", reply.content_type),
        ("Content-Length", str(len(body))),
        ("Allow", "GET, HEAD"),
        ("Connection", "close"),
    ]
    head = http.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    return head + http.send(h11.Data(body)) if with_body else head
