"""docs/protect.md: its command gives a runaway query the error that it shows."""

import re
import shlex
import time

from tests.manual.helpers import block
from tests.protect.live import WARM_UP, App
from tests.support.wait import wait_until


def outline(error):
    """Without the evidence, since the machine's load decides which rule is met first."""
    return re.sub(r"since .* \(tenant|query \w{12}", "", " ".join(error.split()))


def test_the_error_of_a_runaway_query(shared_postgres, start_proxy, servers):
    flags = shlex.split(block("protect.md", "pgdeadline serve"))[2:]
    app = servers.enter_context(App(start_proxy(shared_postgres("system"), *flags)))
    pool = app.pool(12)
    app.traffic(pool=pool)
    time.sleep(WARM_UP)
    app.workers("search", 10, "SELECT pg_sleep(9) /*route='shop'*/", pool=pool)
    error = wait_until(lambda: app.errors("search", "too many copies"))[0]
    assert outline(f"{error.diag.severity}: {error}") == outline(block("protect.md", "ERROR"))
