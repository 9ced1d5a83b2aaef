"""Finds a checkout's call site without visiting the library's frames (benchmark: observe).

A line of the application reaches the pool through the same number of frames each time. So after
one walk, that line is looked for at that depth, which creates one frame object instead of dozens.
"""

import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Final

from poolwarden.callsites.bytecode import ResultUsage
from poolwarden.callsites.resolver import CallSite, get_call_site

_getframe = sys._getframe
# The frames of `find_route`, `Hold.__init__` and the observer's wrapper.
_OWN_FRAME_COUNT: Final = 3
_MAX_ROUTES: Final = 10_000  # at one depth


@dataclass(frozen=True, slots=True)
class Route:
    """How a checkout reached the pool."""

    site: CallSite
    caller: CodeType  # of the function that called the wrapped method
    # The code and offset of each frame above the innermost of `site` on which `site` depends.
    # None if it may depend on any.
    outer_frames: tuple[tuple[CodeType, int], ...] | None = None


class RouteCache:
    def __init__(self) -> None:
        # For each depth, in ascending order, the routes by `id(code) + offset` of the application's
        # innermost frame. `Route.site` keeps that code alive. Readers take no lock, so the tuple is
        # replaced and never changed.
        self.levels: tuple[tuple[int, dict[int, Route]], ...] = ()

    def find_route(self) -> Route:
        """Call from `Hold.__init__`."""
        for depth, routes in self.levels:
            try:
                frame: Any = _getframe(depth)
            except ValueError:  # the stack is not that deep
                break
            if (route := routes.get(id(frame.f_code) + frame.f_lasti)) is None:
                continue
            if route.outer_frames is not None:
                for code, offset in route.outer_frames:
                    frame = frame.f_back
                    if frame is None or frame.f_code is not code or frame.f_lasti != offset:
                        break
                else:
                    return route
            return Route(get_call_site(_getframe(max(depth - 1, _OWN_FRAME_COUNT))), route.caller)
        return self._resolve_route(_getframe(_OWN_FRAME_COUNT))

    def _resolve_route(self, caller: FrameType) -> Route:
        site = get_call_site(caller)
        innermost = site.frames[0]
        frame: FrameType | None = caller
        depth = _OWN_FRAME_COUNT
        while frame is not None and frame.f_code is not innermost.code:
            frame, depth = frame.f_back, depth + 1
        # The application may have no frame on this stack, as in SQLAlchemy's greenlet.
        if frame is None or innermost.is_framework:
            return Route(site, caller.f_code)
        route = Route(site, caller.f_code, _list_outer_frames(site, frame))
        self._add_route(depth, id(innermost.code) + innermost.offset, route)
        return route

    def _add_route(self, depth: int, key: int, route: Route) -> None:
        levels = dict(self.levels)
        routes = levels.setdefault(depth, {})
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        routes[key] = route
        self.levels = tuple(sorted(levels.items()))


def _list_outer_frames(
    site: CallSite, innermost: FrameType
) -> tuple[tuple[CodeType, int], ...] | None:
    """Return the frames above `innermost` that `get_call_site` has read to find `site`."""
    usages = [each.result_usage for each in site.frames if not each.is_generator]
    if all(usage is ResultUsage.ESCAPES for usage in usages):  # it read to the end of the stack
        return None
    frames, remaining, frame = [], list(site.frames[1:]), innermost.f_back
    while remaining:
        if frame is None:
            return None
        frames.append((frame.f_code, frame.f_lasti))
        if frames[-1] == (remaining[0].code, remaining[0].offset):
            del remaining[0]
        frame = frame.f_back
    if frame is not None and site.frames[-1].result_usage is not ResultUsage.LOCAL:
        frames.append((frame.f_code, frame.f_lasti))  # which ended the walk
    return tuple(frames)
