"""One worker, as its parent sees it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Final

from pgdeadline.net.connections import ConnectionPermit
from pgdeadline.net.upstream import Destination
from pgdeadline.net.workers import commits
from pgdeadline.net.workers import messages as m
from pgdeadline.net.workers.channel import Channel
from pgdeadline.net.workers.gates import WorkerTickets
from pgdeadline.net.workers.loans import Lender
from pgdeadline.net.workers.shared import MAX_LOANS, Cells, new_file
from pgdeadline.observe.totals import Share

_SILENT_AFTER: Final = 1.0


@dataclass(slots=True)
class WorkerSession:
    """The parent's record of one login in a worker, kept to clean up if the worker dies."""

    mark_index: int  # of its commit mark
    permit: ConnectionPermit | None = None
    key: bytes = b""
    destination: Destination | None = None


class Child:
    """A new interpreter, since a fork would copy the parent's event loop, sockets and locks."""

    def __init__(self, receive: Callable[["Child", m.Message], None], lender: Lender) -> None:
        """Raises OSError."""
        self.channel = Channel(lambda message: receive(self, message))
        self.sessions: dict[int, WorkerSession] = {}
        self.free_mark_indexes: list[int] = []
        self.pending_logins = 0
        self.ready = self.draining = False
        self.heard_at = self.handed_at = monotonic()
        self.outdated = asyncio.Event()  # it lacks the latest policies
        self.share = Share()
        self.reported = asyncio.Event()  # clear while a Report is unanswered
        self.reported.set()
        self._link, link = socket.socketpair()
        self._clients, clients = socket.socketpair()
        self._clients.setblocking(False)
        with link, clients, new_file("commits", commits.MAX_MARKS) as marks:
            self.committing = commits.marks_in(marks.fileno())
            loans = new_file("loans", MAX_LOANS)
            self.cells = Cells(loans)
            self.tickets = WorkerTickets(lender, self.channel.send, self.cells)
            fds = (link.fileno(), clients.fileno(), marks.fileno(), loans.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pgdeadline.net.workers.worker", *map(str, fds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # the terminal's signals are for the parent
            )

    async def connect(self) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self.channel, self._link)

    @property
    def responsive(self) -> bool:
        return self.ready and monotonic() - self.heard_at < _SILENT_AFTER

    def add_session(self, permit_id: int) -> None:
        mark_index = self.free_mark_indexes.pop() if self.free_mark_indexes else len(self.sessions)
        self.sessions[permit_id] = WorkerSession(mark_index)

    def load(self) -> tuple[int, float]:
        return self.pending_logins + len(self.sessions), self.handed_at

    def hand(self, client: socket.socket, late: bool) -> bool:
        try:
            socket.send_fds(self._clients, [m.LATE if late else m.IN_TIME], [client.fileno()])
        except OSError:
            return False
        client.close()
        self.pending_logins += 1
        self.handed_at = monotonic()
        return True

    def kill(self) -> None:
        self.process.kill()

    async def reap(self) -> int:
        """Call once its channel has closed. A worker that is exiting gets a moment to finish."""
        self._clients.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENT_AFTER * 2):
                while self.process.poll() is None:
                    await asyncio.sleep(0.005)
        self.kill()
        assert self.process.stdin is not None
        self.process.stdin.close()
        return await asyncio.to_thread(self.process.wait)
