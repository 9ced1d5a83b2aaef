"""The backend outside any request."""

import datetime
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psycopg
import pytest
from celery import Celery
from celery.fixups.django import DjangoWorkerFixup
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, close_old_connections, connection, transaction
from django.db.backends.signals import connection_created
from django.test import override_settings

from harness.waiting import wait_until
from poolwarden import Lane
from poolwarden.django import lane, pool_registry
from poolwarden.psycopg_pool import PoolTimeout
from tests.django.queries import PID, fetch_value


def run_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, (0, 100)),
        ({"pool": {"leak_threshold": 5}}, (0, 100)),
        ({"pool": True}, (4, 4)),
        ({"pool": {"timeout": 5}}, (4, 4)),
        ({"pool": {"max_size": 2}}, (2, 2)),
        ({"pool": {"max_size": 20}}, (4, 20)),
    ],
)
def test_pool_sizes_match_previous_limits(configure, options, sizes):
    pool = configure(OPTIONS=options).pool
    assert (pool.min_size, pool.max_size) == sizes


@pytest.mark.parametrize(
    ("overrides", "max_idle"),
    [({}, 10), ({"CONN_MAX_AGE": 60}, 600), ({"OPTIONS": {"pool": {"idle_timeout": 7}}}, 7)],
)
def test_idle_timeout_is_short_if_django_kept_no_connections(configure, overrides, max_idle):
    assert configure(**overrides).pool.max_idle == max_idle


def test_celery_cleanup_keeps_connection_until_idle_timeout(configure, admin, monkeypatch):
    monkeypatch.setattr(pool_registry, "_SHORT_IDLE_TIMEOUT", 600)
    wrapper = configure(OPTIONS={"pool": {"min_size": 1}})
    monkeypatch.setattr(settings, "DATABASES", {"default": wrapper.settings_dict})
    fixup = DjangoWorkerFixup(Celery(set_as_current=False))
    fixup.worker = SimpleNamespace(pool_cls="prefork")
    pid = fetch_value(PID)
    fetch_value("SELECT set_config('work_mem', '777', false)")
    fixup.close_database()
    assert fetch_value(PID) == pid
    assert fetch_value("SHOW work_mem") != "777kB"
    monkeypatch.setattr(pool_registry, "_SHORT_IDLE_TIMEOUT", 0.05)
    fixup.close_database()
    sessions = f"SELECT FROM pg_stat_activity WHERE pid = {pid}"
    wait_until(lambda: not admin.execute(sessions).rowcount)
    assert fetch_value(PID) != pid


@pytest.mark.parametrize(("age", "lifetime"), [(0, 3600), (60, 60), (None, 3600)])
def test_close_old_connections_returns_stateless_connection(configure, age, lifetime):
    pool = configure(CONN_MAX_AGE=age, CONN_HEALTH_CHECKS=True).pool
    pid = fetch_value(PID)
    close_old_connections()
    assert (pool.snapshot().in_use, pool.max_lifetime) == (0, lifetime)
    assert fetch_value(PID) == pid


def test_pool_false_disables_pooling(configure):
    wrapper = configure(OPTIONS={"pool": False}, TIME_ZONE="Asia/Tokyo")
    assert (fetch_value("SHOW TimeZone"), wrapper.pool) == ("Asia/Tokyo", None)
    assert type(wrapper.connection) is psycopg.Connection


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": {"max_sise": 3}}, "unknown option max_sise"),
        ({"pool": {"max_size": "3"}}, "max_size must be a whole number"),
        ({"pool": {"kwargs": {}}}, "kwargs comes from"),
        ({"pool": "yes"}, "must be a dict"),
        ({"isolation_level": 9}, "isolation_level"),
    ],
)
def test_invalid_setting_is_named(configure, options, message):
    configure(OPTIONS=options)
    with pytest.raises(ImproperlyConfigured, match=message):
        fetch_value("SELECT 1")


def test_command_fails_immediately_without_server(configure, relay, pg_url):
    relay.refuse()
    configure(relay.route(pg_url), OPTIONS={"pool": {"timeout": 600}})
    with pytest.raises(OperationalError) as caught:
        fetch_value("SELECT 1")
    assert caught.value.diagnosis.cause == "unreachable"


def test_request_waits_for_server_after_first_connection(configure, relay, pg_url):
    wrapper = configure(relay.route(pg_url))
    pid = fetch_value(PID)
    wrapper.close()
    relay.refuse()
    relay.drop()
    threading.Timer(0.3, relay.resume).start()
    assert fetch_value(PID) != pid


def test_time_zone_role_and_isolation_level_survive_reset(configure, postgres):
    role = postgres.create_role()
    level = psycopg.IsolationLevel.SERIALIZABLE
    options = {"assume_role": role, "isolation_level": level, "pool": {"max_size": 1}}
    wrapper = configure(TIME_ZONE="Asia/Tokyo", OPTIONS=options)
    for _ in range(2):
        with transaction.atomic():
            assert fetch_value("SHOW transaction_isolation") == "serializable"
        assert (fetch_value("SELECT current_user"), fetch_value("SHOW work_mem")) == (role, "4MB")
        assert fetch_value("SELECT now()").utcoffset() == datetime.timedelta(hours=9)
        fetch_value("RESET ROLE; SET TIME ZONE 'UTC'; SET work_mem = '1MB'")
        wrapper.close()
    assert wrapper.pool.snapshot().counters.opened == 1


def test_override_settings_changes_time_zone(configure):
    configure()
    assert fetch_value("SHOW TimeZone") == "UTC"
    with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
        assert fetch_value("SHOW TimeZone") == "Asia/Tokyo"
        connection.close()
        assert fetch_value("SHOW TimeZone") == "Asia/Tokyo"


def test_database_change_closes_old_pool(configure):
    wrapper = configure()
    fetch_value("SELECT 1")
    wrapper.close()
    old, wrapper.settings_dict["NAME"] = wrapper.pool, "postgres"
    assert (fetch_value("SELECT current_database()"), old.closed) == ("postgres", True)


def test_connection_created_is_sent_for_each_checkout(configure):
    def set_work_mem(connection, **_):
        connection.cursor().execute("SET work_mem = '7MB'")

    wrapper = configure()
    connection_created.connect(set_work_mem)
    for _ in range(2):
        assert fetch_value("SHOW work_mem") == "7MB"
        wrapper.close()
    connection_created.disconnect(set_work_mem)


@pytest.mark.parametrize("binding", [False, True])
def test_ordinary_queries_cost_no_reset(configure, binding):
    wrapper = configure(OPTIONS={"server_side_binding": binding})
    wrapper.force_debug_cursor = True
    with transaction.atomic(), transaction.atomic(), wrapper.chunked_cursor() as cursor:
        cursor.execute("SELECT generate_series(1, %s::int)", [3])
        assert list(cursor) == [(1,), (2,), (3,)]
    assert wrapper.ops.compose_sql("SELECT %s", ["it's"]) == "SELECT 'it''s'"
    assert fetch_value("SELECT 1") == 1
    wrapper.close()
    assert wrapper.pool.snapshot().counters.resets == 0


def test_uncommitted_manual_transaction_is_rolled_back(configure, admin):
    admin.execute("CREATE TABLE notes (n int)")
    wrapper = configure(AUTOCOMMIT=False)
    fetch_value("INSERT INTO notes VALUES (1)")
    wrapper.commit()
    fetch_value("INSERT INTO notes VALUES (2)")
    wrapper.close()
    assert fetch_value("SELECT array_agg(n) FROM notes") == [1]


def test_exited_thread_connection_is_reclaimed_without_gc(configure, admin):
    def leave_transaction_open():
        transaction.atomic().__enter__()
        fetch_value("CREATE TABLE lost ()")

    pool = configure(OPTIONS={"pool": {"max_size": 1}}).pool
    gc.disable()
    try:
        run_in_thread(leave_transaction_open)
        wait_until(lambda: pool.snapshot().idle)
    finally:
        gc.enable()
    assert fetch_value("SELECT to_regclass('lost')") is None
    assert pool.snapshot().counters.leaks == 1


def test_idle_thread_holding_connection_is_diagnosed_as_leak(configure):
    def get_cursor():  # a helper, which the call site must skip
        return connection.cursor()

    def job():
        get_cursor().execute("SELECT 1")

    pool = configure(OPTIONS={"pool": {"max_size": 1}}).pool
    with ThreadPoolExecutor(1) as executor:
        executor.submit(job).result()
        pool.timeout = 0.3
        with pytest.raises(OperationalError) as caught:
            fetch_value("SELECT 1")
    assert isinstance(caught.value.__cause__, PoolTimeout)
    assert caught.value.diagnosis.cause == "leak"
    assert caught.value.diagnosis.holders[0].function.endswith("job")


def test_main_thread_checkout_is_not_reported_as_leak(configure):
    pool = configure(OPTIONS={"pool": {"leak_threshold": 0.05}}).pool
    fetch_value("SELECT 1")
    with ThreadPoolExecutor(1) as executor:  # a later leak report proves that the detector ran
        executor.submit(fetch_value, "SELECT 1").result()
        wait_until(lambda: pool.snapshot().counters.leaks)
        assert pool.snapshot().counters.leaks == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_opens_own_connection(configure):
    configure()
    parent_pid = fetch_value(PID)
    if not (child := os.fork()):
        try:
            os._exit(fetch_value(PID) == parent_pid)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert fetch_value(PID) == parent_pid


def test_lane_changes_only_on_stateless_connection(configure):
    wrapper = configure(OPTIONS={"pool": {"lanes": {"batch": Lane(statement_timeout=9)}}})
    timeout = "SHOW statement_timeout"
    assert fetch_value(timeout) == "0"
    with lane("batch"):
        assert fetch_value(timeout) == "9s"
    assert fetch_value(timeout) == "0"
    with transaction.atomic(), lane("batch"):
        assert fetch_value(timeout) == "0"
    fetch_value("SET work_mem = '7MB'")
    with lane("batch"):
        assert fetch_value("SHOW work_mem") == "7MB"
    wrapper.close()
    with lane("bacth"), pytest.raises(ValueError, match="no lane 'bacth'"):
        fetch_value(timeout)


def test_threads_can_share_lane_object(configure):
    configure(OPTIONS={"pool": {"lanes": {"batch": Lane(statement_timeout=7)}}})
    batch = lane("batch")
    with ThreadPoolExecutor(1) as other:
        with batch:
            other.submit(batch.__enter__).result()
            assert fetch_value("SHOW statement_timeout") == "7s"
        assert fetch_value("SHOW statement_timeout") == "0"
        other.submit(batch.__exit__, None, None, None).result()
