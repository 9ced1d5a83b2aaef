"""Resolves the call site of a checkout, as code objects and offsets rather than frames or text.

Most checkouts are released by the function that acquires them, so one frame identifies them. The
stack is walked only above a helper or a framework, up to the first function from which the
connection does not escape. Each line is classified once, from its bytecode.
"""

import functools
import os
import sys
from types import CodeType, FrameType
from typing import Final

from poolwarden.callsites import bytecode

# Packages that take connections on an application's behalf.
FRAMEWORKS: Final = sys.stdlib_module_names | {
    "poolwarden", "sqlalchemy", "sqlmodel", "flask_sqlalchemy", "alembic", "pandas", "django",
    "rest_framework", "asgiref", "flask", "werkzeug", "fastapi", "starlette", "uvicorn", "gunicorn",
    "anyio", "gevent", "greenlet", "psycopg", "psycopg2", "psycopg_pool", "asyncpg", "pymysql",
    "asyncmy", "aiomysql", "aiosqlite", "pytest", "_pytest", "pluggy", "langgraph", "procrastinate",
    "pgvector", "celery", "kombu", "billiard", "ninja", "channels",
}  # fmt: skip
# Modules that call the application. Frames above one belong to a launcher or to middleware.
_RUNNERS: Final = tuple(f"{name}." for name in (
    "_pytest", "pluggy", "unittest.case", "asyncio.events", "fastapi", "starlette", "uvicorn",
    "gunicorn", "flask.app", "werkzeug.serving", "wsgiref", "celery", "django.core.handlers",
    "django.core.management", "multiprocessing.process",
))  # fmt: skip
_STANDARD_LIBRARY: Final = (os.path.dirname(os.__file__) + os.sep, "<frozen")
# Framework functions that return a connection, or an object that holds one.
_ACQUIRE_FUNCTIONS: Final = {
    "connect", "connection", "raw_connection", "getconn", "acquire", "begin", "cursor", "start",
    "enter_context", "enter_async_context", "wait_for", "__enter__", "__aenter__",
}  # fmt: skip
_MAX_FRAMES: Final = 8
_MAX_CALLERS: Final = 2  # recorded above an origin whose result usage is unknown
_LOCAL, _ESCAPES, _UNKNOWN = bytecode.ResultUsage
_MAX_LOCATIONS: Final = 20_000


class CodeLocation:
    """The code object and bytecode offset of a call."""

    def __init__(self, frame: FrameType) -> None:
        self.code: CodeType = frame.f_code
        self.offset = frame.f_lasti
        self.line = frame.f_lineno
        self.package = get_package(frame)
        self.is_framework = is_framework(frame)
        self.is_runner = self.is_framework and is_runner(frame)
        self.is_installed = is_installed(frame)
        self.is_generator = bytecode.is_generator(self.code)
        self.is_scoped = False  # its checkout is one statement, and runs no application code
        self.needs_walk = True  # saves each release a lookup (benchmark: manual checkout)
        self.single_frame_site = CallSite(self, (self,))

    def cache_as_call_site(self) -> None:
        """Record that this line alone is the call site of its checkouts."""
        KNOWN_CALL_SITES[id(self.code) + self.offset] = self.single_frame_site
        self.needs_walk = False

    @functools.cached_property
    def result_usage(self) -> bytecode.ResultUsage:
        return bytecode.get_result_usage(self.code, self.offset)

    @property
    def location(self) -> str:
        return format_location(self.code, self.line)

    def __str__(self) -> str:
        return f"{self.location} in {get_function_name(self.code)}()"


class CallSite:
    """The line responsible for a checkout, and the application's frames around it."""

    __slots__ = ("frames", "origin")
    spans_owner = False
    route: tuple[str, str] | None = None

    def __init__(self, origin: CodeLocation, frames: tuple[CodeLocation, ...]) -> None:
        self.origin = origin
        self.frames = frames  # innermost first


class RequestCallSite(CallSite):
    """The call site of a checkout that a framework keeps for a whole request, as Django does."""

    __slots__ = ("route", "spans_owner")

    def __init__(
        self, origin: CodeLocation, frames: tuple[CodeLocation, ...], route: tuple[str, str] | None
    ) -> None:
        self.origin = origin
        self.frames = frames
        self.route = route  # the method and the URL pattern
        self.spans_owner = True  # until the request ends, whatever its owner runs has the checkout


# Both are keyed by `id(code) + offset`, which is unique while a CodeLocation keeps the code alive,
# and far cheaper than hashing the code (benchmark: checkout).
_locations: Final[dict[int, CodeLocation]] = {}
KNOWN_CALL_SITES: Final[dict[int, CallSite]] = {}  # the lines that need no walk
_framework_globals: Final[dict[int, object]] = {}  # by ID


def get_call_site(frame: FrameType, *, scoped: bool = False) -> CallSite:
    """Return the call site of a checkout from `frame`. A `scoped` one ends within the call."""
    return KNOWN_CALL_SITES.get(id(frame.f_code) + frame.f_lasti) or resolve_call_site(
        frame, scoped=scoped
    )


def resolve_call_site(start: FrameType, *, scoped: bool) -> CallSite:
    frames: list[CodeLocation] = []
    origin = None
    remaining = _MAX_FRAMES
    frame: FrameType | None = start
    callee: FrameType | None = None  # the framework's frame that `frame` called, if it did
    may_cross_greenlet = True
    while remaining:
        # An ORM puts dozens of frames here, so this loop does as little as it can.
        while frame is not None and id(frame.f_globals) in _framework_globals:
            if origin:
                break
            callee, frame = frame, frame.f_back
        if frame is None:
            if origin or not may_cross_greenlet:
                break
            frame, may_cross_greenlet = _get_parent_greenlet_frame(), False
            continue
        location = _locations.get(id(frame.f_code) + frame.f_lasti) or _cache_location(frame)
        if location.is_framework:
            if origin or location.is_runner:
                break
            callee, frame = frame, frame.f_back
            continue
        frame = frame.f_back
        frames.append(location)
        remaining -= 1
        usage = _LOCAL if scoped else location.result_usage
        if (
            usage is _ESCAPES
            and callee
            and not location.is_generator
            and not _returns_connection(callee)
        ):
            usage = _UNKNOWN  # what it returns is a query's result
        callee = None
        if usage is _ESCAPES or (location.is_generator and not scoped and _is_contextlib(frame)):
            continue
        if origin is None:
            origin, remaining = location, min(remaining, _MAX_CALLERS)
        if usage is _LOCAL:
            break
    if not frames:
        return get_code_location(start).single_frame_site
    location = frames[0]
    if len(frames) > 1:
        origin = origin or frames[-1]
        if origin.is_installed:  # perhaps a framework that is not listed here
            origin = _find_outermost_uninstalled(frames[: frames.index(origin)]) or origin
        return CallSite(origin, tuple(frames))
    if location.code is start.f_code and (scoped or location.result_usage is _LOCAL):
        location.is_scoped = scoped
        location.cache_as_call_site()
    return location.single_frame_site


def get_code_location(frame: FrameType) -> CodeLocation:
    return _locations.get(id(frame.f_code) + frame.f_lasti) or _cache_location(frame)


def _find_outermost_uninstalled(helpers: list[CodeLocation]) -> CodeLocation | None:
    return next((location for location in reversed(helpers) if not location.is_installed), None)


def is_runner(frame: FrameType) -> bool:
    return f"{get_module(frame)}.".startswith(_RUNNERS)


def _returns_connection(callee: FrameType) -> bool:
    if get_module(callee) == "django.utils.asyncio":  # wraps `cursor` and `connect`
        return True
    return callee.f_code.co_name in _ACQUIRE_FUNCTIONS or get_package(callee) == "poolwarden"


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and get_module(frame) == "contextlib"


def _get_parent_greenlet_frame() -> FrameType | None:
    """SQLAlchemy's async engine takes connections in a greenlet, whose stack ends at its start."""
    greenlet = sys.modules.get("greenlet")
    parent = greenlet.getcurrent().parent if greenlet else None
    return None if parent is None else parent.gr_frame


def _cache_location(frame: FrameType) -> CodeLocation:
    if len(_locations) >= _MAX_LOCATIONS:
        KNOWN_CALL_SITES.clear()
        _locations.clear()
        _framework_globals.clear()
    location = _locations[id(frame.f_code) + frame.f_lasti] = CodeLocation(frame)
    if location.is_framework and not location.is_runner:
        _framework_globals[id(frame.f_globals)] = frame.f_globals
    return location


def get_module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def get_package(frame: FrameType) -> str:
    return get_module(frame).partition(".")[0]


def is_framework(frame: FrameType) -> bool:
    package, file = get_package(frame), frame.f_code.co_filename
    if package in sys.stdlib_module_names:  # an application may have a `queue` of its own
        return file.startswith(_STANDARD_LIBRARY) and not is_installed(frame)
    return package in FRAMEWORKS


def is_installed(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return "site-packages" in file or "dist-packages" in file


def get_function_name(code: CodeType) -> str:
    return code.co_qualname.rpartition("<locals>.")[2]


def format_location(code: CodeType, line: int | None) -> str:
    """Return `file:line`, relative to the initial working directory if the file is under it."""
    return f"{code.co_filename.removeprefix(_get_initial_directory())}:{line}"


@functools.cache
def _get_initial_directory() -> str:
    try:
        directory = os.getcwd()
    except OSError:
        return ""
    return "" if directory == os.sep else directory + os.sep
