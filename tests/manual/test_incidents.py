"""The commands of docs/incidents.md, and the screens that it shows for them.

tests/operate/test_incident.py checks what the same incident does to a Django app.
"""

import os
import pty
import re
import shlex
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.manual.helpers import block, shell
from tests.operate.commands import address_of
from tests.operate.helpers import TOKEN
from tests.support.wait import wait_until

pytestmark = pytest.mark.parametrize("postgres", ["system"], indirect=True)

SCHEMA = """
    CREATE TABLE stock (name text);
    CREATE VIEW shop_product AS
        SELECT 1 AS id, name, '' AS description, 20 AS price FROM stock, LATERAL
            (SELECT pg_sleep(length(name))) AS slow;
    CREATE TABLE shop_order AS SELECT 1 AS id, 'ann' AS customer, 'new' AS state"""
# As Django writes them, so that the fingerprints are those of the page.
SEARCH = (
    'SELECT "shop_product"."id", "shop_product"."name", "shop_product"."description",'
    ' "shop_product"."price" FROM "shop_product" WHERE "shop_product"."name"::text LIKE \'%a%\''
)
READ = (
    'SELECT "shop_order"."id", "shop_order"."customer", "shop_order"."state" FROM "shop_order"'
    ' WHERE "shop_order"."id" = 1 LIMIT 21'
)
PAY = 'UPDATE "shop_order" SET "state" = \'paid\' WHERE "shop_order"."id" = 1'


class Shop:
    """Two replicas, each started as the page says."""

    def __init__(self, postgres, database, start_proxy, servers):
        self._postgres, self._database, self._servers = postgres, database, servers
        postgres.sql(SCHEMA, database=database)
        self._threads = servers.enter_context(ThreadPoolExecutor(8))
        serve = re.sub(
            r"postgresql://\S+", postgres.url(database=database), block("incidents.md", "--monitor")
        )
        flags, env = shlex.split(serve)[2:], {"PGDEADLINE_ADMIN_TOKEN": TOKEN}
        self.replicas = [start_proxy(postgres, *flags, env=env) for _ in range(2)]
        self._ours = {
            "10.0.0.11:9433": address_of(self.replicas[0]),
            "10.0.0.12:9433": address_of(self.replicas[1]),
            "TOKEN=...": f"TOKEN={TOKEN}",
        }

    def connect(self, replica=0, name="web"):
        connection = self.replicas[replica].connect(database=self._database, application_name=name)
        self._servers.callback(connection.close)
        return connection

    def start(self, sql, copies, name="web"):
        """Returns once Postgres runs them all."""
        running = (
            "SELECT count(*) FROM pg_stat_activity WHERE query = %s AND wait_event_type = ANY(%s)"
        )
        started = [
            self._threads.submit(self.connect(copy % 2, name).execute, sql)
            for copy in range(copies)
        ]
        wait_until(lambda: self._postgres.value(running, [sql, ["Lock", "Timeout"]]) == copies)
        return started

    def _filled_in(self, text):
        for printed, ours in self._ours.items():
            text = text.replace(printed, ours)
        return text

    def run(self, command):
        """On a terminal, since output to a pipe is laid out for scripts."""
        script = self._filled_in(block("incidents.md", "export") + command.strip())
        screen, terminal = pty.openpty()
        self._servers.callback(os.close, screen)
        termios.tcsetwinsize(terminal, (24, 80))
        try:
            done = shell(f"{script} >{os.ttyname(terminal)}", COLUMNS="80", LINES="24")
        finally:
            os.close(terminal)
        assert done.returncode == 0, done.stderr
        said = b""
        with suppress(OSError):  # which is how Linux ends a terminal's output
            while more := os.read(screen, 4096):
                said += more
        return said.decode().replace("\r\n", "\n")

    def follow(self, word):
        """What the block's command prints, and what the page shows."""
        command, shown = block("incidents.md", word).removeprefix("$ ").split("\n", 1)
        return self.run(command), self._filled_in(shown)


def outline(screen):
    """Without the logins, and what differs from run to run."""
    for pattern, name in {
        r"\w+@\w+ (\(\w+\)) at [\d.:]+": r"LOGIN \1",
        r"\b[0-9a-f]{10}\b": "SESSION",
        r"\b[\d.]+(ms|s|%)(?=\s)": "FIGURE",
        r"(?m)^( *`- |To stop |)\d+\b": r"\1PID",
        r"(?<=\S) +": " ",
    }.items():
        screen = re.sub(pattern, name, screen)
    return screen


@pytest.fixture
def shop(postgres, database, start_proxy, servers):
    return Shop(postgres, database, start_proxy, servers)


def test_the_screens_are_those_shown(shop, postgres, database):
    for replica in range(2):
        client = shop.connect(replica)
        for sql in [SEARCH, *[READ] * 151]:
            client.execute(sql, prepare=False)
    postgres.sql("INSERT INTO stock VALUES (repeat('a', 60))", database=database)
    searches = shop.start(SEARCH, 8)
    said, shown = shop.follow("show queries")
    assert outline(said) == outline(shown)
    said, shown = shop.follow("cancel --query")
    assert said == shown
    assert [search.exception(20).sqlstate for search in searches] == ["57014"] * 8

    payment = shop.connect()
    payment.execute("BEGIN")
    payment.execute(PAY)
    waiting = shop.start("ALTER TABLE shop_order ADD note text", 1, "migrate") + shop.start(READ, 4)
    said, shown = shop.follow("show blockers")
    assert outline(said) == outline(shown)
    shop.run(said.rpartition(": ")[2])
    assert [each.exception(20) for each in waiting] == [None] * 5
