"""Runs the doctor against real pools, budgets and PgBouncers."""

import time

import psycopg
import pytest

from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres
from harness.relay import Relay
from harness.waiting import wait_until
from poolwarden import Pool
from poolwarden.tools.doctor.pgbouncer import PgBouncer as PgBouncerView
from poolwarden.tools.doctor.pgbouncer import (
    PgBouncerPool,
    find_pgbouncer_findings,
)
from poolwarden.tools.doctor.views import PoolMetrics


@pytest.fixture(scope="module")
def _server():
    with Postgres(max_connections=33) as server:
        yield server


@pytest.fixture
def server(_server):
    """Wait for earlier tests' backends to exit, since the doctor would count them.

    The polling session has poolwarden's application_name, because its own backend also outlives
    its connection, and any other name would get advice about timeouts.
    """
    clients = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
    with psycopg.connect(_server.url(application_name="poolwarden:probe"), autocommit=True) as conn:
        wait_until(lambda: len(conn.execute(clients).fetchall()) == 1)
    return _server


@pytest.fixture
def hold_connections(server, cleanup):
    """Create a pool with `count` checkouts. The server sees each pool as a separate process."""

    def create_pool(count, url=None, **options):
        pool = Pool(
            url or server.url(), **{"name": "shop", "timeout": 30, "multiplex": False} | options
        )
        cleanup.callback(pool.close, timeout=0.01)
        for _ in range(count):
            cleanup.callback(pool.release, pool.acquire())
        return pool

    return create_pool


@pytest.fixture
def start_pgbouncer(server, cleanup):
    return lambda **settings: cleanup.enter_context(PgBouncer(server, **settings))


@pytest.fixture
def full_pool(tmp_path):
    (tmp_path / "metrics.txt").write_text(
        'hikaricp_connections_active{pool="shop"} 4\nhikaricp_connections_max{pool="shop"} 4\n'
        'hikaricp_connections_pending{pool="shop"} 9\n'
    )
    return tmp_path / "metrics.txt"


@pytest.fixture
def run_doctor(report):
    return lambda *args: report("doctor", "--duration", "0s", *args)


def list_causes(result):
    return [finding["cause"] for finding in result["findings"]]


def list_values(fleet, key):
    return sorted(process[key] for process in fleet["processes"])


def test_fleet_lists_processes_and_advises_if_sum_exceeds_slots(
    server, hold_connections, run_doctor
):
    hold_connections(3, max_size=20)
    hold_connections(1, max_size=1, name="jobs")
    assert run_doctor(server.url())["advice"] == []
    hold_connections(2, max_size=15)
    result = run_doctor(server.url())
    shop, jobs = result["fleet"]
    assert (shop["pool"], jobs["pool"], shop["budgeted"]) == ("shop", "jobs", False)
    assert list_values(shop, "max_size") == [15, 20]
    assert result["sessions"]["application"][0]["name"] == "poolwarden:shop"
    assert "may open 36 connections" in result["advice"][0]["evidence"]
    assert result["status"] == 0


def test_budget_shows_shares_and_is_finding_only_if_exhausted(
    server, hold_connections, run_doctor, run, start_loop
):
    hold_connections(3, max_size=3, budget=4)
    second = hold_connections(1, max_size=20, budget=4)
    result = run_doctor(server.url())
    (fleet,) = result["fleet"]
    assert (fleet["budgeted"], list_values(fleet, "holds"), list_causes(result)) == (
        True,
        [1, 3],
        [],
    )

    start_loop([second], lambda pool: pool.query("SELECT 1"))
    # The waiter's demand is visible while it holds an admission queue lock, a negative objid.
    queue_locks = "SELECT 1 FROM pg_locks WHERE objsubid = 2 AND objid::int8 >= 1 << 30"
    wait_until(lambda: server.execute(queue_locks))
    # The default duration, because detection must not depend on the phase of the attempts.
    text = run("doctor", server.url()).stdout
    assert "1. server_full" in text
    assert "shop on postgres: 2 processes, 4 of a budget held, 5 requested" in text
    assert max(map(len, text.splitlines())) <= 80


def test_budget_is_visible_with_custom_application_name_to_unprivileged_role(
    server, hold_connections, run_doctor
):
    for count in (1, 2):
        hold_connections(count, server.url(application_name="web"), max_size=count, budget=9)
    (fleet,) = run_doctor(server.url(user=server.create_role()))["fleet"]
    assert (fleet["pool"], list_values(fleet, "holds")) == ("web", [1, 2])


@pytest.fixture
def enqueue_client(cleanup, start):
    def start_waiter(pgbouncer, conn=None):
        conn = conn or psycopg.connect(pgbouncer.url(), autocommit=True)
        cleanup.callback(conn.close)
        cleanup.callback(start(conn, "SELECT 1").join)
        cleanup.callback(pgbouncer.kill)
        wait_until(
            lambda: any(
                row["maxwait"] + row["maxwait_us"] / 1e6 > 0.1
                for row in pgbouncer.run_admin_command("SHOW POOLS")
            )
        )

    return start_waiter


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"default_pool_size": 1}, "raise pool_size if"),
        ({"max_db_connections": 1}, "raise max_db_connections if"),
        ({"default_pool_size": 1, "pool_mode": "session"}, "pool_mode = transaction"),
    ],
)
def test_pgbouncer_queue_is_bottleneck_even_if_application_pool_is_full(
    server, start_pgbouncer, enqueue_client, cleanup, run_doctor, full_pool, settings, remedy
):
    pgbouncer = start_pgbouncer(**settings)
    cleanup.callback((holder := psycopg.connect(pgbouncer.url())).close)
    holder.execute("SELECT 1")
    enqueue_client(pgbouncer)
    flags = ("--pgbouncer", pgbouncer.url(), "--metrics", full_pool, "--slow", "1h")
    result = run_doctor(server.url(), *flags)
    assert (result["pgbouncer"]["bottleneck"], list_causes(result)) == (
        "pgbouncer",
        ["server_full"],
    )
    assert remedy in result["findings"][0]["remedy"]
    assert "1 of 1 server connections in use" in result["findings"][0]["evidence"]


def test_paused_database_remedy_is_resume(start_pgbouncer, enqueue_client, run_doctor):
    pgbouncer = start_pgbouncer()
    psycopg.connect(pgbouncer.url()).close()
    pgbouncer.run_admin_command("PAUSE postgres")
    enqueue_client(pgbouncer)
    assert "RESUME" in run_doctor("--pgbouncer", pgbouncer.url())["findings"][0]["remedy"]


def test_pgbouncer_without_server_connection_is_unreachable(
    server, cleanup, enqueue_client, run_doctor
):
    relay = cleanup.enter_context(Relay(server.port))
    pgbouncer = cleanup.enter_context(PgBouncer(relay))
    conn = psycopg.connect(pgbouncer.url())
    relay.stall()
    pgbouncer.run_admin_command("RECONNECT postgres")
    enqueue_client(pgbouncer, conn)
    assert list_causes(run_doctor("--pgbouncer", pgbouncer.url())) == ["unreachable"]


def test_full_pool_is_bottleneck_if_pgbouncer_has_no_queue(
    start_pgbouncer, run_doctor, run, full_pool
):
    pgbouncer = start_pgbouncer(users={"oncall": ""}, stats_users="oncall")
    flags = ("--pgbouncer", pgbouncer.url(user="oncall"), "--duration", "0s")
    with psycopg.connect(pgbouncer.url()):
        result = run_doctor(*flags)
    assert (result["pgbouncer"]["bottleneck"], result["server"], result["status"]) == (
        None,
        None,
        0,
    )
    assert result["pgbouncer"]["pools"][0]["clients"] == 1
    result = run("doctor", *flags, "--metrics", full_pool)
    assert "The bottleneck is the application's pool" in result.stdout
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("sql", "call_duration", "cause"),
    [("SELECT pg_sleep(0.01)", 0, "undersized"), ("SELECT 1", 0.15, "held_idle"), ("", 0, "leak")],
)
def test_real_pool_behind_pgbouncer_is_diagnosed_from_hold_times(
    start_pgbouncer,
    hold_connections,
    start_loop,
    run_doctor,
    serve_pool_metrics,
    sql,
    call_duration,
    cause,
):
    pgbouncer = start_pgbouncer()
    pool = hold_connections(0 if sql else 4, pgbouncer.url(), max_size=4)

    def handle_request(pool):
        with pool.acquire() as conn:
            conn.execute(sql or "SELECT 1")
            conn.commit()
            time.sleep(call_duration)

    start_loop([pool] * 12, handle_request)
    wait_until(lambda: pool.snapshot().in_use == 4 and pool.snapshot().waiting)
    flags = ("--pgbouncer", pgbouncer.url(), "--metrics", serve_pool_metrics(pool))
    # A window in which the process was descheduled shows too few completed holds.
    wait_until(lambda: list_causes(run_doctor(*flags, "--duration", "700ms")) == [cause])


@pytest.mark.parametrize(
    ("returns", "held", "linked", "cause"),
    [(400, 8, 6, "undersized"), (0, 0, 0, "leak"), (2, 8, 0, "held_idle"), (0, 0, 8, "pool_full")],
)
def test_hold_times_determine_cause_of_full_pool_behind_pgbouncer(returns, held, linked, cause):
    pgbouncer_pool = PgBouncerPool(
        "shop", "app", "transaction", 20, "pool_size", False, 8, 0, 0, linked, 2
    )
    pool = PoolMetrics("shop", "poolwarden", 8, 0, 8, 5, returns=returns, held=held, window=1)
    (finding,) = find_pgbouncer_findings(
        PgBouncerView("PgBouncer", 100, (pgbouncer_pool,)), [pool], None
    )
    assert finding.kind == cause


def test_client_count_near_max_client_conn_is_server_full(start_pgbouncer, run_doctor, cleanup):
    pgbouncer = start_pgbouncer(max_client_conn=10)
    for _ in range(9):
        cleanup.enter_context(psycopg.connect(pgbouncer.url()))
    (finding,) = run_doctor("--pgbouncer", pgbouncer.url())["findings"]
    assert "max_client_conn is 10" in finding["evidence"]


def test_refusal_by_pgbouncer_does_not_advise_superuser_login(start_pgbouncer, run_doctor, cleanup):
    pgbouncer = start_pgbouncer(max_client_conn=2)
    for _ in range(2):
        cleanup.enter_context(psycopg.connect(pgbouncer.url()))
    (finding,) = run_doctor(pgbouncer.url())["findings"]
    assert finding["cause"] == "server_full"
    assert finding["remedy"].startswith("This URL is a pooler's")


def test_unreadable_console_is_one_line_error(server, start_pgbouncer, refusal):
    unauthorized_url = start_pgbouncer(users={"app": ""}).url(user="app", password="hunter2")
    for url in (server.url(), unauthorized_url):
        line = refusal("doctor", "--pgbouncer", url)
        assert "stats_users" in line
        assert "hunter2" not in line
    assert "postgresql://" in refusal("doctor", "--pgbouncer", "")


def test_limit_reached_by_another_user_is_named(
    server, start_pgbouncer, enqueue_client, cleanup, run_doctor
):
    role = server.create_role()
    pgbouncer = start_pgbouncer(users={role: ""}, max_db_connections=1)
    conn = psycopg.connect(pgbouncer.url(), autocommit=True)
    cleanup.callback((holder := psycopg.connect(pgbouncer.url(user=role))).close)
    holder.execute("SELECT 1")
    enqueue_client(pgbouncer, conn)
    (finding,) = run_doctor("--pgbouncer", pgbouncer.url())["findings"]
    assert finding["cause"] == "server_full"
    assert "raise max_db_connections" in finding["remedy"]


def test_server_finding_replaces_advice_to_raise_pgbouncer_pool_size(
    server, start_pgbouncer, enqueue_client, cleanup, run_doctor
):
    pgbouncer = start_pgbouncer(default_pool_size=1)
    cleanup.callback((holder := psycopg.connect(pgbouncer.url())).close)
    holder.execute("SELECT 1")
    enqueue_client(pgbouncer)
    result = run_doctor(server.url(), "--pgbouncer", pgbouncer.url(), "--slow", "0s")
    assert list_causes(result) == ["held_idle", "server_full"]
    assert result["findings"][1]["remedy"].startswith("Fix the findings on the server")
