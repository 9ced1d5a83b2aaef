"""Django's MySQL backend, with PyMySQL installed as MySQLdb."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, close_old_connections, connection, transaction

from harness.relay import Relay
from harness.waiting import wait_until
from tests.django.queries import fetch_value, simulate_request

CONNECTION_ID = "SELECT CONNECTION_ID()"


def test_requests_share_one_connection_without_reset(configure_mysql):
    wrapper = configure_mysql()
    for _ in range(3):
        with simulate_request(), transaction.atomic():
            assert fetch_value("SELECT 1") == 1
    snapshot = wrapper.pool.snapshot()
    assert (snapshot.counters.opened, snapshot.counters.resets, snapshot.in_use) == (1, 0, 0)


def test_reset_removes_request_state_and_restores_configured_state(configure_mysql, mariadb):
    isolation = mariadb.isolation_variable
    options = {"init_command": "SET sql_mode = 'ANSI_QUOTES'", "isolation_level": "serializable"}
    wrapper = configure_mysql(OPTIONS=options, CONN_MAX_AGE=None)
    for _ in range(2):
        with simulate_request():
            state = fetch_value(f"SELECT CONCAT_WS(' ', @@sql_mode, @@{isolation})")
            assert (state, fetch_value("SELECT @tenant")) == ("ANSI_QUOTES SERIALIZABLE", None)
            fetch_value(f"SET @tenant = 'acme', sql_mode = '', {isolation} = 'READ-COMMITTED'")
    assert wrapper.pool.snapshot().counters.opened == 1


def test_only_committed_writes_persist(configure_mysql):
    wrapper = configure_mysql()
    fetch_value("CREATE TABLE notes (n int)")
    with transaction.atomic():
        fetch_value("INSERT INTO notes VALUES (1)")
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        fetch_value("INSERT INTO notes VALUES (2)")
        raise ZeroDivisionError
    wrapper.set_autocommit(False)
    fetch_value("INSERT INTO notes VALUES (3)")
    wrapper.close()
    assert fetch_value("SELECT GROUP_CONCAT(n) FROM notes") == "1"
    assert fetch_value("SELECT @@autocommit") == 1


def test_commit_raises_after_caught_deadlock(configure_mysql, mariadb):
    configure_mysql()
    fetch_value("CREATE TABLE notes (id int PRIMARY KEY)")

    def run_larger_transaction():  # InnoDB rolls back the smaller one
        with transaction.atomic():
            fetch_value("INSERT INTO notes VALUES (2), (3), (4), (5), (6), (7), (8), (9)")
            fetch_value("INSERT INTO notes VALUES (1)")
        connection.close()

    def write_and_catch_deadlock():
        fetch_value("INSERT INTO notes VALUES (1)")
        executor.submit(run_larger_transaction)
        lock_waits_sql = "SHOW STATUS LIKE 'Innodb_row_lock_current_waits'"
        wait_until(lambda: mariadb.execute(lock_waits_sql)[0][1] == "1")
        with pytest.raises(OperationalError, match="Deadlock"):
            fetch_value("INSERT INTO notes VALUES (2)")
        fetch_value("INSERT INTO notes VALUES (10)")

    with ThreadPoolExecutor(1) as executor, pytest.raises(OperationalError, match="rolled back"):
        transaction.atomic(write_and_catch_deadlock)()
    assert fetch_value("SELECT MAX(id) FROM notes") == 9


def test_generated_id_does_not_reach_next_request(configure_mysql):
    configure_mysql()
    with simulate_request():
        fetch_value("CREATE TABLE notes (id serial)")
    with simulate_request():
        fetch_value("INSERT INTO notes VALUES ()")
    with simulate_request():
        assert fetch_value("SELECT LAST_INSERT_ID()") == 0


def test_worker_keeps_named_lock(configure_mysql, mariadb):
    configure_mysql(CONN_MAX_AGE=None)
    fetch_value("SELECT GET_LOCK('worker', 0)")
    close_old_connections()
    assert mariadb.execute("SELECT IS_FREE_LOCK('worker')") == [("0",)]


def test_exhaustion_raises_operational_error_with_diagnosis(configure_mysql):
    pool = configure_mysql(OPTIONS={"pool": {"max_size": 1, "timeout": 2}}).pool
    pool.query("SELECT 1")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(fetch_value, "SELECT @a := 1").result()
        with pytest.raises(OperationalError) as caught:
            fetch_value("SELECT 1")
    assert caught.value.diagnosis.cause == "leak"


def test_health_check_replaces_killed_connection(configure_mysql, mariadb):
    wrapper = configure_mysql(CONN_HEALTH_CHECKS=True)
    connection_id = fetch_value(CONNECTION_ID)
    wrapper.close()
    mariadb.execute(f"KILL {connection_id}")
    assert fetch_value(CONNECTION_ID) != connection_id


def test_command_fails_immediately_without_server(configure_mysql, mariadb, mysql_url):
    with Relay(mariadb.port) as relay:
        relay.refuse()
        configure_mysql(relay.route(mysql_url), OPTIONS={"pool": {"timeout": 600}})
        with pytest.raises(OperationalError) as caught:
            fetch_value("SELECT 1")
    assert caught.value.diagnosis.cause == "unreachable"


def test_pool_false_disables_pooling(configure_mysql):
    wrapper = configure_mysql(OPTIONS={"pool": False})
    connection_id = fetch_value(CONNECTION_ID)
    wrapper.close()
    assert fetch_value(CONNECTION_ID) != connection_id


def test_unknown_option_is_named(configure_mysql):
    configure_mysql(OPTIONS={"pool": {"max_sise": 3}})
    with pytest.raises(ImproperlyConfigured, match="unknown option max_sise"):
        fetch_value("SELECT 1")


def test_idle_request_is_detached_outside_atomic_block(configure_mysql):
    wrapper = configure_mysql(OPTIONS={"pool": {"max_size": 2, "multiplex": "always"}})
    with simulate_request():
        fetch_value("CREATE TABLE notes (n int)")
    with simulate_request():
        fetch_value("INSERT INTO notes VALUES (1)")
        assert wrapper.pool.snapshot().detached == 1
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            assert wrapper.pool.snapshot().detached == 0
            fetch_value("INSERT INTO notes VALUES (2)")
            raise ZeroDivisionError
        assert fetch_value("SELECT GROUP_CONCAT(n) FROM notes") == "1"
        detach_count = wrapper.pool.snapshot().counters.detaches
        assert wrapper.pool.snapshot().detached == 1
    snapshot = wrapper.pool.snapshot()
    assert (snapshot.detached, snapshot.in_use, snapshot.counters.detaches) == (0, 0, detach_count)


def test_reattach_timeout_raises_operational_error(configure_mysql):
    options = {"max_size": 2, "multiplex": "always", "timeout": 0.2}
    wrapper = configure_mysql(OPTIONS={"pool": options})
    fetch_value("SELECT 1")
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            other = stack.enter_context(contextlib.closing(wrapper.copy()))
            fetch_value("SET @pinned = 1", wrapper=other)
        with pytest.raises(OperationalError, match=r"exhausted|no connection"):
            fetch_value("SELECT 1")
    assert fetch_value("SELECT 1") == 1


def test_init_command_error_is_reported_without_its_values(configure_mysql, caplog):
    configure_mysql(OPTIONS={"init_command": "SET time_zone = 'secret'"})
    with pytest.raises(OperationalError, match="1298") as raised:
        fetch_value("SELECT 1")
    assert "secret" not in f"{raised.value} {caplog.text}"
