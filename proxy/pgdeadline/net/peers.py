"""The links between all proxies that share an address, over which each says how it is.

Version 0.1.0 knows only WELL, _PASSED_ON and a closed link, all from the newer proxy. It ignores
other messages from a newer one, but takes any from an older one for its exit. So nothing is sent to
a newer proxy until it has said _HELLO.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Final

_HELLO: Final = b"H"
_OLDER: Final = b"O"  # comes with a link to a proxy that is older than the receiver
_NEWER: Final = b"N"
_PASSED_ON: Final = b"P"  # the sender has been replaced by a proxy that the receiver has no link to


class State(IntEnum):
    """In order of their claim to new connections."""

    STARTING = 0
    DRAINING = 1
    WELL = 2


_MESSAGES: Final = {State.STARTING: b"S", State.DRAINING: b"D", State.WELL: b"A"}
_STATES: Final = {message: state for state, message in _MESSAGES.items()}


@dataclass(slots=True, eq=False)
class Peer:
    link: socket.socket
    newer: bool
    state: State = State.STARTING
    talks: bool = False  # it is known to be later than 0.1.0

    def send(self, message: bytes, *links: socket.socket) -> None:
        with contextlib.suppress(OSError):  # it has gone, which a read will show
            socket.send_fds(self.link, [message], [link.fileno() for link in links])


class Peers:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.state = State.STARTING
        self.cut_off = False  # a proxy that we have no link to takes the connections
        self._changed = changed
        self._peers: list[Peer] = []
        self._loop = asyncio.get_running_loop()

    def __len__(self) -> int:
        return len(self._peers)

    def add_older(self, link: socket.socket, state: State) -> None:
        self._add(Peer(link, False, state)).send(_HELLO)

    def add_newer(self, link: socket.socket) -> None:
        self._add(Peer(link, True))

    def ahead(self) -> Peer | None:
        """The one with a better claim than ours, if any. Among equals, the newer has it."""
        best = max(self._peers, key=lambda peer: (peer.state, peer.newer), default=None)
        return best if best and (best.state, best.newer) > (self.state, False) else None

    def announce(self, state: State) -> None:
        self.state = state
        for peer in self._peers:
            if peer.talks or not peer.newer:
                peer.send(_MESSAGES[state])
        ahead = self.ahead()
        if ahead and not ahead.newer and not ahead.talks:
            self.cut_off = True  # it takes connections again only when its link closes

    def catch_up(self) -> None:
        """Reads what has arrived, without calling `changed`."""
        for peer in self._peers:  # also those that are added meanwhile
            while self._read(peer):
                pass
        self._peers = [peer for peer in self._peers if peer.link.fileno() >= 0]

    def close(self) -> None:
        while self._peers:
            self._hang_up(self._peers.pop())

    def _add(self, peer: Peer) -> Peer:
        peer.link.setblocking(False)
        peer.link.set_inheritable(False)
        self._peers.append(peer)
        self._loop.add_reader(peer.link.fileno(), self._readable)
        return peer

    def _readable(self) -> None:
        self.catch_up()
        self._changed()

    def _read(self, peer: Peer) -> bool:
        try:
            message, fds, _, _ = socket.recv_fds(peer.link, 1, 1)
        except BlockingIOError:
            return False
        except OSError:
            message, fds = b"", []
        if not message:
            self._hang_up(peer)
        elif fds:
            met = self._add(Peer(socket.socket(fileno=fds[0]), message == _NEWER, talks=True))
            met.send(_MESSAGES[self.state])
        elif message == _HELLO:
            self._introduce(peer)
        elif message == _PASSED_ON:
            self.cut_off = True
        elif message in _STATES:
            peer.state = _STATES[message]
            peer.talks |= not peer.newer
            if peer.newer and peer.state is State.WELL:
                self._pass_on(peer)
        return bool(message)

    def _introduce(self, newcomer: Peer) -> None:
        for peer in self._peers:
            if peer.talks:
                with contextlib.suppress(OSError):  # out of descriptors
                    one, other = socket.socketpair()
                    with one, other:
                        peer.send(_NEWER, one)
                        newcomer.send(_OLDER, other)
        newcomer.talks = True
        newcomer.send(_MESSAGES[self.state])

    def _pass_on(self, successor: Peer) -> None:
        """Those without a link to it must not take connections again when we exit."""
        for peer in self._peers:
            if not peer.newer and not (peer.talks and successor.talks):
                peer.send(_PASSED_ON)

    def _hang_up(self, peer: Peer) -> None:
        self._loop.remove_reader(peer.link.fileno())
        peer.link.close()
