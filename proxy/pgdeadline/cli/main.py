"""The command line. Each command imports what it needs, so that none pays for the others."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Final, NoReturn

from pgdeadline.cli.errors import CommandError, closest
from pgdeadline.cli.settings import SETTINGS, Settings, load_settings
from pgdeadline.observe.logs import set_up_logging

_ABOUT: Final = """\
A Postgres proxy that stops queries when their deadline passes or their client
leaves. Give a statement a budget in a comment:

  SELECT pg_sleep(5) /*timeout='200ms'*/"""

_SETTINGS_HELP: Final = """\
A flag (--connect-timeout) beats the environment (PGDEADLINE_CONNECT_TIMEOUT),
which beats the file given with --config (connect_timeout). A DURATION needs a
unit: us, ms, s, min, h or d. "off" switches a limit off."""

_RUN_DEFAULTS: Final = {"listen": "a private address", "metrics": "off"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}: see {self.prog} --help")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        parser = _parser()
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:
            raise CommandError(_unknown_argument(unknown[0], arguments.command))
        if arguments.version:
            from importlib.metadata import version

            print(f"pgdeadline {version('pgdeadline')}")
            return 0
        if arguments.command is None:
            parser.print_help(sys.stderr)
            return 2
        return int(arguments.start(arguments))
    except CommandError as error:
        print(f"pgdeadline: {error}", file=sys.stderr)
        return error.status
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
        description="Run the proxy until SIGTERM or SIGINT. Prints the DATABASE_URL to give the\n"
        "app, with the password masked.",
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
        description="Show a runaway query, a lock pile-up and a vanished client on a scratch\n"
        "Postgres, each with and without the proxy.",
    )
    demo.add_argument("--keep", action="store_true", help="leave both up and print a psql line")
    demo.set_defaults(start=_demo)
    return parser


def _add_settings(parser: argparse.ArgumentParser, defaults: Mapping[str, str]) -> None:
    parser.epilog = _SETTINGS_HELP
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for setting in SETTINGS:
        default = defaults.get(setting.name, setting.default)
        text = f"{setting.meaning} (default: {default})" if default else setting.meaning
        if setting.metavar:
            parser.add_argument(setting.flag, metavar=setting.metavar, help=text)
        else:
            parser.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=text)


def _unknown_argument(word: str, command: str | None) -> str:
    fix = f"see pgdeadline {command} --help" if command else "see pgdeadline --help"
    if not word.startswith("-"):
        if "://" in word:
            return "a URL needs a flag: write --upstream URL"
        return f'unexpected argument "{word}": {fix}'
    flag = word.partition("=")[0]
    flags = ["--config", *(setting.flag for setting in SETTINGS)]
    if command in ("serve", "run") and (meant := closest(flag, flags, cutoff=0.7)):
        fix = "put it after the command" if meant == flag else f"did you mean {meant}?"
    return f"unknown option {flag}: {fix}"


def _settings(arguments: argparse.Namespace) -> Settings:
    settings = load_settings(vars(arguments), os.environ, arguments.config)
    set_up_logging(settings.log_format, settings.log_level)
    return settings


def _serve(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    from pgdeadline.cli.serve import serve

    return serve(settings)


def _run(arguments: argparse.Namespace) -> int:
    words: list[str] = arguments.words
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise CommandError("no command to run: write pgdeadline run -- CMD")
    settings = _settings(arguments)
    from pgdeadline.cli.run import run

    return run(settings, command)


def _demo(arguments: argparse.Namespace) -> int:
    from pgdeadline.cli.demo import demo

    return demo(keep=arguments.keep)
