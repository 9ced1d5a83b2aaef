"""Causes each finding on a real MariaDB."""

import re
import time
from contextlib import suppress

import pymysql
import pytest

from harness.mariadb import MariaDB
from harness.waiting import wait_until

ONE_SAMPLE = ("--duration", "0s")


@pytest.fixture(scope="session")
def server():
    with MariaDB(max_connections=20, performance_schema="ON") as server:
        server.create_database("test_shop")
        server.execute(
            "CREATE TABLE orders (id int PRIMARY KEY, note text); INSERT orders VALUES (1, '')",
            database="test_shop",
        )
        yield server


@pytest.fixture
def connect(server):
    def connect_as(user):
        return pymysql.connect(
            host=server.host, port=server.port, user=user, database="test_shop", autocommit=True
        )

    connections = []

    def open_connection(*statements, user="root"):
        connections.append(conn := connect_as(user))
        for statement in statements:
            conn.cursor().execute(statement)
        return conn

    yield open_connection
    with connect_as("root") as admin, admin.cursor() as cursor:
        others = (
            "SELECT id FROM information_schema.processlist"
            " WHERE id <> connection_id() AND command <> 'Daemon'"
        )
        cursor.execute(others)
        for (pid,) in cursor.fetchall():
            with suppress(pymysql.OperationalError):  # the session has already ended
                cursor.execute(f"KILL {pid}")
        wait_until(lambda: not cursor.execute(others))


@pytest.fixture
def run_doctor(server, report):
    """Return the first report in which `count` sessions are in `state`."""

    def wait_for_report(state, count, *args, user="root"):
        # The first sample may be stale: InnoDB refreshes innodb_trx after 0.1 s without a read.
        flags = ("--slow", "0s", "--duration", "100ms")

        def try_doctor():
            result = report("doctor", server.url("test_shop", user=user), *flags, *args)
            states = {row["name"]: row["sessions"] for row in result["sessions"]["state"]}
            return result if states.get(state) == count else None

        return wait_until(try_doctor)

    return wait_for_report


def list_causes(result):
    return [finding["cause"] for finding in result["findings"]]


def list_killed_pids(finding):
    return [int(pid) for pid in re.findall(r"KILL (\d+)", "".join(finding["statements"]))]


def execute_statements(server, finding):
    server.execute("\n".join(finding["statements"]))


def test_healthy_busy_server_has_no_findings(server, report, connect, start_loop):
    def run_transaction(conn):
        for sql in ("BEGIN", "SELECT * FROM orders", "SELECT sleep(0.02)", "COMMIT"):
            conn.query(sql)

    start_loop([connect() for _ in range(8)], run_transaction)
    result = report("doctor", server.url("test_shop"), "--duration", "1s")
    assert result["findings"] == []
    assert result["sampling"]["states"].get("idle", 0) < 0.5


@pytest.mark.parametrize(
    ("sql", "call_duration", "cause"),
    [
        ("UPDATE orders SET note = 'a' WHERE id = 1", 0.05, "lock_wait"),
        ("SELECT * FROM orders", 0.4, "held_idle"),
    ],
)
def test_short_waits_are_found_by_share(
    server, report, connect, start_loop, sql, call_duration, cause
):
    def run_transaction(conn):
        conn.begin()
        conn.query(sql)
        time.sleep(call_duration)
        conn.commit()

    start_loop([connect() for _ in range(8)], run_transaction)
    assert list_causes(report("doctor", server.url("test_shop"), "--duration", "800ms")) == [cause]


def test_idle_sessions_have_no_findings_and_missing_timeouts_are_advice(
    server, run_doctor, connect
):
    connect(), connect()
    result = run_doctor("idle", 2)
    assert (result["findings"], result["status"], result["slots"]["usable"]) == ([], 0, 20)
    assert "SET SESSION max_statement_time = 30;" in result["advice"][0]["statements"]


def test_idle_transaction_sql_spares_sessions_that_have_moved_on(server, run_doctor, connect):
    connect()
    stuck, committed = (connect("BEGIN", "SELECT * FROM orders") for _ in range(2))
    (finding,) = run_doctor("idle in transaction", 2)["findings"]
    assert finding["cause"] == "held_idle"
    assert set(finding["pids"]) == {stuck.thread_id(), committed.thread_id()}
    committed.commit()
    run_doctor("idle in transaction", 1)
    execute_statements(server, finding)
    assert run_doctor("idle in transaction", None)["findings"] == []
    committed.ping()


def test_slow_query_is_redacted_and_sql_cancels_it(server, run_doctor, connect, start):
    start(connect(), 'SELECT sleep(60), "card number"')
    result = run_doctor("active", 1)
    assert list_causes(result) == ["slow_query"]
    assert "card number" not in str(result)
    execute_statements(server, result["findings"][0])
    assert run_doctor("idle", 1)["findings"] == []


@pytest.mark.parametrize(
    "locking_sql",
    ["UPDATE orders SET note = 'a' WHERE id = 1", "SELECT * FROM orders LOCK IN SHARE MODE"],
)
def test_row_lock_chain_is_traced_to_root(run_doctor, connect, start, locking_sql):
    root = connect("BEGIN", locking_sql)
    for _ in range(3):
        start(connect("BEGIN"), "UPDATE orders SET note = 'b' WHERE id = 1")
    result = run_doctor("blocked", 3)
    assert list_causes(result) == ["lock_wait", "held_idle"]
    assert "waits for X on a row of test_shop.orders" in result["findings"][0]["evidence"]
    assert list_killed_pids(result["findings"][0]) == [root.thread_id()]


@pytest.mark.parametrize(
    ("enabled", "expected"), [("YES", "Waiting behind pid"), ("NO", "the likeliest")]
)
def test_migration_chain_is_traced_to_open_transaction(
    server, run_doctor, connect, start, enabled, expected
):
    server.execute(
        f"UPDATE performance_schema.setup_instruments SET enabled = '{enabled}'"
        " WHERE name = 'wait/lock/metadata/sql/mdl'"
    )
    root = connect("BEGIN", "SELECT * FROM orders")
    start(connect(), "ALTER TABLE orders COMMENT 'new'")
    run_doctor("blocked", 1)
    start(connect(), "SELECT * FROM orders")
    finding = run_doctor("blocked", 2)["findings"][0]
    assert expected in finding["evidence"]
    assert list_killed_pids(finding) == [root.thread_id()]
    execute_statements(server, finding)
    assert run_doctor("idle", 2)["findings"] == []


def test_full_server_sql_disconnects_idle_sessions(server, run_doctor, connect):
    for _ in range(18):
        connect()
    (finding,) = run_doctor("idle", 18)["findings"]
    assert finding["cause"] == "server_full"
    execute_statements(server, finding)
    assert run_doctor("idle", None)["slots"]["used"] < 18


def test_user_limit_is_server_full_whether_read_or_refused(server, report, run_doctor, connect):
    user = server.create_role(connection_limit=1)
    connect(user=user)
    assert f"1 of role {user}'s 1 usable" in run_doctor("idle", 1)["findings"][0]["evidence"]
    result = report("doctor", server.url("test_shop", user=user), *ONE_SAMPLE)
    assert (list_causes(result), result["status"]) == (["server_full"], 1)


def test_missing_process_privilege_is_reported_with_grant(server, report, run_doctor, connect):
    user = server.create_role("odd`user")
    connect("BEGIN", "SELECT * FROM orders")
    result = report("doctor", server.url("test_shop", user=user), *ONE_SAMPLE)
    assert (list_causes(result), result["status"]) == (["cannot_see"], 1)
    execute_statements(server, result["findings"][0])
    assert list_causes(run_doctor("idle in transaction", 1, user=user)) == ["held_idle"]


def test_password_may_contain_any_character(server, report, refusal):
    user = server.create_role(password="p@ß/wörd")
    assert report("doctor", server.url("test_shop", user=user, password="p@ß/wörd"), *ONE_SAMPLE)[
        "server"
    ]
    assert report("doctor", server.url("test_shop", user=user), *ONE_SAMPLE, MYSQL_PWD="p@ß/wörd")[
        "server"
    ]
    assert "Access denied" in refusal("doctor", server.url("test_shop", user=user, password="x"))
