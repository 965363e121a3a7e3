"""psql as a scripted client, so that the demo needs no driver."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from pgdeadline.cli.scratch.cluster import SUPERUSER, Cluster
from pgdeadline.cli.scratch.system import ScratchError, clean_env

SUCCESS = "00000"
_END = "-- SQLSTATE "


@dataclass(frozen=True, slots=True)
class Reply:
    seconds: float
    sqlstate: str = SUCCESS
    text: str = ""


class Psql:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    def send(self, sql: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{sql};\n\\echo '{_END}':SQLSTATE\n".encode())

    async def attempt(self, sql: str) -> Reply:
        """Runs a statement that may fail, and times it."""
        assert self._process.stdout
        started = time.monotonic()
        self.send(sql)
        text = ""
        while line := (await self._process.stdout.readline()).decode(errors="replace"):
            if line.startswith(_END):
                return Reply(time.monotonic() - started, line[len(_END) :].strip(), text.strip())
            text += line
        raise ScratchError(f"psql ended: {text.strip()}")

    async def execute(self, sql: str) -> str:
        reply = await self.attempt(sql)
        if reply.sqlstate != SUCCESS:
            raise ScratchError(f"{sql} failed: {reply.text}")
        return reply.text

    async def kill(self) -> None:
        """Ends it as a crash would: no cancel request and no Terminate."""
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


@asynccontextmanager
async def psql(cluster: Cluster, port: int, database: str) -> AsyncIterator[Psql]:
    """A logged-in session with a cluster, or with a proxy in front of it."""
    process = await asyncio.create_subprocess_exec(
        cluster.programs["psql"],
        *("--no-psqlrc", "--no-password", "--quiet", "--no-align", "--tuples-only"),
        *(f"--host={cluster.host}", f"--port={port}", f"--username={SUPERUSER}", database),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=clean_env() | {"PGPASSWORD": cluster.password, "PGGSSENCMODE": "disable"},
        start_new_session=True,
    )
    session = Psql(process)
    try:
        await session.execute("SELECT")
        yield session
    finally:
        await session.kill()
