"""Finds where the application defines a view."""

import functools
import inspect
import sys
from typing import Any

from poolwarden.adapter_api.operations import get_definition_location
from poolwarden.callsites.resolver import CodeLocation


def describe_view(view: Any, method: str) -> tuple[CodeLocation, bool]:
    """Return the definition of the code that handles `method`, and whether it is async."""
    try:
        return _describe_cached(view, method)
    except TypeError:  # a callable object that cannot be hashed
        return _describe_cached(view.__class__, method)


@functools.lru_cache(maxsize=4096)
def _describe_cached(view: Any, method: str) -> tuple[CodeLocation, bool]:
    return _find_definition(view, method), inspect.iscoroutinefunction(view)


def _find_definition(view: Any, method: str) -> CodeLocation:
    while isinstance(view, functools.partial):
        view = view.func
    # Django's class-based views name their class in one way, and REST framework's in another.
    view_class = getattr(view, "view_class", None) or getattr(view, "cls", None)
    is_class = isinstance(view_class, type)
    if not isinstance(view_class, type):
        function = inspect.unwrap(view)
        view_class = function if isinstance(function, type) else type(function)
    else:
        handler = (getattr(view, "actions", None) or {}).get(method.lower(), method.lower())
        function = inspect.unwrap(getattr(view_class, handler, view_class))
    if hasattr(function, "__code__"):
        start = get_definition_location(function.__code__, function.__globals__)
        if not (is_class and start.is_framework):
            return start
    # A generic view may run no code of the application's, so its class stands for it.
    module = vars(sys.modules.get(view_class.__module__, view_class))
    code = compile("", module.get("__file__") or view_class.__module__, "exec").replace(
        co_name=view_class.__name__,
        co_qualname=view_class.__name__,
        co_firstlineno=getattr(view_class, "__firstlineno__", 1),
    )
    return get_definition_location(code, module)
