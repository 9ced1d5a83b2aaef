"""Pooling with ENGINE unchanged, and backends that derive from Django's."""

import copy
import itertools
import sys
from types import SimpleNamespace

import pytest
from django.db import DataError, connections
from django.db.backends.postgresql import base, operations
from django.db.backends.signals import connection_created
from django.db.utils import load_backend

from poolwarden.django.installation import enable_pooling
from tests.django.queries import PID, fetch_value

STOCK_ENGINE = "django.db.backends.postgresql"


@pytest.fixture
def configure_derived(installed_app, configure, monkeypatch):
    def configure_derived(wrapper_class, **overrides):
        module = SimpleNamespace(DatabaseWrapper=wrapper_class)
        monkeypatch.setitem(sys.modules, "derived_backend.base", module)
        return configure(ENGINE="derived_backend", **overrides)

    return configure_derived


def is_connection_reused(wrapper):
    pid = fetch_value(PID, wrapper=wrapper)
    wrapper.close()
    is_reused = fetch_value(PID, wrapper=wrapper) == pid
    wrapper.close()
    return is_reused


def test_stock_engine_is_not_pooled_without_app(configure):
    assert not is_connection_reused(configure(ENGINE=STOCK_ENGINE))


def test_stock_engine_is_pooled_with_app(installed_app, configure):
    wrapper = configure(ENGINE=STOCK_ENGINE, CONN_MAX_AGE=60, OPTIONS={"pool": {"max_size": 1}})
    assert is_connection_reused(wrapper)
    assert is_connection_reused(wrapper.copy())


def test_wrapper_created_before_app_loads_is_pooled(configure, request):
    wrapper = configure(ENGINE=STOCK_ENGINE)
    wrapper.ensure_connection()
    request.getfixturevalue("installed_app")
    enable_pooling()  # a second call changes nothing
    assert is_connection_reused(wrapper)


def test_unsupported_backend_is_unchanged(installed_app, configure):
    wrapper = configure(ENGINE="django.db.backends.sqlite3", NAME=":memory:")
    assert type(wrapper) is load_backend("django.db.backends.sqlite3").DatabaseWrapper


def test_connection_created_receiver_can_filter_on_stock_class(installed_app, configure):
    senders = []

    def receive(sender, **kwargs):
        senders.append(sender)

    connection_created.connect(receive, sender=base.DatabaseWrapper)
    configure(ENGINE=STOCK_ENGINE).ensure_connection()
    assert senders == [base.DatabaseWrapper]


def test_poolwarden_engine_reads_as_postgresql_and_stays_pooled(configure):
    assert configure().settings_dict["ENGINE"] == STOCK_ENGINE
    assert is_connection_reused(connections.create_connection("default"))  # as in another thread
    settings_dict = copy.deepcopy(connections.settings["default"])
    assert is_connection_reused(load_backend(STOCK_ENGINE).DatabaseWrapper(settings_dict))


def test_derived_backend_keeps_its_overrides(configure_derived):
    class Operations(operations.DatabaseOperations):
        marker = "derived"

    class Wrapper(base.DatabaseWrapper):
        ops_class = Operations

        def get_new_connection(self, conn_params):
            connection = super().get_new_connection(conn_params | {"application_name": "derived"})
            connection.execute("SET work_mem = '7MB'")
            return connection

    wrapper = configure_derived(Wrapper)
    assert is_connection_reused(wrapper)
    assert (fetch_value("SHOW work_mem"), wrapper.ops.marker) == ("7MB", "derived")
    assert "derived" in fetch_value("SHOW application_name")


def test_backend_that_computes_passwords_keeps_one_pool(configure_derived, postgres, pg_url):
    role, tokens = postgres.create_role(password="token0"), ["token0"]

    class Wrapper(base.DatabaseWrapper):
        def get_connection_params(self):
            return super().get_connection_params() | {"password": tokens[-1]}

    wrapper = configure_derived(Wrapper, USER=role)
    pid = fetch_value(PID)
    wrapper.close()
    tokens.append("token1")
    postgres.set_password(role, "token1")
    assert fetch_value(PID) == pid
    other_wrapper = wrapper.copy()
    assert fetch_value(PID, wrapper=other_wrapper) != pid  # a new connection, with the new token
    other_wrapper.close()


@pytest.mark.parametrize("autocommit", [True, False])
def test_setup_overrides_run_for_each_checkout(configure_derived, postgres, autocommit):
    roles = [postgres.create_role() for _ in range(2)]
    role_cycle = itertools.cycle(roles)

    class Wrapper(base.DatabaseWrapper):
        def _configure_role(self, connection):
            connection.execute(self.ops.compose_sql("SET ROLE %s", [next(role_cycle)]))
            return True

        def _configure_timezone(self, connection):
            connection.execute("SET TIME ZONE 'Asia/Tokyo'")
            return True

    wrapper = configure_derived(Wrapper, AUTOCOMMIT=autocommit)
    for role in roles:
        wrapper.ensure_connection()
        wrapper.rollback()
        assert fetch_value("SELECT current_user") == role
        assert fetch_value("SHOW TimeZone") == "Asia/Tokyo"
        wrapper.close()


def test_unknown_role_raises_same_error_as_stock(configure):
    configure(OPTIONS={"assume_role": "missing_role"})
    with pytest.raises(DataError, match="missing_role") as caught:
        fetch_value("SELECT 1")
    assert caught.value.diagnosis is not None
