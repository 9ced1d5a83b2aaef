"""Translates psycopg_pool's arguments to poolwarden's options."""

import inspect
from typing import Any, Final

from poolwarden.adapter_api.operations import translate_duration

UNLIMITED_SIZE: Final = 10_000  # stands for a null pool's `max_size=0`

# The option that backs each of psycopg_pool's writable attributes.
OPTION_NAMES: Final = {
    "timeout": "timeout",
    "max_waiting": "max_waiting",
    "max_lifetime": "max_lifetime",
    "max_idle": "idle_timeout",
}


def translate_value(attribute: str, value: Any) -> Any:
    """Return the option's value. An invalid `value` is unchanged, so that `Config` rejects it."""
    if attribute == "max_waiting":
        return value or None
    return translate_duration(value)


def translate_timeout(timeout: Any) -> Any:
    """Translate one call's `timeout`, which is negative if it comes from an expired deadline."""
    is_negative = isinstance(timeout, int | float) and timeout < 0
    return 0 if is_negative else translate_value("timeout", timeout)


def validate_size_types(min_size: object, max_size: object) -> None:
    for name, size in (("min_size", min_size), ("max_size", max_size)):
        if not isinstance(size, int | None):
            raise ValueError(f"{name} must be a whole number, not {type(size).__name__}")


def validate_callbacks(*, is_async: bool, **callbacks: object) -> None:
    for name, callback in callbacks.items():
        if not (callback is None or callable(callback)):
            raise ValueError(f"{name} must be a callable, not {type(callback).__name__}")
        if not is_async and inspect.iscoroutinefunction(callback):
            raise ValueError(f"{name} is a coroutine function, which needs an async pool")
