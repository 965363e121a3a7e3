"""A child process whose output goes to files, so that it never blocks on a full pipe."""

import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.wait import wait_until


class Process:
    """Runs inside `with`. A subclass's `_start` calls `_spawn` and waits until it is ready."""

    process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="pgdeadline-", dir="/tmp"))
        try:
            self._start()
        except BaseException:
            self.stop()
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def _spawn(self, command, **popen):
        with open(self.folder / "stdout", "wb") as out, open(self.folder / "stderr", "wb") as err:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **popen
            )
        self.pid = self.process.pid

    def _wait_for(self, condition):
        """The condition's value, or a false one if the process ends first."""
        wait_until(lambda: condition() or self.process.poll() is not None, 60, "the start")
        return condition()

    def output(self):
        return (self.folder / "stdout").read_text(errors="replace")

    def log(self):
        return (self.folder / "stderr").read_text(errors="replace")

    def stop(self, how=signal.SIGTERM, timeout=10):
        """Signals the process, kills it if need be, and returns its exit status."""
        if self.process is None:
            return None
        self.process.send_signal(how)
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
