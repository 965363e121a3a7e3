"""Holds one conversation twice, directly and through the proxy, and compares all that shows."""

import re
from collections import Counter

from tests.support.wire import SYNC, TERMINATE, Client, Message, Replies, query

STORED = """
SELECT (SELECT count(*) || ' rows, ' || left(string_agg(id || '=' || left(name, 20), ',' ORDER BY id), 200)
               || ', ' || md5(string_agg(id || name, ',' ORDER BY id)) FROM items),
       (SELECT count(*) FROM orders),
       (SELECT string_agg(relname, ',' ORDER BY relname) FROM pg_class
        WHERE relname >= 'scratch' AND relname < 'scratci')
"""  # noqa: E501


class Recorder(Client):
    """A client that records each write it makes, with the replies that it read afterwards."""

    def __init__(self, host, port, shop):
        self.transcript = [(b"login", Replies())]
        self._shop = shop
        self._reported = {}
        super().__init__(host, port)

    def send(self, data):
        self.transcript.append((data[:300], Replies()))
        super().send(data)

    def read(self, *timeout):
        reply = super().read(*timeout)
        if reply.kind == "S":
            name, value = reply.body.split(b"\0", 1)
            if self._reported.get(name) == value:  # the proxy's probe of a stalled client
                return self.read(*timeout)
            self._reported[name] = value
        noted = reply
        if reply.kind == "A" and int.from_bytes(reply.body[:4]) == self.pid:
            noted = Message("A", b"self" + reply.body[4:])
        self.transcript[-1][1].append(noted)
        return reply

    def look_from_outside(self):
        """Notes what another connection sees: success has to mean committed."""
        self.transcript.append((b"stored data", self._shop.observer.query(STORED)))

    def start_over(self):
        self._shop.restore()


def record(shop, address, conversation, tag, **login):
    shop.restore()
    log_start = shop.postgres.log_path.stat().st_size
    with Recorder(address.host, address.port, shop) as client:
        client.login(**shop.credentials | login)
        client.transcript = [(b"login", Replies(m for m in client.greeting if m.kind not in "RK"))]
        conversation(client, tag)
        client.look_from_outside()
        # Stray replies, and limits that linger, show here.
        client.ask(SYNC)
        client.ask(query("SHOW statement_timeout; SHOW lock_timeout"))
        client.send(TERMINATE)
        client.until_closed()
    return client.transcript, complaints(shop.postgres.log_path, log_start, client.pid)


def complaints(path, start, pid):
    with path.open("rb") as file:
        file.seek(start)
        log = file.read().decode(errors="replace")
    lines = re.findall(rf"\[{pid}\].*?((?:WARNING|ERROR|FATAL|PANIC): .*)", log)
    return Counter(re.sub(r" at character \d+$", "", line) for line in lines)


def assert_same(shop, proxy, conversation, tag, **login):
    """`conversation(client, tag)` has to pass each of its statements through `tag`."""
    expected, expected_log = record(shop, shop.postgres, conversation, tag, **login)
    actual, actual_log = record(shop, proxy, conversation, tag, **login)
    differences = [
        f"flight {number}: {sent!r}\n  direct:  {want[at : at + 6]}\n  proxied: {got[at : at + 6]}"
        for number, ((sent, want), (_, got)) in enumerate(zip(expected, actual, strict=False))
        if want != got
        for at in [_first_difference(want, got)]
    ]
    assert not differences, "\n".join(differences[:5])
    assert len(actual) == len(expected)
    assert not actual_log - expected_log, f"the proxy caused complaints: {actual_log}"
    # If the log lacks an error, the check above could not have seen anything.
    assert expected_log or not any(replies.errors for _, replies in expected)


def _first_difference(want, got):
    pairs = enumerate(zip(want, got, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(want), len(got)))
