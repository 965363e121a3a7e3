import asyncio
import time

import httpx
import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI
from flask import Flask
from psycopg.errors import LockNotAvailable, QueryCanceled

from pgdeadline.app import asgi, current_deadline, deadline_after, flask, tag, wsgi


def get(app, path):
    async def ask():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get("http://app" + path)

    return asyncio.run(ask())


@pytest.fixture(params=["added", "wrapped"])
def api(request):
    router, inner, app = APIRouter(), FastAPI(), FastAPI()

    @router.get("/orders/{number}")
    def order(number: int):
        if number < 2:
            raise [QueryCanceled("SELECT secret"), KeyError()][number]
        return tag("")

    @inner.middleware("http")
    async def other(request, call_next):
        return await call_next(request)

    inner.include_router(router, prefix="/v1")
    app.mount("/shops/{shop}", inner)
    if request.param == "wrapped":
        return asgi.DeadlineMiddleware(app, timeout=5)
    app.add_middleware(asgi.DeadlineMiddleware, timeout=5)
    return app


def test_route_is_the_pattern_through_mounts_and_routers(api):
    with deadline_after(5, route="/shops/{shop}/v1/orders/{number}"):
        route = tag("").partition("route=")[2].split("'")[1]
    assert f"route='{route}'" in get(api, "/shops/acme/v1/orders/77").json()


def test_starlettes_500_is_replaced_only_for_our_errors(api):
    response = get(api, "/shops/acme/v1/orders/0")
    assert response.status_code == 504 and "secret" not in response.text
    response = get(api, "/shops/acme/v1/orders/1")
    assert (response.status_code, response.text) == (500, "Internal Server Error")


@pytest.mark.parametrize("kind", ["lifespan", "websocket"])
def test_other_scopes_pass_through(kind):
    seen = []

    async def app(*arguments):
        seen.append((*arguments, current_deadline()))

    asyncio.run(asgi.DeadlineMiddleware(app, timeout=5)({"type": kind}, "receive", "send"))
    assert seen == [({"type": kind}, "receive", "send", None)]


def test_background_task_keeps_the_deadline_and_outlives_the_caller():
    app, seen = FastAPI(), []

    async def later():
        await asyncio.sleep(0.02)
        seen.append(current_deadline())

    @app.get("/")
    async def view(tasks: BackgroundTasks):
        seen.append(current_deadline())
        tasks.add_task(later)

    get(asgi.DeadlineMiddleware(app, timeout=5, cancel_on_disconnect=True), "/")
    assert seen[0] is not None and seen == [seen[0]] * 2


def test_wsgi_stream_keeps_the_deadline_to_itself():
    seen = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            while True:
                seen.append(current_deadline())
                yield b"x"
        finally:
            seen.append(current_deadline())

    body = wsgi.DeadlineMiddleware(app, timeout=5)({}, lambda *_: None)
    chunks = iter(body)
    assert [next(chunks), next(chunks), current_deadline()] == [b"x", b"x", None]
    body.close()
    assert seen == [pytest.approx(time.time() + 5, abs=4)] * 3


@pytest.mark.parametrize("chunks", [0, 1])
def test_wsgi_error_is_answered_only_before_the_body(chunks):
    statuses = []

    def app(environ, start_response):
        start_response("200 OK", [])
        yield from [b"x"] * chunks
        raise QueryCanceled

    body = wsgi.DeadlineMiddleware(app, timeout=5)({}, lambda status, _: statuses.append(status))
    assert statuses == ["200 OK" if chunks else "504 Gateway Timeout"]
    if chunks:
        with pytest.raises(QueryCanceled):
            list(body)


def test_flask_handlers_win_unless_they_catch_all():
    app = Flask(__name__)
    flask.install(app, timeout=5)
    app.register_error_handler(Exception, lambda _: ("any", 500))
    app.register_error_handler(LockNotAvailable, lambda _: ("mine", 409))

    @app.get("/<int:number>")
    def view(number):
        raise [QueryCanceled, LockNotAvailable, KeyError][number]

    assert [app.test_client().get(f"/{n}").status_code for n in range(3)] == [504, 409, 500]
