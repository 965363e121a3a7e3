"""`pgdeadline serve`, and the running proxy that `pgdeadline run` shares with it."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
from collections.abc import AsyncIterator

import uvloop

from pgdeadline.cli.errors import CommandError
from pgdeadline.cli.settings import Settings, refuse_loop
from pgdeadline.net.config import Address, Config
from pgdeadline.net.server import Proxy
from pgdeadline.observe.logs import printable

log = logging.getLogger("pgdeadline")


def serve(settings: Settings) -> int:
    raise_file_limit()
    uvloop.run(_serve(settings))
    return 0


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    async with running(settings.config, logging.INFO, hangup) as address:
        url = settings.url.through(address, os.environ, settings.config).masked()
        print(f"DATABASE_URL={printable(str(url))}", flush=True)
        await stop.wait()
        log.info("stopping")


@contextlib.asynccontextmanager
async def running(
    config: Config, log_level: int, reload: asyncio.Event | None = None
) -> AsyncIterator[Address]:
    """Keep a proxy and its metrics endpoint up. Gives the address that clients connect to."""
    refuse_loop(config)
    proxy = Proxy(config)
    await proxy.load_policies()
    gc.freeze()  # so that no collection has to walk thousands of tenants
    ready = False
    fields = {"upstream": str(config.upstream.address), "sslmode": config.upstream.sslmode}
    async with contextlib.AsyncExitStack() as stack:
        if config.metrics:
            # prometheus-client is slow to import, and `run` mostly does without it.
            from pgdeadline.net.status import Status
            from pgdeadline.observe.endpoint import Endpoint

            status = Status(proxy.tally, proxy.sessions)
            stack.callback(status.close)
            endpoint = Endpoint(status.snapshot, lambda: ready)
            try:
                port = await endpoint.start(config.metrics.host, config.metrics.port)
            except OSError as error:
                fix = "choose another --metrics, or --metrics off"
                raise _cannot_bind("metrics", config.metrics, error, fix) from None
            stack.push_async_callback(endpoint.stop)
            fields["metrics"] = str(Address(config.metrics.host, port))
        try:
            address = await proxy.start()
        except OSError as error:
            raise _cannot_bind("listen", config.listen, error, "choose another --listen") from None
        stack.push_async_callback(proxy.stop)
        stack.callback(asyncio.create_task(proxy.watch_policies(reload or asyncio.Event())).cancel)
        log.log(log_level, "listening", extra={"fields": {"listen": str(address), **fields}})
        ready = True
        try:
            yield address
        finally:
            ready = False


def _cannot_bind(name: str, address: Address, error: OSError, fix: str) -> CommandError:
    # The event loop wraps the system's words in a sentence of its own; resolver codes are negative.
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return CommandError(f"{name}: cannot listen on {address} ({cause or error}): {fix}", status=1)


def raise_file_limit() -> None:
    """Each client takes two sockets, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses an unlimited soft limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
