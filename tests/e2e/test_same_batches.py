"""Pipelines, portals and named statements give the replies of a direct connection."""

import pytest

from tests.support.wire import (
    FLUSH,
    SYNC,
    bind,
    close_portal,
    close_statement,
    describe_portal,
    describe_statement,
    execute,
    extended,
    parse,
    query,
)

INSERT = "INSERT INTO items VALUES ($1, $2)"
COUNT = "SELECT count(*) FROM items"
SERIES = "SELECT generate_series(1, 5)"


def run(statement="", *parameters):
    return bind(*parameters, statement=statement) + execute()


def test_parameters_and_binary_formats(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.extended(tag(INSERT), "10", "/*timeout='0ms'*/")
        client.extended(tag("SELECT $1::text, $2::text"), None, "")
        flight = parse(tag("SELECT $1 + 1"), types=[23]) + bind(b"\0\0\0\7", binary=True)
        assert client.ask(flight + execute() + SYNC).value == "\0\0\0\x08"


FAILURES = {
    "parse": lambda tag: extended(tag("SELEC")),
    "analysis": lambda tag: extended(tag("SELECT nope")),
    "bind-value": lambda tag: extended(tag(INSERT), "ten", "x"),
    "bind-count": lambda tag: extended(tag(INSERT), "11"),
    "bind-name": lambda tag: run("missing"),
    "describe-statement": lambda tag: describe_statement("missing"),
    "describe-portal": lambda tag: describe_portal("missing"),
    "execute-name": lambda tag: execute("missing"),
    "execute": lambda tag: extended(tag(INSERT), "1", "again"),
    "commit": lambda tag: extended(tag("INSERT INTO orders VALUES (404)")),
    "vacuum": lambda tag: extended(tag("VACUUM orders")),
}


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_an_error_skips_the_rest_of_its_batch(same_anywhere, failure):
    @same_anywhere
    def _(client, tag):
        before, after = (extended(tag(INSERT), key, "x") for key in ["20", "21"])
        client.ask(before + failure(tag) + after + SYNC)
        client.look_from_outside()
        client.ask(failure(tag) + after + SYNC + extended(tag(COUNT)) + SYNC, count=2)


def test_messages_sent_after_an_error_was_seen_are_skipped_too(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.ask(extended(tag("SELECT 1 / 0")) + FLUSH, until="E")
        client.send(extended(tag(INSERT), "10", "skipped") + FLUSH)
        client.send(query(tag("INSERT INTO items VALUES (11, 'skipped')")))
        assert client.ask(SYNC).kinds == "Z"


def test_a_pipeline_may_flush_without_syncing(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.ask(parse(tag(INSERT), "s") + FLUSH, until="1")
        for key in ["10", "11", "12"]:
            client.ask(run("s", key, "x") + FLUSH, until="C")
            client.look_from_outside()
        client.ask(SYNC)


def test_messages_may_arrive_one_at_a_time(same_anywhere):
    @same_anywhere
    def _(client, tag):
        for step, reply in [
            (parse(tag(INSERT)), "1"),
            (bind("10", "x"), "2"),
            (describe_portal(), "n"),
            (execute(), "C"),
            (close_portal(), "3"),
        ]:
            client.ask(step + FLUSH, until=reply)
        client.ask(SYNC)


def test_several_syncs_may_be_in_flight(same_anywhere):
    @same_anywhere
    def _(client, tag):
        batches = [extended(tag(INSERT), key, "x") + SYNC for key in ["10", "11", "10", "12"]]
        batches += [SYNC, FLUSH + SYNC, query(tag(COUNT)), query(tag("")), extended(COUNT) + SYNC]
        client.ask(b"".join(batches), count=len(batches))


def test_tagged_and_untagged_statements_may_share_a_batch(same_anywhere):
    @same_anywhere
    def _(client, tag):
        texts = [INSERT, tag(INSERT), INSERT, tag(INSERT), tag(INSERT), INSERT]
        batch = [extended(sql, str(10 + n), "x") for n, sql in enumerate(texts)]
        client.ask(b"".join(batch) + SYNC)


@pytest.mark.parametrize(
    "script",
    [
        "BEGIN; INSERT INTO items VALUES (10, 'x'); COMMIT; SELECT 1 / 0",
        "BEGIN; INSERT INTO items VALUES (10, 'x'); ROLLBACK; INSERT INTO items VALUES (11, 'x')",
        "BEGIN; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SHOW transaction_isolation; END",
        "INSERT INTO items VALUES (10, 'x'); BEGIN; SAVEPOINT a; SELECT 1 / 0; ROLLBACK TO a",
        "BEGIN; SELECT 1; COMMIT; VACUUM orders; SELECT 2",
        "VACUUM orders; VACUUM orders; INSERT INTO items VALUES (10, 'x'); SELECT 1 / 0",
        "SELECT 1; CALL insert_and_commit(); SELECT 1 / 0",
        "SELECT 1; LOCK TABLE items; DECLARE c CURSOR FOR SELECT 1",
        "SELECT 1; COMMIT; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT 2",
        "BEGIN; SELECT 1; COMMIT AND CHAIN; SET TRANSACTION READ ONLY, DEFERRABLE; SELECT 2",
    ],
)
def test_transactions_may_start_and_end_inside_a_batch(same, script):
    @same
    def _(client, tag):
        client.ask(b"".join(extended(tag(sql)) for sql in script.split(";")) + SYNC)
        client.look_from_outside()
        client.extended(tag("COMMIT"))


def test_a_failed_transaction_may_be_left_and_work_resumed_in_one_batch(same):
    @same
    def _(client, tag):
        for way_out in ["ROLLBACK TO a", "ROLLBACK"]:
            client.query(tag("BEGIN; SAVEPOINT a; SELECT 1 / 0"))
            client.ask(extended(tag(way_out)) + extended(tag(COUNT)) + SYNC)
            client.query(tag("COMMIT"))


def test_jdbc_transactions(same):
    @same
    def _(client, tag):
        client.ask(parse(tag("COMMIT"), "S_1") + SYNC)
        for key in ["10", "11", "10"]:
            client.ask(parse(tag("BEGIN")) + run() + extended(tag(INSERT), key, "x") + SYNC)
            client.ask(run("S_1") + SYNC)
            client.look_from_outside()


def test_jdbc_autosave_puts_a_query_inside_a_batch(same):
    @same
    def _(client, tag):
        save = query(tag("SAVEPOINT PGJDBC_AUTOSAVE"))
        begin = parse(tag("BEGIN")) + run()
        client.ask(begin + save + extended(tag(INSERT), "10", "x") + SYNC, count=2)
        client.ask(save + extended(tag(INSERT), "10", "again") + SYNC, count=2)
        client.extended(tag("ROLLBACK TO SAVEPOINT PGJDBC_AUTOSAVE"))
        client.extended(tag("COMMIT"))


@pytest.mark.parametrize("sql", ["INSERT INTO items VALUES (11, 'q')", "SELECT 'é', nope"])
def test_a_query_may_follow_unsynced_messages(same_anywhere, sql):
    @same_anywhere
    def _(client, tag):
        client.ask(extended(tag(INSERT), "10", "x") + query(tag(sql)))
        client.look_from_outside()
        client.ask(SYNC)


def test_a_query_may_follow_an_unsynced_describe(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.ask(parse(tag(COUNT)) + describe_statement() + FLUSH, until="T")
        client.query(tag("INSERT INTO items VALUES (10, 'q')"))
        client.look_from_outside()


def test_asyncpg_closes_statements_between_describe_and_bind(same_anywhere):
    @same_anywhere
    def _(client, tag):
        for name in ["a1", "a2"]:
            client.ask(parse(tag(SERIES), name) + describe_statement(name) + FLUSH, until="T")
        client.ask(close_statement("a1") + SYNC)
        assert client.ask(bind(statement="a2") + execute(rows=1) + SYNC).kinds == "2DsZ"
        client.ask(run("a2") + SYNC)


def test_a_portal_may_be_read_in_steps_before_one_sync(same_anywhere):
    @same_anywhere
    def _(client, tag):
        start = parse(tag(SERIES)) + bind(portal="c") + describe_portal("c") + FLUSH
        client.ask(start, until="T")
        for _ in range(4):
            client.ask(execute("c", rows=2) + FLUSH, until="sC")
        client.ask(close_portal("c") + SYNC)


@pytest.mark.parametrize("portal", ["", "c"])
def test_a_suspended_portal_outlives_a_sync_only_in_a_block(same_anywhere, portal):
    @same_anywhere
    def _(client, tag):
        client.ask(parse(tag(SERIES)) + bind(portal=portal) + SYNC)
        for _ in range(3):
            client.ask(execute(portal, rows=2) + SYNC)


def test_portals_may_be_interleaved(same_anywhere):
    @same_anywhere
    def _(client, tag):
        flight = parse(tag(SERIES), "s") + bind(statement="s", portal="a") + bind(statement="s")
        flight += execute("a", 1) + execute("", 2) + execute("a", 1) + execute() + execute("a")
        client.ask(flight + bind(statement="s", portal="a") + SYNC)


def test_the_unnamed_statement_survives_other_work(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.ask(parse(tag(COUNT), "s") + parse(tag("SELECT 'mine'")) + SYNC)
        for _ in range(2):
            assert client.ask(run() + SYNC).value == "mine"
            client.ask(run("s") + SYNC)


@pytest.mark.parametrize("killer", [query("SELECT 1"), parse("SELEC") + SYNC], ids=["Q", "P"])
def test_the_unnamed_statement_dies_as_it_does_directly(same, killer):
    @same
    def _(client, tag):
        client.ask(parse(tag("SELECT 'mine'")) + SYNC)
        client.ask(killer)
        assert client.ask(run() + SYNC).sqlstates == ["26000"]


def test_a_duplicate_name_keeps_the_first_statement(same):
    @same
    def _(client, tag):
        client.ask(parse(tag("VACUUM orders"), "s") + SYNC)
        assert client.ask(parse(tag("SELECT 2"), "s") + run("s") + SYNC).sqlstates == ["42P05"]
        assert client.ask(run("s") + SYNC).commands == ["VACUUM"]


def test_a_skipped_close_and_parse_change_nothing(same):
    @same
    def _(client, tag):
        client.ask(parse(tag("VACUUM orders"), "s") + SYNC)
        client.ask(run("missing") + close_statement("s") + parse(tag("SELECT 2"), "s") + SYNC)
        assert client.ask(run("s") + SYNC).commands == ["VACUUM"]


def test_statement_names_are_told_apart_by_63_bytes(same):
    @same
    def _(client, tag):
        client.ask(parse(tag("VACUUM orders"), "n" * 63 + "a") + SYNC)
        assert client.ask(run("n" * 63 + "b") + SYNC).commands == ["VACUUM"]


@pytest.mark.parametrize(
    "wipe", ["DISCARD ALL", "DEALLOCATE ALL", "DO $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$"]
)
def test_work_goes_on_after_prepared_statements_are_wiped(same_anywhere, wipe):
    @same_anywhere
    def _(client, tag):
        for send in [client.query, client.extended]:
            client.ask(parse(tag(COUNT), "s") + run("s") + SYNC)
            send(tag(wipe))
            client.extended(tag(COUNT))
        client.ask(extended(tag(wipe)) + extended(tag(COUNT)) + SYNC)
        client.ask(run("s") + SYNC)


def test_work_goes_on_after_a_function_wipes_prepared_statements(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.extended(tag("SELECT run('DEALLOCATE ALL')"))
        client.extended(tag(INSERT), "10", "x")
        client.ask(extended(tag("SELECT run('DEALLOCATE ALL')")) + extended(tag(COUNT)) + SYNC)


def test_the_catalogs_show_only_the_clients_statements_and_portals(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.ask(parse(tag(SERIES), "s") + bind(statement="s", portal="c") + execute("c") + SYNC)
        client.run(tag("PREPARE p AS SELECT 1"))
        for view in ["pg_prepared_statements", "pg_cursors"]:
            for send in [client.extended, client.query]:
                send(tag(f"SELECT name, statement FROM {view} ORDER BY name"))


@pytest.mark.parametrize("sync", [b"", SYNC], ids=["one-sync", "a-sync-each"])
def test_a_pipeline_larger_than_the_socket_buffers_does_not_deadlock(same, sync):
    @same
    def _(client, tag):
        flight = b"".join(run("s", f"{n:040000}") + sync for n in range(400))
        flight = parse(tag("SELECT $1::text"), "s") + flight + SYNC
        assert len(client.ask(flight, count=401 if sync else 1).of("D")) == 400


def test_a_long_batch_of_small_inserts_stops_at_its_error(same):
    @same
    def _(client, tag):
        for keys in [range(10, 1500), [*range(2000, 2700), 1, *range(3000, 3700)]]:
            flight = b"".join(run("", str(key), "x") for key in keys)
            client.ask(parse(tag(INSERT)) + flight + SYNC)


def test_a_failed_parse_does_not_undo_the_parse_sent_behind_it(same):
    @same
    def _(client, tag):
        client.ask(parse(tag(COUNT)) + SYNC)
        client.ask(parse("SELECT nope") + SYNC + parse("VACUUM orders") + SYNC, count=2)
        assert client.ask(run() + SYNC).commands == ["VACUUM"]


def test_a_query_inside_a_batch_destroys_the_unnamed_statement(same):
    @same
    def _(client, tag):
        client.ask(extended(tag(INSERT), "10", "x") + query(tag(COUNT)) + SYNC, count=2)
        client.ask(parse(COUNT, "a") + SYNC)  # Postgres 18 fails whichever follows such a batch
        assert client.ask(run("", "11", "x") + SYNC).sqlstates == ["26000"]
