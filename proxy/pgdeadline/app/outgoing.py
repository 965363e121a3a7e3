"""Carries the time left to the next service."""

import re
import sys
import time
from collections.abc import MutableMapping
from typing import Any, Final, TypeVar

from pgdeadline.app.context import current_scope
from pgdeadline.app.headers import grpc_seconds
from pgdeadline.app.hooks import Method, patch

Client = TypeVar("Client")

_MAX_MILLISECONDS: Final = 99_999_999  # gRPC allows 8 digits
_SENDABLE: Final = re.compile(r"[!-~](?:[ -~]{0,198}[!-~])?")  # clients raise on anything else


def deadline_headers() -> dict[str, str]:
    """The headers that carry the time left and the request's id, or `{}` without a deadline."""
    scope = current_scope()
    if scope is None or scope.deadline is None:
        return {}
    left = int((scope.deadline - time.time()) * 1000)
    headers = {"grpc-timeout": f"{min(max(left, 0), _MAX_MILLISECONDS)}m"}
    if scope.request_id and _SENDABLE.fullmatch(request_id := str(scope.request_id)):
        headers["x-request-id"] = request_id
    return headers


def send_deadlines(client: Client) -> Client:
    """Add `deadline_headers()` to each request of an httpx client or a requests session."""
    httpx, requests = sys.modules.get("httpx"), sys.modules.get("requests")
    if httpx and isinstance(client, httpx.Client | httpx.AsyncClient):
        hook = _on_request if isinstance(client, httpx.Client) else _on_request_async
        if hook not in (hooks := client.event_hooks["request"]):
            hooks.append(hook)
    elif requests and isinstance(client, requests.Session):
        patch(client, "send", _send)
    else:
        raise TypeError(
            "send_deadlines() takes an httpx client or a requests session, not "
            f"{type(client).__name__}; pass headers=deadline_headers() with each request instead"
        )
    return client


def _add(headers: MutableMapping[str, str]) -> None:
    """The caller's own id stays, and so does its timeout if that is the shorter one."""
    for name, value in deadline_headers().items():
        if name not in headers or (
            name == "grpc-timeout" and grpc_seconds(value) < grpc_seconds(str(headers[name]))
        ):
            headers[name] = value


def _on_request(request: Any) -> None:
    _add(request.headers)


async def _on_request_async(request: Any) -> None:
    _add(request.headers)


def _send(original: Method, request: Any, **options: Any) -> Any:
    request = request.copy()  # the caller may send it again, under another deadline
    _add(request.headers)
    return original(request, **options)
