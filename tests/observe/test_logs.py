import json
import subprocess
import sys

SCRIPT = r"""
import logging, sys
from pgdeadline.observe.logs import set_up_logging
set_up_logging(sys.argv[1], "info")
log = logging.getLogger("pgdeadline")
log.debug("hidden")
fields = {"route": 'a b"\n\x1b[2J\x9b\u202e\udc80é', "pid": 7, "budget": float("inf"), "level": "x"}
log.warning("stopped %s", "one\ntwo", extra={"fields": fields})
try:
    raise ValueError("broken")
except ValueError:
    logging.getLogger("asyncio").exception("in a callback")
"""


def logged(log_format):
    done = subprocess.run([sys.executable, "-c", SCRIPT, log_format], capture_output=True)
    assert done.stdout == b""
    lines = done.stderr.decode().splitlines()
    assert all(line.isprintable() for line in lines)
    return lines


def test_text_keeps_each_record_on_one_line():
    stopped, failed = logged("text")
    assert stopped.partition(" ")[2] == (
        r'WARNING stopped one\ntwo route="a b\"\n\u001b[2J\x9b\u202e\udc80é" '
        "pid=7 budget=inf level=x"
    )
    assert "ERROR in a callback" in failed and "ValueError: broken" in failed


def test_json_gives_back_what_was_logged():
    stopped, failed = map(json.loads, logged("json"))
    assert stopped.pop("time").endswith("Z")
    assert stopped == {
        "level": "warning",
        "message": "stopped one\ntwo",
        "route": 'a b"\n\x1b[2J\x9b\u202e\udc80é',
        "pid": 7,
        "budget": None,
    }
    assert failed["exception"].endswith("ValueError: broken")


FLOOD = r"""
import logging, sys
from pgdeadline.observe.logs import set_up_logging
set_up_logging("json", "info")
for _ in range(10_000):
    logging.getLogger("pgdeadline").warning("x" * 200)
print("done", flush=True)
sys.stdin.read()
"""


def flood():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", FLOOD], **pipes)


def test_a_log_that_nobody_reads_stalls_neither_the_work_nor_the_exit():
    with flood() as process:
        assert process.stdout.readline() == b"done\n"
        process.stdin.close()
        assert process.wait(20) == 0


def test_lines_that_found_no_room_are_counted():
    with flood() as process:
        assert process.stdout.readline() == b"done\n"
        for written, line in enumerate(map(json.loads, process.stderr)):
            if line["message"] == "dropped log lines":
                assert written + line["count"] == 10_000
                return
    raise AssertionError("nothing was dropped")
