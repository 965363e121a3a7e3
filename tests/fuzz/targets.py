"""Each target takes any bytes, and raises if the product mishandles them."""

import itertools
import re

from pglast.parser import ParseError, scan

from pgdeadline.protocol.login import Login, Startup
from pgdeadline.session.context import Context, UpstreamTraits
from pgdeadline.session.session import Session
from pgdeadline.sql.lexer import Lexer
from pgdeadline.sql.reader import dialect, read_in_full
from pgdeadline.wire.framing import Inbox, ProtocolError
from pgdeadline.wire.startup import take_first_packet
from tests.support import wire
from tests.support.reading import read_statement
from tests.support.wire import SYNC, command_complete, extended, message, query, ready

CUT = b"\xfe\xfe"  # separates the parts of an input
DIALECTS = [
    dialect(encoding, standard)
    for encoding in ("UTF8", "SJIS", "GB18030", "JOHAB", "LATIN1", "SQL_ASCII")
    for standard in (True, False)
]
STARTUP = wire.startup(user="app", database="shop")
WORDS = [
    CUT,
    *rb"""/* */ -- ' '' " \ E' U&" U&' B' $$ $a$ $1 ; ( ) , % %% %00 %ff \D800 \+110000 1e999 nan
    timeout= lock_timeout= deadline= route= tenant= controller: action: 1s 0ms 1767225600123
    2026-01-01T00:00:00Z 9999-12-31T23:59:60+23:59 select insert update with begin start commit
    rollback savepoint release to prepare execute deallocate all discard reset set local do call
    copy from stdin lock explain create function atomic end and chain transaction uescape
    set_config( pg_settings pg_advisory_unlock_all() statement_timeout client_encoding""".split(),
]


def reader(data):
    """A text that is known reads as the full lexer reads it."""
    how, text = DIALECTS[sum(data[:1]) % len(DIALECTS)], data[1:]
    assert read_statement(text, how) == read_in_full(text, how)


def lexer(data):
    """Commands and comments are where Postgres's own scanner has them."""
    sql = data.replace(b"\0", b"").decode(errors="ignore")
    text = sql.encode()
    try:
        tokens = scan(sql)
    except (ParseError, UnicodeDecodeError):
        return
    semicolons = [len(sql[: t.end + 1].encode()) for t in tokens if t.name == "ASCII_59"]
    comments = sum(
        re.findall(r"/\*|\*/", sql[t.start : t.end + 1]).count("/*")
        for t in tokens
        if t.name == "C_COMMENT"
    )
    for skim in (False, True):
        seen = []
        ours = Lexer(text, DIALECTS[0], seen.append)
        ours.skim = skim
        assert [ours.position for token in ours.tokens() if token == b";"] == semicolons
        assert not ours.unterminated
        assert len(seen) == comments or comments > 16  # of a deeper nest, only the innermost


def login(data):
    """A login goes the same way whole and a byte at a time, and fails only by ProtocolError."""
    from_client, _, from_server = data.partition(CUT)
    whole, in_bytes = (_log_in(from_client, from_server, size) for size in (len(data) + 1, 1))
    # A bad answer is looked at only if the server has not gone on without it.
    assert whole == in_bytes or "bad answer" in (whole, in_bytes)


def _log_in(from_client, from_server, size):
    client, server, attempt = Inbox(), Inbox(), None
    try:
        for at in range(0, len(from_client), size):
            client.add(from_client[at : at + size])
            if attempt is None and (first := take_first_packet(client)):
                attempt = Login(Startup.read(first[1]), False, False)
        if attempt is None:
            return None
        for at in range(0, len(from_server), size):
            server.add(from_server[at : at + size])
            attempt.step(client, server)
    except ProtocolError as error:
        return "bad answer" if attempt and attempt._answer_due else str(error)
    assert all(sent[:1] in b"pX" for sent in attempt.to_server)
    startup = attempt.startup
    named = startup.user, startup.database, startup.replication
    return named, attempt.to_client, attempt.ready, attempt.refused


def session(data):
    """Any bytes from either side, and any timers, may end a session but raise nothing.

    The first byte of a part says what it is: bytes from the client (c) or the server (s), a type
    and a body to be framed (C, S), the client's close (x) or cancel (k), or else time passing.
    """
    attempt = Login(Startup.read(STARTUP), False, True)
    attempt.key = b"\0\0\0\1" + b"1234" if len(data) % 4 else b"pool1234"
    s, now = Session(Context(epoch=1767225600.0), attempt, UpstreamTraits()), 0.01
    cancelling = False
    for part in data.split(CUT):
        what, rest = part[:1], part[1:]
        if what.isupper():
            rest = message(rest[:1], rest[1:])
        if what in (b"c", b"C") and rest:
            s.client_data(rest, now)
        elif what in (b"s", b"S") and rest:
            s.server_data(rest, now)
        elif what == b"x":
            s.client_closed(now)
        elif what == b"k":
            s.client_cancelled(now)
        else:
            now += sum(what) / 100
            if cancelling:
                s.cancel_ended(now)
            cancelling = s.cancel_leaves(now)
            if s.wake_at() <= now:
                s.tick(now)
        assert 0 <= s.backlog() <= 5 * len(data)
    return s


def _conversation(*steps):
    """Client's and server's messages in turn, each as a part of its own."""
    parts = []
    for side, flight in zip(itertools.cycle([b"C", b"S"]), steps):
        while flight:
            stop = 1 + int.from_bytes(flight[1:5])
            parts.append(side + flight[:1] + flight[5:stop])
            flight = flight[stop:]
    return CUT.join(parts)


TAG = "/*timeout='1s'*/ "
PARSED = message("1") + message("2")
DONE = command_complete("SELECT 1")
STOPPED = wire.error_response("57014", "canceling statement due to statement timeout")
SYNTAX = message("E", b"SERROR\0C42601\0Msyntax error\0P300\0\0")
YES, NO = (message("D", b"\0\1\0\0\0\1" + answer) + DONE for answer in (b"t", b"f"))
SHOWN = (message("D", b"\0\1\0\0\0\2" + b"5s") + command_complete("SHOW")) * 2
COMPARED = message("D", b"\0\2" + b"\0\0\0\0021s" * 2) + DONE
WRAPPED = command_complete("BEGIN") + COMPARED + ready("T")
COMMITTED = command_complete("COMMIT") + ready()
SETTING = message("S", b"client_encoding\0SJIS\0")
CONVERSATIONS = [
    _conversation(query("SELECT 1"), SETTING + YES + ready()),
    _conversation(
        query(TAG + "SELECT 1"), YES + ready() + WRAPPED + (DONE + ready("T")) + COMMITTED
    ),
    _conversation(
        query(TAG + "SELEC 1"), YES + ready() + WRAPPED + SYNTAX + ready("E") + COMMITTED
    ),
    _conversation(query(TAG + "SELECT 1"), NO + ready() + SHOWN + ready() + STOPPED + ready()),
    _conversation(extended(TAG + "SELECT $1", "1") + SYNC, PARSED + YES + ready() + PARSED),
    _conversation(query(TAG + "BEGIN"), DONE + ready("T")) + CUT + b"\xf0" + CUT + b"CQEND\0",
    _conversation(query("COPY t FROM STDIN"), message("G"), wire.copy_data("1") + wire.COPY_DONE),
    b"c" + extended(TAG + "CALL p()") + SYNC + CUT + b"\xf0" + CUT + b"s" + STOPPED + ready(),
]
SASL = message("R", b"\0\0\0\x0aSCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0")
WELCOME = wire.AUTHENTICATION_OK + SETTING + message("K", bytes(8)) + ready()
LOGINS = [STARTUP + message("p", b"secret\0") + CUT + said for said in (SASL + WELCOME, STOPPED)]
TEXTS = [
    b"/*deadline='1767225600123',route='a%20b'*/ SELECT a_b, 'c', \"d\" FROM t WHERE e = $1;",
    b"BEGIN /* timeout=1s */; SET LOCAL statement_timeout = 0; COMMIT AND CHAIN",
    b"DO $a$ x; $a$; SELECT E'\\';', 1.5e3, 0x1F, U&\"\\0061\" -- c\n/* a /* b */ */;",
    b"SELECT set_config('lock_timeout', '1s', true) /*deadline=2026-01-01T00:00:00.5+02:00*/",
    b"PREPARE p AS SELECT 'a'\n'b'; EXECUTE p; DEALLOCATE ALL",
]
TARGETS = {
    "reader": (reader, [b"\0" + text for text in TEXTS]),
    "lexer": (lexer, TEXTS),
    "login": (login, LOGINS),
    "session": (session, CONVERSATIONS),
}
