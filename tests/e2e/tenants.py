"""A proxy with a folder of policies, in which the role `as_NAME` logs in to the tenant NAME."""

from contextlib import contextmanager, suppress

from tests.e2e.test_same_random import play
from tests.support.proxy import Proxy


@contextmanager
def proxy_with_tenants(postgres, upstream, folder, tenants, unmatched=()):
    for name, text in tenants.items():
        (folder / f"{name}.toml").write_text(f'{text}\n[match]\nuser = "as_{name}"\n')
    for name, text in dict(unmatched).items():
        (folder / f"{name}.toml").write_text(text)
    for name in tenants:
        postgres.sql(f"CREATE ROLE as_{name} SUPERUSER LOGIN PASSWORD '{postgres.password}'")
    try:
        with Proxy(upstream, "--policies", folder, postgres=postgres) as proxy:
            yield proxy
    finally:
        postgres.sql("DROP ROLE " + ", ".join(f"as_{name}" for name in tenants))


def rehearse(direct, flights):
    """Postgres itself ends the session on a few odd sequences. Stops short of the first."""
    script = []
    with direct() as client, suppress(EOFError):
        for flight in flights:
            play(client, flight)
            script.append(flight)
    return script
