"""Seeded random conversations, for the combinations that nobody thought of."""

import contextlib
import random

import pytest

from tests.e2e.differential import assert_same
from tests.e2e.helpers import deadline_in, timeout
from tests.support import wire
from tests.support.proxy import Proxy
from tests.support.wire import COPY_DONE, FLUSH, SYNC

STATEMENTS = [
    *["SELECT id FROM items ORDER BY id", "INSERT INTO items VALUES ({key}, 'x')"] * 4,
    *["BEGIN", "COMMIT", "ROLLBACK"] * 2,
    "BEGIN ISOLATION LEVEL REPEATABLE READ",
    "COMMIT AND CHAIN",
    "SAVEPOINT a",
    "ROLLBACK TO a",
    "RELEASE a",
    "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    "SET LOCAL work_mem = '9MB'",
    "SELECT 'é', nope",
    "SELECT 1 / (n - 2) FROM generate_series(1, 3) n",
    "SELECT noisy(1)",
    "INSERT INTO orders VALUES ({key})",
    "COPY (SELECT 1) TO STDOUT",
    "LOCK orders",
    "VACUUM orders",
    "DO $$ BEGIN INSERT INTO items VALUES ({key}, 'x'); COMMIT; END $$",
    "DECLARE c CURSOR FOR SELECT 1",
    "FETCH c",
    "PREPARE s AS SELECT 'by SQL'",
    "EXECUTE s",
    "DEALLOCATE ALL",
    "",
]
# Works in any state and changes none. No other request is answered with five CloseCompletes.
MARKER = SYNC + wire.close_portal("none") * 5 + SYNC


def flights(seed, count):
    rng = random.Random(seed)
    tags = ["", timeout("10min"), timeout("5min"), deadline_in(600), "/*lock_timeout='1min'*/"]

    def sql():
        return rng.choice(tags) + rng.choice(STATEMENTS).format(key=rng.randrange(10, 500))

    def name():
        return rng.choice(["", "", "s"])

    def copy():
        text = rng.choice(tags) + "COPY items FROM STDIN"
        # Under a name of its own, so that no other Bind starts a COPY that gets no data.
        named = wire.close_statement("copy") + wire.parse(text, "copy")
        start = rng.choice([wire.query(text), named + wire.bind(statement="copy") + wire.execute()])
        return start + wire.copy_data(f"{rng.randrange(500)}\tx\n") + COPY_DONE

    pieces = {
        lambda: wire.extended(sql()): 10,
        lambda: wire.query(sql()): 5,
        lambda: wire.query(sql() + ";" + sql()): 2,
        lambda: wire.parse(sql(), name()): 2,
        lambda: wire.bind(statement=name(), portal=name()): 1,
        lambda: wire.bind(statement=name()) + wire.execute(rows=rng.randrange(3)): 3,
        # Never an Execute on its own: an old portal in a failed transaction can crash Postgres 15.
        lambda: wire.bind(statement=name(), portal="p") + wire.execute("p", 1) * 2: 1,
        lambda: rng.choice([wire.close_statement, wire.close_portal])(name()): 1,
        lambda: wire.describe_statement(name()): 1,
        lambda: wire.function_call(177, "2", "3"): 1,
        lambda: SYNC: 5,
        lambda: FLUSH: 1,
        copy: 1,
    }
    for _ in range(count):
        chosen = rng.choices(list(pieces), list(pieces.values()), k=rng.randint(1, 4))
        # Outside a block, a Query behind an unsynced Execute leaves Postgres 18 itself confused.
        parts = [piece() for piece in chosen]
        yield b"".join(
            SYNC * (at > 0 and part[:1] in b"QF") + part for at, part in enumerate(parts)
        )


def play(client, flight):
    client.send(flight + MARKER)
    while client.until().kinds != "33333Z":
        pass


@pytest.fixture(scope="module")
def default_proxy(postgres):
    """Under it, the queries that come often turn into quick ones."""
    with Proxy(postgres) as proxy:
        yield proxy


@pytest.mark.parametrize("seed", range(18))
def test_a_random_conversation_gets_the_replies_of_a_direct_connection(
    shop, proxy, default_proxy, direct, seed
):
    # Postgres itself ends the session on a few odd sequences. Stop short of the first.
    script = []
    with direct() as rehearsal, contextlib.suppress(EOFError):
        for flight in flights(seed, 100):
            play(rehearsal, flight)
            script.append(flight)

    def conversation(client, _):
        for flight in script:
            play(client, flight)
        client.query("ROLLBACK")

    assert_same(shop, proxy if seed < 12 else default_proxy, conversation, None)
