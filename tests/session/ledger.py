"""What a client can conclude from its own messages and their replies."""

from dataclasses import dataclass, field
from math import inf

from tests.session.model import bare, number_of, parameters, strings
from tests.support.wire import Message, Replies

_ANSWERS = {"P": "1E", "B": "2E", "C": "3E", "D": "nE", "E": "CE", "Q": "Z", "S": "Z"}
_MEANWHILE = {"E": "GN", "Q": "CEGN", "S": "EN"}


@dataclass
class Entry:
    """One message of the client's."""

    message: Message
    sent: float
    is_owed: bool = False  # the server does not ignore it
    replies: Replies = field(default_factory=Replies)
    replies_before: int = 0
    answered: float = inf


@dataclass
class Request:
    """A Query, a Sync, a Close, or the messages about one statement up to its Execute."""

    text: str
    sent: float  # its first message
    whole: float  # when the proxy could know that there was no more of it
    number: int = 0
    kinds: str = ""
    is_skipped: bool = False  # after an error
    replies: Replies = field(default_factory=Replies)
    answered: float = inf

    @property
    def commands(self):
        return [sql for sql in map(bare, self.text.split(";")) if sql]

    @property
    def executes(self):
        return self.kinds[-1] in "QE"

    @property
    def error(self):
        return self.replies.errors[0] if self.replies.errors else {}

    @property
    def status(self):
        """Empty unless a ReadyForQuery ended it."""
        return self.replies.status if self.replies.kinds.endswith("Z") else ""


def is_from_proxy(reply):
    return reply.kind in "EN" and "pgdeadline" in str(reply.fields)


class Ledger:
    """Fails on a reply that is not owed."""

    def __init__(self, rig):
        self.entries = [Entry(message, sent) for sent, message in rig.sent]
        self.owed = False  # a request has no answer yet
        self.fatal = {}
        replies = []
        for at, reply in enumerate(rig.replies):
            if reply.kind == "E" and reply.fields["S"] == "FATAL":
                self.fatal = reply.fields
            elif not (reply.kind == "N" and is_from_proxy(reply)):
                replies.append((at, rig.reply_times[at], reply))
        skipping = copying = False
        for entry in self.entries:
            kind = entry.message.kind
            copying &= kind in "SH"
            skipping &= kind != "S" or copying
            if skipping or copying or kind not in _ANSWERS:
                continue
            entry.is_owed = True
            entry.replies_before = replies[0][0] if replies else len(rig.replies)
            while replies and entry.answered == inf:
                _, time, reply = replies.pop(0)
                assert reply.kind in _ANSWERS[kind] + _MEANWHILE.get(kind, ""), (entry, reply)
                assert not entry.replies.errors or reply.kind == "Z", (entry, reply)
                entry.replies.append(reply)
                copying |= reply.kind == "G"
                if reply.kind in _ANSWERS[kind]:
                    entry.answered = time
            self.owed |= entry.answered == inf
            skipping = "E" in entry.replies.kinds and kind not in "QS"
        # A timer that fires as an unsynced statement ends is reported ahead of the next message.
        assert [reply.kind for *_, reply in replies] in ([], ["E"] * (not skipping)), replies

    def requests(self):
        """Those that have an answer, and the first that has none."""
        requests, statements, portal = [], {}, ("", 0)
        for entries, following in self._groups():
            kinds = "".join(entry.message.kind for entry in entries)
            whole = entries[-1].sent if kinds[-1] in "QSCE" else following
            request = Request("", entries[0].sent, whole, kinds=kinds)
            request.is_skipped = not entries[0].is_owed
            for entry in entries:
                kind, body = entry.message
                first, second = strings(body)
                if kind == "Q":
                    request.text, request.number = first, number_of(first)
                elif kind == "P":
                    request.text = second
                elif kind == "B":
                    request.text = request.text or statements.get(second, "")
                    request.number = int(parameters(body)[0])
                elif kind == "E" and kinds == "E":
                    request.text, request.number = portal
                if not entry.is_owed:
                    continue
                if kind == "Q" or (kind == "P" and not first):
                    statements.pop("", None)
                if entry.replies.kinds == "1":
                    statements[first] = second
                elif entry.replies.kinds == "2":
                    portal = request.text, request.number
                elif entry.replies.kinds == "3" and first[0] == "S":
                    statements.pop(first[1:], None)
                request.replies += entry.replies
                request.answered = entry.answered
            requests.append(request)
            if request.answered == inf and not request.is_skipped:
                break
        return requests

    def _groups(self):
        """The entries of each request, and when the next message came."""
        group = []
        for entry in [*self.entries, Entry(Message("X", b""), inf)]:
            if group and not _goes_on(group[-1].message, entry.message):
                if group[0].message.kind in _ANSWERS:
                    yield group, entry.sent
                group = []
            group.append(entry)


def _goes_on(last, following):
    kinds = last.kind + following.kind
    if kinds == "PB":
        return strings(last.body)[0] == strings(following.body)[1]
    return kinds in ("BD", "BE", "DE")
