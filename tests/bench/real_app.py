"""A Django app's requests a second through the proxy, against PgBouncer in session mode.

Gunicorn serves it on persistent connections. Our middleware tags its SQL on both legs.
"""

import hashlib
import json
import os
import random
import selectors
import socket
import sys
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tests.bench.app_sql import ORDERS, create_orders
from tests.bench.common import CORES, SETTINGS, machine, print_table
from tests.bench.rounds import (
    add_round_options,
    duration,
    middle,
    play_rounds,
    proxy_for,
    ratios,
    spread,
)
from tests.bench.workloads import Run, cpu_seconds, postgres_cpu_seconds
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.process import Process
from tests.support.proxy import Proxy

APP_WORKERS = min(2 * CORES + 1, 17)  # gunicorn's rule of thumb, within PgBouncer's pool
CLIENTS = 2 * APP_WORKERS
CUSTOMERS = 5000  # as `create_orders` has them
STATEMENTS = 3  # of each view, without BEGIN and COMMIT


class Gunicorn(Process):
    def __init__(self, server):
        self._url = server.url(sslmode="disable")

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
            flags = (f"--workers={APP_WORKERS}", "--preload", f"--bind=fd://{listener.fileno()}")
            self._spawn(
                [sys.executable, "-m", "gunicorn", *flags, "tests.bench.django_shop:wsgi"],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "DATABASE_URL": self._url, "HOME": str(self.folder)},
                pass_fds=[listener.fileno()],
            )


def request(line, request_id, body=""):
    return (
        f"{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Request-Id: {request_id}\r\n"
        "Content-Type: application/x-www-form-urlencoded\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}"
    ).encode()


def tracking(number):
    return hashlib.md5(str(number).encode()).hexdigest()


def read(number, request_id):
    """A request, and the answer that it must get."""
    orders = range(number % CUSTOMERS or CUSTOMERS, ORDERS + 1, CUSTOMERS)
    answer = {"tracking": tracking(number), "latest": list(orders[:-4:-1]), "orders": len(orders)}
    return request(f"GET /orders/{number}", request_id), answer


def write(number, request_id):
    answer = {"tracking": tracking(number), "note": request_id}
    return request(f"POST /orders/{number}/note", request_id, f"note={request_id}"), answer


def load(app, make, seconds):
    """Keeps `CLIENTS` requests open, and returns how many were answered. Checks every answer."""

    def send():
        text, answer = make(random.randint(1, ORDERS), str(uuid.uuid4()))
        client = socket.create_connection(app.address)
        client.sendall(text)
        selector.register(client, selectors.EVENT_READ, (answer, bytearray()))

    done, end = 0, time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for _ in range(CLIENTS):
            send()
        while selector.get_map():
            for key, _ in selector.select(30) or sys.exit(f"the app is silent:\n{app.log()}"):
                client, (answer, response) = key.fileobj, key.data
                if data := client.recv(65536):
                    response += data
                    continue
                selector.unregister(client)
                client.close()
                head, _, body = response.partition(b"\r\n\r\n")
                if not head.startswith(b"HTTP/1.1 200 ") or json.loads(body) != answer:
                    sys.exit(f"expected {answer}, but got {bytes(response)}\n{app.log()}")
                done += 1
                if time.monotonic() < end:
                    send()
    return done


@dataclass(frozen=True)
class View:
    """Counts requests to the app that is in front of the server."""

    app: Gunicorn
    make: object

    def run(self, server, seconds):
        def tagged():
            """Those that had tags, and succeeded within a budget."""
            names = ("pgdeadline_tagged_statements_total", "pgdeadline_budget_used_ratio_count")
            return min(map(server.metrics().total, names))

        def writes():
            return server.postgres.sql("SELECT sum(subtotal) FROM shop_order")[0][0]

        checked = isinstance(server, Proxy)
        tagged_before, writes_before = tagged() if checked else 0, writes()
        cpu_before, postgres_before = cpu_seconds(server), postgres_cpu_seconds(server.postgres)
        start = time.monotonic()
        done = load(self.app, self.make, seconds)
        took, cpu = time.monotonic() - start, cpu_seconds(server) - cpu_before
        postgres_cpu = postgres_cpu_seconds(server.postgres) - postgres_before
        if checked and (count := tagged() - tagged_before) < done * STATEMENTS:
            sys.exit(f"{done} requests had only {count:.0f} tagged statements")
        if (count := writes() - writes_before) != (done if self.make is write else 0):
            sys.exit(f"{done} requests committed {count} writes")
        return Run(done / took, cpu / done, postgres_cpu / done)


VIEWS = {"three reads in autocommit": read, "an atomic read, write and read": write}


def cells(name, ours, base):
    each = ratios(ours, base)
    return [
        name,
        f"{median(each):.2f}",
        spread(each),
        *(f"{middle(runs, 'per_second'):,.0f}" for runs in (ours, base)),
        *(
            duration(middle(runs, field))
            for field in ("cpu_each", "postgres_cpu_each")
            for runs in (ours, base)
        ),
    ]


def add_options(parser):
    add_round_options(parser)


def main(options):
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(options.postgres, SETTINGS))
        postgres.run("pgbench", "--initialize")  # `play_rounds` warms up with it
        create_orders(postgres)
        postgres.sql("CREATE INDEX ON shop_order (customer_id, id)")
        postgres.sql("CHECKPOINT")
        servers = map(stack.enter_context, (proxy_for(postgres), PgBouncer(postgres, "session")))
        apps = {server: stack.enter_context(Gunicorn(server)) for server in servers}
        legs = {
            name: [(server, View(app, make)) for server, app in apps.items()]
            for name, make in VIEWS.items()
        }
        every = [leg for pair in legs.values() for leg in pair]
        for server, view in every:
            view.run(server, 1)  # each of the app's workers connects
        runs = play_rounds(every, options)
    print(
        f"{machine(postgres)}\nMedians of {options.rounds} rounds of {options.seconds} s, with"
        f" {APP_WORKERS} gunicorn workers and {CLIENTS} clients. CPU is for one request."
    )
    headings = ["View", "Ratio", "Range", "Proxy /s", "PgBouncer /s", "Proxy CPU", "PgBouncer CPU"]
    print_table(
        [*headings, "Postgres CPU", "Postgres CPU, PgBouncer"],
        [cells(name, *(runs[leg] for leg in pair)) for name, pair in legs.items()],
    )
