"""Notices a peer that vanished without a packet: after a minute, not the kernel's two hours."""

import contextlib
import socket
import struct
import sys
from typing import Final

KEEPALIVE_IDLE: Final = 30
KEEPALIVE_INTERVAL: Final = 10
_TRIES: Final = 3
# Of Linux's tcp_info: retransmits, probes, last_data_recv and last_ack_recv.
_TCP_INFO: Final = struct.Struct("2xBB48xII")


def tune_socket(sock: socket.socket) -> None:
    """Switch on TCP_NODELAY and keepalive. Also takes a transport's socket, Unix ones included."""
    if sock.family not in (socket.AF_INET, socket.AF_INET6):
        return
    keepalive = {
        "TCP_KEEPIDLE": KEEPALIVE_IDLE,
        "TCP_KEEPINTVL": KEEPALIVE_INTERVAL,
        "TCP_KEEPCNT": _TRIES,
    }
    # A peer that has already reset the connection shows at the first read.
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in keepalive.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def has_vanished(sock: socket.socket | None) -> bool:
    """Keepalive does not run while data is unacknowledged, and Linux resends for 15 minutes.

    TCP_USER_TIMEOUT would bound that, but also ends a peer that is alive and not reading.
    """
    if sys.platform != "linux" or sock is None:
        return False
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:  # closed, or a Unix socket
        return False
    retransmits, probes, since_data, since_ack = _TCP_INFO.unpack(info)
    silence = min(since_data, since_ack) / 1000
    max_silence = KEEPALIVE_IDLE + _TRIES * KEEPALIVE_INTERVAL
    return bool(max(retransmits, probes) >= _TRIES and silence >= max_silence)
