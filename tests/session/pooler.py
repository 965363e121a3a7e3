"""A transaction pooler in front of the model, with the awkward traits of the real ones.

- A transaction waits for its backend, and a cancel does nothing meanwhile.
- Each backend is a fresh one, apart from the session's settings and the texts that it has cached.
- With `unequal`, its backends take turns, and each has those limits of its own.
- It keeps the client's named statements itself, even one whose Parse failed, and hangs up on a
  name that is used twice. It answers their Close, and the Parse of a cached text, at once: ahead
  of the rest of the batch, and whether or not that has failed.
- When its client leaves it drops the backend's connection, and forgets the cancel key.
"""

from itertools import count, cycle
from math import inf

from tests.session.model import report, strings, take_messages
from tests.support.wire import message, parse


class Pooler:
    def __init__(self, backend, queue_delay, ignores_flush, unequal):
        self.backend, self.ignores_flush = backend, ignores_flush
        self.output = bytearray()
        self.wake_at, self.exited = inf, False
        self.waits = []  # when each transaction began to queue, and when it got its backend
        self._queue_delay, self._unequal = queue_delay, cycle(unequal)
        self._backend_at = None  # while it neither has one nor waits for one
        self._input, self._messages = bytearray(), []
        self._names, self._cached = {}, set()
        self._fresh_names = (f"pooler_{number}" for number in count())

    def step(self, now, data=b""):
        backend = self.backend
        self._input += data
        taken = take_messages(self._input)
        self._messages += [each for each in taken if each.kind != "H" or not self.ignores_flush]
        if self._backend_at is None:
            while self._messages and self._messages[0].kind in "Hdcf":
                del self._messages[0]
            if self._messages:
                self._backend_at = now + self._queue_delay()
                self.waits.append((now, self._backend_at))
        if self._backend_at is None or now < self._backend_at:
            self.wake_at = inf if self._backend_at is None else self._backend_at
            return
        self._run(now, b"")
        while self._messages and backend.is_reading and not backend.exited:
            self._run(now, self._next_batch())
        self.wake_at = backend.wake_at
        self.exited |= backend.exited
        is_idle = backend.is_reading and backend.status == "I" and not backend.in_batch
        if is_idle and not backend.closed:
            self._release()

    def has_backend(self):
        return self._backend_at is not None

    def cancel(self, now):
        if self._backend_at is None:
            return "idle"
        if now < self._backend_at:
            return "queued"
        return "lost" if self.backend.closed else self.backend.cancel(now)

    def hang_up(self, reset):
        self._messages.clear()
        self._backend_at = 0.0
        self.backend.hang_up(reset=True)

    def _run(self, now, data):
        self.backend.step(now, data)
        self.output += self.backend.output
        self.backend.output.clear()
        self._cached |= {text for name, text in self.backend.statements.items() if name}

    def _next_batch(self):
        batch = b""
        while self._messages:
            each = self._messages.pop(0)
            batch += self._translate(*each)
            if each.kind in "QS":
                break
        return batch

    def _translate(self, kind, body):
        """The backend gets each named Parse and Bind under a name that is never used again."""
        first, second = strings(body)
        if kind == "C" and first[0] == "S" and first[1:]:
            self._names.pop(first[1:], None)
            self.output += message("3")
            return b""
        if kind == "P" and first:
            if first in self._names:
                self.output += report("E", "FATAL", "08P01", "prepared statement name is in use")
                self.hang_up(reset=True)
                return b""
            self._names[first] = second
            if second in self._cached:
                self.output += message("1")
                return b""
            return parse(second, next(self._fresh_names))
        if kind == "B" and second in self._names:
            name = next(self._fresh_names)
            self.backend.statements[name] = self._names[second]  # parsed without the client seeing
            body = f"{first}\0{name}".encode() + body[len(first) + 1 + len(second) :]
        return message(kind, body)

    def _release(self):
        backend = self.backend
        assert not backend.local, f"the next client gets {backend.local}"
        assert backend.session == backend.own_limits(), f"a limit leaks: {backend.session}"
        assert not backend.timer_pending, "a late timer hits the next client"
        backend.statements.clear()
        backend.become(next(self._unequal, backend.session))
        self._backend_at = None
