"""What all sessions of a process share, and what one session knows from its login."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Final

from pgdeadline.policy.gate import Gatekeeper, Gates
from pgdeadline.policy.policies import Policies
from pgdeadline.session.tally import Tally
from pgdeadline.wire import quick

MAX_PID: Final = 2**22  # Linux's PID_MAX_LIMIT; other systems stay far below it


class UpstreamTraits:
    """What sessions have found out about the server that they lead to."""

    def __init__(self) -> None:
        self._makes_up_keys = False

    def note_key(self, pid: int) -> bool:
        """Whether it makes up keys. One in a thousand of those looks real, so we remember."""
        self._makes_up_keys |= pid > MAX_PID
        return self._makes_up_keys


@dataclass(slots=True)
class Context:
    """The caller sets the fields. Sessions only call the objects in them."""

    cancel_grace: float = 0.05
    give_up_after: float = 1.0
    goodbye_grace: float = 0.25
    epoch: float = 0.0  # Unix time minus `now`
    upstream: UpstreamTraits = field(default_factory=UpstreamTraits)
    gates: Gatekeeper = field(default_factory=Gates)
    random: Callable[[], float] = field(default_factory=lambda: Random().random)  # for jitter
    tally: Tally = field(default_factory=Tally)
    policies: Policies = field(default_factory=Policies)  # replaced by a reload


class Backend:
    """The other end of one session."""

    def __init__(self, key: bytes, replication: bool, upstream: UpstreamTraits) -> None:
        self.key: Final = key  # empty if the server sent none, and then nothing can be cancelled
        self.pid: Final = quick.backend_pid(key)
        self.replication: Final = replication  # it takes no extended messages
        self._pooled = upstream.note_key(self.pid)
        self._answers_flush = False

    def answers_flush(self) -> bool:
        """Whether it has been seen to, since the last error or notice. Some poolers do not."""
        return self._answers_flush

    def note_unsynced_reply(self) -> None:
        self._answers_flush = True

    def note_forced_flush(self) -> None:
        """An error or notice takes the replies before it along, so those proved nothing."""
        self._answers_flush = False

    def is_pooled(self) -> bool:
        return self._pooled

    def note_real_pid(self, pid: bytes) -> None:
        """What pg_backend_pid() gave."""
        self._pooled |= pid != b"%d" % self.pid
