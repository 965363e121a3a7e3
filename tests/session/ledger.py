"""What a client can conclude from its own messages and their replies."""

import re

from tests.session.model import bare, take_messages

_ANSWERS = {"P": "1E", "B": "2E", "C": "3E", "D": "nE", "E": "CE", "Q": "Z", "S": "Z"}
_MEANWHILE = {"E": "GN", "Q": "CEGN", "S": "EN"}


class Ledger:
    """Fails on a reply that is not owed."""

    def __init__(self, sent, replies):
        self.committed, self.undone = [], []
        self.owed = False  # a request has no answer yet
        self._pending, self._savepoints, self._doomed = [], [], False
        replies = [each for each in replies if each.kind != "E" or each.fields["S"] != "FATAL"]
        skipping = copying = False
        parsed = ""
        for request in take_messages(bytearray(sent)):
            kind = request.kind
            copying &= kind in "SH"
            skipping &= kind != "S" or copying
            if skipping or copying or kind not in _ANSWERS:
                continue
            if kind == "P":
                parsed = request.body.split(b"\0")[1].decode()
            text = request.body[:-1].decode() if kind == "Q" else parsed
            commands, failed = [bare(sql) for sql in text.split(";")], False
            while True:
                if not replies:
                    self.owed = True
                    return
                reply = replies.pop(0)
                assert reply.kind in _ANSWERS[kind] + _MEANWHILE.get(kind, ""), (request, reply)
                assert not failed or reply.kind == "Z", (request, reply)
                failed |= reply.kind == "E"
                copying |= reply.kind == "G"
                self._note(reply, commands)
                if reply.kind in _ANSWERS[kind]:
                    break
            skipping = failed and kind not in "QS"
        # A timer that fires as an unsynced statement ends is reported ahead of the next message.
        assert [each.kind for each in replies] in ([], ["E"] * (not skipping)), replies

    def _note(self, reply, commands):
        if reply.kind == "E":
            self._doomed = True
        elif reply.kind == "Z" and reply.body == b"I":
            self._end(not self._doomed)
        elif reply.kind == "C":
            tag, sql = reply.body[:-1].decode(), commands.pop(0)
            if written := re.fullmatch(r"INSERT 0 (\d+)", tag):
                self._pending.append(int(written[1]))
            elif tag == "SAVEPOINT":
                self._savepoints.append(len(self._pending))
            elif tag == "RELEASE":
                del self._savepoints[-1:]
            elif tag == "ROLLBACK" and sql.startswith("ROLLBACK TO"):
                keep = self._savepoints[-1] if self._savepoints else 0
                self.undone += self._pending[keep:]
                self._pending, self._doomed = self._pending[:keep], False
            elif tag in ("COMMIT", "ROLLBACK"):
                self._end(tag == "COMMIT")

    def _end(self, commit):
        (self.committed if commit else self.undone).extend(self._pending)
        self._pending, self._savepoints, self._doomed = [], [], False
