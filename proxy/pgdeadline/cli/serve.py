"""`pgdeadline serve`, and the running proxy that `pgdeadline run` shares with it."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final, NamedTuple

import uvloop

from pgdeadline.cli.errors import CommandError
from pgdeadline.cli.reread import follow
from pgdeadline.cli.settings import NEEDS_MONITOR, Settings, refuse_loop
from pgdeadline.net.collector import Collector
from pgdeadline.net.config import Address, Upstream
from pgdeadline.net.handover import OtherProxy, Port
from pgdeadline.net.monitor import Monitor
from pgdeadline.net.reload import Folder, Reloader
from pgdeadline.net.server import Proxy
from pgdeadline.net.token_file import admin_token
from pgdeadline.net.workers.parent import Parent, WorkerFailed
from pgdeadline.observe.logs import printable
from pgdeadline.policy.policies import Policies
from pgdeadline.wire import framing

_COMPILE: Final = (
    "with a C compiler and Python's headers, and without --editable or PGDEADLINE_PLAIN_PYTHON, "
    "install it again by pip install --force-reinstall --no-cache-dir -v, which shows any failure"
)

log = logging.getLogger("pgdeadline")


class Running(NamedTuple):
    address: Address  # for clients
    drain: Callable[[asyncio.Event], Awaitable[None]]
    adopt_upstream: Callable[[Upstream], None]


def serve(settings: Settings, read_again: Callable[[], Settings]) -> int:
    for problem in settings.warnings:
        log.warning("the settings file looks wrong", extra={"fields": {"problem": problem}})
    raise_file_limit()
    uvloop.run(_serve(settings, read_again))
    return 0


async def _serve(settings: Settings, read_again: Callable[[], Settings]) -> None:
    config = settings.config
    proxy: Proxy | Parent
    if config.workers == 1:
        proxy = Proxy(config)
    else:
        proxy = Parent(config, settings.log_format, settings.log_level)
    stop, hurry, reload, reread = (asyncio.Event() for _ in range(4))
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())

    def hang_up() -> None:
        reload.set()
        reread.set()
        proxy.reload_certificates()

    loop.add_signal_handler(signal.SIGHUP, hang_up)
    async with running(proxy, logging.INFO, reload, str(config.upstream)) as up:
        _warn_if_plain_python()
        following = asyncio.create_task(follow(settings, read_again, reread, up.adopt_upstream))
        url = settings.url.through(up.address, os.environ, settings.config).masked()
        print(f"DATABASE_URL={printable(str(url))}", flush=True)
        await stop.wait()
        following.cancel()
        log.info("draining")
        await up.drain(hurry)
        log.info("stopping")
    # Closing the loop removes its handlers, and a late signal must not change the exit status.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))


def _warn_if_plain_python() -> None:
    if framing.__file__.endswith(".py"):
        log.warning("running as plain Python, which is slower", extra={"fields": {"fix": _COMPILE}})


@contextlib.asynccontextmanager
async def running(
    proxy: Proxy | Parent, log_level: int, reload: asyncio.Event | None = None, purpose: str = ""
) -> AsyncIterator[Running]:
    """Keeps a proxy and its metrics up.

    It takes over from a proxy with the same `purpose`. Without one, it matches no other.
    """
    config = proxy.config
    purpose = purpose or os.urandom(16).hex()
    refuse_loop(config)
    draining = False
    policies = Policies()

    async def adopt(loaded: Policies) -> None:
        nonlocal policies
        policies = loaded
        await _adopt(proxy, loaded)

    async with contextlib.AsyncExitStack() as stack:
        if config.policies is not None:
            folder = Folder(config.policies, config.timeout)
            reloader = Reloader(folder, proxy.tally, adopt)
            await reloader.load()
            stack.callback(asyncio.create_task(reloader.watch(reload or asyncio.Event())).cancel)
        stack.enter_context(Collector(proxy.holdings).running())
        clients = await _open("listen", config.listen, purpose, "choose another --listen")
        stack.callback(clients.close)
        takers = {clients: proxy.take}
        fields = {
            "listen": str(clients.address),
            "upstream": str(config.upstream),
            "sslmode": config.upstream.sslmode,
        }
        monitor = None
        if config.monitor is not None:
            monitor = Monitor(config.monitor, config.connect_timeout, proxy.overseer)
            for work in (monitor.run(), proxy.overseer.watch_for_waits(monitor.want)):
                stack.callback(asyncio.create_task(work).cancel)
        if config.metrics:
            # prometheus-client is slow to import, and `run` mostly does without it.
            from pgdeadline.net.control import Control
            from pgdeadline.observe.endpoint import Endpoint

            fix = "choose another --metrics, or --metrics off"
            web = await _open("metrics", config.metrics, f"{purpose} {clients.address}", fix)
            control = stack.enter_context(contextlib.closing(Control(proxy, monitor)))
            endpoint = Endpoint(
                control,
                stack.enter_context(admin_token(config.admin_token, web.address)),
                lambda: not draining and (isinstance(proxy, Proxy) or proxy.has_workers()),
                lambda name: policies.tenants[name].budget if name in policies.tenants else {},
            )
            stack.push_async_callback(endpoint.stop)
            stack.callback(web.close)
            takers[web] = endpoint.take
            fields["metrics"] = str(web.address)
        stack.push_async_callback(proxy.stop)
        stack.callback(clients.close)  # before the stop, so that nobody new is cut off by it
        await _start(proxy)
        for port, take in takers.items():
            port.accept(take)
        log.log(log_level, "listening", extra={"fields": fields})

        async def drain(hurry: asyncio.Event) -> None:
            nonlocal draining
            draining = True
            for port in takers:
                port.drain()
            await proxy.drain(hurry)

        def adopt_upstream(upstream: Upstream) -> None:
            proxy.adopt_upstream(upstream)
            if monitor is not None and config.monitor is config.upstream and upstream.user:
                monitor.adopt(upstream)
            for port in takers:  # the proxy that replaces this one will have the new upstream
                beside = "" if port is clients else f" {clients.address}"
                port.change_purpose(f"{upstream}{beside}")

        yield Running(clients.address, drain, adopt_upstream)


async def _adopt(proxy: Proxy | Parent, policies: Policies) -> None:
    if policies.needs_monitor and proxy.config.monitor is None:
        log.warning(NEEDS_MONITOR)
    await proxy.adopt(policies)


async def _start(proxy: Proxy | Parent) -> None:
    if isinstance(proxy, Proxy):
        proxy.begin()
        return
    try:
        await proxy.start()
    except WorkerFailed:
        raise CommandError("workers: one could not start: see the log above", status=1) from None


async def _open(name: str, address: Address, purpose: str, fix: str) -> Port:
    try:
        return await Port.open(address, purpose)
    except OSError as error:
        if isinstance(error, OtherProxy):
            fix = f"a pgdeadline with another upstream or listen has it; send it SIGTERM, or {fix}"
        # Python wraps the system's message in a longer one. Resolver codes are negative.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        problem = f"{name}: cannot listen on {address} ({cause or error}): {fix}"
        raise CommandError(problem, status=1) from None


def raise_file_limit() -> None:
    """Each client takes two sockets, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses an unlimited soft limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
