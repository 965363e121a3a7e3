"""What the server's transaction and batch will be after each request."""

import pytest

from pgdeadline.protocol.client_reader import ClientReader
from pgdeadline.protocol.server_state import Batch, Block, ServerState
from pgdeadline.sql.reader import dialect
from tests.support.wire import FLUSH, SYNC, bind, close_portal, execute, extended, parse, query

BEGIN, WRITE = extended("BEGIN"), extended("INSERT INTO t VALUES (1)")
BOUND = parse("SELECT 1") + bind() + FLUSH


def after(data, state=None):
    state, reader = state or ServerState(), ClientReader()
    reader.add(data)
    while request := reader.peek(dialect("UTF8", True), False):
        if request.kinds:
            state.note_request(request, request.statement, request.text)
        reader.take()
    return state


@pytest.mark.parametrize(
    ("data", "block", "batch", "has_work", "is_sync_harmless"),
    [
        (b"", Block.NONE, Batch.NONE, False, True),
        (close_portal(), Block.NONE, Batch.EMPTY, False, True),
        (parse("SELECT 1") + FLUSH, Block.NONE, Batch.PARSED, False, False),
        (BOUND, Block.NONE, Batch.BOUND, True, False),
        (BOUND + execute(rows=1), Block.NONE, Batch.SUSPENDED, True, False),
        (WRITE, Block.NONE, Batch.EXECUTED, True, False),
        (WRITE + close_portal(), Block.NONE, Batch.EXECUTED, True, False),
        (WRITE + BOUND, Block.NONE, Batch.SUSPENDED, True, False),
        (WRITE + SYNC, Block.NONE, Batch.NONE, False, True),
        (BEGIN, Block.OPEN, Batch.EXECUTED, False, True),
        (WRITE + BEGIN, Block.OPEN, Batch.EXECUTED, True, True),
        (BEGIN + WRITE + SYNC, Block.OPEN, Batch.NONE, True, True),
        (BEGIN + BOUND, Block.OPEN, Batch.SUSPENDED, True, False),
        (BEGIN + extended("COMMIT"), Block.NONE, Batch.EMPTY, False, True),
        (BEGIN + extended("COMMIT AND CHAIN"), Block.OPEN, Batch.EXECUTED, True, True),
        (query("BEGIN; SELECT 1"), Block.OPEN, Batch.NONE, True, True),
        (query("BEGIN; COMMIT"), Block.NONE, Batch.NONE, False, True),
        (query("ROLLBACK TO s"), Block.NONE, Batch.NONE, False, True),
    ],
)
def test_the_prediction(data, block, batch, has_work, is_sync_harmless):
    state = after(data)
    assert (state.block(), state.batch()) == (block, batch)
    assert (state.has_work(), state.is_sync_harmless()) == (has_work, is_sync_harmless)


def test_a_lone_begin_is_kept_until_something_runs():
    state = after(query("BEGIN READ ONLY"))
    assert after(parse("SELECT 1") + SYNC, state).lone_begin() == b"BEGIN READ ONLY"
    assert after(WRITE, state).lone_begin() == b""


def test_only_the_last_ready_corrects_the_prediction():
    state = after(query("SELECT 1") + query("BEGIN"))
    state.note_ready(ord("I"), False)
    assert (state.status(), state.block()) == (ord("I"), Block.OPEN)
    state.note_ready(ord("E"), True)
    assert state.block() is Block.FAILED
    assert after(query("ROLLBACK TO s"), state).block() is Block.OPEN


def test_a_ready_does_not_undo_what_the_open_batch_has_begun():
    state = after(query("SELECT 1") + BEGIN)
    state.note_ready(ord("I"), True)
    assert state.block() is Block.OPEN


def test_a_query_that_postgres_18_leaves_uncommitted_is_no_block():
    state = after(WRITE + query("SELECT 1"))
    state.note_ready(ord("T"), True)
    assert (state.in_block(), state.in_transaction(), state.is_batch_open()) == (False, True, True)


@pytest.mark.parametrize(("in_block", "block"), [(True, Block.FAILED), (False, Block.NONE)])
def test_a_failed_batch_is_skipped_up_to_a_sync_that_the_server_needs(in_block, block):
    state = after(BEGIN + WRITE)
    state.note_failed_batch(in_block)
    state.note_refused_batch()
    assert (state.block(), state.is_skipping(), state.is_batch_open()) == (block, True, True)
    state.note_sync()
    assert not state.is_skipping()


def test_a_refused_batch_is_skipped_without_the_server():
    state = ServerState()
    state.note_refused_batch()
    assert (state.is_skipping(), state.is_batch_open()) == (True, False)


def test_a_portal_is_suspended_until_it_has_run_to_its_end():
    state = after(BOUND + execute(rows=1))
    assert state.batch() is Batch.SUSPENDED
    state.note_portal_done()
    assert state.batch() is Batch.EXECUTED


def test_the_sync_that_came_with_a_copy_ends_nothing():
    state = after(extended("COPY t FROM STDIN") + SYNC)
    state.note_ignored_sync()
    assert state.is_batch_open() and state.in_transaction()
