"""Attribution of a checkout to a line of the application."""

from collections.abc import Mapping
from types import CodeType, SimpleNamespace
from typing import Any

from poolwarden.callsites.resolver import CallSite, CodeLocation, get_call_site, get_code_location

__all__ = [
    "CallSite",
    "CodeLocation",
    "get_call_site",
    "get_code_location",
    "get_definition_location",
]


def get_definition_location(code: CodeType, module: Mapping[str, Any]) -> CodeLocation:
    """Return the first line of `code`, for a view that has no frame yet."""
    frame: Any = SimpleNamespace(
        f_code=code, f_lasti=0, f_lineno=code.co_firstlineno, f_globals=module
    )
    return CodeLocation(frame)
