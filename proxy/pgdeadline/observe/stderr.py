"""Writes log lines from a thread, so that a full or blocked standard error stalls nothing."""

import contextlib
import logging
import os
import queue
import select
import signal
import threading
import time
from typing import Final

MAX_QUEUED_LINES: Final = 2000
_WAIT_AT_EXIT: Final = 1.0
_STDERR: Final = 2


class StderrHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(MAX_QUEUED_LINES)
        self._dropped = 0
        # It inherits the mask. `run` waits for signals, and would lose any that this thread took.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(self._line(record))
        except queue.Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        until = time.monotonic() + _WAIT_AT_EXIT
        while self._lines.unfinished_tasks and time.monotonic() < until:
            time.sleep(0.002)

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _write_lines(self) -> None:
        reported = 0
        while True:
            _write(self._lines.get())
            if self._lines.empty() and (count := self._dropped - reported):
                reported += count
                fields = {"count": count, "cause": "standard error was not being read"}
                note = {"msg": "dropped log lines", "levelname": "WARNING", "fields": fields}
                _write(self._line(logging.makeLogRecord(note)))
            self._lines.task_done()


def _write(line: bytes) -> None:
    # Not through sys.stderr: a thread that is stuck holding its lock would block the exit.
    with contextlib.suppress(OSError):
        while line:
            try:
                line = line[os.write(_STDERR, line) :]
            except BlockingIOError:
                select.select([], [_STDERR], [])
