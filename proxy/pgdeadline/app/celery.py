"""Gives each Celery task a deadline from its time limit, and its name as the route."""

import logging
import math
import time
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from pgdeadline.app.blocks import deadline_at
from pgdeadline.app.chores import untagged
from pgdeadline.app.context import using
from pgdeadline.app.hooks import Method, patch
from pgdeadline.app.libraries import fitting, hook_imported

# A punctual worker raises its own exception first, so that the task gets only that one.
_AFTER_SOFT: Final = 0.05
# The hard limit kills the process. A task that fails a little earlier can report it and retry.
_SHARE_BEFORE_HARD: Final = 0.1
_MAX_BEFORE_HARD: Final = 1.0

_log: Final = logging.getLogger("pgdeadline.app")


@dataclass(frozen=True, slots=True)
class _Run:
    task: Any
    id: str
    deadline: float


_run: Final[ContextVar[_Run | None]] = ContextVar("pgdeadline_task", default=None)
# The hard and soft limit of an eager call, which Celery leaves out of its request.
_eager_limits: Final[ContextVar[tuple[Any, Any]]] = ContextVar(
    "pgdeadline_eager_limits", default=(None, None)
)


def install() -> None:
    """Hook every task of this process. Call it where the Celery app is made."""
    with fitting("celery"):
        from celery import Task, signals
        from celery.app import trace

        patch(trace, "build_tracer", _build_tracer)
        patch(Task, "apply", _apply)
        patch(Task, "retry", untagged)  # the broker may be Postgres, and the time is often up
        signals.worker_init.connect(_on_worker_init)
        signals.task_prerun.connect(_complain_if_unhooked)


def _on_worker_init(sender: Any, **_: object) -> None:
    from celery.worker.consumer import consumer

    patch(consumer, "build_tracer", _build_tracer)  # it may have imported the name before us
    # Only the pool is told of --time-limit and --soft-time-limit, which replace these settings.
    sender.app.conf.task_time_limit = sender.time_limit
    sender.app.conf.task_soft_time_limit = sender.soft_time_limit
    hook_imported()


def _complain_if_unhooked(task: Any, **_: object) -> None:
    run = _run.get()
    if run is None or run.task is not task:
        _log.error(
            "Task %r has no deadline: pgdeadline.app.celery.install() came after the worker's "
            "start. Call it where the Celery app is made.",
            task.name,
        )


def _apply(original: Method, /, *args: Any, **options: Any) -> Any:
    token = _eager_limits.set((options.get("time_limit"), options.get("soft_time_limit")))
    try:
        return original(*args, **options)
    finally:
        _eager_limits.reset(token)


def _build_tracer(original: Method, name: str, task: Any, *args: Any, **kwargs: Any) -> Any:
    """A tracer is what runs a task, with its signals and handlers, and stores the result."""
    patch(task, "run", partial(_run_body, task))
    return partial(_trace, original(name, task, *args, **kwargs), task)


def _trace(
    tracer: Method, task: Any, uuid: str, args: Any, kwargs: Any, request: Any = None
) -> Any:
    hard, soft = (request or {}).get("timelimit") or _eager_limits.get()
    token = _run.set(_Run(task, uuid, time.time() + _timeout(task, hard, soft)))
    try:
        # Only the body has a deadline: a failure must be stored even when the time is up.
        with using(None):
            return tracer(uuid, args, kwargs, request)
    finally:
        _run.reset(token)


def _timeout(task: Any, hard: Any, soft: Any) -> float:
    settings = task.app.conf
    soft_limit = float(soft or task.soft_time_limit or settings.task_soft_time_limit or math.inf)
    hard_limit = float(hard or task.time_limit or settings.task_time_limit or math.inf)
    early = min(hard_limit * _SHARE_BEFORE_HARD, _MAX_BEFORE_HARD)
    return min(soft_limit + _AFTER_SOFT, hard_limit - early)


def _run_body(task: Any, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    run = _run.get()
    if run is None or run.task is not task:  # called as a plain function, so part of its caller
        return original(*args, **kwargs)
    with deadline_at(run.deadline, route=task.name, request_id=run.id):
        return original(*args, **kwargs)
