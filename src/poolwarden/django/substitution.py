"""Makes Django instantiate a pooled subclass of each supported database backend.

The pooled class is inserted directly above Django's own in the method resolution order. A derived
backend's overrides therefore run for each checkout, as they run for each connection without a pool.
"""

import functools
from collections.abc import Callable
from typing import Any, Final

from django.db.backends.base.base import BaseDatabaseWrapper

# Given a wrapper class and its settings dict, each returns the class to instantiate, or None.
type ClassSelector = Callable[[type, dict[str, Any]], type | None]

_selectors: Final[list[ClassSelector]] = []


def register_selector(selector: ClassSelector) -> None:
    if selector not in _selectors:
        _selectors.append(selector)
    # Libraries build wrappers through `load_backend` too, so `create_connection` is not enough.
    BaseDatabaseWrapper.__new__ = staticmethod(_create_wrapper)  # type: ignore[assignment,method-assign]


def _create_wrapper(wrapper_class: type, /, *args: Any, **kwargs: Any) -> Any:
    settings_dict = args[0] if args else kwargs.get("settings_dict")
    if isinstance(settings_dict, dict):
        for selector in _selectors:
            if selected_class := selector(wrapper_class, settings_dict):
                return object.__new__(selected_class)
    return object.__new__(wrapper_class)


@functools.cache
def insert_base(original_class: type, base: type) -> type:
    """Return a subclass of `original_class` that has `base` directly above `base`'s own parent."""
    if issubclass(original_class, base):
        return original_class
    bases = (base,) if issubclass(base, original_class) else (original_class, base)
    namespace = {
        "__module__": original_class.__module__,
        # `connection_created` is sent with `sender=self.__class__`, and receivers filter on it.
        "__class__": property(lambda self: original_class),
    }
    return type(original_class.__name__, bases, namespace)
