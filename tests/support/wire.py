"""A raw-socket Postgres client, which shares no code with the product.

Builders return bytes, so a test writes a flight as a driver would send it:

    with connect("127.0.0.1", 5432, user="app", password="secret") as client:
        replies = client.ask(parse("SELECT $1::int") + bind("7") + execute() + SYNC)
        assert (replies.kinds, replies.value, replies.status) == ("12DCZ", "7", "I")
"""

import base64
import contextlib
import hashlib
import hmac
import os
import select
import socket
import struct
import time
from typing import NamedTuple

V3_0, V3_2 = 0x30000, 0x30002
CANCEL_CODE, SSL_CODE, GSSENC_CODE = 80877102, 80877103, 80877104
PATIENCE = 15.0  # seconds of silence before a test fails


def _bytes(text):
    return text.encode() if isinstance(text, str) else text


def _string(text):
    return _bytes(text) + b"\0"


def _values(values):
    parts = [
        struct.pack("!i", -1) if value is None else struct.pack("!i", len(value)) + value
        for value in map(_bytes, values)
    ]
    return struct.pack("!H", len(parts)) + b"".join(parts)


def message(kind, body=b""):
    """One framed message. The packets that open a connection have the kind ""."""
    return _bytes(kind) + struct.pack("!i", len(body) + 4) + body


SYNC, FLUSH, TERMINATE, COPY_DONE = map(message, "SHXc")
SSL_REQUEST = message("", struct.pack("!i", SSL_CODE))
GSSENC_REQUEST = message("", struct.pack("!i", GSSENC_CODE))


def startup(version=V3_0, **parameters):
    pairs = b"".join(_string(key) + _string(value) for key, value in parameters.items())
    return message("", struct.pack("!i", version) + pairs + b"\0")


def cancel_request(pid, key):
    return message("", struct.pack("!ii", CANCEL_CODE, pid) + key)


def query(sql):
    return message("Q", _string(sql))


def parse(sql, name="", types=()):
    oids = struct.pack(f"!H{len(types)}I", len(types), *types)
    return message("P", _string(name) + _string(sql) + oids)


def bind(*parameters, statement="", portal="", binary=False):
    formats = struct.pack("!hh", 1, 1) if binary else b"\0\0"
    body = _string(portal) + _string(statement) + formats + _values(parameters) + formats
    return message("B", body)


def describe_statement(name=""):
    return message("D", b"S" + _string(name))


def describe_portal(name=""):
    return message("D", b"P" + _string(name))


def execute(portal="", rows=0):
    return message("E", _string(portal) + struct.pack("!i", rows))


def close_statement(name=""):
    return message("C", b"S" + _string(name))


def close_portal(name=""):
    return message("C", b"P" + _string(name))


def copy_data(data):
    return message("d", _bytes(data))


def copy_fail(reason):
    return message("f", _string(reason))


def function_call(oid, *arguments):
    """Arguments and result are in text format."""
    return message("F", struct.pack("!Ih", oid, 0) + _values(arguments) + b"\0\0")


def extended(sql, *parameters):
    """Parse, Bind, Describe and Execute, all unnamed, without a Sync."""
    return parse(sql) + bind(*parameters) + describe_portal() + execute()


class Message(NamedTuple):
    kind: str
    body: bytes

    @property
    def fields(self):
        """Of an ErrorResponse or a NoticeResponse, by their one-letter codes."""
        parts = (part.decode(errors="backslashreplace") for part in self.body.split(b"\0") if part)
        return {part[0]: part[1:] for part in parts}

    @property
    def values(self):
        """Of a DataRow, as text."""
        values, at = [], 2
        while at < len(self.body):
            (size,) = struct.unpack_from("!i", self.body, at)
            value = self.body[at + 4 : at + 4 + max(size, 0)]
            values.append(None if size < 0 else value.decode(errors="backslashreplace"))
            at += 4 + len(value)
        return tuple(values)

    def __repr__(self):
        if self.kind in "EN":
            return f"{self.kind}{self.fields}"
        if len(self.body) > 200:
            digest = hashlib.sha256(self.body).hexdigest()[:12]
            return f"{self.kind}({self.body[:60]!r}... {len(self.body)} bytes, {digest})"
        return f"{self.kind}({self.body!r})"


class Replies(list):
    """Messages in the order that they came."""

    def of(self, kind):
        return [each for each in self if each.kind == kind]

    @property
    def kinds(self):
        return "".join(each.kind for each in self)

    @property
    def errors(self):
        return [each.fields for each in self.of("E")]

    @property
    def error(self):
        """The fields of the only error."""
        assert len(self.errors) == 1, f"expected one error in {self}"
        return self.errors[0]

    @property
    def sqlstates(self):
        return [error["C"] for error in self.errors]

    @property
    def notices(self):
        return [each.fields for each in self.of("N")]

    @property
    def commands(self):
        return [each.body[:-1].decode() for each in self.of("C")]

    @property
    def rows(self):
        assert not self.errors, self.errors
        return [each.values for each in self.of("D")]

    @property
    def value(self):
        """The only column of the only row."""
        ((value,),) = self.rows
        return value

    @property
    def status(self):
        return self.of("Z")[-1].body.decode()


class Peer:
    """One end of a connection. With `chunk` set, it sends that many bytes at a time."""

    def __init__(self, sock):
        self.socket = sock
        self.chunk = None
        self._received = bytearray()
        self._ended = False
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _wait(self, events, timeout):
        poll = select.poll()
        poll.register(self.socket, events)
        return sum(ready for _, ready in poll.poll(timeout * 1000))

    def _receive(self):
        try:
            data = self.socket.recv(1 << 18)
        except ConnectionResetError:
            data = b""
        self._received += data
        self._ended = not data

    def send(self, data):
        """Keeps reading meanwhile, as a pipelining driver must."""
        rest = memoryview(data)
        while rest:
            ready = self._wait(select.POLLOUT | (0 if self._ended else select.POLLIN), PATIENCE)
            if not ready:
                raise TimeoutError(f"{len(rest)} bytes were never taken")
            if ready & select.POLLIN:
                self._receive()
            if ready & ~select.POLLIN:
                rest = rest[self.socket.send(rest[: self.chunk or 1 << 18]) :]
                if self.chunk:
                    time.sleep(0.0002)  # or the other end reads several chunks as one

    def flood(self, data, limit, stall=0.3):
        """Sends `data` over and over without reading, until `limit` bytes are taken or none
        is for `stall` seconds. Returns how many were taken."""
        sent, view = 0, memoryview(data)
        while sent < limit and self._wait(select.POLLOUT, stall):
            sent += self.socket.send(view[sent % len(view) :])
        return sent

    def take(self, size, timeout=PATIENCE):
        while len(self._received) < size:
            if self._ended:
                raise EOFError("the other end closed the connection")
            if not self._wait(select.POLLIN, timeout):
                raise TimeoutError(f"nothing came for {timeout} s")
            self._receive()
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def read(self, timeout=PATIENCE):
        kind, size = struct.unpack("!ci", self.take(5, timeout))
        return Message(kind.decode("latin-1"), self.take(size - 4, timeout))

    def until(self, kinds="Z", count=1, timeout=PATIENCE):
        """Reads up to and including the `count`th message that has one of `kinds`."""
        replies = Replies()
        while count:
            try:
                replies.append(self.read(timeout))
            except (EOFError, TimeoutError) as error:
                error.add_note(f"waiting for {count} more of {kinds!r} after {replies[-20:]}")
                raise
            count -= replies[-1].kind in kinds
        return replies

    def until_closed(self, timeout=PATIENCE):
        replies = Replies()
        with contextlib.suppress(EOFError):
            while True:
                replies.append(self.read(timeout))
        return replies

    def is_silent(self, seconds):
        """Whether neither a byte nor a close comes for that long."""
        return not self._received and not self._wait(select.POLLIN, seconds)

    def close(self):
        """Closes with a FIN, and without a Terminate."""
        self.socket.close()

    def reset(self):
        """Closes with an RST."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


class Refused(Exception):
    """A login ended in an error."""

    def __init__(self, fields):
        super().__init__(fields)
        self.fields = fields
        self.sqlstate = fields.get("C")


class Client(Peer):
    """A connection that has sent nothing yet. A `host` that starts with / is a socket folder."""

    def __init__(self, host, port, source=None):
        self.host, self.port = str(host), port
        if self.host.startswith("/"):
            sock = socket.socket(socket.AF_UNIX)
            sock.connect(f"{host}/.s.PGSQL.{port}")
        else:
            sock = socket.create_connection((host, port), PATIENCE, source and (source, 0))
        super().__init__(sock)
        self.pid = self.key = None
        self.greeting = Replies()  # everything up to the first ReadyForQuery

    def login(self, user, password=None, version=V3_0, **parameters):
        self.send(startup(version, user=user, **parameters))
        return self.authenticate(user, password)

    def authenticate(self, user, password):
        """Carries on a login whose startup packet has been sent."""
        while (reply := self._greeted()).kind != "Z":
            if reply.kind == "K":
                self.pid, self.key = int.from_bytes(reply.body[:4], signed=True), reply.body[4:]
            elif reply.kind == "R":
                self._answer(int.from_bytes(reply.body[:4]), reply.body[4:], user, password)
        return self

    def _greeted(self):
        reply = self.read()
        self.greeting.append(reply)
        if reply.kind == "E":
            raise Refused(reply.fields)
        return reply

    def _answer(self, method, data, user, password):
        if method == 3:
            self.send(message("p", _string(password)))
        elif method == 5:
            stored = hashlib.md5(_bytes(password) + _bytes(user)).hexdigest()
            self.send(message("p", _string("md5" + hashlib.md5(_bytes(stored) + data).hexdigest())))
        elif method == 10:
            self._scram(_bytes(password))
        else:
            assert method == 0, f"authentication method {method}"

    def _scram(self, password):
        first = b"n=,r=" + base64.b64encode(os.urandom(18))
        size = struct.pack("!i", len(first) + 3)
        self.send(message("p", _string("SCRAM-SHA-256") + size + b"n,," + first))
        challenge = self._greeted().body[4:]
        offer = dict(part.split(b"=", 1) for part in challenge.split(b","))
        salt, rounds = base64.b64decode(offer[b"s"]), int(offer[b"i"])
        salted = hashlib.pbkdf2_hmac("sha256", password, salt, rounds)
        final = b"c=biws,r=" + offer[b"r"]
        transcript = b",".join([first, challenge, final])
        key = hmac.digest(salted, b"Client Key", "sha256")
        signature = hmac.digest(hashlib.sha256(key).digest(), transcript, "sha256")
        proof = bytes(a ^ b for a, b in zip(key, signature, strict=True))
        self.send(message("p", final + b",p=" + base64.b64encode(proof)))
        expected = hmac.digest(hmac.digest(salted, b"Server Key", "sha256"), transcript, "sha256")
        assert self._greeted().body[4:] == b"v=" + base64.b64encode(expected)

    def ask(self, data, until="Z", count=1):
        self.send(data)
        return self.until(until, count)

    def query(self, sql):
        return self.ask(query(sql))

    def extended(self, sql, *parameters):
        return self.ask(extended(sql, *parameters) + SYNC)

    def run(self, sql):
        """A simple Query that has to succeed. Returns its rows."""
        return self.query(sql).rows

    def value(self, sql):
        return self.query(sql).value

    def cancel(self, host=None, port=None, preamble=b""):
        """Sends a CancelRequest and waits for its socket to close. `preamble` is an SSLRequest
        or a GSSENCRequest that has to be declined."""
        with Client(host or self.host, port or self.port) as side:
            if preamble:
                side.send(preamble)
                assert side.take(1) == b"N"
            side.send(cancel_request(self.pid, self.key))
            assert side.until_closed() == []


def connect(host, port, user, password=None, version=V3_0, **parameters):
    """A client that is logged in. `parameters` go into the startup packet."""
    client = Client(host, port)
    try:
        return client.login(user, password, version, **parameters)
    except BaseException:
        client.close()
        raise


AUTHENTICATION_OK = message("R", struct.pack("!i", 0))


def ready(status="I"):
    return message("Z", _bytes(status))


def command_complete(tag):
    return message("C", _string(tag))


def error_response(sqlstate, text, severity="ERROR"):
    fields = ["S" + severity, "V" + severity, "C" + sqlstate, "M" + text, ""]
    return message("E", b"".join(map(_string, fields)))
