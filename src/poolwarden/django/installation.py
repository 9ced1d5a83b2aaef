"""Enables pooling for every database whose backend is, or derives from, a supported one."""

import functools
import importlib
import logging
import sys
from typing import Any, Final

from django.db import connections

from poolwarden.django import thread_cleanup
from poolwarden.django.substitution import insert_base, register_selector

# Django's backend modules and ours. Each of ours imports its driver, so it is loaded on demand.
_POOLED_BACKENDS: Final = {
    "django.db.backends.postgresql.base": "poolwarden.django.postgresql.base",
    "django.db.backends.mysql.base": "poolwarden.django.mysql.base",
}


def enable_pooling() -> None:
    """Pool every wrapper created from now on, and this thread's existing ones."""
    register_selector(_select_pooled_class)
    wrappers: Any = connections.all(initialized_only=True)
    for wrapper in wrappers:
        wrapper_class: type = type(wrapper)
        pooled_class = _find_pooled_class(wrapper_class)
        if pooled_class not in (None, wrapper_class):
            wrapper.close()
            wrapper.__class__ = pooled_class
            thread_cleanup.register_wrapper(wrapper)


def _select_pooled_class(wrapper_class: type, settings_dict: dict[str, Any]) -> type | None:
    return _find_pooled_class(wrapper_class)


@functools.cache
def _find_pooled_class(wrapper_class: type) -> type | None:
    for stock_name, pooled_name in _POOLED_BACKENDS.items():
        stock_module = sys.modules.get(stock_name)
        if stock_module and issubclass(wrapper_class, stock_module.DatabaseWrapper):
            if not getattr(stock_module, "is_psycopg3", True):
                logging.getLogger("poolwarden").warning(
                    "the database backend %s is not pooled, because Django is using psycopg2. "
                    "To install psycopg 3: pip install 'poolwarden[django]'",
                    wrapper_class.__module__,
                )
                return None
            return insert_base(wrapper_class, importlib.import_module(pooled_name).DatabaseWrapper)
    return None
