"""Deadlines for any ASGI app: `app.add_middleware(DeadlineMiddleware, timeout=2)`."""

import asyncio
import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, Final, Unpack

from pgdeadline.app.errors import Answer, answer_for
from pgdeadline.app.headers import HeaderReader, Options
from pgdeadline.app.libraries import hook_imported

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_MAX_HELD: Final = 8  # messages of a 500 response
_MAX_AHEAD: Final = 16  # messages of a request body that the app has not asked for


class DeadlineMiddleware:
    """`cancel_on_disconnect` needs asyncio, and leaves `def` endpoints and background tasks alone.

    It reads up to 16 messages of the body ahead, and cannot see a hang-up behind more than that.
    """

    def __init__(
        self, app: App, *, cancel_on_disconnect: bool = False, **options: Unpack[Options]
    ) -> None:
        self.app = app
        self._cancel_on_disconnect = cancel_on_disconnect
        self._reader = HeaderReader(**options)
        hook_imported()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = self._reader.read(lambda name: _header(scope, name), time.time())
        route = _Route(scope)
        response = _Response(send)
        try:
            with request.block(route):
                if self._cancel_on_disconnect:
                    await _run_until_disconnect(self.app, scope, receive, response)
                else:
                    await self.app(scope, receive, response.send)
        except Exception as error:
            answer = None if response.started else answer_for(error)
            if answer is None:
                await response.flush()
                raise
            answer.log(route())
            await response.replace(answer)
        else:
            await response.flush()


def _header(scope: Scope, name: str) -> str:
    wanted = name.encode()
    values = (value for key, value in scope["headers"] if key.lower() == wanted)
    return b",".join(values).decode("latin-1")


class _Response:
    """Holds back a 500, because Starlette sends one first and raises its cause afterwards."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self.complete = False
        self._send = send
        self._held: list[Message] = []

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind in ("http.response.body", "http.response.pathsend"):
            self.complete = not message.get("more_body", False)
        if self._held or (kind == "http.response.start" and message["status"] == 500):
            self._held.append(message)
            if len(self._held) > _MAX_HELD:
                await self.flush()
            return
        self.started = self.started or kind == "http.response.start"
        await self._send(message)

    async def flush(self) -> None:
        held, self._held = self._held, []
        for message in held:
            self.started = True
            await self._send(message)

    async def replace(self, answer: Answer) -> None:
        headers = [(name.lower().encode(), value.encode()) for name, value in answer.headers]
        status = answer.status.value
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": answer.body})


async def _run_until_disconnect(
    app: App, scope: Scope, receive: Receive, response: _Response
) -> None:
    """Cancels the app when its caller leaves; async drivers then cancel their query."""
    inbox: asyncio.Queue[Message | Exception] = asyncio.Queue(_MAX_AHEAD)

    async def listen() -> None:
        last: Message | Exception
        try:
            while (last := await receive())["type"] != "http.disconnect":
                await inbox.put(last)
        except Exception as error:  # such as an outer limit on the body, which the app must see
            last = error
        else:
            # Servers also report a disconnect after the response, while background tasks run.
            if not response.complete and not _runs_in_thread(scope.get("endpoint")):
                hang_up.reschedule(0)
        while True:
            await inbox.put(last)

    async def relay() -> Message:
        message = await inbox.get()
        if isinstance(message, Exception):
            raise message
        return message

    try:
        # A timeout tells its own cancellation from the server's.
        async with asyncio.timeout(None) as hang_up:
            listener = asyncio.create_task(listen())
            try:
                await app(scope, relay, response.send)
            finally:
                listener.cancel()
    except TimeoutError:
        if not hang_up.expired():
            raise


def _runs_in_thread(endpoint: object) -> bool:
    """Cancelling would not stop the thread, only close its session under it."""
    return inspect.isroutine(endpoint) and not (
        inspect.iscoroutinefunction(endpoint) or inspect.isasyncgenfunction(endpoint)
    )


class _Route:
    """Starlette's pattern for a request, mounts included, worked out when first asked for."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._arrived = dict(scope)  # routing rewrites the scope
        self._pattern: str | None = None

    def __call__(self) -> str | None:
        if self._pattern is None:
            router = self._arrived.get("app") or self._scope.get("router")
            self._pattern = _pattern(getattr(router, "routes", ()), self._arrived)
        return self._pattern


def _pattern(routes: Iterable[Any], scope: Scope) -> str | None:
    if "starlette.routing" not in sys.modules:
        return None
    # FastAPI keeps an included router as one entry, and the routes in it lack its prefix.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        if not hasattr(route, "matches"):  # another framework's
            return None
        match, child = route.matches(scope)
        if match.name == "FULL":
            path = getattr(route, "path", None) or ""
            inner = _pattern(getattr(route, "routes", ()), {**scope, **child})
            return path + (inner or "") or None
    return None
