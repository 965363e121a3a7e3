"""Helpers that carry a request's deadline from an app to its SQL. They need no framework."""

from pgdeadline.app.context import current_deadline, deadline_after, deadline_at, no_deadline
from pgdeadline.app.tags import tag

__all__ = ["current_deadline", "deadline_after", "deadline_at", "no_deadline", "tag"]
