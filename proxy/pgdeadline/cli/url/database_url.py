"""A connection string, with what the commands ask of one."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pgdeadline.cli.url.rewrite import through
from pgdeadline.cli.url.spellings import stated
from pgdeadline.cli.url.syntax import ConnectionString
from pgdeadline.cli.url.upstream import upstream_of
from pgdeadline.net.config import Address, Config, Upstream
from pgdeadline.net.upstream_tls import SSLMODES, may_use_tls


class DatabaseUrl(ConnectionString):
    """Its methods raise ValueError, with the fix."""

    def upstream(self, environ: Mapping[str, str], folder: Path, node: bool = False) -> Upstream:
        """The server that the app's driver would reach. Files are relative to `folder`."""
        return upstream_of(self, environ, folder, node)

    def through(
        self,
        listen: Address,
        environ: Mapping[str, str],
        config: Config | None = None,
        node: bool = False,
    ) -> Self:
        """This string for an app that connects to the proxy, which is plain without a `config`."""
        return through(self, listen, environ, config, node)


def app_url(upstream: DatabaseUrl, environ: Mapping[str, str]) -> DatabaseUrl:
    """If the upstream names only a server, the app keeps the login of its DATABASE_URL."""
    named = stated(upstream)
    with contextlib.suppress(ValueError):
        own = DatabaseUrl.parse(environ.get("DATABASE_URL", ""))
        if not any(named.get(key) for key in ("user", "password", "dbname", "service")):
            return own
        if not own.scheme:
            return upstream
    return upstream.as_url()  # Rails, SQLAlchemy and node-postgres cannot read keywords


def refuse_weaker_tls(
    url: DatabaseUrl, upstream: Upstream, environ: Mapping[str, str], node: bool
) -> None:
    """An upstream that is silent on TLS must not drop what the app's DATABASE_URL asked for."""
    if stated(url).keys() & {"sslmode", "ssl"} or not may_use_tls(upstream):
        return
    try:
        theirs = DatabaseUrl.parse(environ.get("DATABASE_URL", "")).upstream(environ, Path(), node)
    except ValueError:
        return
    if SSLMODES.index(theirs.sslmode) > max(map(SSLMODES.index, (upstream.sslmode, "prefer"))):
        raise ValueError(
            f"DATABASE_URL asks for sslmode={theirs.sslmode}, and this would use less: "
            "give it that sslmode and its certificates too, or another sslmode on purpose"
        )
