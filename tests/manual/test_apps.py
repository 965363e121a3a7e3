"""The examples of docs/apps.md, as printed. Each runs in a process where nothing is hooked yet."""

import re
from pathlib import Path

import pytest

from tests.app.helpers import run_script

PAGE = (Path(__file__).parents[2] / "docs/apps.md").read_text()
FIRST, MIDDLEWARE, JOB, CELERY, NEXT_SERVICE = re.findall(r"(?s)```python\n(.*?)```", PAGE)
FASTAPI, FLASK, WSGI, DJANGO = re.split(r"\n(?=# )", MIDDLEWARE)
pytestmark = pytest.mark.parametrize("postgres", ["system"], indirect=True)

START = """
import sys, time, psycopg
connection = psycopg.connect(sys.argv[1], autocommit=True)

def tags(*_, **__):
    return connection.execute("SELECT current_query()").fetchone()[0]
"""
WEB = f"""
import fastapi, fastapi.testclient, flask, werkzeug.test
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

def ask(client):
    print(client.get("/orders/7/").text)
    print(client.get("/orders/7/", headers={{"grpc-timeout": "0m"}}).status_code)

app = fastapi.FastAPI()
app.get("/orders/{{pk}}/")(lambda pk: tags())
{FASTAPI}
ask(fastapi.testclient.TestClient(app))

app = flask.Flask("shop")
app.get("/orders/<pk>/")(tags)
{FLASK}
ask(app.test_client())

def app(environ, start_response):
    environ["pgdeadline.route"] = "orders"
    start_response("200 OK", [])
    return [tags().encode()]
{WSGI}
ask(werkzeug.test.Client(app))

MIDDLEWARE = []
{DJANGO}
urlpatterns = [path("orders/<int:pk>/", lambda request, pk: HttpResponse(tags()))]
settings.configure(ROOT_URLCONF=__name__, MIDDLEWARE=MIDDLEWARE, PGDEADLINE=PGDEADLINE)
ask(werkzeug.test.Client(get_wsgi_application()))
"""
WORK = f"""
try:
    exec({FIRST!r})
except psycopg.Error as error:
    print(error.sqlstate)

{JOB.replace("...", "print(tags())")}
with deadline_after(-1):
    send_receipt(7)

import celery
app = celery.Celery(broker="memory://")
{CELERY}
print(app.task(name="report", soft_time_limit=30)(tags).apply().get())

import httpx, threading, wsgiref.simple_server

def echo(environ, start_response):
    print(environ["HTTP_GRPC_TIMEOUT"])
    start_response("200 OK", [])
    return []

server = wsgiref.simple_server.make_server("127.0.0.1", 0, echo)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{{server.server_port}}"
with deadline_after(30):
    exec({NEXT_SERVICE!r})
    client.get(url)
"""


def route(sql):
    return re.search(r"/\*deadline='\d+',route='(.*?)'", sql)[1]


def test_each_middleware_names_the_route_and_answers_504(proxy):
    lines = run_script(START + WEB, proxy.url())
    routes = ["/orders/{pk}/", "/orders/<pk>/", "orders", "/orders/<int=pk>/"]
    assert list(map(route, lines[::2])) == routes
    assert f"`{routes[-1]}`" in PAGE
    assert lines[1::2] == ["504"] * 4


def test_blocks_jobs_and_the_next_service(proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    code, job, task, *headers = run_script(START + WORK, proxy.url())
    assert (code, route(job), route(task)) == ("57014", "__main__.send_receipt", "report")
    assert [0 < int(header.removesuffix("m")) <= 30_000 for header in headers] == [True, True]
