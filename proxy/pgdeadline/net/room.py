"""One session's share of the process's memory."""

from collections.abc import Callable

from pgdeadline.net.memory import Claim, Memory
from pgdeadline.wire.large import Large


class Room:
    """For the large messages of one direction. It lasts until each is written to the other side.

    A text waits its turn. A reply does not, since a backend that cannot write keeps its locks.
    """

    def __init__(
        self,
        memory: Memory,
        waits: bool,
        written: Callable[[], int | None],
        changed: Callable[[], None],
    ) -> None:
        self._memory = memory
        self._waits = waits
        self._written = written
        self._changed = changed
        self._message: Large | None = None
        self._claim: Claim | None = None
        self._may_read = True

    def may_read(self) -> bool:
        return self._may_read

    def is_unused(self) -> bool:
        return self._claim is None and self._may_read

    def is_stalled(self) -> bool:
        """Whether others wait for the room of a whole message that its receiver does not take."""
        return self._claim is not None and self._claim.expired

    def follow(self, message: Large | None, writing: bool) -> None:
        """`message` is the one that the session holds now."""
        claim, claimed = self._claim, self._message
        if claim is not None and claimed is not None:
            if claim.expired and not claimed.is_complete():
                claimed.drop()
            if claimed.dropped or (claimed is not message and not writing):
                self.release()
        if message is None or message.dropped or message.is_complete():
            self._may_read = True
            return
        if self._claim is None:
            self._ask(message)
        granted = self._claim is not None and self._claim.granted and self._message is message
        self._may_read = granted or message.dropped

    def release(self) -> None:
        if self._claim is not None:
            self._memory.release(self._claim)
        self._claim = self._message = None

    def _ask(self, message: Large) -> None:
        claim = Claim(message.size, self._moved, self._changed)
        if self._waits:
            self._memory.ask(claim)
        elif not self._memory.take(claim):
            message.drop()
            return
        self._claim, self._message = claim, message

    def _moved(self) -> int | None:
        message = self._message
        if message is None:
            return None
        if not message.is_complete():
            return message.received
        written = self._written()
        return None if written is None else message.size + written
