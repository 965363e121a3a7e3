"""Which of several proxies on one address accepts, with all of them on one event loop."""

import asyncio
import hashlib
import itertools
import os
import socket

import pytest

from pgdeadline.net import handover
from pgdeadline.net.config import Address
from pgdeadline.net.handover import Port

pytestmark = pytest.mark.skipif(os.uname().sysname != "Linux", reason="a handover needs Linux")


async def settle():
    for _ in range(20):  # each turn of the loop carries every message one step
        await asyncio.sleep(0)


async def start(address, name):
    def take(client):
        with client:
            client.send(name.encode())
        return True

    port = await Port.open(address, "shop")
    port.accept(take)
    await settle()
    return port


async def accepting(address):
    await settle()
    names = set()
    for _ in range(3):
        reader, writer = await asyncio.open_unix_connection(address.socket_path)
        names.add((await asyncio.wait_for(reader.read(), 10)).decode())
        writer.close()
    return "".join(names)


@pytest.fixture
def address(tmp_path_factory):
    return Address(str(tmp_path_factory.mktemp("s")), 1)


@pytest.mark.parametrize("at_once", [1, 2])
def test_the_newest_that_is_well_accepts_whatever_the_order_of_exits(address, at_once):
    async def play(order):
        ports = {name: await start(address, name) for name in "abc"}
        well = set(ports)
        for number, name in enumerate(order):
            if number % at_once == 0:
                assert await accepting(address) == max(well or ports), order
            if name in well:
                well.remove(name)
                ports[name].drain()
            else:
                ports.pop(name).close()
        assert os.listdir(address.host) == []

    for order in sorted(set(itertools.permutations("aabbcc"))):
        asyncio.run(play(order))


def test_a_newer_proxy_hands_back_to_the_first_release_by_closing_its_link(address):
    async def play():
        listener = socket.create_server(address.socket_path, family=socket.AF_UNIX)
        with listener, handover._open_control_socket(address) as control:
            starting = asyncio.create_task(start(address, "new"))
            with (await asyncio.to_thread(control.accept))[0] as link:
                fds = [control.fileno(), listener.fileno()]
                socket.send_fds(link, [hashlib.sha256(b"shop").digest()], fds)
                (await starting).drain()
                link.settimeout(10)
                said = b"".join(iter(lambda: link.recv(9), b""))
        assert b"A" in said and b"P" not in said

    asyncio.run(play())
    assert os.path.exists(address.socket_path)


def test_a_newer_proxy_of_the_first_release_is_sent_nothing(address):
    async def play():
        old = await start(address, "old")
        purpose = hashlib.sha256(b"shop").digest()
        _, (link, *sockets) = await asyncio.to_thread(handover._request_sockets, address, purpose)
        link.send(b"A")
        old.drain()
        link.setblocking(False)
        with pytest.raises(BlockingIOError):
            link.recv(1)
        for sock in (link, *sockets):
            sock.close()
        assert await accepting(address) == "old"
        old.close()

    asyncio.run(play())
