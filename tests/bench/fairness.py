"""How long one client's input, of each awkward shape, delays another client."""

import multiprocessing
import os
import socket
import struct
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.bench.common import SETTINGS, machine, positive, print_table
from tests.bench.rounds import duration, proxy_for, raw_client, verdict
from tests.support.postgres import Postgres
from tests.support.wire import COPY_DONE, FLUSH, SYNC, copy_data, extended, parse, query, ready

TARGET = 0.02
NAP = 0.002
GLOBS = "".join(f'[routes."area{n}/*/page"]\nmax = "1min"\n' for n in range(2000))
ONE_SLOT = '[limits]\nconcurrency = 1\nqueue_timeout = "1min"\n'
EXPIRED = "/*deadline='1700000000'*/"
END = b"the end of the flood"
SO_TIMESTAMPING = 37  # Linux's numbers, which Python does not name
STAMP_BOTH_WAYS = 0x81A  # SOF_TIMESTAMPING_: TX_SOFTWARE, RX_SOFTWARE, SOFTWARE and OPT_TSONLY
TIMESPEC = struct.Struct("ll")
TABLE = query("CREATE TEMP TABLE t (a text)")


def inserts(times):
    rows = ",".join([r"(E'a\\b')"] * 700)
    insert = query(f"INSERT INTO t SELECT '' WHERE false UNION ALL (VALUES {rows} LIMIT 0)")
    return [TABLE, *[insert] * 8000 * times]


def dense(unit):
    text = f"{EXPIRED} SELECT E'\\n'{unit * (8000 // len(unit))}"
    return lambda times: [query(text)] * 100 * times


def names(times):
    parses = [parse(f"SELECT 1 /*request_id='{n}'*/", f"s{n}") + SYNC for n in range(49_999)]
    return [*parses, query("DEALLOCATE ALL")] * times


def skipped(times):
    parses = b"".join(parse("SELECT 1", f"s{n}") for n in range(9990))
    return [extended("SELECT 1 / (random() * 0)::int FROM pg_sleep(1)"), parses, SYNC] * times


def notices(times):
    loop = f"FOR n IN 1..{100_000 * times} LOOP RAISE NOTICE 'n'; END LOOP"
    return [query(f"DO $$BEGIN {loop}; END$$")]


# Each gives the messages to send, at so many times the usual size.
SHAPES = {
    "8,000 INSERTs of 7 kB with escapes": inserts,
    "3,000 routes against 2,000 globs": lambda times: [
        query(f"SELECT 1 /*route='r{n}'*/") for n in range(3000 * times)
    ],
    "50,000 expired Queries": lambda times: [query(f"SELECT 1 {EXPIRED}")] * 50_000 * times,
    "100 texts dense in tokens": dense("+E''"),
    "100 texts dense in comments": dense("/*a=b*/"),
    "100 texts dense in commands": dense(";a"),
    "100,000 Syncs": lambda times: [SYNC * 100_000] * times,
    "100,000 Flushes": lambda times: [FLUSH * 100_000] * times,
    "500,000 tiny CopyData": lambda times: [
        TABLE,
        query("COPY t FROM STDIN"),
        *[copy_data("\n") * 500_000] * times,
        COPY_DONE,
    ],
    "50,000 Parses and DEALLOCATE ALL": names,
    "An error that skips 10,000 requests": skipped,
    "A text of 12.7 MB": lambda times: [query(f"SELECT length('{'x' * 12_700_000 * times}')")],
    "An error of 10 MB": lambda times: [query(f"SELECT repeat('x', {10**7 * times})::int")],
    "100,000 notices": notices,
    "1,000,000 tiny rows": lambda times: [
        query(f"SELECT FROM generate_series(1, {10**6 * times})")
    ],
}
WOKEN = "50 sessions behind one slot"
LEAVING = "4 sessions leave with 50,000 statements each"


def flood(proxy, shape, times, started):
    messages = [*SHAPES[shape](times), query(f"SELECT '{END.decode()}'")]
    with raw_client(proxy) as client:
        client.socket.settimeout(600)
        data, tail = b"".join(messages), b""
        started.set()
        threading.Thread(target=client.socket.sendall, args=[data], daemon=True).start()
        while END not in tail:
            received = client.socket.recv(1 << 18)
            assert received, "the connection was closed"
            tail = tail[-len(END) :] + received


def wake(proxy, shape, times, started):
    with ExitStack() as stack:
        holder, *others = [stack.enter_context(raw_client(proxy)) for _ in range(1 + 50 * times)]
        holder.run("BEGIN; SELECT 1")
        for client in others:
            client.send(query("SELECT 1"))
        started.set()
        time.sleep(0.2)
        holder.run("COMMIT")
        for client in others:
            client.until()


def leave(proxy, shape, times, started):
    parses = b"".join(parse(f"SELECT 1 /*request_id='{n}'*/", f"s{n}") for n in range(50_000))
    with ExitStack() as stack:
        clients = [stack.enter_context(raw_client(proxy)) for _ in range(4 * times)]
        started.set()
        for client in clients:
            assert not client.ask(parses + SYNC).errors
    time.sleep(1)  # for the proxy to free them


def queued(pid):
    """How long it has been ready to run, in all, while something else had its core."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9


def witness(core, stall):
    """Only sleeps. If it wakes late though nothing else had the core, the machine stood still."""
    os.sched_setaffinity(0, core)
    while True:
        before, start = queued("self"), time.monotonic()
        time.sleep(NAP)
        late = time.monotonic() - start - NAP
        stall.value = max(stall.value, late - (queued("self") - before))


def stamp(notes):
    data = next(data for _, kind, data in notes if kind == SO_TIMESTAMPING)
    seconds, nanoseconds = TIMESPEC.unpack_from(data)
    return seconds + nanoseconds / 1e9


def round_trip(client):
    """By the kernel's stamps, however late this process gets to send or to read."""
    question, answer = query(f"SELECT 1 {EXPIRED}"), b""  # the proxy answers, not Postgres
    client.socket.sendall(question)
    while not answer.endswith(ready()):
        data, notes, _, _ = client.socket.recvmsg(4096, 256)
        assert data, "the connection was closed"
        answer += data
    assert b"57014" in answer, answer
    return stamp(notes) - stamp(client.socket.recvmsg(0, 256, socket.MSG_ERRQUEUE)[1])


def measure(proxy, core, shape, times):
    """Another client's longest round trip, the longest less the proxy's waits for its core, and
    the longest that the core itself stood still, as when a host pauses a virtual machine."""
    processes = multiprocessing.get_context("fork")
    started = processes.Event()
    work = {WOKEN: wake, LEAVING: leave}.get(shape, flood)
    sender = processes.Process(target=work, args=[proxy, shape, times, started])
    stall = processes.RawValue("d")
    sleeper = processes.Process(target=witness, args=[core, stall], daemon=True)
    longest = own = 0
    with raw_client(proxy) as other:
        other.socket.settimeout(60)
        other.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, STAMP_BOTH_WAYS)
        sender.start()
        started.wait(60)
        sleeper.start()
        while sender.is_alive():
            before = queued(proxy.pid)
            took = round_trip(other)
            longest = max(longest, took)
            own = max(own, took - (queued(proxy.pid) - before))
            time.sleep(0.001)
    sleeper.kill()
    sleeper.join()
    assert sender.exitcode == 0, shape
    return longest, own, stall.value


@contextmanager
def spare_core():
    """Keeps the clients and Postgres off one core. On the proxy's, they would be the delay."""
    cores = os.sched_getaffinity(0)
    spare = {max(cores)}
    os.sched_setaffinity(0, cores - spare or cores)
    try:
        yield spare
    finally:
        os.sched_setaffinity(0, cores)


def add_options(parser):
    parser.add_argument("--times", type=positive, nargs="+", default=[1, 10], help="the usual size")
    parser.add_argument("--only", nargs="+", default=[""], help="shapes with one of these words")


def main(options):
    rows = []
    shapes = [
        shape for shape in [*SHAPES, WOKEN, LEAVING] if any(word in shape for word in options.only)
    ]
    settings = SETTINGS | {"max_connections": 20 + 50 * max(options.times)}
    with (
        spare_core() as core,
        Postgres(options.postgres, settings) as postgres,
        tempfile.TemporaryDirectory() as folder,
    ):
        print(machine(postgres))
        for shape in shapes:
            Path(folder, "default.toml").write_text(ONE_SLOT if shape == WOKEN else GLOBS)
            flags = ["--policies", folder] if "globs" in shape or shape == WOKEN else []
            for times in options.times:
                with proxy_for(postgres, *flags) as proxy:
                    for thread in Path(f"/proc/{proxy.pid}/task").iterdir():
                        os.sched_setaffinity(int(thread.name), core)
                    longest, own, stall = measure(proxy, core, shape, times)
                met = verdict(longest <= TARGET)
                rows.append([shape, times, *map(duration, (longest, own, stall)), met])
                print(*rows[-1], sep=", ", file=sys.stderr)
    waits = ["Another's longest wait", "Less waits for a core", "The machine's longest stall"]
    print_table(["Shape", "Times", *waits, "20 ms"], rows)
