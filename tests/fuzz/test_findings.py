"""Inputs that fuzzing has found, and the seeds that it starts from."""

import pytest

from tests.fuzz.targets import CUT, DONE, NO, TAG, TARGETS, YES, session
from tests.support.wire import message, query, ready

ASKED = b"c" + query(TAG + "SELECT 1") + CUT + b"s"
NO_COLUMNS = message("D", b"\0\0")
CUT_SHORT = message("D", b"\0\1\0\0\0\x6d" + b"t")
NO_DURATION = message("D", b"\0\2" + b"\0\0\0\2$s" * 2)
IN_BLOCK = b"c" + query(TAG + "BEGIN") + CUT + b"s" + DONE + ready("T")
MALFORMED_REPLIES = {
    "answer-cut-short": ASKED + CUT_SHORT + DONE + ready(),
    "shown-without-a-column": ASKED + NO + ready() + CUT + b"s" + NO_COLUMNS * 2 + ready(),
    "limits-cut-short": ASKED + YES + ready() + CUT + b"s" + CUT_SHORT,
    "limits-without-a-column": ASKED + YES + ready() + CUT + b"s" + NO_COLUMNS,
    "limit-that-is-no-duration": ASKED + YES + ready() + CUT + b"s" + NO_DURATION,
    "parameter-without-terminator": b"s" + message("S", b"client_encoding\0SJIS"),
    "rollback-without-rows": CUT.join([IN_BLOCK, b"\xf0", b"SZT"]),
    "unknown-status": CUT.join([IN_BLOCK, b"c" + query("/*timeout=0s*/ TABLE t"), b"SZ?"]),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_pass_their_targets_checks(name):
    target, seeds = TARGETS[name]
    assert seeds
    for seed in seeds:
        target(seed)


@pytest.mark.parametrize("data", MALFORMED_REPLIES.values(), ids=MALFORMED_REPLIES)
def test_a_malformed_reply_ends_the_session_with_a_fatal(data):
    ended = session(data)
    assert ended.end() is not None
    assert b"SFATAL\0" in ended.take_for_client()[-1]
