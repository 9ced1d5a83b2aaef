"""Who keeps a session across `close_old_connections()`, and what a health check guarantees."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from django.core import signals
from django.db import close_old_connections, connection
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import path

from harness.waiting import wait_until
from tests.django.queries import PID, fetch_value, simulate_request

TENANT = "SELECT current_setting('app.tenant', true)"


def set_tenant():
    fetch_value("SET app.tenant = 'acme'")
    close_old_connections()
    return fetch_value(TENANT)


def set_tenant_view(request):
    return HttpResponse(set_tenant())


def executor_view(request):
    def run_job():
        fetch_value("SET app.tenant = 'acme'")
        close_old_connections()
        return connection.connection is None

    with ThreadPoolExecutor(1) as executor:
        if "connected" in request.GET:  # a checkout from outside any request
            executor.submit(fetch_value, "SET work_mem = '7MB'").result()
        return HttpResponse(executor.submit(copy_context().run, run_job).result())


urlpatterns = [path("set", set_tenant_view), path("executor", executor_view)]


def is_lock_free(admin):
    return admin.execute("SELECT pg_try_advisory_xact_lock(2)").fetchone()[0]


@pytest.mark.parametrize(("max_age", "is_kept"), [(None, True), (600, True), (0, False)])
def test_worker_keeps_session_lock_under_conn_max_age(configure, admin, max_age, is_kept):
    configure(CONN_MAX_AGE=max_age)
    fetch_value("SELECT pg_advisory_lock(2)")
    close_old_connections()
    assert is_lock_free(admin) is not is_kept


def test_worker_receives_notification_after_close_old_connections(configure, admin):
    configure(CONN_MAX_AGE=None)
    fetch_value("LISTEN jobs")
    close_old_connections()
    admin.execute("NOTIFY jobs, 'first'")
    (notification,) = connection.connection.notifies(timeout=20, stop_after=1)
    assert notification.payload == "first"


def test_worker_session_ends_when_conn_max_age_expires(configure, admin):
    configure(CONN_MAX_AGE=0.05)
    fetch_value("SELECT pg_advisory_lock(2)")
    wait_until(lambda: close_old_connections() or is_lock_free(admin))


def test_worker_without_session_state_returns_connection_after_write(configure, admin):
    admin.execute("CREATE TABLE notes (n serial)")
    wrapper = configure(CONN_MAX_AGE=None)
    fetch_value("INSERT INTO notes DEFAULT VALUES")
    close_old_connections()
    assert wrapper.pool.snapshot().in_use == 0


@pytest.mark.parametrize("is_connected_at_start", [False, True])
@pytest.mark.parametrize("is_django_receiver_last", [False, True])
def test_request_state_never_reaches_next_request(
    configure, is_connected_at_start, is_django_receiver_last
):
    configure(CONN_MAX_AGE=None)
    if is_django_receiver_last:  # as after a request by Django's test client
        for signal in (signals.request_started, signals.request_finished):
            signal.disconnect(close_old_connections)
            signal.connect(close_old_connections)
    if is_connected_at_start:
        fetch_value("SET work_mem = '7MB'")
    with simulate_request():
        fetch_value("SET app.tenant = 'acme'")
    with simulate_request():
        assert not fetch_value(TENANT)


@override_settings(ROOT_URLCONF=__name__)
def test_view_keeps_session_across_its_own_close_old_connections(configure):
    configure(CONN_MAX_AGE=None)
    assert Client().get("/set").content == b"acme"
    with simulate_request():
        assert not fetch_value(TENANT)


@pytest.mark.parametrize("url", ["/executor", "/executor?connected"])
@override_settings(ROOT_URLCONF=__name__)
def test_executor_thread_does_not_keep_request_state(configure, url):
    configure(CONN_MAX_AGE=None)
    assert Client().get(url).content == b"True"


@pytest.mark.parametrize("has_session_state", [False, True])
def test_health_check_replaces_connection_that_looks_alive(
    configure, admin, relay, pg_url, has_session_state
):
    configure(relay.route(pg_url), CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)
    for _ in range(20):
        if has_session_state:
            fetch_value("SET work_mem = '7MB'")
        pid = fetch_value(PID)
        close_old_connections()
        admin.execute("SELECT pg_terminate_backend(%s)", [pid])
        assert fetch_value(PID) != pid
