"""node-postgres and JDBC with TLS on both legs, for each value of `auth`."""

import pytest

from tests.compat.runtimes import PROGRAMS, java, jdbc_url, node, report
from tests.support.postgres import VERSIONS
from tests.support.proxy import Proxy
from tests.support.tls import Pair


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def proxies(shared_postgres, pair):
    postgres, flags = shared_postgres(VERSIONS[0]), (*pair.flags, "--tls-required")
    with Proxy(postgres, *flags) as one, Proxy(postgres, *flags, "--auth", "password") as other:
        yield one, other


def test_node_postgres(proxies, pair):
    urls = [proxy.url(sslmode="verify-full", sslrootcert=pair.ca) for proxy in proxies]
    assert report(node(PROGRAMS / "tls.cjs", *urls)) == [[True, True]] * 2


def test_jdbc(proxies, pair):
    tls = f"&sslmode=verify-full&sslrootcert={pair.ca}"
    passing, asking = (jdbc_url(proxy, "postgres") + tls for proxy in proxies)
    urls = [passing + "&channelBinding=disable", asking]
    assert report(java(PROGRAMS / "Tls.java", *urls)) == ["57014"] * 2
