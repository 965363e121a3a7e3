"""How late each stop may be, going by the weather that was in force at the time."""

from dataclasses import dataclass
from math import inf

from pgdeadline.policy.rule import Mode
from tests.session.allowances import after_cancels, rules_between

ROUNDING = 0.003  # a limit is in whole milliseconds, and one that is 2 ms too long is left in place
TRIPS = 8  # one way each: two questions, the statement, and a last word of the proxy's own
REPEATS = (0.02, 0.04, 0.08, 0.16, 0.25)  # between one cancel and the next
PATIENCE = 4  # times give_up_after, for a cancel that is not answered
COMMIT_PATIENCE = 10  # the same for a COMMIT that is silent


@dataclass
class Weather:
    latency: float
    cancel_connect: float
    cancel_travel: float
    cancel_lag: float


class Lateness:
    def __init__(self, rig, weathers, allowances):
        self.rig, self.weathers, self.allowances = rig, weathers, allowances
        self.context, self.pooler = rig.context, rig.pooler

    def worst(self, start, end):
        """A message keeps the latency that it left with, so the recent past counts too."""
        until = [at for at, _ in self.weathers[1:]] + [inf]
        pairs = zip(self.weathers, until, strict=True)
        seen = [each for (at, each), stop in pairs if at <= end and min(start, end) - 0.03 <= stop]
        return Weather(*(max(each[key] for each in seen) for key in Weather.__annotations__))

    def slack(self, start, end):
        return ROUNDING + TRIPS * self.worst(start, end).latency

    def queued(self, start, end):
        """How long the pooler kept the session waiting for a backend."""
        waits = self.pooler.waits if self.pooler else []
        return sum(max(0.0, min(until, end) - max(since, start)) for since, until in waits)

    def ignores_flush(self):
        return bool(self.pooler and self.pooler.ignores_flush)

    def cancelling(self, since, start, end, busy_from, commits=False):
        """When work must be over if cancels begin at `start`. Each that misses costs another.

        They count from `since`. One can find the backend idle only before `busy_from`.
        """
        weather = self.worst(since, end)
        trip = weather.cancel_connect + weather.cancel_travel
        cancels = [each for each in self.rig.cancels if since <= each.left <= end]
        missed = [
            each
            for each in cancels
            if each.fate != "hit" and (each.fate != "idle" or each.landed <= busy_from)
        ]
        pauses = sum(REPEATS[min(at, len(REPEATS) - 1)] for at in range(len(missed)))
        stopped = start + trip + len(missed) * (trip + weather.latency) + pauses
        stopped += weather.cancel_lag
        if any(each.answered == inf for each in missed):
            times = COMMIT_PATIENCE if commits else PATIENCE
            return cancels[0].left + times * self.context.give_up_after
        longer = commits * (COMMIT_PATIENCE - 1) * self.context.give_up_after
        return min(stopped, self.giving_up(since, start, end) + longer + trip + weather.latency)

    def giving_up(self, since, start, end):
        """Neither the dialling of cancels nor the first one's trip is the server's silence."""
        weather = self.worst(since, end)
        dials = 1 + sum(since <= each.left <= end for each in self.rig.cancels)
        ours = dials * weather.cancel_connect + weather.cancel_travel + weather.latency
        return start + ours + self.context.give_up_after

    def limit_must_apply(self, allowance):
        """Whether the docs promise that the server itself gets this statement's limits."""
        request = allowance.request
        after_execute = any(each.request.executes for each in allowance.earlier_in_batch)
        return (
            len(request.commands) == 1
            and request.commands[0].startswith(("INSERT", "SELECT", "ALTER TABLE"))
            and all(rule.set_local for rule in allowance.rules)
            and (self.rig.server.may_call or request.kinds == "Q")
            and not (request.kinds == "Q" and after_execute)
            and request.executes
            and request.kinds != "E"  # its Bind may have started the session's own timer
            and not (self.ignores_flush() and allowance.earlier_in_batch)
            and (request.kinds != "Q" or self.may_wrap(request) or self.may_extend(allowance))
        )

    def may_wrap(self, request):
        replies = zip(self.rig.replies, self.rig.reply_times, strict=True)
        in_block = (at for reply, at in replies if reply == ("Z", b"T"))
        return self.rig.pooler is None or next(in_block, inf) <= request.sent

    def may_extend(self, allowance):
        return self.rig.server.may_call and not allowance.earlier_in_batch

    def bound(self, allowance, end):
        """When the request must be over, and its client told."""
        request, works = allowance.request, allowance.works
        due, slack = max(allowance.latest, allowance.latest_start), self.slack(allowance.began, end)
        queued = self.queued(request.sent, end)
        # The server's timer is off in a commit, can be caught, and does not run in a queue.
        escapes = queued or any(not work.id or "stubborn" in work.sql for work in works)
        is_exact = self.limit_must_apply(allowance) and self.rig.server.may_call
        may_be_quick = self.rig.has_quick_queries and " work(" in "".join(request.commands)
        if is_exact and not (escapes or self.ignores_flush() or may_be_quick):
            return due + slack
        if "rolled back" in request.error.get("D", "") or "not run" in request.error.get("D", ""):
            due += queued  # the refusal has to fail the server's batch
        elif allowance.is_commit:
            due += queued  # outside a transaction, and clean-up is never refused
        has_limit = any(rule.set_local for rule in allowance.rules)
        if (escapes or request.kinds == "S" or self.ignores_flush()) and has_limit:
            due += self.context.cancel_grace
        busy_from = inf if self.ignores_flush() or not works else works[-1].started
        since = min(allowance.earliest, due)
        return self.cancelling(since, due, end, busy_from, allowance.is_commit) + slack

    def check_requests(self):
        rig = self.rig
        for allowance in self.allowances:
            request = allowance.request
            if allowance.latest == inf or allowance.latest_start == inf:
                continue
            end = min(request.answered, rig.ended_at, rig.left_at, rig.now)
            late = end - self.bound(allowance, end)
            assert late <= 0, f"{late * 1000:.1f} ms past its bound: {allowance}"

    def check_giving_up(self, fatal):
        """Only an overdue request may cost its connection, or a cancel that was never answered."""
        rig, patience = self.rig, self.context.give_up_after
        if fatal.get("C") != "08007":
            return
        unanswered = [each for each in rig.cancels if each.answered == inf]
        if unanswered:
            heard = max((at for at in rig.heard if at <= rig.ended_at), default=0.0)
            commits = any(e.is_commit and e.request.answered == inf for e in self.allowances)
            times = COMMIT_PATIENCE if commits else PATIENCE
            latest = max(unanswered[0].left + times * patience, heard + patience)
            assert rig.ended_at <= latest + 1e-6
            assert rig.ended_at >= unanswered[0].left + patience
            return
        last = self.allowances[-1]
        earliest = min(each.earliest for each in (last, *last.earlier_in_batch))
        assert rig.ended_at >= earliest + patience - ROUNDING, f"gave up early: {last}"

    def check_idle_transactions(self):
        rig = self.rig
        following = [each.request.whole for each in self.allowances[1:]] + [rig.now]
        for allowance, until in zip(self.allowances, following, strict=True):
            transaction, since = allowance.leaves_open, allowance.request.answered
            if transaction is None or since == inf:
                continue
            idle = max(_idle_limit(rule) for rule in transaction.rules)
            due = min(since + idle, transaction.latest_end() + self.context.cancel_grace)
            due = after_cancels(rig, max(due, since))
            if due == inf:
                continue
            bound = (
                due + self.slack(min(transaction.began, since), due) + self.queued(since, due + 10)
            )
            if bound < min(until, rig.ended_at):
                for began, ended in rig.server.transactions:
                    assert began > since or ended <= bound, f"stays idle: {allowance}"

    def check_orphans(self, said_goodbye):
        rig = self.rig
        if rig.left_at == inf:
            return
        unanswered = [each for each in self.allowances if each.request.answered >= rig.left_at]
        for each in unanswered:
            rules = each.rules + rules_between(rig, each.request.sent, rig.ended_at)
            if any(rule.mode is not Mode.ENFORCE for rule in rules):
                return
        start = rig.left_at + said_goodbye * self.context.goodbye_grace
        works = [work for work in rig.server.history if work.ended > start]
        busy_from = works[-1].started if works and not self.ignores_flush() else inf
        since = min([rig.left_at] + [each.earliest for each in self.allowances[-1:]])
        slack = self.slack(rig.left_at, rig.ended_at)
        bound = self.cancelling(since, start, rig.ended_at, busy_from) + slack
        gives_up = self.giving_up(since, start, rig.ended_at)
        for each in rig.cancels:  # one that is still unanswered has its own time
            if since <= each.left and each.answered > rig.ended_at:
                gives_up = max(gives_up, each.left + PATIENCE * self.context.give_up_after)
        bound = min(bound, gives_up + slack)
        for each in unanswered:
            if each.is_commit and each.earliest < inf:  # it is watched until its budget runs out
                bound = max(bound, self.bound(each, rig.ended_at))
        assert rig.ended_at <= bound, f"the session outlives its client until {rig.ended_at}"
        clean_up = {each.request.number for each in self.allowances if each.is_clean_up}
        stubborn = {work.request for work in works if "stubborn" in work.sql}
        for work in works:
            if work.request in stubborn | clean_up:
                continue
            if self.pooler:
                # It forgets the key with the link, which the proxy drops after three cancels.
                missed = [each for each in rig.cancels if since <= each.left and each.fate != "hit"]
                if len(missed) >= 3 or rig.ended_at >= since + self.context.give_up_after:
                    continue
            after_reset = rig.ended_at + self.worst(start, work.ended).cancel_travel + slack
            if work.started > rig.ended_at:
                after_reset += 0.05
            assert work.ended <= max(bound, after_reset), f"an orphan runs on: {work}"


def _idle_limit(rule):
    return rule.idle_in_transaction if rule.mode is Mode.ENFORCE else inf
