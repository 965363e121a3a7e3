"""A connection string pointed at the proxy, in the spelling that the app's driver knows."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Final, TypeVar
from urllib.parse import quote, unquote

from pgdeadline.cli.url import keys
from pgdeadline.cli.url.defaults import with_defaults
from pgdeadline.cli.url.services import from_service
from pgdeadline.cli.url.spellings import has_folder_in_path, stated
from pgdeadline.cli.url.syntax import ConnectionString
from pgdeadline.net.config import Address, Config
from pgdeadline.net.upstream_tls import may_use_tls

_WILDCARDS: Final = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_SERVICE: Final = ("service", "servicefile")
_OVERRIDDEN: Final = ("host", "port", "sslmode")
_NODE_TLS: Final = ("ssl", "sslcert", "sslkey", "sslrootcert")  # each replaces `ssl` in the code

Url = TypeVar("Url", bound=ConnectionString)


def through(
    url: Url, listen: Address, environ: Mapping[str, str], config: Config | None, node: bool
) -> Url:
    url = _with_harmless_service(url, environ, config)
    own = stated(url)
    if url.driver == "jdbc" or (node and _suits_node(environ.get("PGSSLMODE"), config)):
        # Overruling the variable in the URL would overrule the app's code too.
        environ = {name: text for name, text in environ.items() if name not in keys.SSLMODE}
    inherited = with_defaults({key: own[key] for key in _SERVICE if key in own}, environ)
    tls = config is not None and offers_tls(config)
    parameters = []
    for typed, (key, value) in zip(url.parameters, url.pairs(), strict=True):
        if key == "sslmode" and not tls:
            parameters += _sslmode(url, "require" if stays(value, config, node) else "disable")
        elif not left_to_proxy(key, config):
            parameters.append(typed)
    if config is not None and tls:
        parameters += _tls_parameters(url, own, environ, config)
    elif "sslmode" not in dict(url.pairs()):
        mode = inherited.get("sslmode", "disable")
        overruled_code = node and any(own.get(key) for key in _NODE_TLS)
        if overruled_code or not (mode in ("disable", "allow") or stays(mode, config, node)):
            parameters += _sslmode(url, "disable")

    # A driver that was given one host may not take a list.
    takes_list = has_list(inherited | own) or not url.scheme or url.driver == "jdbc"
    times = times_to_name(config) if config is not None and takes_list else 1
    return _at(url, dialled(listen), times, parameters)


def stays(sslmode: str, config: Config | None, node: bool) -> bool:
    """Whether the app goes on asking `run` for TLS.

    Under `require`, libpq verifies if the app's code names a root certificate. Such an app has to
    fail, and be told the fix, where the proxy would verify nothing in its place.
    """
    if node or config is None or not config.tls_throwaway or config.auth != "password":
        return False
    return sslmode == config.upstream.sslmode == "require" and not config.upstream.sslrootcert


def _suits_node(sslmode: str | None, config: Config | None) -> bool:
    """Whether node-postgres takes the certificate of `run` under this PGSSLMODE."""
    if config is None or not config.tls_throwaway:
        return False
    return sslmode == "no-verify" or vouches(config)


def vouches(config: Config) -> bool:
    """Whether the app may trust the certificate of `run` as it would have trusted Postgres's."""
    return config.tls_throwaway and config.upstream.sslmode == "verify-full"


def _with_harmless_service(url: Url, environ: Mapping[str, str], config: Config | None) -> Url:
    """Writes out a service whose `hostaddr` or `sslrootcert` would outlast the new host."""
    own = stated(url)
    if not own.get("service"):
        return url
    service = from_service(own, environ)
    lasting = [key for key in service if left_to_proxy(key, config) and key not in _OVERRIDDEN]
    if not lasting and "servicefile" not in own:
        return url
    service = {key: value for key, value in service.items() if key not in own}
    if url.scheme and not url.path.strip("/") and "dbname" in service:
        url = replace(url, path="/" + quote(service.pop("dbname"), "", errors="surrogateescape"))
    added = tuple(url.spell(key, value) for key, value in service.items())
    return replace(url, parameters=without(url, "service").parameters + added)


def without(url: Url, key: str) -> Url:
    pairs = zip(url.parameters, url.pairs(), strict=True)
    return replace(url, parameters=tuple(typed for typed, pair in pairs if pair[0] != key))


def left_to_proxy(key: str, config: Config | None) -> bool:
    if keys.ALIASES.get(key, key) == "require_auth":
        # The proxy asks for a plain password, and holds Postgres to the list itself.
        if config is None or not offers_tls(config):
            return False
        return config.auth == "password" and bool(config.upstream.require_auth)
    return keys.describes_connection(key)


def has_list(options: Mapping[str, str]) -> bool:
    return "," in options.get("host", "") + options.get("hostaddr", "")


def times_to_name(config: Config) -> int:
    """A proxy that cannot log in learns of a wrong host from a client, which must try again."""
    upstream = config.upstream
    if upstream.target_session_attrs == "any" or all(host.password for host in upstream.hosts):
        return 1
    return len(upstream.hosts)


def dialled(listen: Address) -> Address:
    return Address(_WILDCARDS.get(listen.host, listen.host), listen.port)


def offers_tls(config: Config) -> bool:
    if config.tls_throwaway:  # the proxy can bind only the logins of clients on TLS
        return config.upstream.channel_binding == "require"
    return config.tls_cert is not None and not config.listen.socket_path


def binding_would_fail(config: Config) -> bool:
    return config.auth == "passthrough" and may_use_tls(config.upstream)


def _sslmode(url: ConnectionString, mode: str) -> list[str]:
    """SQLAlchemy hands the keys to its driver as arguments."""
    if url.driver == "pg8000":
        return []
    return [f"ssl={mode}" if url.driver == "asyncpg" else f"sslmode={mode}"]


def _tls_parameters(
    url: ConnectionString, own: Mapping[str, str], environ: Mapping[str, str], config: Config
) -> list[str]:
    """The proxy cannot know by what name or authority an app would verify it."""
    if url.driver in ("asyncpg", "pg8000"):
        return _sslmode(url, "require")
    if url.driver == "jdbc" and config.tls_throwaway and "sslmode" not in own:
        return []  # it takes TLS anyway, and its code may ask for more
    # node-postgres verifies under `require`, so an app that opted out must stay so.
    opted_out = own.get("sslmode", own.get("ssl")) == "no-verify"
    mode = _sslmode(url, "no-verify" if opted_out else "require")
    key = "channelBinding" if url.driver == "jdbc" else "channel_binding"
    demanded = own.get("channel_binding", "").lower() == "require"
    if demanded and config.upstream.channel_binding != "require":
        # The app requires channel binding, and the proxy does not enforce that for it.
        return [*mode, f"{key}=require"]
    binding = environ.get("PGCHANNELBINDING", "prefer")
    if url.driver == "jdbc":
        binding = "prefer"  # it does not read the variable
    if binding == "require" or (binding != "disable" and binding_would_fail(config)):
        return [*mode, f"{key}=disable"]
    return mode


def _names(proxy: Address, times: int, driver: str) -> list[str]:
    names = [str(proxy)]
    if driver == "jdbc" and re.fullmatch(r"[0-9.]+", proxy.host):
        # It skips a name that has failed, and Java reads each of these as the IPv4 address.
        zeros = (":", "0:", "0:0:", "0:0:0:", "0:0:0:0:")
        names += [f"[{each}:ffff:{proxy.host}]:{proxy.port}" for each in zeros]
    return (names * times)[:times]


def _at(url: Url, proxy: Address, times: int, parameters: list[str]) -> Url:
    given = dict(url.pairs())
    lists = [
        url.spell("host", ",".join([proxy.host] * times)),
        url.spell("port", ",".join([str(proxy.port)] * times)),
    ]
    if not url.scheme:
        return replace(url, parameters=(*lists, *parameters))
    path = url.path
    if has_folder_in_path(url):
        path = "/" + path.rpartition("/")[2]
    socket_key = next((key for key in keys.SOCKETS if given.get(key)), None)
    if url.driver == "pg8000":
        socket_key = "unix_sock"

    # No spelling of a list or a socket suits every driver, so keep the one that the app used.
    server = ""
    if times > 1 and url.driver != "jdbc" and ("," not in url.server or proxy.socket_path):
        parameters += lists
    elif not proxy.socket_path:
        server = ",".join(_names(proxy, times, url.driver))
    elif socket_key:
        place = proxy.host if socket_key == "socket_dir" else proxy.socket_path
        parameters.append(url.spell(socket_key, place))
        if socket_key != "unix_sock":
            server = f"localhost:{proxy.port}"  # Ecto wants a host, and does not use it
    elif has_folder_in_path(url):
        server, path = f":{proxy.port}", f"/{quote(proxy.host)}{path}"
    else:
        if url.server.partition(":")[0]:
            # Rails refuses a host with _ or ~, and a temporary folder's random name may have a _.
            folder = quote(proxy.host, safe="").replace("_", "%5F").replace("~", "%7E")
            server = f"{folder}:{proxy.port}"
        if "host" in given or not unquote(url.server).startswith("/"):
            parameters += lists
    if proxy.socket_path or not server:
        path = path or "/"
    return replace(url, server=server, path=path, parameters=tuple(parameters))
