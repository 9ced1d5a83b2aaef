"""Django in this process. Each test configures the default database itself."""

import sys
from urllib.parse import urlsplit

import pymysql
import pytest
from django.db import connections

from harness.django_setup import set_up_django
from poolwarden.django import installation, request_signals, substitution


@pytest.fixture(scope="session")
def django_set_up():
    set_up_django()
    import poolwarden.django.postgresql.base  # noqa: F401 (registers its class selector)


@pytest.fixture
def configure(django_set_up, pg_url):
    """Takes a URL and the database's settings, and returns this thread's wrapper."""
    wrappers = []

    def configure(url=None, **overrides):
        parts = urlsplit(url or pg_url)
        database = {"NAME": parts.path[1:], "USER": parts.username, "HOST": parts.hostname}
        database |= {"PORT": parts.port, "ENGINE": "poolwarden.django.postgresql", **overrides}
        connections.settings.update(connections.configure_settings({"default": database}))
        connections["default"] = wrapper = connections.create_connection("default")
        wrappers.append(wrapper)
        return wrapper

    request_signals.thread_state.is_in_request = False  # an earlier test's view may have raised
    yield configure
    for wrapper in wrappers:
        wrapper.close()
        wrapper.settings_dict["OPTIONS"].pop("isolation_level", None)
        if hasattr(wrapper, "close_pool"):
            wrapper.close_pool()


@pytest.fixture
def installed_app(django_set_up, monkeypatch):
    """The effect of `"poolwarden.django"` in INSTALLED_APPS, for one test."""
    monkeypatch.setattr(substitution, "_selectors", [*substitution._selectors])
    installation.enable_pooling()


@pytest.fixture
def configure_mysql(installed_app, mysql_url, configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "MySQLdb", pymysql)
    return lambda url=mysql_url, **overrides: configure(
        url, ENGINE="django.db.backends.mysql", **overrides
    )
