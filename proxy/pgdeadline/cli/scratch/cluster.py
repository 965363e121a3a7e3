"""A Postgres cluster on loopback that leaves nothing behind."""

import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from pgdeadline.cli.scratch.programs import Programs
from pgdeadline.cli.scratch.system import (
    ScratchError,
    as_server,
    free_port,
    hand_over,
    last_lines,
    run,
)

SUPERUSER = "postgres"
_HBA = "local all all scram-sha-256\nhost all all 127.0.0.1/32 scram-sha-256\n"
_START_TIMEOUT = 60.0
_PORT_ATTEMPTS = 5

# Waits until its input ends, which it does however we exit, `kill -9` included. The retries
# are for an initdb that was still writing.
_JANITOR = """
read -r _
"$1" stop --mode=immediate --pgdata="$2/data"
for _ in 1 2 3 4 5; do rm -rf "$2" && break; sleep 1; done
"""


class Cluster:
    """Runs inside `with`. Its superuser has a random password.

    `files` are written into `folder`, readable only by the server; `{folder}` in a setting's
    value stands for that folder.
    """

    host = "127.0.0.1"

    def __init__(
        self,
        programs: Programs,
        settings: Mapping[str, object] | None = None,
        hba: str = _HBA,
        files: Mapping[str, str] | None = None,
    ) -> None:
        self.programs = programs
        self.password = secrets.token_hex(12)
        self.port = 0
        self._settings = {
            "listen_addresses": self.host,
            "unix_socket_directories": "{folder}",
            "hba_file": "{folder}/pg_hba.conf",
            "shared_buffers": "32MB",
            "fsync": "off",
            "jit": "off",
            **(settings or {}),
        }
        self._files = {"pg_hba.conf": hba, "password": self.password, **(files or {})}
        self._postmaster: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        # Not $TMPDIR, which may be closed to the server's user or too long for a socket's path.
        self.folder = Path(tempfile.mkdtemp(prefix="pgdeadline-", dir="/tmp"))
        self.log_path = self.folder / "postgres.log"
        self._log = self.log_path.open("ab")
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "janitor", self.programs["pg_ctl"], self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **as_server(),
        )
        try:
            self._write_files()
            self._create_data()
            self._start_on_free_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop(signal.SIGQUIT)
        finally:
            self._janitor.communicate(b"\n")
            self._log.close()

    @property
    def pid(self) -> int:
        assert self._postmaster, "the server is not running"
        return self._postmaster.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def start(self) -> None:
        """Starts the server, or after `stop` starts it again on the same port."""
        data = self.folder / "data"
        options = [f"--config-file={self.folder}/postgresql.conf", f"--port={self.port}"]
        self._postmaster = subprocess.Popen(
            [self.programs["postgres"], "-D", data, *options],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            **as_server(),
        )
        deadline = time.monotonic() + _START_TIMEOUT
        while self._postmaster.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                status = (data / "postmaster.pid").read_text().split()
                if status[:1] == [str(self.pid)] and status[-1] == "ready":
                    return
            time.sleep(0.02)
        raise ScratchError(f"Postgres did not start: {last_lines(self.log())}")

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT is Postgres's fast shutdown, and SIGQUIT its immediate one."""
        if self._postmaster:
            self._postmaster.send_signal(how)
            self._postmaster.send_signal(signal.SIGCONT)
            self._postmaster.wait()
            self._postmaster = None

    def _write_files(self) -> None:
        lines = []
        for name, value in self._settings.items():
            text = str(value).replace("{folder}", str(self.folder))
            quoted = text.replace("\\", "\\\\").replace("'", "''")
            lines.append(f"{name} = '{quoted}'\n")
        try:
            for name, text in {**self._files, "postgresql.conf": "".join(lines)}.items():
                (self.folder / name).touch(mode=0o600)
                (self.folder / name).write_text(text)
        finally:
            hand_over(self.folder)

    def _create_data(self) -> None:
        run(
            self.programs["initdb"],
            f"--pgdata={self.folder}/data",
            f"--username={SUPERUSER}",
            f"--pwfile={self.folder}/password",
            *("--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"),
            **as_server(),
        )

    def _start_on_free_port(self) -> None:
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            self.port = free_port()
            try:
                return self.start()
            except ScratchError:
                if not attempts_left or "Address already in use" not in self.log():
                    raise
