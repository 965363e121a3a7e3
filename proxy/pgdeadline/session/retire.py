"""Ends a session for its age, for idleness or for a restart, but never within a transaction."""

from math import inf

from pgdeadline.policy.rule import Mode
from pgdeadline.session.state import End, State
from pgdeadline.wire import errors, messages


def tick(s: State, now: float) -> None:
    limits = s.tenant.limits
    idle_limit = inf
    s.retire_at = inf
    if s.tenant.mode is Mode.ENFORCE:
        s.retire_at, idle_limit = s.logged_in + limits.max_lifetime, limits.idle_session
    if s.proxy_stops:
        s.retire_at = now
    idle = s.between_transactions() and not (s.skipping or s.inbox.size or s.passing_left)
    if idle and s.retire_at <= now:
        retire(s)
    elif idle and s.idle_since + idle_limit <= now:
        _end(s, "it was idle for the policy's idle_session")
    else:
        s.wake((s.idle_since if idle else now) + idle_limit)
        if now < s.retire_at:
            s.wake(s.retire_at)  # if it is busy then, the end of its transaction wakes us


def retire(s: State) -> None:
    why = "it reached the policy's max_lifetime"
    _end(s, "pgdeadline is shutting down" if s.proxy_stops else why)


def _end(s: State, why: str) -> None:
    s.to_server.append(messages.TERMINATE)
    message = f"terminating connection because {why}"
    detail = f'pgdeadline: no transaction was open (tenant "{s.tenant.name}").'
    s.close(End.CLOSE, errors.fatal(errors.ADMIN_SHUTDOWN, message, detail))
