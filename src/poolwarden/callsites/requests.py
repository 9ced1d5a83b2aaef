"""Identifies the web request or Celery task that a stack serves, from its framework's frames.

A label contains the route template, never the path. A frame can return while it is being read, so
every local variable may be missing.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from http import HTTPMethod
from itertools import chain
from types import CodeType, FrameType
from typing import Any, Final, NamedTuple

from poolwarden.callsites.resolver import get_module, get_package
from poolwarden.callsites.stacks import Stack
from poolwarden.text import make_printable

WEBSOCKET: Final = "WEBSOCKET"
WSGI_SERVERS: Final = ("gunicorn.workers.", "werkzeug.serving", "wsgiref.handlers", "waitress.")
_METHODS: Final = {*HTTPMethod, WEBSOCKET}
_ASGI_PACKAGES: Final = ("starlette", "fastapi")
# Another version of a framework may have other internals. That must not replace the pool's error.
_LAYOUT_ERRORS: Final = (AttributeError, LookupError, TypeError, ValueError)


class Request(NamedTuple):
    label: str | None  # None until the request has been routed
    application: Any = None  # has the route table


def format_route(method: object, template: str) -> str:
    """The client chooses `method`, so only a standard one is shown."""
    return f"{method if method in _METHODS else 'HTTP'} {make_printable(template)}"


def format_django_route(method: object, route: str) -> str:
    return format_route(method, f"/{route.removeprefix('^').removesuffix('$')}")


def find_request(stack: Stack) -> Request | None:
    """Return the innermost request or task on `stack`."""
    with contextlib.suppress(*_LAYOUT_ERRORS):
        return _read_request(stack)
    return None


def _read_request(stack: Stack) -> Request | None:
    for depth, frame in enumerate(stack):
        package = get_package(frame)
        if package in _ASGI_PACKAGES and (scope := _get_scope(frame)):
            return _read_asgi_request(scope, stack[depth:])
        if package == "flask" and (context := _get_flask_context(frame)):
            rule = context.request.url_rule
            return Request(rule and format_route(context.request.method, rule.rule), context.app)
        if (request := _get_django_request(frame)) is not None:
            match = request.resolver_match
            return Request(match and format_django_route(request.method, match.route))
        if get_module(frame) == "celery.app.trace" and (task := frame.f_locals.get("task")):
            return Request(_format_task(task.name), getattr(task, "app", None))
    return None


def iter_request_objects(stack: Stack) -> Iterator[object]:
    """Yield what a framework holds for the request on `stack`, and releases when that ends."""
    with contextlib.suppress(*_LAYOUT_ERRORS):
        yield from _iter_framework_objects(stack)


def _iter_framework_objects(stack: Stack) -> Iterator[object]:
    scope: Any = None
    for frame in stack:
        package = get_package(frame)
        if package == "flask" and (context := _get_flask_context(frame)):
            tokens = [token for token in context._cv_tokens if isinstance(token, tuple)]
            contexts = [frame.f_locals.get("app_ctx"), *(token[1] for token in tokens)]
            yield from (getattr(each, "g", None) for each in contexts)
        elif package in _ASGI_PACKAGES:
            scope = scope or _get_scope(frame)
            if get_module(frame).startswith("fastapi."):
                variables = frame.f_locals
                solved = getattr(variables.get("solved_result"), "dependency_cache", None)
                yield from list((variables.get("dependency_cache") or solved or {}).values())
            if frame.f_code.co_qualname == "StreamingResponse.stream_response":
                yield frame.f_locals.get("self")
    if scope:
        yield from (scope.get(f"fastapi_{name}_astack") for name in ("inner", "function"))
        yield from list(scope.get("state", {}).values())


def map_endpoints(applications: Iterable[Any]) -> dict[CodeType, str | None]:
    """Return the label of each endpoint's code, or None for code that serves several routes."""
    labels: dict[CodeType, str | None] = {}
    with contextlib.suppress(*_LAYOUT_ERRORS):
        for endpoint, label in chain.from_iterable(map(_iter_endpoints, applications)):
            function = inspect.unwrap(endpoint)
            if inspect.isfunction(function) or inspect.ismethod(function):
                code = function.__code__
                labels[code] = label if labels.get(code, label) == label else None
    return labels


def _iter_endpoints(application: Any) -> Iterator[tuple[Any, str]]:
    if hasattr(application, "url_map"):  # Flask
        for rule in application.url_map.iter_rules():
            label = _format_methods(rule.methods, rule.rule)
            yield application.view_functions.get(rule.endpoint), label
    elif hasattr(application, "routes"):  # Starlette and FastAPI
        yield from _iter_asgi_endpoints(application.routes, "")
    elif hasattr(application, "tasks"):  # Celery
        for name, task in list(application.tasks.items()):
            yield task.run, _format_task(name)


def _iter_asgi_endpoints(routes: Any, prefix: str) -> Iterator[tuple[Any, str]]:
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        if children := getattr(route, "routes", None):
            yield from _iter_asgi_endpoints(children, prefix + (getattr(route, "path", "") or ""))
        elif template := getattr(route, "path_format", None):
            methods = getattr(route, "methods", None) or [WEBSOCKET]
            yield getattr(route, "endpoint", None), _format_methods(methods, prefix + template)


def _format_methods(methods: Iterable[str] | None, template: str) -> str:
    """Frameworks add HEAD and OPTIONS to the declared methods."""
    declared = set(methods or ()) - {"HEAD", "OPTIONS"}
    return format_route(declared.pop() if len(declared) == 1 else None, template)


def _format_task(name: object) -> str:
    return make_printable(f"task {name}")


def _get_scope(frame: FrameType) -> dict[str, Any] | None:
    scope = frame.f_locals.get("scope")
    return scope if type(scope) is dict and scope.get("type") in ("http", "websocket") else None


def _read_asgi_request(scope: dict[str, Any], stack: Stack) -> Request:
    route = scope.get("route")
    # The route of an included router has no prefix. FastAPI keeps the full path beside it.
    included = scope.get("fastapi", {}).get("effective_route_context")
    if getattr(included, "original_route", None) is route and included is not None:
        route = included.starlette_route or included
    template = getattr(route, "path_format", None)
    application = getattr(scope.get("router"), "routes", None) and scope["router"]
    if template is None:
        return Request(None, application)
    mounts = (f.f_locals.get("self") for f in stack if f.f_code.co_qualname == "Mount.handle")
    prefixes = [mount.path for mount in mounts if mount is not None and mount is not route]
    method = WEBSOCKET if scope["type"] == "websocket" else scope.get("method")
    return Request(format_route(method, "".join([*reversed(prefixes), template])), application)


def _get_flask_context(frame: FrameType) -> Any:
    if frame.f_code.co_qualname == "Flask.wsgi_app":
        return frame.f_locals.get("ctx")
    if frame.f_code.co_qualname.startswith("stream_with_context."):
        return frame.f_locals.get("req_ctx")
    return None


def _get_django_request(frame: FrameType) -> Any:
    module, request = get_module(frame), None
    if module.startswith("django.core.handlers."):
        request = frame.f_locals.get("request")
    elif module.startswith(WSGI_SERVERS):
        # The handler has returned, and the server is streaming a response that closes the request.
        values = frame.f_locals.values()
        responses = (value for value in values if type(value).__module__ == "django.http.response")
        closers = (closer for response in responses for closer in response._resource_closers)
        owners = (getattr(closer, "__self__", None) for closer in closers)
        request = next((owner for owner in owners if hasattr(owner, "resolver_match")), None)
    return request if hasattr(request, "resolver_match") else None
