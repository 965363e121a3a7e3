"""Which message each reply answers."""

import pytest

from pgdeadline.protocol.reply_queue import Copy, ReplyQueue
from pgdeadline.wire.framing import ProtocolError
from tests.support.wire import COPY_DONE, FLUSH, SYNC


def sent(*exchanges):
    """Each is its messages' types, and is its own subject. Lower case makes it the proxy's."""
    queue = ReplyQueue()
    for kinds in exchanges:
        queue.send(
            kinds.encode(), kinds.upper().encode(), kinds, "own" if kinds.islower() else None
        )
    return queue


def answer(queue, replies):
    """The subject of each reply, or None for one that is held back or dropped."""
    matches = [queue.match(ord(reply)) for reply in replies]
    return [match and match.subject for match in matches]


@pytest.mark.parametrize(
    ("kinds", "replies"),
    [
        ("Q", "TDDCTCZ"),
        ("Q", "IZ"),
        ("Q", "HddcCZ"),
        ("F", "VZ"),
        ("PBDES", "12TDCZ"),
        ("PDS", "1tnZ"),
        ("BE", "2DDs"),
        ("E", "I"),
        ("CS", "3Z"),
    ],
)
def test_an_exchange_ends_with_its_last_reply(kinds, replies):
    queue = sent(kinds)
    assert answer(queue, replies[:-1]) == [kinds] * (len(replies) - 1)
    assert queue.size() == 1
    assert answer(queue, replies[-1]) == [kinds]
    assert queue.is_empty() and not queue.owes_ready()


def test_replies_go_to_exchanges_in_order_and_only_the_clients_rows_pass():
    queue = sent("pbe", "BES", "Q")
    assert answer(queue, "12") == ["pbe"] * 2
    assert not queue.expects_rows()
    assert answer(queue, "DC") == ["pbe"] * 2
    assert not queue.expects_rows()
    assert answer(queue, "2") == ["BES"]
    assert queue.expects_rows()
    assert answer(queue, "CZCZ") == ["BES", "BES", "Q", "Q"]


@pytest.mark.parametrize(
    ("exchanges", "replies"),
    [
        ([], "Z"),
        ([], "1"),
        (["Q"], "2"),
        (["Q"], "ZZ"),
        (["PBES"], "2"),
        (["PBES"], "1Z"),
        (["PBES"], "11"),
        (["PBES"], "12CC"),
        (["BE", "PS"], "11"),
        (["S"], "3"),
    ],
)
def test_a_reply_out_of_step_raises(exchanges, replies):
    queue = sent(*exchanges)
    answer(queue, replies[:-1])
    with pytest.raises(ProtocolError):
        answer(queue, replies[-1])


def test_an_error_skips_to_the_sync_which_answers_for_what_failed():
    queue = sent("PBE", "Q", "BES", "CS")
    answer(queue, "1")
    assert [each.subject for each in queue.fail()] == ["Q", "BES"]
    assert answer(queue, "Z3Z") == ["PBE", "CS", "CS"]
    assert not queue.owes_ready()


def test_an_error_without_a_sync_leaves_nothing_owed():
    queue = sent("PBE", "Q")
    assert [each.subject for each in queue.fail()] == ["Q"]
    assert queue.is_empty() and not queue.owes_ready()


def test_a_sync_of_ours_stays_ours_after_an_error():
    queue = sent("BE", "s")
    queue.fail()
    assert (queue.first().subject, queue.first().purpose) == ("BE", "own")


@pytest.mark.parametrize("kinds", ["Q", "F", "S"])
def test_an_error_in_a_query_call_or_sync_skips_nothing(kinds):
    queue = sent(kinds, "BES")
    assert queue.fail() == []
    assert answer(queue, "Z2CZ") == [kinds, "BES", "BES", "BES"]


def test_a_poolers_early_replies_wait_for_their_turn():
    queue = sent("BE", "C", "PS")
    assert answer(queue, "132") == [None, None, "BE"]
    assert queue.take_early_reply() == 0
    answer(queue, "C")
    for reply, subject in (("3", "C"), ("1", "PS")):
        assert queue.take_early_reply() == ord(reply)
        assert answer(queue, reply) == [subject]
    assert queue.take_early_reply() == 0


def test_a_poolers_replies_to_what_an_error_skips_are_dropped():
    queue = sent("BE", "C", "PS", "CS")
    assert answer(queue, "3") == [None]
    queue.fail()
    assert answer(queue, "1Z") == [None, "BE"]
    assert queue.take_early_reply() == 0
    assert answer(queue, "3Z") == ["CS", "CS"]


def test_the_server_ignores_syncs_during_a_copy():
    queue = sent("BES")
    answer(queue, "2G")
    assert queue.copy() is Copy.IN and not queue.owes_ready()
    queue.send_during_copy(SYNC, True)
    queue.end_copy(COPY_DONE)
    assert queue.copy() is Copy.ENDED and queue.is_unflushed()
    answer(queue, "C")
    assert queue.is_empty() and queue.copy() is Copy.NONE and not queue.has_syncs_in_copy()


@pytest.mark.parametrize("unread", [0, 1, 2])
def test_a_failed_copy_answers_any_number_of_its_syncs(unread):
    queue = sent("BES")
    answer(queue, "2G")
    queue.send_during_copy(SYNC, True)
    queue.fail()
    assert queue.recount_after_copy("BES", "recount")
    assert answer(queue, "Z" * unread + "Z3Z") == ["BES"] * (unread + 3)
    assert queue.is_empty() and not queue.owes_ready()


def test_a_failed_copy_without_syncs_needs_no_recount():
    queue = sent("Q")
    answer(queue, "G")
    queue.fail()
    assert not queue.recount_after_copy("Q", "recount")
    assert answer(queue, "Z") == ["Q"]


def test_a_flush_is_sent_only_where_replies_could_be_kept_back():
    queue = sent("Q")
    queue.flush()
    queue.send(b"BE", b"BE", "BE", None)
    queue.flush()
    queue.flush()
    queue.add_sync()
    assert queue.take_output() == [b"Q", b"BE", FLUSH, SYNC]
    assert answer(queue, "Z2CZ") == ["Q", "BE", "BE", "BE"]


def test_nothing_is_written_into_the_middle_of_a_large_message():
    queue = sent("B")
    queue.begin_stream()
    queue.flush()
    queue.stream(b"more", True)
    queue.stream(b"end", False)
    assert queue.take_output() == [b"B", b"more", b"end", FLUSH]
