import contextlib
import os
import signal
import sys

from tests.support import wire
from tests.support.proxy import Proxy
from tests.support.wait import wait_until


class RiggedProxy(Proxy):
    """Runs the Python in `prelude` first, and the whole command behind `prefix`."""

    def __init__(self, upstream, *flags, prelude="", prefix=()):
        super().__init__(upstream, *flags)
        self._prelude, self._prefix = prelude, prefix

    def _spawn(self, command, **popen):
        code = f"{self._prelude}\nimport runpy\nrunpy.run_module('pgdeadline', run_name='__main__')"
        super()._spawn([*self._prefix, sys.executable, "-c", code, *command[3:]], **popen)


def wait_running(postgres, pid):
    sql = "SELECT state = 'active' FROM pg_stat_activity WHERE pid = %s"
    wait_until(lambda: postgres.value(sql, [pid]))


def wait_gone(postgres, pid, timeout=10):
    sql = "SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = %s"
    wait_until(lambda: postgres.value(sql, [pid]), timeout, f"backend {pid} to end")


def assert_unknown(replies):
    """For all that came until the connection closed."""
    assert (replies.error["V"], replies.error["C"]) == ("FATAL", "08007")
    assert replies.kinds.endswith("E") and "Z" not in replies.kinds


def refusal(proxy, password=None):
    try:
        wire.connect(proxy.host, proxy.port, "postgres", password).close()
    except wire.Refused as refused:
        return refused.fields
    return None


@contextlib.contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def resident_megabytes(proxy):
    return proxy.metrics().total("process_resident_memory_bytes") / 1e6
