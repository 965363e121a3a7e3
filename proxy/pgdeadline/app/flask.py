"""Deadlines for Flask: `install(app, timeout=2)`."""

from typing import Any, Unpack

from flask import Flask, request, request_started

from pgdeadline.app.errors import answer_for
from pgdeadline.app.headers import Options
from pgdeadline.app.wsgi import ROUTE_KEY, DeadlineMiddleware


def install(app: Flask, **options: Unpack[Options]) -> None:
    handle_user_exception = app.handle_user_exception
    handle_exception = app.handle_exception

    def respond(error: Exception) -> Any:
        if answer := answer_for(error):
            answer.log(request.environ.get(ROUTE_KEY))
            return app.response_class(answer.body, answer.status.value, answer.headers)
        return None

    def from_view(error: Exception) -> Any:
        return (not _has_handler(app, error) and respond(error)) or handle_user_exception(error)

    def from_after_request(error: Exception) -> Any:
        return respond(error) or handle_exception(error)

    # Flask finds error handlers by class, and drivers and their wrappers share none.
    app.wsgi_app = DeadlineMiddleware(app.wsgi_app, **options)  # type: ignore[method-assign]
    app.handle_user_exception = from_view  # type: ignore[method-assign, assignment]
    app.handle_exception = from_after_request  # type: ignore[method-assign, assignment]
    request_started.connect(_note_route, app)


def _note_route(app: Flask, **_: object) -> None:
    if request.url_rule is not None:
        request.environ[ROUTE_KEY] = request.url_rule.rule


def _has_handler(app: Flask, error: Exception) -> bool:
    """Whether the app asked for this kind of error; a catch-all does not count."""
    return any(
        kind is not Exception and isinstance(error, kind)
        for name in (*request.blueprints, None)
        for handlers in app.error_handler_spec.get(name, {}).values()
        for kind in handlers
    )
