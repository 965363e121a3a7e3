"""The HTTP endpoint for /metrics, /status, /healthz and /readyz: one request a connection."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Final

from pgdeadline.observe.metrics import render
from pgdeadline.observe.snapshot import Source, to_json

MAX_REQUEST_BYTES: Final = 16 * 1024
MAX_CONNECTIONS: Final = 64
REQUEST_TIMEOUT: Final = 10.0
_WAIT_AT_EXIT: Final = 0.25

_PLAIN: Final = "text/plain; charset=utf-8"
_METRICS: Final = "text/plain; version=0.0.4; charset=utf-8"


class Endpoint:
    def __init__(self, snapshot: Source, ready: Callable[[], bool]) -> None:
        self._snapshot = snapshot
        self._ready = ready
        self._requests: set[asyncio.Task[None]] = set()
        self._rendering = asyncio.Lock()

    def take(self, client: socket.socket) -> bool:
        if len(self._requests) >= MAX_CONNECTIONS:
            with client, contextlib.suppress(OSError):
                client.send(_response(HTTPStatus.SERVICE_UNAVAILABLE))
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
                    response = _response(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
                if not writer.is_closing():
                    writer.write(response)
                    writer.close()
                    await writer.wait_closed()
        except (OSError, asyncio.IncompleteReadError):
            return  # the caller left or stalled; there is nobody to tell
        finally:
            if writer is not None:
                writer.transport.abort()

    async def _answer(self, request: bytes) -> bytes:
        match request.partition(b"\r\n")[0].split():
            case [b"GET", target, _]:
                return await self._get(target)
            case [b"HEAD", target, _]:
                return b"".join((await self._get(target)).partition(b"\r\n\r\n")[:2])
            case [_, _, _]:
                return _response(HTTPStatus.METHOD_NOT_ALLOWED)
            case _:
                return _response(HTTPStatus.BAD_REQUEST)

    async def _get(self, target: bytes) -> bytes:
        match target.partition(b"?")[0]:
            case b"/metrics":
                async with self._rendering:
                    body = await render(await self._snapshot())
                return _response(HTTPStatus.OK, body, _METRICS)
            case b"/status":
                async with self._rendering:
                    body = await to_json(await self._snapshot())
                return _response(HTTPStatus.OK, body, "application/json")
            case b"/healthz":
                return _response(HTTPStatus.OK)
            case b"/readyz":
                return _response(HTTPStatus.OK if self._ready() else HTTPStatus.SERVICE_UNAVAILABLE)
            case _:
                return _response(
                    HTTPStatus.NOT_FOUND, b"Try /metrics, /status, /healthz or /readyz\n"
                )


def _response(status: HTTPStatus, body: bytes = b"", content_type: str = _PLAIN) -> bytes:
    body = body or f"{status.phrase}\n".encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body
