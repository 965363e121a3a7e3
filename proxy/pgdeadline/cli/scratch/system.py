"""Running other programs: as whom, with what environment, and on which port."""

import os
import pwd
import socket
import subprocess
from pathlib import Path
from typing import Any


class ScratchError(Exception):
    """No scratch server could be set up. The message says why, in words for the user."""


def server_user() -> pwd.struct_passwd | None:
    """Who runs servers, if not we ourselves: Postgres and PgBouncer refuse to run as root.

    Not `postgres`, which can read the machine's real clusters.
    """
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def clean_env() -> dict[str, str]:
    """Our environment without what would aim a program at the user's real database."""
    return {k: v for k, v in os.environ.items() if not k.startswith("PG") and k != "DATABASE_URL"}


def as_server() -> dict[str, Any]:
    """Popen arguments for a server's process."""
    # The server's user may not be able to enter our working folder. A session of its own keeps
    # Ctrl-C away from it, so that we choose the order in which things stop.
    arguments: dict[str, Any] = {
        "cwd": "/",
        "env": clean_env() | {"LC_ALL": "C"},
        "start_new_session": True,
    }
    if user := server_user():
        arguments |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    return arguments


def hand_over(folder: Path) -> None:
    """Gives a private folder and its files to the server's user."""
    if user := server_user():
        for path in [*folder.iterdir(), folder]:
            os.chown(path, user.pw_uid, user.pw_gid)


def run(*command: str | Path, timeout: float = 600, **popen: Any) -> str:
    """Runs a program to its end and returns what it printed."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            **popen,
        )
    except OSError as error:
        raise ScratchError(f"cannot run {name}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise ScratchError(f"{name} did not finish in {timeout:g} s") from error
    if done.returncode:
        raise ScratchError(f"{name} failed: {last_lines(done.stderr or done.stdout)}")
    return str(done.stdout)


def last_lines(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-4:])


def free_port() -> int:
    """A loopback port that is free now. Someone else may still take it first."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
