"""COPY, at every point where it can fail, gives the replies of a direct connection."""

import pytest

from tests.support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    copy_data,
    copy_fail,
    describe_statement,
    extended,
    parse,
    query,
)

COPY_IN = "COPY items FROM STDIN"
ROWS = copy_data("10\tten\n11\tel") + copy_data("even\n")

# What follows COPY, and what the client sends as its data.
ENDINGS = {
    "good": ("items", ROWS + COPY_DONE),
    "no-rows": ("items", COPY_DONE),
    "missing-table": ("missing", ROWS + COPY_DONE),
    "view": ("item_names", ROWS + COPY_DONE),  # refused only after CopyInResponse
    "bad-row": ("items", copy_data("ten\tten\n") + ROWS + COPY_DONE),
    "duplicate-key": ("items", ROWS + ROWS + COPY_DONE),
    "fails-at-commit": ("orders", copy_data("404\n") + COPY_DONE),
    "copy-fail": ("items", ROWS + copy_fail("changed my mind")),
    "sync-in-the-middle": ("items", copy_data("9\tnine\n") + SYNC + FLUSH + ROWS + COPY_DONE),
    "sync-then-bad-row": ("items", ROWS + SYNC + copy_data("ten\tten\n") + COPY_DONE),
    "bad-row-then-sync": ("items", copy_data("ten\tten\n") + SYNC + ROWS + COPY_DONE),
}

# What starts COPY, and what follows its data.
STYLES = {
    "simple": (query, b""),
    "libpq": (lambda sql: extended(sql) + SYNC, SYNC),
    "one-sync": (lambda sql: extended(sql) + FLUSH, SYNC),
    "asyncpg": (lambda sql: parse("SELECT 1") + describe_statement() + FLUSH + query(sql), b""),
}


def read_up_to_a_marker(client, tag):
    """For flights whose number of ReadyForQuery messages is what the test compares."""
    client.send(query(tag("SELECT marker marker marker")))
    while client.until("E").error["C"] != "42601":
        pass
    client.until("Z")


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
@pytest.mark.parametrize("wait", [True, False], ids=["data-when-asked", "data-sent-ahead"])
def test_copy_in_ends_as_it_does_directly(same, style, wait):
    start, end = style

    @same
    def _(client, tag):
        for table, data in ENDINGS.values():
            for in_block in [False, True]:
                if in_block:
                    client.run(tag("BEGIN"))
                if wait:
                    client.ask(start(tag(f"COPY {table} FROM STDIN")), until="GE")
                    client.send(data + end)
                else:
                    client.send(start(tag(f"COPY {table} FROM STDIN")) + data + end)
                client.send(query(tag("COMMIT")))
                read_up_to_a_marker(client, tag)
                client.look_from_outside()
                client.start_over()


def test_a_sync_during_copy_is_answered_only_if_copy_was_refused(same_anywhere):
    @same_anywhere
    def _(client, tag):
        rest = SYNC + ROWS + COPY_DONE + SYNC
        assert client.ask(extended(tag(COPY_IN)) + rest).kinds == "12nGCZ"
        assert client.ask(extended(tag("COPY missing FROM STDIN")) + rest, count=2).kinds == (
            "12nEZZ"
        )


def test_a_bad_row_is_reported_before_the_client_has_finished(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.ask(query(tag(COPY_IN)), until="G")
        assert client.ask(copy_data("ten\tten\n")).sqlstates == ["22P02"]
        client.send(ROWS + COPY_DONE)
        client.query(tag("SELECT 1"))


def test_one_query_may_hold_several_copies(same_anywhere):
    @same_anywhere
    def _(client, tag):
        sql = (
            f"{COPY_IN}; COPY (TABLE items ORDER BY id) TO STDOUT; COPY orders FROM STDIN; SELECT 1"
        )
        client.ask(query(tag(sql)), until="G")
        client.ask(ROWS + COPY_DONE, until="G")
        client.ask(copy_data("10\n") + COPY_DONE)


def test_a_batch_may_go_on_after_copy(same_anywhere):
    @same_anywhere
    def _(client, tag):
        count = extended(tag("SELECT count(*) FROM items"))
        flight = count + extended(tag(COPY_IN)) + ROWS + COPY_DONE + count
        client.ask(
            flight + extended(tag("COPY (TABLE items ORDER BY id) TO STDOUT")) + count + SYNC
        )


def test_copy_messages_outside_copy_are_ignored(same_anywhere):
    @same_anywhere
    def _(client, tag):
        assert client.ask(ROWS + COPY_DONE + copy_fail("x") + query(tag("SELECT 1"))).value == "1"


def test_megabytes_are_copied_in_and_out(same):
    @same
    def _(client, tag):
        rows = [f"{key}\t{key:01000}\n" for key in range(10, 4010)]
        data = copy_data("".join(rows[:2000])) + b"".join(map(copy_data, rows[2000:]))
        assert client.ask(query(tag(COPY_IN)) + data + COPY_DONE).commands == ["COPY 4000"]
        client.extended(tag("COPY (SELECT * FROM items ORDER BY id) TO STDOUT (FORMAT binary)"))
