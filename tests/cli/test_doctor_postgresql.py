"""Causes each finding on a real PostgreSQL."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import urlopen

import psycopg
import pytest

from harness.install import require_executable
from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres
from harness.relay import Relay
from harness.waiting import wait_until
from poolwarden import Lane, Pool

OTHERS = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
SAMPLED = ("--duration", "600ms")


@pytest.fixture(scope="session")
def server():
    """The doctor reads a whole server, so no other test module may use this one."""
    with Postgres(max_connections=23, max_prepared_transactions=1, autovacuum="off") as server:
        server.execute("CREATE TABLE orders (id int PRIMARY KEY, note text)")
        server.execute("INSERT INTO orders VALUES (1), (2); GRANT ALL ON orders TO PUBLIC")
        yield server


@pytest.fixture
def connect(server):
    connections = []

    def open_connection(*statements, user="postgres", name="shop"):
        conn = psycopg.connect(server.url(user=user, application_name=name), autocommit=True)
        connections.append(conn)
        for statement in statements:
            conn.execute(statement)
        return conn

    yield open_connection
    wait_until(lambda: not server.execute(f"SELECT pg_terminate_backend(pid) {OTHERS}"))
    for conn in connections:
        with conn.lock:
            conn.close()


@pytest.fixture
def wait_for_sessions(server):
    def wait_for_count(count, condition):
        wait_until(
            lambda: server.execute(f"SELECT count(*) {OTHERS} AND {condition}") == [(count,)]
        )

    return wait_for_count


@pytest.fixture
def run_doctor(server, report):
    """Return the JSON report. It takes one sample unless the arguments include --duration."""

    def try_doctor(args, user):
        result = report("doctor", server.url(user=user), "--duration", "0s", *args)
        names = {row["name"] for row in (result["sessions"] or {}).get("application", ())}
        # A backend exits shortly after its connection closes, and would be counted until then.
        return None if names & {"(user postgres)", "poolwarden doctor"} else result

    return lambda *args, user="postgres": wait_until(lambda: try_doctor(args, user))


def list_causes(result):
    return [finding["cause"] for finding in result["findings"]]


def get_pid(conn):
    return conn.info.backend_pid


def execute_statements(server, finding):
    """Return the number of sessions that the finding's SQL signalled."""
    return sum(len(server.execute(statement)) for statement in finding["statements"])


def format_full_pool(size, **labels):
    text = ",".join(f'{key}="{value}"' for key, value in ({"pool": "main"} | labels).items())
    gauges = {"active": size, "max": size, "pending": 9}
    return "".join(f"hikaricp_connections_{name}{{{text}}} {n}\n" for name, n in gauges.items())


def test_report_counts_sessions_and_has_timestamp(run_doctor, connect, start, wait_for_sessions):
    for _ in range(3):
        connect()
    connect("BEGIN", "SELECT 1", name="billing")
    start(connect(), "SELECT pg_sleep(60)")
    wait_for_sessions(1, "wait_event = 'PgSleep'")
    started_at = datetime.now(UTC).replace(microsecond=0)
    result = run_doctor("--slow", "1min")
    assert started_at <= datetime.fromisoformat(result["timestamp"]) <= datetime.now(UTC)
    assert (result["findings"], result["status"]) == ([], 0)
    assert result["slots"] == {"used": 5, "usable": 20, "max": 23}
    assert result["sampling"]["states"] == {"idle": 0.6, "idle in transaction": 0.2, "active": 0.2}
    assert result["sampling"]["wait_events"] == {"Timeout:PgSleep": 1}
    assert {
        key: {row["name"]: row["sessions"] for row in rows}
        for key, rows in result["sessions"].items()
    } == {
        "state": {"idle": 3, "idle in transaction": 1, "active": 1},
        "application": {"shop": 4, "billing": 1},
        "host": {"127.0.0.1": 5},
    }


def test_healthy_busy_server_has_no_findings_with_default_options(
    server, report, connect, start_loop
):
    def run_transaction(conn):
        with conn.transaction():
            conn.execute("SELECT * FROM orders")
            conn.execute("SELECT pg_sleep(0.02)")
            conn.execute("SELECT count(*) FROM orders")

    start_loop([connect() for _ in range(12)], run_transaction)
    result = report("doctor", server.url())
    assert (result["findings"], result["status"]) == ([], 0)
    assert result["sampling"]["duration"] > 1
    assert result["sampling"]["states"].get("idle", 0) < 0.5


def test_hot_row_is_lock_wait_and_not_undersized(
    run_doctor, connect, start_loop, wait_for_sessions, tmp_path
):
    def update_row(conn):
        conn.execute("UPDATE orders SET note = 'a' WHERE id = 1; SELECT pg_sleep(0.02)")

    start_loop([connect() for _ in range(10)], update_row)
    wait_for_sessions(9, "wait_event_type = 'Lock'")
    (path := tmp_path / "metrics.txt").write_text(format_full_pool(10))
    for flags in ((), ("--metrics", path)):
        (finding,) = run_doctor(*SAMPLED, *flags)["findings"]
        assert finding["cause"] == "lock_wait"
        assert "% of session time blocked" in finding["evidence"]
        assert "wait event Lock:" in finding["evidence"]
        assert "on a row of public.orders" in finding["evidence"]
    assert "Pool main is full" in finding["evidence"]


@pytest.mark.parametrize(("session_count", "expected"), [(1, []), (2, ["lock_wait"])])
def test_small_pool_is_reported_if_all_its_sessions_are_blocked(
    run_doctor, connect, start, wait_for_sessions, session_count, expected
):
    connect("BEGIN", "LOCK orders", name="migration")
    for _ in range(session_count):
        start(connect(), "SELECT * FROM orders")
    wait_for_sessions(session_count, "wait_event_type = 'Lock'")
    assert list_causes(run_doctor(*SAMPLED, "--slow", "10min")) == expected


def test_row_lock_wait_names_relation_and_mode(run_doctor, connect, start, wait_for_sessions):
    connect("BEGIN", "UPDATE orders SET note = 'a' WHERE id = 1")
    start(connect(), "UPDATE orders SET note = 'b' WHERE id = 1")
    wait_for_sessions(1, "wait_event_type = 'Lock'")
    evidence = run_doctor("--slow", "0s")["findings"][0]["evidence"]
    assert "waits for ExclusiveLock on a row of public.orders" in evidence
    assert "transaction age" in evidence


def test_wait_without_tuple_lock_names_table_that_both_sessions_write(
    run_doctor, connect, start, wait_for_sessions
):
    connect("BEGIN", "INSERT INTO orders VALUES (3)")
    start(connect("BEGIN"), "INSERT INTO orders VALUES (3)")
    wait_for_sessions(1, "wait_event = 'transactionid'")
    evidence = run_doctor("--slow", "0s")["findings"][0]["evidence"]
    assert "waits for ShareLock on a row of public.orders\n" in evidence


def test_short_calls_inside_transactions_are_held_idle_and_not_undersized(
    run_doctor, connect, start_loop, tmp_path
):
    def call_service_in_transaction(conn):
        with conn.transaction():
            conn.execute("SELECT 1")
            time.sleep(0.4)

    start_loop([connect() for _ in range(6)], call_service_in_transaction)
    (path := tmp_path / "metrics.txt").write_text(format_full_pool(6))
    for flags in ((), ("--metrics", path)):
        (finding,) = run_doctor(*SAMPLED, *flags)["findings"]
        assert (finding["cause"], len(finding["pids"])) == ("held_idle", 6)
        assert "% of session time idle in transaction" in finding["evidence"]


def test_statements_under_slow_threshold_are_slow_query_by_share(
    run_doctor, connect, start, wait_for_sessions
):
    for _ in range(4):
        start(connect(), "SELECT pg_sleep(60)")
    wait_for_sessions(4, "now() - query_start > '250 ms' AND wait_event = 'PgSleep'")
    (finding,) = run_doctor("--slow", "1h")["findings"]
    assert finding["cause"] == "slow_query"
    assert "100% Timeout:PgSleep" in finding["evidence"]


def test_many_short_statements_in_old_transaction_are_long_transaction(
    server, run_doctor, connect, start_loop, wait_for_sessions
):
    conn = connect("BEGIN")
    start_loop([conn], lambda conn: conn.execute("SELECT pg_sleep(0.005)"))
    assert run_doctor("--duration", "300ms", "--slow", "1h")["findings"] == []
    wait_for_sessions(1, "now() - xact_start > '500 ms'")
    (finding,) = run_doctor(*SAMPLED, "--slow", "1s")["findings"]
    assert (finding["cause"], finding["pids"]) == ("long_transaction", [get_pid(conn)])
    assert execute_statements(server, finding) == 1


def test_pool_of_long_transactions_is_found_by_share(
    run_doctor, connect, start_loop, wait_for_sessions
):
    connections = [connect("BEGIN") for _ in range(4)]
    start_loop(connections, lambda conn: conn.execute("SELECT pg_sleep(0.005)"))
    wait_for_sessions(4, "now() - xact_start > '250 ms'")
    assert list_causes(run_doctor(*SAMPLED, "--slow", "1h")) == ["long_transaction"]


def test_idle_transaction_sql_spares_sessions_that_have_moved_on(
    server, run_doctor, connect, wait_for_sessions
):
    committed, restarted, *stuck = (connect("BEGIN", "SELECT 'card 4111'") for _ in range(5))
    connect()
    result = run_doctor("--slow", "0s")
    assert (list_causes(result), result["status"]) == (["held_idle"], 1)
    (finding,) = result["findings"]
    assert set(finding["pids"]) == set(map(get_pid, [committed, restarted, *stuck]))
    assert "SELECT ?" in finding["evidence"]
    assert "4111'" not in str(result)

    committed.execute("COMMIT")
    restarted.execute("COMMIT; BEGIN; SELECT 1")
    assert execute_statements(server, finding) == 3
    wait_for_sessions(3, "application_name = 'shop'")
    committed.execute("SELECT 1")
    restarted.execute("SELECT 1")


def test_slow_query_sql_cancels_only_the_sampled_statement(
    server, run_doctor, connect, start, wait_for_sessions
):
    thread = start(conn := connect(), "SELECT pg_sleep(60)")
    wait_for_sessions(1, "wait_event = 'PgSleep'")
    (finding,) = run_doctor("--slow", "0s")["findings"]
    assert (finding["cause"], finding["pids"]) == ("slow_query", [get_pid(conn)])
    assert execute_statements(server, finding) == 1
    thread.join()
    start(conn, "SELECT pg_sleep(60)")
    wait_for_sessions(1, "wait_event = 'PgSleep'")
    assert execute_statements(server, finding) == 0


@pytest.fixture
def queue_behind_migration(connect, start, wait_for_sessions):
    def start_queue():
        start(migration := connect(name="migration"), "BEGIN; LOCK orders; COMMIT")
        wait_for_sessions(1, "wait_event_type = 'Lock'")
        for _ in range(3):
            start(connect(), "SELECT * FROM orders")
        wait_for_sessions(4, "wait_event_type = 'Lock'")
        return migration

    return start_queue


def test_lock_chain_shows_every_level_and_sql_terminates_idle_root(
    server, run, run_doctor, connect, queue_behind_migration, wait_for_sessions
):
    root = connect("BEGIN", "SELECT * FROM orders", name="reports")
    migration = queue_behind_migration()
    finding = run_doctor("--slow", "1h")["findings"][0]
    expected_lines = [
        f"4 sessions blocked behind pid {get_pid(root)}.",
        "holds AccessShareLock on public.orders",
        f"pid {get_pid(migration)}, migration",
        "waits for AccessExclusiveLock on public.orders",
        f"Waiting behind pid {get_pid(migration)}:",
        "waits for AccessShareLock on public.orders",
    ]
    positions = [finding["evidence"].index(line) for line in expected_lines]
    assert positions == sorted(positions)
    assert list_causes(run_doctor("--slow", "0s")) == ["lock_wait", "held_idle"]
    text = run("doctor", server.url(), "--slow", "0s", "--duration", "0s").stdout
    assert "reports (postgres) from 127.0.0.1" in text
    assert max(map(len, text.splitlines())) <= 80

    assert execute_statements(server, finding) == 1
    wait_for_sessions(4, "state = 'idle' AND application_name <> ''")


def test_migration_behind_running_reader_is_cancelled_and_reader_continues(
    server, run_doctor, connect, start, queue_behind_migration, wait_for_sessions
):
    start(connect(name="pg_dump"), "SELECT pg_sleep(60) FROM orders")
    wait_for_sessions(1, "wait_event = 'PgSleep'")
    queue_behind_migration()
    (finding,) = run_doctor()["findings"]
    assert execute_statements(server, finding) == 1
    wait_for_sessions(0, "wait_event_type = 'Lock'")
    wait_for_sessions(1, "wait_event = 'PgSleep'")


def test_blocker_sql_spares_session_that_no_longer_blocks(
    server, run_doctor, connect, start, wait_for_sessions
):
    connect("SELECT pg_advisory_lock(1)")
    start(waiter := connect(), "SELECT pg_advisory_lock(1)")
    wait_for_sessions(1, "wait_event_type = 'Lock'")
    (finding,) = run_doctor("--slow", "0s")["findings"]
    assert "ExclusiveLock on an advisory lock" in finding["evidence"]
    waiter.cancel_safe()
    wait_for_sessions(0, "wait_event_type = 'Lock'")
    assert execute_statements(server, finding) == 0
    start(waiter, "SELECT pg_advisory_lock(1)")
    wait_for_sessions(1, "wait_event_type = 'Lock'")
    assert execute_statements(server, finding) == 1


def test_prepared_transaction_is_reported_as_root_blocker(
    server, run_doctor, connect, start, wait_for_sessions, cleanup
):
    connect("BEGIN", "LOCK orders", "PREPARE TRANSACTION 'forgotten'")
    cleanup.callback(server.execute, "ROLLBACK PREPARED 'forgotten'")
    start(connect(), "SELECT * FROM orders")
    wait_for_sessions(1, "wait_event_type = 'Lock'")
    (finding,) = run_doctor("--slow", "0s")["findings"]
    assert server.execute(finding["statements"][0])[0][0] == "forgotten"


def test_full_server_is_reported_even_if_doctor_is_refused(server, run_doctor, connect):
    role = server.create_role()
    for _ in range(18):
        connect(user=role)
    (finding,) = run_doctor()["findings"]
    assert finding["cause"] == "server_full"
    assert "18 of the server's 20 usable slots" in finding["evidence"]

    connect(), connect()
    result = run_doctor(user=role)
    assert (list_causes(result), result["status"]) == (["server_full"], 1)
    assert "remaining connection slots" in result["findings"][0]["evidence"]


def test_full_server_sql_disconnects_only_sessions_that_stayed_idle_without_state(
    server, run_doctor, connect, wait_for_sessions
):
    reused, *_ = (connect() for _ in range(16))
    spared = [reused, connect("SELECT pg_advisory_lock(1)"), connect("LISTEN jobs")]
    (finding,) = run_doctor("--slow", "0s")["findings"]
    reused.execute("SELECT 1")
    assert execute_statements(server, finding) == 15
    wait_for_sessions(3, "application_name = 'shop'")
    for conn in spared:
        conn.execute("SELECT 1")


@pytest.mark.parametrize("name", ['Odd "app"; --', "red\x1b[31m\\"])
def test_role_statements_quote_any_role_name(server, run_doctor, connect, name):
    role = server.create_role(name, connection_limit=2)
    connect(user=role), connect(user=role)
    assert list_causes(run_doctor(user=role)) == ["server_full"]
    result = run_doctor()
    assert list_causes(result) == ["server_full"]
    for statement in (result["findings"][0]["statements"][-1], *result["advice"][0]["statements"]):
        assert statement.isprintable()
        server.execute(statement)
    result = run_doctor()
    assert (result["findings"], result["advice"]) == ([], [])


def test_timeout_advice_has_no_statement_for_administrators(server, run_doctor, connect):
    application, operator, owner = (server.create_role() for _ in range(3))
    server.execute(f"GRANT pg_signal_backend TO {operator}; ALTER ROLE {owner} CREATEROLE")
    for role in ("postgres", application, operator, owner):
        connect(user=role)
    result = run_doctor()
    (advice,) = result["advice"]
    assert {statement.split('"')[1] for statement in advice["statements"]} == {application}
    assert result["status"] == 0
    # transaction_timeout exists from PostgreSQL 17.
    is_supported = bool(
        server.execute("SELECT 1 FROM pg_settings WHERE name = 'transaction_timeout'")
    )
    assert ("transaction_timeout" in advice["remedy"]) == is_supported


def test_hidden_sessions_are_reported_with_grant(server, run_doctor, connect):
    role = server.create_role()
    connect("BEGIN")
    result = run_doctor("--slow", "0s", user=role)
    assert (list_causes(result), result["status"]) == (["cannot_see"], 1)
    execute_statements(server, result["findings"][0])
    assert list_causes(run_doctor("--slow", "0s", user=role)) == ["held_idle"]


def test_replication_and_vacuum_are_not_reported(
    server, run_doctor, connect, start, wait_for_sessions
):
    with server.create_standby(max_prepared_transactions=1):
        vacuum = connect(
            "CREATE TEMP TABLE big AS SELECT generate_series(1, 200000)",
            "SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1",
        )
        start(vacuum, "VACUUM big")
        wait_for_sessions(1, "wait_event = 'VacuumDelay'")
        wait_until(lambda: server.execute("SELECT count(*) FROM pg_stat_replication") == [(1,)])
        result = run_doctor("--slow", "0s")
    assert (result["findings"], result["slots"]["used"]) == ([], 1)


def test_session_text_is_printed_without_escapes_or_markup(server, run, connect):
    connect("BEGIN", 'SELECT 1 AS "\x1b[2J"', name="[bold]shop[/bold]")
    text = run("doctor", server.url(), "--slow", "0s", "--duration", "0s").stdout
    assert "\x1b" not in text
    assert "[bold]shop[/bold]" in text


def test_session_in_database_with_other_encoding_is_read(server, run_doctor, connect):
    server.execute("CREATE DATABASE legacy ENCODING 'LATIN1' TEMPLATE template0")
    with psycopg.connect(server.url("legacy", application_name="old")) as conn:
        conn.execute("SELECT 1 AS café")
        assert list_causes(run_doctor("--slow", "0s")) == ["held_idle"]


def test_pg_variables_and_pgpass_are_used(server, report, refusal, tmp_path):
    role = server.create_role(password="s3cret")
    passfile = tmp_path / ".pgpass"
    passfile.write_text(f"*:*:*:{role}:s3cret\n")
    passfile.chmod(0o600)
    env = {"PGHOST": server.host, "PGPORT": str(server.port), "PGDATABASE": "postgres"}
    result = report("doctor", "--duration", "0s", PGUSER=role, PGPASSFILE=str(passfile), **env)
    assert result["slots"]["max"] == 23
    line = refusal("doctor", server.url(user=role, password="wr0ng"))
    assert "password authentication failed" in line
    assert "wr0ng" not in line


@pytest.mark.parametrize("password", ["hun@ter2", "hun/ter2", "hun?ter2", "hun%ter2", "hun ter2"])
def test_unencoded_password_is_not_printed(server, refusal, password):
    line = refusal("doctor", f"postgresql://nobody:{password}@{server.host}:{server.port}/x")
    assert "hun" not in line
    assert "ter2" not in line


def test_unresponsive_server_times_out_with_one_line(server, refusal):
    with Relay(server.port) as relay:
        relay.stall()
        url = relay.route(server.url())
        line = refusal("doctor", url, "--timeout", "200ms", "--duration", "0s")
    assert "did not answer in 200 ms" in line


def test_doctor_leaves_no_setting_on_pooler_connection(server, report, connect):
    with PgBouncer(server, default_pool_size=1) as pgbouncer:
        assert report("doctor", pgbouncer.url(), "--duration", "100ms")["status"] == 0
        with psycopg.connect(pgbouncer.url()) as conn:
            assert conn.execute("SHOW statement_timeout").fetchone() == ("0",)
            assert conn.execute("SHOW transaction_read_only").fetchone() == ("off",)


def test_size_reads_limits_from_server(server, report):
    plan = report("size", "--rate", 500, "--hold", "20ms", "--server", server.url())
    assert (plan["max_connections"], plan["usable"], plan["fits"]) == (23, 20, False)


def test_size_uses_lower_database_limit(server, report, cleanup):
    name = server.create_database()
    cleanup.callback(server.drop_database, name)
    server.execute(f"ALTER DATABASE {name} CONNECTION LIMIT 5")
    plan = report("size", "--rate", 50, "--hold", "20ms", "--server", server.url(name))
    assert plan["deploy_total"] < 20
    assert (plan["usable"], plan["fits"]) == (5, False)


def test_full_pool_over_idle_sessions_is_leak(
    server, run_doctor, connect, cleanup, serve_pool_metrics, wait_for_sessions
):
    pool = cleanup.enter_context(Pool(server.url(), name="shop", min_size=3, max_size=3))
    leaked = [cleanup.enter_context(pool.acquire()) for _ in range(3)]
    connect(name="poolwarden:other")
    wait_for_sessions(4, "now() - state_change > '1 s'")
    result = run_doctor("--metrics", serve_pool_metrics(pool))
    assert result["advice"] == [], "poolwarden pools set their own timeouts"
    (finding,) = result["findings"]
    assert (finding["cause"], set(finding["pids"])) == ("leak", set(map(get_pid, leaked)))


def test_pool_held_in_autocommit_during_calls_is_held_idle(
    server, run_doctor, connect, cleanup, serve_pool_metrics, start_loop
):
    pool = Pool(server.url(), name="shop", min_size=4, max_size=4, timeout=60)
    cleanup.callback(pool.close, timeout=0.01)

    def call_service_with_connection(pool):
        with pool.acquire() as conn:
            conn.execute("SELECT 1")
            conn.commit()
            time.sleep(0.4)

    start_loop([pool] * 8, call_service_with_connection)
    wait_until(lambda: pool.snapshot().in_use == 4)
    result = run_doctor(*SAMPLED, "--metrics", serve_pool_metrics(pool))
    assert list_causes(result) == ["held_idle"]


def test_pool_that_detaches_its_holders_is_held_idle_and_not_undersized(
    server, run_doctor, connect, cleanup, serve_pool_metrics, start_loop
):
    pool = Pool(server.url(), name="shop", min_size=2, max_size=2, timeout=60)
    cleanup.callback(pool.close, timeout=0.01)

    def call_service_after_read(pool):
        with pool.acquire() as conn:
            conn.execute("SELECT note FROM orders")
            time.sleep(0.1)

    start_loop([pool] * 40, call_service_after_read)
    wait_until(lambda: pool.snapshot().counters.detaches > 20)
    arguments = (*SAMPLED, "--metrics", serve_pool_metrics(pool))
    # The pool is below its limit for an instant after each release.
    (finding,) = wait_until(
        lambda: (result := run_doctor(*arguments))["pools"][0]["in_use"] == 2 and result["findings"]
    )
    assert finding["cause"] == "held_idle"
    assert "detaches" in finding["evidence"]


def test_sessions_without_track_activities_are_cannot_see(run_doctor, connect):
    connect("SET track_activities = off", "SELECT 1")
    (finding,) = run_doctor()["findings"]
    assert (finding["cause"], "track_activities" in finding["remedy"]) == ("cannot_see", True)


def test_database_limit_is_server_full_and_sql_raises_it(server, run_doctor, connect, cleanup):
    server.execute("ALTER DATABASE postgres CONNECTION LIMIT 2")
    cleanup.callback(server.execute, "ALTER DATABASE postgres CONNECTION LIMIT -1")
    connect()
    connect()
    (finding,) = run_doctor()["findings"]
    assert "database postgres's 2 usable slots" in finding["evidence"]
    server.execute(finding["statements"][-1])
    assert run_doctor()["findings"] == []


def test_queue_in_one_lane_is_pool_full(server, run_doctor, connect, cleanup, serve_pool_metrics):
    lanes = {"batch": Lane(max_size=1, timeout=60)}
    pool = cleanup.enter_context(Pool(server.url(), lanes=lanes, multiplex=False))
    with ThreadPoolExecutor() as threads, pool.lane("batch").acquire():
        threads.submit(pool.lane("batch").query, "SELECT 1")
        wait_until(lambda: pool.snapshot().waiting)
        result = run_doctor("--metrics", serve_pool_metrics(pool))
    assert (list_causes(result), result["status"]) == (["pool_full"], 1)
    assert "1 of 10 in use, 1 waiting" in result["findings"][0]["evidence"]


def test_pool_that_cannot_connect_is_unreachable(
    server, run_doctor, connect, cleanup, serve_pool_metrics, start_loop
):
    relay = cleanup.enter_context(Relay(server.port))
    relay.stall()
    pool = Pool(relay.route(server.url()), timeout=60, connect_timeout=60)
    cleanup.callback(pool.close, timeout=0.01)
    cleanup.callback(relay.close)  # ends the pending connection attempt
    start_loop([pool], lambda pool: pool.query("SELECT 1"))
    wait_until(lambda: pool.snapshot().waiting)
    assert list_causes(run_doctor("--metrics", serve_pool_metrics(pool))) == ["unreachable"]


def test_each_metrics_source_is_matched_to_its_own_application(
    run_doctor, connect, start, wait_for_sessions, serve_metrics, tmp_path
):
    idle = [connect("BEGIN", name="orders") for _ in range(2)]
    slow = [connect(name="billing") for _ in range(2)]
    for conn in slow:
        start(conn, "SELECT pg_sleep(60)")
    wait_for_sessions(4, "state <> 'idle' AND now() - state_change > '250 ms'")
    (path := tmp_path / "orders.txt").write_text(format_full_pool(2, application="orders"))
    url = serve_metrics(lambda: format_full_pool(2, application="billing"))
    result = run_doctor("--metrics", path, "--metrics", url, "--metrics", path)
    assert len({pool["name"] for pool in result["pools"]}) == len(result["pools"]) == 2
    assert {finding["cause"]: set(finding["pids"]) for finding in result["findings"]} == {
        "held_idle": set(map(get_pid, idle)),
        "slow_query": set(map(get_pid, slow)),
    }


def test_stalled_metrics_do_not_prevent_server_findings(
    run_doctor, connect, cleanup, serve_metrics
):
    connect("BEGIN")
    released = threading.Event()
    cleanup.callback(released.set)
    url = serve_metrics(lambda: released.wait() and "").replace("//", "//ops:hunter2@")
    result = run_doctor("--slow", "0s", "--metrics", url, "--timeout", "1500ms")
    assert (list_causes(result), result["status"]) == (["held_idle", "metrics_unavailable"], 1)
    assert "did not answer in 1.5 s" in result["findings"][1]["evidence"]
    assert "hunter2" not in str(result)


@pytest.fixture
def start_hikari_shop(server, connect, cleanup):
    def start_process(leak_one_in):
        jars = [f"/usr/share/java/{jar}.jar" for jar in ("HikariCP", "postgresql", "slf4j-api")]
        url = f"jdbc:postgresql://{server.host}:{server.port}/postgres?user=postgres"
        java = [require_executable("java"), "-XX:TieredStopAtLevel=1", "-cp", ":".join(jars)]
        shop = subprocess.Popen(
            [*java, Path(__file__).with_name("Shop.java"), url, str(leak_one_in)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        metrics_url = f"http://127.0.0.1:{int(cleanup.enter_context(shop).stdout.readline())}/"

        def read_metric(name):
            with urlopen(metrics_url) as page:
                return float(next(line for line in page if name.encode() in line).split()[-1])

        wait_until(
            lambda: read_metric("timeout_total") if leak_one_in else read_metric("_active") == 4
        )
        return metrics_url

    return start_process


def test_leaking_hikaricp_application_is_leak(run_doctor, start_hikari_shop, wait_for_sessions):
    metrics_url = start_hikari_shop(leak_one_in=5)
    wait_for_sessions(4, "now() - state_change > '1 s'")
    assert run_doctor()["findings"] == []
    (finding,) = run_doctor("--metrics", metrics_url)["findings"]
    assert finding["cause"] == "leak"
    assert "4 of 4 in use" in finding["evidence"]
    assert "leakDetectionThreshold" in finding["remedy"]


def test_busy_hikaricp_application_is_undersized(run_doctor, report, connect, start_hikari_shop):
    for _ in range(4):
        connect(name="idle neighbour")
    metrics_url = start_hikari_shop(leak_one_in=0)
    assert list_causes(run_doctor(*SAMPLED, "--metrics", metrics_url)) == ["undersized"]
    plan = report("size", "--metrics", metrics_url, "--interval", "500ms")
    assert plan["hold"] >= 0.02
    assert plan["recommended"] > 4
