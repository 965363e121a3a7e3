"""Compares a conversation with a direct connection on which the same statements fail.

The second model has no clock. It gets the client's bytes, and fails wherever the client was told
of a budget, a full queue or a lost privilege. Whether those errors were due is for promises.py.
"""

from math import inf

from tests.session.model import LOCK, TIMER, Failure, Postgres, strings, take_messages
from tests.support.wire import FLUSH, Replies, command_complete, message

IMPOSED = ("57014", "55P03", "53000", "42501")


class Direct(Postgres):
    def __init__(self, defaults, pooled):
        super().__init__(own=defaults[TIMER], own_lock=defaults[LOCK])
        self._pooled, self._just_parsed_unnamed = pooled, False
        self.got = Replies()  # what the real client got for the current message
        self.ends_idle = False  # by the next ReadyForQuery, which for an Execute is its Sync's
        self.imposed, self.rolled_back = IMPOSED, False
        self._commands_done, self._lost_batch = 0, False

    def roll_back(self):
        """From here on it answers by the table under "Idle transactions" in docs/guarantees.md."""
        if self.status == "I":
            assert self._has_executed, "the proxy rolled back a transaction that was not there"
            self._lost_batch = True
            return
        self.rolled_back, self.writes, self.portals = True, [], {}

    def _imposed(self):
        return next((code for code in self.got.sqlstates if code in self.imposed), None)

    def _handle(self, kind, body):
        if kind != "H":
            self._commands_done = 0
        if self._lost_batch and kind != "H":
            self._lost_batch = False
            if kind == "Q" or (kind == "P" and body[0] == 0):
                self.statements.pop("", None)
            raise Failure("57014")
        if kind in "PBDCS" and self._imposed() and not self.rolled_back:
            if kind == "P" and body[0] == 0:
                self.statements.pop("", None)
            raise Failure(self._imposed())
        if kind == "P" and body[0] and self._pooled and self.got.kinds == "1":
            # A pooler answers for a text that it knows, even in a failed transaction.
            name, self.statements[name] = strings(body)
            self._send(message("1"))
            return
        if kind == "E" and self._imposed() == "42501" and self._just_parsed_unnamed:
            self.statements.pop("", None)  # a retry that fails ahead of its Parse loses it
        if kind in "PES":
            self._just_parsed_unnamed = kind == "P" and not body[0]
        yield from super()._handle(kind, body)

    def _named(self, names, name, code):
        return super()._named(names, name, "57014" if self.rolled_back else code)

    def _allow(self, sql):
        if not self.rolled_back:
            super()._allow(sql)
        elif not sql.startswith(("COMMIT", "ROLLBACK", "RELEASE")):
            raise Failure("57014")

    def _execute(self, sql, text, simple):
        fails = self._imposed() and self._commands_done == len(self.got.commands)
        self._commands_done += 1
        if self.rolled_back:
            return (yield from self._stand_in(sql, text, simple, fails))
        if fails and "G" not in self.got.kinds and not self._failed_committing(sql):
            raise Failure(self._imposed())
        return (yield from super()._execute(sql, text, simple))

    def _failed_committing(self, sql):
        """Rather than just short of this COMMIT."""
        if not sql.startswith("COMMIT") or not self.writes:
            return False
        return self.got.kinds.endswith("NEZ") or (self.status == "T" and self.ends_idle)

    def _commit(self, sql=""):
        if sql and self._imposed() and self._commands_done > len(self.got.commands):
            self._end()
            raise Failure(self._imposed())
        yield from super()._commit(sql)

    def _copy(self):
        code = self._imposed()
        yield from super()._copy()
        if code:
            raise Failure(code)

    def _stand_in(self, sql, text, simple, fails):
        self._allow(sql)
        if sql.startswith(("RELEASE", "ROLLBACK TO")):
            self.status = "T"
            return command_complete(sql.split()[0])
        if sql.startswith("COMMIT"):
            self._end()
            raise Failure("57014")
        # A ROLLBACK with more behind it is refused, unless it comes first and its Query has time.
        more = self._commands_done <= text.count(";")
        if more and (fails or self._commands_done > 1):
            raise Failure(self._imposed() or "57014")
        return (yield from super()._execute(sql, text, simple))

    def _end(self):
        super()._end()
        self.rolled_back = False

    def _start(self):
        """No timer runs."""

    def _sleep(self, seconds, stubborn=False):
        return super()._sleep(0)


def _gist(replies):
    return [("E", each.fields["C"]) if each.kind == "E" else each for each in replies]


def _outwaited_its_retry(rig, entry):
    """A long wait in a pooler's queue looks like an ignored Flush, so the batch is sent on."""
    for start, end in rig.pooler.waits if rig.pooler and entry.message.kind == "E" else []:
        cancels = sum(start <= cancel.landed <= end for cancel in rig.cancels)
        is_long = end - start > rig.context.give_up_after or cancels >= 2
        if is_long and entry.sent <= end <= entry.answered:
            return True
    return False


def compare_with_direct(rig, ledger):
    direct, server, got = Direct(rig.server.defaults, bool(rig.pooler)), rig.server, []
    rollbacks = [replies_before for _, replies_before in rig.rollbacks]
    for entry in ledger.entries:
        if entry.is_owed and entry.answered == inf:
            break
        if entry.is_owed and rollbacks and rollbacks[0] <= entry.replies_before:
            del rollbacks[0]
            direct.roll_back()
        direct.got = entry.replies
        readies = (each.body for each in rig.replies[entry.replies_before :] if each.kind == "Z")
        direct.ends_idle = next(readies, b"") == b"I"
        direct.imposed = IMPOSED + ("25001",) * _outwaited_its_retry(rig, entry)
        got += entry.replies
        direct.step(0.0, message(*entry.message) + FLUSH)
    expected = take_messages(direct.output)
    if rig.session.end() is None:
        assert _gist(got) == _gist(expected)
        assert server.committed == direct.committed
        assert server.own_limits() == direct.session or rollbacks or direct.rolled_back
        assert server.status == ("I" if rollbacks or direct.rolled_back else direct.status)
        return
    assert _gist(got[: len(expected)]) == _gist(expected)
    # What was still open or unanswered when the session ended may have been stored, or not.
    assert server.committed[: len(direct.committed)] == direct.committed
    later = set(server.committed[len(direct.committed) :])
    undone = {work.id for work in direct.history} - set(direct.writes)
    assert not later & undone, "an undone write is stored"
    assert ledger.owed or not later, "a write is stored that the client never committed"
