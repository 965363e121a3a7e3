"""Tags, statements and assertions that the end-to-end tests share."""

import time
from contextlib import contextmanager

from tests.support.wire import SYNC, bind, close_statement, execute, parse

SLEEP = "SELECT pg_sleep(30)"  # ends only if something stops it
TIMEOUT_MESSAGE = "canceling statement due to statement timeout"
CANCEL_MESSAGE = "canceling statement due to user request"
# A plain read would soon be a quick one, and get no limit.
LIMITS = "SELECT in_force('statement_timeout'), (SELECT in_force('lock_timeout') FOR SHARE)"


def timeout(duration):
    return f"/*timeout='{duration}'*/ "


def deadline_in(seconds):
    return f"/*deadline='{round((time.time() + seconds) * 1000)}'*/ "


def simple(client, sql):
    return client.query(sql)


def unnamed(client, sql):
    return client.extended(sql)


def prepared(client, sql):
    replies = client.ask(close_statement("s") + parse(sql, "s") + SYNC)
    return replies if replies.errors else client.ask(bind(statement="s") + execute() + SYNC)


SENDS = [simple, unnamed, prepared]


def milliseconds(setting):
    """Reads a value as SHOW writes it."""
    number = setting.rstrip("mindhs")
    units = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
    return int(number) * units[setting[len(number) :]]


def seconds(setting):
    """Rounded up, since on a busy machine the proxy's own questions take some of a budget.
    Its limit for a round budget is 1 ms longer."""
    return -(-(milliseconds(setting) - 1) // 1000)


def assert_timed_out(replies, status="I"):
    error = replies.error
    assert (error["V"], error["C"], error["M"]) == ("ERROR", "57014", TIMEOUT_MESSAGE)
    assert error["D"].startswith("pgdeadline:")
    assert replies.status == status


@contextmanager
def takes(at_least, at_most=5.0):
    """The upper bound is far from any budget, because the machine may be busy."""
    start = time.monotonic()
    yield
    assert at_least <= time.monotonic() - start <= at_most
