"""A Django app that answers one request for each line of input, and prints its status."""

import os
import sys

import django
import psycopg
from django.conf import settings
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path

login = psycopg.conninfo.conninfo_to_dict(os.environ["DATABASE_URL"])
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["testserver"],
    SECRET_KEY="test",
    MIDDLEWARE=sys.argv[1:],
    PGDEADLINE={"timeout": 20},
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": login.pop("dbname"),
            "OPTIONS": login,
        }
    },
)
django.setup()
WORK = {
    "search": "SELECT pg_sleep(%s)",
    "report": "SELECT count(*) FROM pg_sleep(%s)",
    "migrate": "CREATE TEMP TABLE t ON COMMIT DROP AS SELECT 1 FROM pg_sleep(%s)",
    # Its COMMIT takes that long. One in 20 is slow, so that its budget outlasts a busy machine.
    "order": "INSERT INTO orders SELECT %s FROM pg_sleep((nextval('n') %% 20 = 0)::int * 0.15)",
}


def view(request, work):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(WORK[work], [float(request.GET["seconds"])])
    return HttpResponse()


urlpatterns = [path("shop/<work>", view)]

if __name__ == "__main__":
    client = Client(raise_request_exception=False)
    for line in sys.stdin:
        print(client.get(line.strip()).status_code, flush=True)
