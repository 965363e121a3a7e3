"""The command line. Each command imports what it needs, so that none pays for the others."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, NoReturn

from pgdeadline.cli import legends
from pgdeadline.cli.errors import CommandError, closest
from pgdeadline.cli.settings import SETTINGS, Settings, load_replicas, load_settings, load_value
from pgdeadline.observe.logs import set_up_logging
from pgdeadline.policy.reading import BadPolicies

if TYPE_CHECKING:
    from pgdeadline.cli.status_client import Replicas

_ABOUT: Final = """\
A Postgres proxy that keeps one bad query from taking an app down:

  pgdeadline serve --protect --timeout 1s --upstream postgresql://localhost/shop

It also stops a query when its client leaves or its time is up. A comment can
say how long a statement may take:

  SELECT pg_sleep(5) /*timeout='200ms'*/"""

_SETTINGS_HELP: Final = """\
A flag (--connect-timeout) beats the environment (PGDEADLINE_CONNECT_TIMEOUT),
which beats the file given with --config (connect_timeout). A DURATION needs a
unit: us, ms, s, min, h or d. "off" switches a limit off."""

_SUBJECTS: Final = {
    "queries": "which queries cost the most, and who sends them",
    "sessions": "each client, and what it runs or waits for",
    "blockers": "who blocks whom (the proxy needs --monitor)",
    "protection": "what --protect holds back, or lately did, and why",
}

_RUN_DEFAULTS: Final = {"listen": "a private address", "metrics": "off"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}: see {self.prog} --help")


class _ShowHelp(argparse.Action):
    """After a subject, --help explains that subject's fields."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *_: Any, **__: Any
    ) -> None:
        parser.epilog = legends.FIELDS.get(namespace.subject, legends.SHOW)
        parser.print_help()
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parser = _parser()
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:
            raise CommandError(_unknown_argument(unknown[0], arguments.command))
        if arguments.version:
            from importlib.metadata import version

            from pgdeadline.wire import framing

            build = "plain Python" if framing.__file__.endswith(".py") else "compiled"
            print(f"pgdeadline {version('pgdeadline')} ({build})")
            return 0
        if arguments.command is None:
            parser.print_help(sys.stderr)
            return 2
        return int(arguments.start(arguments))
    except CommandError as error:
        print(f"pgdeadline: {error}", file=sys.stderr)
        return error.status
    except BadPolicies as bad:
        from pgdeadline.cli.check import report

        return report(bad.problems)
    except BrokenPipeError:  # as in `pgdeadline explain ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _parser() -> _Parser:
    parser = _Parser(prog="pgdeadline", description=_ABOUT)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="run the proxy",
        usage="%(prog)s [options]",
        description="Run the proxy. Prints the DATABASE_URL to give the app, with the password\n"
        "masked. SIGTERM or SIGINT lets open transactions finish, and a second one\n"
        "cancels them. SIGHUP reloads policies, certificates and the upstream.",
    )
    _add_settings(serve, {})
    serve.set_defaults(start=_serve)

    run = commands.add_parser(
        "run",
        help="run a command with a private proxy in front of its DATABASE_URL",
        usage="%(prog)s [options] -- CMD [ARG ...]",
        description="Run CMD with DATABASE_URL pointing at a private proxy in front of the old\n"
        "value. Passes on signals and the exit status.",
    )
    _add_settings(run, _RUN_DEFAULTS)
    run.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(start=_run)

    demo = commands.add_parser(
        "demo",
        help="show what the proxy does, on a scratch Postgres",
        description="Show a runaway query, a lock pile-up, a vanished client and an app whose\n"
        "pool fills up on a scratch Postgres, each with and without the proxy.",
    )
    demo.add_argument("--keep", action="store_true", help="leave both up and print a psql line")
    demo.set_defaults(start=_demo)
    _add_policy_commands(commands.add_parser)
    _add_incident_commands(commands.add_parser)
    return parser


def _add_policy_commands(add: Callable[..., _Parser]) -> None:
    check = add(
        "check",
        help="validate settings and policies without connecting",
        usage="%(prog)s [options]",
        description="Validate the settings and tenant files that serve would use. Exits with 0\n"
        "if they are valid, else with 2 and the file, key and fix of each problem.",
    )
    _add_settings(check, {})
    check.set_defaults(start=_check)

    explain = add(
        "explain",
        help="show the tenant, route and budget that a statement would get",
        usage="%(prog)s --user USER [options] SQL",
        description="Show the tenant, route and budget that SQL would get as the first statement\n"
        "of a session, and the rule that gave each value. Connects to nothing.",
    )
    explain.add_argument("sql", metavar="SQL", help="the statement, with its tags")
    explain.add_argument("--user", required=True, help="the user that logs in")
    explain.add_argument("--database", help="the database (default: the user's name)")
    explain.add_argument(
        "--application-name", default="", metavar="NAME", help="the route, where no tag gives one"
    )
    _add_settings(explain, {})
    explain.set_defaults(start=_explain)

    top = add(
        "top",
        help="watch a running proxy",
        description="A live view of running proxies: queries, sessions, blockers and tenants.",
        epilog=legends.TOP,
    )
    top.set_defaults(start=_top)
    advise = add(
        "advise",
        help="suggest a budget for each query and route of a tenant",
        description="Print policy TOML with a budget for each query and route, from the latencies\n"
        "that running proxies have seen.",
    )
    advise.add_argument("--tenant", required=True, help="the tenant's name")
    advise.add_argument(
        "--percentile", type=_percentile, default=99.0, help="of latencies to go by (default: 99)"
    )
    advise.set_defaults(start=_advise)
    for parser in (top, advise):
        _add_replicas(parser)


def _add_incident_commands(add: Callable[..., _Parser]) -> None:
    subjects = "".join(f"\n  {name:12}{meaning}" for name, meaning in _SUBJECTS.items())
    show = add(
        "show",
        help=f"show the {', '.join(_SUBJECTS)} of running proxies",
        description=f"Show what running proxies see, added up:\n{subjects}",
        add_help=False,
    )
    show.add_argument("-h", "--help", action=_ShowHelp, nargs=0, help="show this help and exit")
    show.add_argument(
        "subject",
        type=str.lower,
        choices=_SUBJECTS,
        metavar="|".join(_SUBJECTS),
        help="what to show",
    )
    show.add_argument("--json", action="store_true", help="print a list of objects")
    show.add_argument("--all", action="store_true", help="also rows that do not fit the screen")
    show.set_defaults(start=_show)

    cancel = add(
        "cancel",
        help="stop a query, route, tenant or session, and keep it out for a while",
        description="Stop the statements that fit all that you give, on every replica. They get\n"
        "error 57014. Each replica logs the cancel with your address. Exits with 1\n"
        "unless every replica confirms it, and is safe to run again.",
    )
    for flag, metavar, meaning in (
        ("--query", "ID", "a fingerprint, from show queries"),
        ("--route", "NAME", "a route, or '(none)'"),
        ("--tenant", "NAME", "a tenant"),
        ("--session", "ID", "from show sessions; alone, it also rolls back an idle transaction"),
    ):
        cancel.add_argument(flag, metavar=metavar, action="append", help=meaning)
    cancel.add_argument(
        "--for",
        dest="period",
        metavar="DURATION",
        help="also refuse new ones with 53000 for this long, such as 15m; 0s lifts that",
    )
    cancel.set_defaults(start=_cancel)
    for parser in (show, cancel):
        _add_replicas(parser)


def _add_replicas(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metrics",
        metavar="ADDRESSES",
        help="each replica's metrics address, with commas between, or a name that has them all, "
        "up to 256. A replica gets 2s to respond and 6s more to answer (default: 127.0.0.1:9433)",
    )
    parser.add_argument(
        "--admin-token",
        metavar="TOKEN",
        help="the proxy's admin_token (default: on its own machine, read from its file in "
        "$RUNTIME_DIRECTORY or the folder for temporary files)",
    )
    parser.add_argument("--config", metavar="FILE", help="the proxy's TOML file of settings")


def _percentile(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text.lower().removeprefix("p").removesuffix("%"))) <= 100:
            return number
    raise argparse.ArgumentTypeError("write a number above 0 and at most 100, such as 99.9")


def _add_settings(parser: argparse.ArgumentParser, defaults: Mapping[str, str]) -> None:
    parser.epilog = _SETTINGS_HELP
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for setting in SETTINGS:
        default = defaults.get(setting.name, setting.default)
        text = f"{setting.meaning} (default: {default})" if default else setting.meaning
        if setting.alone:
            parser.add_argument(
                setting.flag, nargs="?", const=setting.alone, metavar=setting.metavar, help=text
            )
        elif setting.metavar:
            parser.add_argument(setting.flag, metavar=setting.metavar, help=text)
        else:
            parser.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=text)


def _unknown_argument(word: str, command: str | None) -> str:
    fix = f"see pgdeadline {command} --help" if command else "see pgdeadline --help"
    if not word.startswith("-"):
        if command == "cancel":
            return "what to cancel needs a flag: write --query ID, --route, --tenant or --session"
        if "://" in word:
            return "a URL needs a flag: write --upstream URL"
        if "=" in word:
            return "keywords need a flag and quotes: write --upstream 'host=HOST port=PORT'"
        return f'unexpected argument "{word}": {fix}'
    flag = word.partition("=")[0]
    flags = ["--config", *(setting.flag for setting in SETTINGS)]
    if command in ("serve", "run", "check", "explain") and (
        meant := closest(flag, flags, cutoff=0.7)
    ):
        fix = "put it after the command" if meant == flag else f"did you mean {meant}?"
    return f"unknown option {flag}: {fix}"


def _settings(arguments: argparse.Namespace, command: Sequence[str] = ()) -> Settings:
    settings = load_settings(vars(arguments), os.environ, arguments.config, command)
    set_up_logging(settings.log_format, settings.log_level)
    return settings


def _serve(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    from pgdeadline.cli.serve import serve

    def read_again() -> Settings:
        if arguments.config is not None and not os.path.isfile(arguments.config):
            raise CommandError(f"--config {arguments.config}: not a file that can be read again")
        return load_settings(vars(arguments), os.environ, arguments.config)

    return serve(settings, read_again)


def _run(arguments: argparse.Namespace) -> int:
    words: list[str] = arguments.words
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise CommandError("no command to run: write pgdeadline run -- CMD")
    settings = _settings(arguments, command)
    from pgdeadline.cli.run import run

    return run(settings, command)


def _check(arguments: argparse.Namespace) -> int:
    from pgdeadline.cli.check import check

    return check(vars(arguments), os.environ, arguments.config)


def _explain(arguments: argparse.Namespace) -> int:
    from pgdeadline.cli.explain import explain
    from pgdeadline.net.reload import load_policies

    folder, timeout, protect = (
        load_value(name, vars(arguments), os.environ, arguments.config)
        for name in ("policies", "timeout", "protect")
    )
    database = arguments.database or arguments.user
    policies = load_policies(folder, timeout)
    return explain(
        policies, arguments.user, database, arguments.application_name, arguments.sql, protect
    )


def _replicas(arguments: argparse.Namespace) -> "Replicas":
    addresses, token = load_replicas(vars(arguments), os.environ, arguments.config)
    from pgdeadline.cli.status_client import Replicas

    return Replicas(addresses, token)


def _top(arguments: argparse.Namespace) -> int:
    replicas = _replicas(arguments)
    from pgdeadline.cli.top import top

    return top(replicas)


def _advise(arguments: argparse.Namespace) -> int:
    replicas = _replicas(arguments)
    from pgdeadline.cli.advise import advise

    return advise(replicas, arguments.tenant, arguments.percentile)


def _show(arguments: argparse.Namespace) -> int:
    replicas = _replicas(arguments)
    from pgdeadline.cli.show import show

    return show(replicas, arguments.subject, arguments.json, arguments.all)


def _cancel(arguments: argparse.Namespace) -> int:
    from pgdeadline.cli.aim import read_aim, read_period
    from pgdeadline.cli.cancel import cancel

    aim, seconds = read_aim(vars(arguments)), read_period(arguments.period)
    return cancel(*load_replicas(vars(arguments), os.environ, arguments.config), aim, seconds)


def _demo(arguments: argparse.Namespace) -> int:
    from pgdeadline.cli.demo import demo

    return demo(keep=arguments.keep)
