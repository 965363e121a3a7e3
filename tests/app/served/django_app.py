import os

import psycopg
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import include, path

LIMIT = "SELECT in_force('statement_timeout') || ' '"
login = psycopg.conninfo.conninfo_to_dict(os.environ["DATABASE_URL"])
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    SECRET_KEY="test",
    DEBUG=True,  # whose error pages show SQL
    MIDDLEWARE=["pgdeadline.app.django.middleware.DeadlineMiddleware", f"{__name__}.sessions"],
    PGDEADLINE={"timeout": 20},
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": login.pop("dbname"),
            "OPTIONS": login,
        }
    },
)


def value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def sessions(get_response):
    def middleware(request):
        if request.path == "/slow-middleware":
            value("SELECT pg_sleep(30)")
        return get_response(request)

    return middleware


def echo(request, number):
    return HttpResponse(value("SELECT current_query()"))


def stream(request):
    async def chunks():
        for _ in range(2):
            yield await sync_to_async(value)(LIMIT)

    if hasattr(request, "scope"):
        return StreamingHttpResponse(chunks())
    return StreamingHttpResponse(value(LIMIT) for _ in range(2))


urlpatterns = [
    path("slow", lambda request: HttpResponse(value("SELECT pg_sleep(30)"))),
    path("locked", lambda request: HttpResponse(value("SELECT pg_advisory_xact_lock(8)"))),
    path("stream", stream),
    path("shop/", include([path("orders/<int:number>", echo)])),
]
wsgi = get_wsgi_application()
asgi = get_asgi_application()
