import asyncio
import math
import time

import httpx
import pytest
import requests

from pgdeadline.app import deadline_after, deadline_at, deadline_headers, send_deadlines
from pgdeadline.app.headers import HeaderReader

T = 2_000_000_000


@pytest.fixture
def _clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: T)


@pytest.mark.usefixtures("_clock")
@pytest.mark.parametrize(
    ("left", "value"),
    [(1.5, "1500m"), (0.0019, "1m"), (0.0009, "0m"), (-5, "0m"), (1e6, "99999999m")],
)
def test_the_next_service_never_gets_more_than_is_left(left, value):
    with deadline_at(T + left, route="secret", traceparent="00-ab"):
        headers = deadline_headers()
    assert headers == {"grpc-timeout": value}
    assert HeaderReader(timeout=1e7).read(headers.get, T).deadline <= T + max(left, 0)


def test_nothing_without_a_deadline():
    assert deadline_headers() == {}
    with deadline_after(math.inf, request_id="r1"):
        assert deadline_headers() == {}


@pytest.mark.parametrize("bad", ["a\r\nCookie: x", "é", " a", "a\n", "x" * 201])
def test_an_id_that_no_header_can_hold_is_left_out(bad):
    with deadline_after(5, request_id=bad):
        assert list(deadline_headers()) == ["grpc-timeout"]


class Echo(requests.adapters.BaseAdapter):
    def send(self, request, **_):
        response = requests.Response()
        response.status_code, response.request = 200, request
        return response


@pytest.mark.usefixtures("_clock")
@pytest.mark.parametrize("kind", ["httpx", "httpx-async", "requests"])
def test_clients(kind):
    transport = httpx.MockTransport(lambda _: httpx.Response(200))
    if kind == "requests":
        client = requests.Session()
        client.mount("http://", Echo())
    else:
        client = (httpx.Client if kind == "httpx" else httpx.AsyncClient)(transport=transport)
    assert send_deadlines(send_deadlines(client)) is client

    def sent(**own):
        response = client.get("http://service/", **own)
        headers = (asyncio.run(response) if kind == "httpx-async" else response).request.headers
        return headers.get("grpc-timeout"), headers.get("x-request-id")

    with deadline_after(2, request_id="r1"):
        assert sent() == ("2000m", "r1")
        assert sent(headers={"GRPC-Timeout": "1S", "X-Request-ID": "own"}) == ("1S", "own")
        assert sent(headers={"grpc-timeout": "1H"}) == ("2000m", "r1")
    assert sent() == (None, None)


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="not module; pass headers="):
        send_deadlines(requests)
