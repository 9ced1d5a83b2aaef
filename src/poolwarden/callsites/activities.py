"""Recognizes, from a stack, the kinds of work that have a remedy of their own."""

import inspect
import re
from itertools import takewhile
from types import FrameType
from typing import Final

from poolwarden.callsites.requests import WSGI_SERVERS
from poolwarden.callsites.resolver import get_module, get_package
from poolwarden.callsites.stacks import Stack, is_application
from poolwarden.snapshot import Activity

_DRIVERS: Final = (
    "poolwarden",
    "psycopg",
    "psycopg2",
    "asyncpg",
    "pymysql",
    "asyncmy",
    "aiosqlite",
)
_DATABASE_MODULES: Final = tuple(f"{name}." for name in (*_DRIVERS, "sqlalchemy", "django.db"))
_EXECUTE_FUNCTION: Final = re.compile(r"_*(?:do_)?execute")
_DECODE_FUNCTION: Final = re.compile(r"_*fetch_?(?:all|many)|_allrows|_raw_all_|chunks$|_read_rowd")
_LOGGING_PACKAGES: Final = ("logging", "structlog", "loguru")


def is_database_library(frame: FrameType) -> bool:
    return f"{get_module(frame)}.".startswith(_DATABASE_MODULES)


def find_call_activity(stack: Stack) -> Activity | None:
    """Classify the library call in progress. `stack` must include the pool's own frames."""
    callees = takewhile(lambda frame: not is_application(frame), stack)
    driver_calls = {_get_call_name(frame) for frame in callees if get_package(frame) in _DRIVERS}
    if "commit" in driver_calls:
        return "commit"
    if "notifies" in driver_calls:
        return "listen"
    for frame in stack:
        if get_package(frame) in _LOGGING_PACKAGES:
            return "logging"
        if is_database_library(frame):
            if _DECODE_FUNCTION.match(name := _get_call_name(frame, strip=False)):
                return "decoding"
            if _EXECUTE_FUNCTION.match(name):
                break
        elif get_asyncpg_protocol(frame):
            return "decoding"
    return None


def find_request_activity(stack: Stack) -> Activity | None:
    """Classify the phase of the request whose joined stack is `stack`."""
    is_in_generator = False
    for frame in stack:
        module, function = get_module(frame), frame.f_code.co_qualname
        if module == "starlette.background":
            return "background_task"
        if function.startswith(("StreamingResponse.", "EventSourceResponse.")):
            return "stream"
        if function == "ASGIHandler.send_response":
            return "stream" if getattr(frame.f_locals.get("response"), "streaming", False) else None
        if function in ("Flask.wsgi_app", "WSGIHandler.__call__"):
            return None
        if is_in_generator and module.startswith(WSGI_SERVERS):
            return "stream"
        if is_application(frame):
            is_in_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
    return None


def _get_call_name(frame: FrameType, *, strip: bool = True) -> str:
    """A proxy's guard stands for the driver's method, which may have no frame."""
    name = frame.f_code.co_name
    if get_package(frame) == "poolwarden":
        name = getattr(frame.f_locals.get("method"), "__name__", name)
    return name.strip("_") if strip else name


def get_asyncpg_protocol(frame: FrameType) -> object:
    """Return the protocol that `frame` is feeding. asyncpg decodes rows there, in C."""
    if frame.f_code.co_name != "_read_ready__data_received":
        return None
    protocol = getattr(frame.f_locals.get("self"), "_protocol", None)
    return protocol if type(protocol).__module__.startswith("asyncpg.") else None
