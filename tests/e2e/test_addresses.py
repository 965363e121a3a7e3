"""Unix sockets and IPv6 on both sides, and an upstream name that moves."""

import tempfile

import pytest

from tests.e2e.helpers import SLEEP
from tests.support import wire
from tests.support.postgres import VERSIONS, Postgres
from tests.support.tls import Pair, TlsClient
from tests.support.wait import wait_until

# Loaded by the proxy's interpreter: one name resolves to whatever a file holds.
RESOLVER = """
import pathlib, uvloop
real = uvloop.Loop.getaddrinfo
def resolve(loop, host, *rest, **options):
    if host == "db.test":
        host = pathlib.Path(__file__).with_name("address").read_text()
    return real(loop, host, *rest, **options)
uvloop.Loop.getaddrinfo = resolve
"""


@pytest.fixture(scope="module")
def postgres():
    hba = "host all all ::1/128 scram-sha-256"
    with Postgres(VERSIONS[0], {"listen_addresses": "127.0.0.1,::1"}, hba) as postgres:
        yield postgres


def assert_can_cancel(client, postgres):
    client.send(wire.query(SLEEP))
    wait_until(lambda: client.pid in postgres.running(SLEEP))
    client.cancel()
    assert client.until().sqlstates == ["57014"]


@pytest.mark.parametrize("upstream", ["ipv6", "unix"])
@pytest.mark.parametrize("listen", ["ipv6", "unix"])
def test_each_side(postgres, start_proxy, servers, tmp_path, listen, upstream):
    verified = postgres.url(sslmode="verify-full", sslrootcert=postgres.ca_file)
    url = verified.replace("@127.0.0.1:", "@[::1]:") if upstream == "ipv6" else None
    folder = servers.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    flags = ["--listen", "[::1]:0" if listen == "ipv6" else folder, "--tls-required"]
    proxy = start_proxy(url or postgres.socket_url(), *flags, *Pair(tmp_path).flags)
    with TlsClient(proxy) if listen == "ipv6" else wire.Client(folder, 6433) as client:
        client.login("postgres", postgres.password)
        assert client.value("SELECT inet_server_addr()") == ("::1" if url else None)
        assert_can_cancel(client, postgres)


def test_logins_follow_a_name_and_cancels_stay_with_their_session(postgres, start_proxy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    address = tmp_path / "address"
    address.write_text("127.0.0.1")
    proxy = start_proxy(f"postgresql://db.test:{postgres.port}", env={"PYTHONPATH": str(tmp_path)})
    login = (proxy.host, proxy.port, "postgres", postgres.password)
    with wire.connect(*login) as old:
        address.write_text("::1")
        with wire.connect(*login) as new:
            assert old.value("SELECT inet_server_addr()") == "127.0.0.1"
            assert new.value("SELECT inet_server_addr()") == "::1"
        address.write_text("127.0.0.2")  # where Postgres does not listen
        with pytest.raises(wire.Refused, match="57P03"):
            wire.connect(*login)
        assert_can_cancel(old, postgres)
        old.send(wire.query(SLEEP))
        wait_until(lambda: old.pid in postgres.running(SLEEP))
    wait_until(lambda: old.pid not in postgres.running(SLEEP), 10)
