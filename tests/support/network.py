"""Two private network namespaces on one cable, which a test can cut. Needs no root."""

import functools
import os
import shutil
import socket
import subprocess
import sys

from pgdeadline.cli.scratch.cache import cached, write_launchers
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import ScratchError

NEAR, FAR = "192.0.2.1", "192.0.2.2"
_MAKE_SOCKET = (
    "import socket; made = socket.socket();"
    "socket.send_fds(socket.socket(fileno=0), [b'.'], [made.fileno()])"
)


@functools.cache
def program(name):
    """`unshare` and `nsenter` come with every Linux. Debian's `ip` is unpacked if need be."""

    def unpack(folder):
        with apt() as packages:
            packages.unpack(folder / "root", "iproute2")  # its bin/ip is not our launcher
        write_launchers(folder, [next(folder.glob("root/**/bin/ip"))])

    if found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        return found
    if name != "ip":
        raise ScratchError(f"install util-linux: the tests of packet loss need {name}")
    try:
        return str(cached("iproute2", unpack) / "bin/ip")
    except ScratchError as error:
        raise ScratchError(f"install iproute2 and put ip on PATH ({error})") from error


class Network:
    """`near` and `far` go in front of a command, to run it at that end."""

    def __enter__(self):
        self._holders = []
        try:
            self.near = self._hold([program("unshare"), "--map-root-user", "--net"])
            self.far = self._hold([*self.near, program("unshare"), "--net"])
            far_pid = self._holders[-1].pid
            self._ip(self.near, f"link add name cable type veth peer name cable netns {far_pid}")
            for end, address in ((self.near, NEAR), (self.far, FAR)):
                self._ip(end, f"addr add {address}/24 dev cable\nlink set cable up\nlink set lo up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.communicate()

    def socket(self, end):
        """A socket stays in the namespace where it was made, whoever holds it."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            subprocess.run(
                [*end, sys.executable, "-S", "-c", _MAKE_SOCKET], stdin=theirs, check=True
            )
            return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])

    def cut(self):
        """From now on the far end drops every packet, and sends none."""
        self._ip(self.far, "addr flush dev cable")

    def _hold(self, unshare):
        holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holders.append(holder)
        assert holder.stdout.readline(), "`unshare -rn` failed: allow user namespaces"
        options = ["--user", "--net", "--preserve-credentials"]
        return [program("nsenter"), f"--target={holder.pid}", *options]

    def _ip(self, end, commands):
        subprocess.run([*end, program("ip"), "-batch", "-"], input=commands, text=True, check=True)
