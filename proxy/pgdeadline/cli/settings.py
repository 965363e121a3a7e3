"""The table of settings, and how flags, the environment and a TOML file fill it.

A new setting is a row in SETTINGS and a field of the same name in Config.
"""

import dataclasses
import ipaddress
import os
import re
import socket
import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from pgdeadline.cli import values
from pgdeadline.cli.errors import CommandError, closest
from pgdeadline.cli.url import BARE_URL, DatabaseUrl, refuse_weaker_tls, runs_node, server_variable
from pgdeadline.net.config import Address, Config, Upstream
from pgdeadline.net.tls import Certificate
from pgdeadline.net.upstream import Connector
from pgdeadline.observe import logs
from pgdeadline.policy import characters

_PREFIX: Final = "PGDEADLINE_"
MAX_FILE_BYTES: Final = 1024 * 1024
NEEDS_MONITOR: Final = "idle_blocking does nothing without a monitor: give --monitor URL"
_SECRETS: Final = re.compile(
    r"(?is)(?<=://).*@|(?:password|secret|token|_key)\s*=\s*(?:'.*'|.*?(?=&\w+=|$))"
)


@dataclass(frozen=True, slots=True)
class Setting:
    name: str
    metavar: str | None  # None for a switch
    read: Callable[..., object]
    default: str | None  # as a user would type it; None if `meaning` explains it
    meaning: str
    takes_folder: bool = False  # `read` also gets the folder that paths are relative to
    alone: str | None = None  # what its flag means without a value

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return _PREFIX + self.name.upper()


# fmt: off
SETTINGS: Final = (
    Setting("upstream", "URL", DatabaseUrl.parse, None,
            "the Postgres server, as a URL or libpq's keywords (default: $DATABASE_URL)"),
    Setting("listen", "ADDRESS", values.listen_address, "127.0.0.1:6433",
            "where clients connect: HOST:PORT (port 0 picks a free one), or a Unix socket folder",
            takes_folder=True),
    Setting("metrics", "ADDRESS", values.metrics_address, "127.0.0.1:9433",
            "HOST:PORT for /metrics, /status, /healthz and /readyz, or off"),
    Setting("policies", "FOLDER", values.folder_path, None,
            "a folder of tenant files, reloaded when they change", takes_folder=True),
    Setting("timeout", "DURATION", values.limit, "off",
            "how long a statement may take, if no tag or policy says; spares DDL and maintenance"),
    Setting("protect", "MODE", values.protect_mode, "off",
            "hold back what harms the database: enforce (if no MODE is given), observe or off",
            alone="enforce"),
    Setting("monitor", "URL", values.monitor_url, None,
            "a URL with a login, to ask Postgres who blocks whom, or off "
            "(default: with protect, that of upstream if it names one; else off)"),
    Setting("admin_token", "TOKEN", values.token, None,
            "for cancel, and for /status from another machine (default: made at start)"),
    Setting("workers", "NUMBER", values.worker_count, "1",
            f"the number of processes of serve, up to {values.MAX_WORKERS}"),
    Setting("connect_timeout", "DURATION", values.limit, "5s",
            "how long connecting to Postgres may take, TLS included"),
    Setting("login_timeout", "DURATION", values.limit, "30s",
            "how long a client's whole login may take"),
    Setting("cancel_grace", "DURATION", values.grace, "50ms",
            "how long the proxy waits for a timeout that it set in Postgres, before it cancels"),
    Setting("give_up_after", "DURATION", values.limit, "1s",
            "how long Postgres may stay silent after a cancel, before the connection is dropped"),
    Setting("goodbye_grace", "DURATION", values.grace, "250ms",
            "how long a statement may run on after its client has sent Terminate"),
    Setting("drain_timeout", "DURATION", values.grace, "30s",
            "how long SIGTERM waits for open transactions"),
    Setting("text_memory", "SIZE", values.memory_size, "256MB",
            "each worker's memory for statements of over 1 MB"),
    Setting("tls_cert", "FILE", values.file_path, None,
            "a PEM certificate for TLS from clients, reloaded on SIGHUP", takes_folder=True),
    Setting("tls_key", "FILE", values.file_path, None,
            "its PEM key, unless the certificate's file holds it", takes_folder=True),
    Setting("tls_required", None, values.boolean, "false",
            "refuse TCP logins without TLS"),
    Setting("auth", "METHOD", values.one_of(("passthrough", "password")), "passthrough",
            "passthrough, or password: ask TLS clients for theirs and log in with it"),
    Setting("allow_passwordless", None, values.boolean, "false",
            "admit any client for which Postgres asks no credential"),
    Setting("log_format", "FORMAT", values.one_of(logs.FORMATS), None,
            "text or json, to standard error (default: text on a terminal, else json)"),
    Setting("log_level", "LEVEL", values.one_of(logs.LEVELS), "info",
            "debug, info, warning or error"),
)
# fmt: on
_NAMES: Final = tuple(setting.name for setting in SETTINGS)


@dataclass(frozen=True, slots=True)
class Settings:
    config: Config
    url: DatabaseUrl
    log_format: str
    log_level: str
    chosen: frozenset[str]  # the names that were not left at their defaults
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _Given:
    text: str
    source: str  # how an error names it
    folder: Path = Path()
    odd: str = ""  # names a character in it that misleads


def load_value(
    name: str, flags: Mapping[str, object], environ: Mapping[str, str], file: str | None = None
) -> Any:
    """One setting, for a command that needs no upstream. Raises CommandError."""
    return _read(SETTINGS[_NAMES.index(name)], _gather(flags, environ, file).get(name))


def load_replicas(
    flags: Mapping[str, object], environ: Mapping[str, str], file: str | None = None
) -> tuple[Any, Any]:
    """The addresses and the token, for a command that asks running proxies. Raises CommandError."""
    given = _gather(flags, environ, file)
    metrics, token = (SETTINGS[_NAMES.index(name)] for name in ("metrics", "admin_token"))
    several = dataclasses.replace(metrics, read=values.replica_addresses)
    addresses = _read(several, given.get(metrics.name))
    if not addresses:
        raise CommandError("metrics is off: give --metrics HOST:PORT, here and to the proxy")
    return addresses, _read(token, given.get(token.name))


def _gather(
    flags: Mapping[str, object], environ: Mapping[str, str], file: str | None
) -> dict[str, _Given]:
    given = {}
    if environ.get("DATABASE_URL"):
        given["upstream"] = _Given(environ["DATABASE_URL"], "upstream (from DATABASE_URL)")
    elif variable := server_variable(environ):
        given["upstream"] = _Given(BARE_URL, f"upstream (from {variable})")
    if file is not None:
        given |= _from_file(Path(file))
    given |= _from_environment(environ)
    for setting in SETTINGS:
        if flags.get(setting.name) is not None:
            source = f"{setting.name} (from {setting.flag})"
            given[setting.name] = _Given(str(flags[setting.name]), source)
    return given


def load_settings(
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    file: str | None = None,
    command: Sequence[str] = (),
) -> Settings:
    """Raises CommandError for the first setting that is wrong. `command` is that of `run`."""
    given = _gather(flags, environ, file)
    if "upstream" not in given:
        problem = "upstream is not set: give --upstream postgresql://HOST:PORT, or set DATABASE_URL"
        raise CommandError("; ".join((*warnings_for(file), problem)))

    found: dict[str, Any] = {each.name: _read(each, given.get(each.name)) for each in SETTINGS}
    url, node = found["upstream"], runs_node(command, environ)
    try:
        found["upstream"] = url.upstream(environ, given["upstream"].folder, node)
        if command:
            refuse_weaker_tls(url, found["upstream"], environ, node)
        Connector(found["upstream"])  # proves that the TLS files can be used
    except ValueError as error:
        raise CommandError(f"{given['upstream'].source}: {error}") from None
    if found["monitor"] is not None:
        found["monitor"] = _monitor(found["monitor"], given["monitor"], environ)
    elif found["protect"] != "off" and "monitor" not in given and found["upstream"].user:
        found["monitor"] = found["upstream"]
    run_logs_in = bool(command) and found["tls_cert"] is None and "auth" not in given
    _check_tls(found, given["upstream"].source, run_logs_in)
    return Settings(
        Config(
            **{
                field.name: found[field.name]
                for field in dataclasses.fields(Config)
                if field.name in found
            }
        ),
        url,
        found["log_format"] or ("text" if sys.stderr.isatty() else "json"),
        found["log_level"],
        frozenset(given),
        warnings_for(file),
    )


def _monitor(url: DatabaseUrl, given: _Given, environ: Mapping[str, str]) -> Upstream:
    try:
        upstream = url.upstream(environ, given.folder)
        Connector(upstream)
    except ValueError as error:
        raise CommandError(f"{given.source}: {error}") from None
    if not upstream.user:
        raise CommandError(f"{given.source}: names no user: write postgresql://USER@HOST/DATABASE")
    return upstream


def warnings_for(file: str | None) -> tuple[str, ...]:
    """What is likely a mistake in a settings file that has loaded."""
    if file is None or not os.path.isfile(file):  # a pipe cannot be read again
        return ()
    given = _from_file(Path(file))
    if not given:
        return (f"{file}: has no settings",)
    return tuple(f"{each.source}: {each.odd}" for each in given.values() if each.odd)


def _check_tls(found: Mapping[str, Any], upstream_source: str, run_logs_in: bool) -> None:
    if found["upstream"].channel_binding == "require":
        if found["auth"] != "password" and not run_logs_in:
            raise CommandError(
                f"{upstream_source}: channel_binding=require cannot pass through a proxy: "
                'remove it from the URL, or set auth = "password" with tls_cert and tls_key'
            )
        if found["listen"].socket_path:
            raise CommandError(
                f"{upstream_source}: channel_binding=require needs clients on TLS, which a Unix "
                "socket never has: listen on HOST:PORT, or remove it from the URL"
            )
    if found["tls_cert"] is not None:
        try:
            Certificate.load(found["tls_cert"], found["tls_key"])
        except ValueError as error:
            raise CommandError(str(error)) from None
    elif found["auth"] == "password":
        raise CommandError('auth = "password" asks only clients on TLS: set tls_cert and tls_key')
    elif found["tls_key"] or found["tls_required"]:
        name = "tls_key" if found["tls_key"] else "tls_required"
        raise CommandError(f"{name} needs a certificate: set tls_cert")


def _read(setting: Setting, given: _Given | None) -> object:
    if given is None:
        if setting.default is None:
            return None
        given = _Given(setting.default, setting.name)
    text = given.text.strip()
    try:
        return setting.read(text, given.folder) if setting.takes_folder else setting.read(text)
    except ValueError as error:
        odd = given.odd and f"; {given.odd}"
        raise CommandError(f"{given.source}: {error}{odd}") from None


def _from_environment(environ: Mapping[str, str]) -> dict[str, _Given]:
    given = {}
    for variable, text in environ.items():
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name in _NAMES:
            given[name] = _Given(text, f"{name} (from {variable})")
        # Only near misses: Kubernetes sets PGDEADLINE_PORT and more for a Service of this name.
        elif meant := closest(name, _NAMES, cutoff=0.85):
            raise CommandError(
                f"unknown setting {variable}: did you mean {_PREFIX}{meant.upper()}?"
            )
    return given


def _from_file(path: Path) -> dict[str, _Given]:
    given = {}
    text, document = _read_toml(path)
    for key, value in document.items():
        name = key.strip().lower().replace("-", "_")
        if isinstance(value, dict) and name not in _NAMES:
            raise CommandError(f"{path}: unknown table [{key}]: put settings at the top level")
        if name not in _NAMES:
            meant = closest(name, _NAMES)
            fix = f"did you mean {meant}?" if meant else f"use one of {', '.join(_NAMES)}"
            odd = characters.in_word(key, text)
            raise CommandError(f'{path}: unknown setting "{key}": {fix}{odd and "; "}{odd}')
        if name in given:
            raise CommandError(f"{path}: {name} is set twice: keep one")
        if isinstance(value, dict | list):
            raise CommandError(f'{name} (in {path}): takes one value: write {name} = "..."')
        shown = [] if name == "admin_token" else _SECRETS.split(str(value).strip())
        odd = next(filter(None, (characters.in_name(part, text) for part in shown)), "")
        given[name] = _Given(str(value), f"{name} (in {path})", path.absolute().parent, odd)
    return given


def _read_toml(path: Path) -> tuple[str, dict[str, object]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise CommandError(f"--config {path}: larger than 1 MB: give a TOML file of settings")
        text = characters.decode(data)
        return text, tomllib.loads(text)
    except OSError as error:
        raise CommandError(f"--config {path}: {error.strerror}: give a TOML file") from None
    except UnicodeDecodeError as error:
        raise CommandError(f"{path}: {characters.not_utf8(error)}") from None
    except (ValueError, RecursionError) as error:
        # The line is not shown, since it may hold a password.
        why = characters.in_syntax(error, text) or (
            f'{error}: write each setting once, as name = "value"'
        )
        raise CommandError(f"{path}: not valid TOML: {why}") from None


def refuse_loop(config: Config) -> None:
    """A proxy that is its own upstream would dial itself until it ran out of sockets."""
    for host in config.upstream.hosts:
        if _reaches(Address(host.hostaddr or host.address.host, host.address.port), config.listen):
            raise CommandError(
                f"upstream {host} is the proxy's own listen address: "
                "point --upstream at Postgres itself, or choose another --listen"
            )


def _reaches(upstream: Address, listen: Address) -> bool:
    if upstream.port != listen.port:
        return False
    if upstream.socket_path or listen.socket_path:
        return os.path.realpath(str(upstream)) == os.path.realpath(str(listen))
    targets, bound = _resolve(upstream.host), _resolve(listen.host)
    if any(ipaddress.ip_address(host).is_unspecified for host in bound | targets):
        return any(map(_is_local, targets))
    return upstream.host == listen.host or bool(targets & bound)


def _resolve(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()  # the name may appear later; each connection resolves it afresh


def _is_local(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True
