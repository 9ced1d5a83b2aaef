"""Tracks each request, so that a report can name its view and its route.

Django gives a database backend no access to the request, and middleware would be a second setting
to change, so three methods of Django's handler are wrapped.
"""

import asyncio
import functools
import sys
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, Final

from asgiref.sync import SyncToAsync
from django.core.handlers.base import BaseHandler

from poolwarden.adapter_api.checkouts import Checkout
from poolwarden.callsites import stacks
from poolwarden.callsites.resolver import (
    CallSite,
    CodeLocation,
    RequestCallSite,
    get_call_site,
    get_code_location,
)
from poolwarden.django import lanes
from poolwarden.django.views import describe_view

_MAX_VIEWS: Final = 4096


class Request:
    """The pool's state for one request. It refers to neither the request nor a connection proxy.

    The request's checkout is attributed to its view, even if a helper or middleware made it.
    """

    __slots__ = (
        "_is_async",
        "_lanes",
        "_method",
        "_proxy_refs",
        "_route",
        "_task",
        "_token",
        "_view",
    )

    def __init__(self, method: str) -> None:
        self._method = method
        self._view: CodeLocation | None = None
        self._route: tuple[str, str] | None = None
        self._is_async = False
        self._task: asyncio.Task[Any] | None = None  # of an async view
        self._proxy_refs: list[Any] = []  # weak references to its connection proxies
        self._token, self._lanes = current.set(self), lanes.selected_lanes.get()

    def set_view(self, view: Any, route: str) -> None:
        """Record the view and the URL pattern that the request has been resolved to."""
        self._route = self._method, route
        self._view, self._is_async = describe_view(view, self._method)
        if self._is_async and asyncio._get_running_loop():
            self._task = asyncio.current_task()
        if view_lanes := getattr(view, "poolwarden_lanes", None):
            lanes.selected_lanes.set({**lanes.selected_lanes.get(), **view_lanes})
        for checkout in self._list_checkouts() if self._proxy_refs else ():
            checkout.site = RequestCallSite(self._view, (self._view,), self._route)
            checkout.owner = self._task or checkout.owner

    def get_call_site(self, caller: FrameType) -> CallSite:
        """Return the line of the view that is running, or else its first line."""
        if (view := self._view) is None:
            site = get_call_site(caller)
            return RequestCallSite(site.origin, site.frames, None)
        frame = (
            self._find_suspended_frame(view.code) if self._is_async else _find_running_frame(view)
        )
        location = view if frame is None else get_code_location(frame)
        return RequestCallSite(location, (location,), self._route)

    def record_checkout(self, checkout: Checkout) -> None:
        if self._proxy_refs:  # a view may borrow any number of times
            self._proxy_refs = [other.proxy_ref for other in self._list_checkouts()]
        self._proxy_refs.append(checkout.proxy_ref)
        if self._task is not None:  # between its queries the view is there, and its thread is idle
            checkout.owner = self._task

    def restore_context(self) -> None:
        current.reset(self._token)
        if lanes.selected_lanes.get() is not self._lanes:
            lanes.selected_lanes.set(self._lanes)

    def end(self) -> None:
        """Django is about to release this thread's connections. Any others have been leaked."""
        for checkout in self._list_checkouts():
            checkout.site.spans_owner = False
        self._proxy_refs, self._task = [], None

    def _list_checkouts(self) -> list[Checkout]:
        return [
            checkout
            for proxy_ref in self._proxy_refs
            if (checkout := getattr(proxy_ref(), "_pw_checkout", None))
        ]

    def _find_suspended_frame(self, code: CodeType) -> FrameType | None:
        # Under WSGI an async view's event loop starts only after the URL is resolved.
        self._task = self._task or getattr(SyncToAsync.threadlocal, "current_task", None)
        stack = stacks.get_await_chain(self._task.get_coro()) if self._task else []
        return next((frame for frame in stack if frame.f_code is code), None)


def _find_running_frame(view: CodeLocation) -> FrameType | None:
    """Try the previous call's depth first, which saves a walk (benchmark: WSGI request)."""
    try:
        if (found := sys._getframe(_depths.get(view, 0))).f_code is view.code:
            return found
    except ValueError:  # the stack is not that deep
        pass
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None and frame.f_code is not view.code:
        frame, depth = frame.f_back, depth + 1
    if len(_depths) >= _MAX_VIEWS:
        _depths.clear()
    _depths[view] = depth
    return frame


_depths: Final[dict[CodeLocation, int]] = {}
current: Final[ContextVar[Request | None]] = ContextVar("request", default=None)


def follow() -> None:
    handler: Any = BaseHandler
    respond, respond_async = handler.get_response, handler.get_response_async
    resolve = handler.resolve_request

    @functools.wraps(respond)
    def get_response(self: Any, request: Any) -> Any:
        state = Request(request.method)
        try:
            response = respond(self, request)
        finally:
            state.restore_context()
        response._resource_closers.append(state.end)
        return response

    @functools.wraps(respond_async)
    async def get_response_async(self: Any, request: Any) -> Any:
        state = Request(request.method)
        try:
            response = await respond_async(self, request)
        finally:
            state.restore_context()
        response._resource_closers.append(state.end)
        return response

    @functools.wraps(resolve)
    def resolve_request(self: Any, request: Any) -> Any:
        match = resolve(self, request)
        if (state := current.get()) is not None:
            state.set_view(match.func, match.route)
        return match

    handler.get_response, handler.get_response_async = get_response, get_response_async
    handler.resolve_request = resolve_request
