"""Helpers that carry a request's deadline from an app to its SQL. They need no framework."""

from pgdeadline.app.blocks import deadline_after, deadline_at, job, no_deadline
from pgdeadline.app.context import current_deadline
from pgdeadline.app.outgoing import deadline_headers, send_deadlines
from pgdeadline.app.tags import tag

__all__ = [
    "current_deadline",
    "deadline_after",
    "deadline_at",
    "deadline_headers",
    "job",
    "no_deadline",
    "send_deadlines",
    "tag",
]
