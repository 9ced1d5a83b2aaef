"""Distinguishes the causes of a full pool when other clients' sessions are similar."""

import re
from dataclasses import replace
from itertools import count

import pytest

from poolwarden.tools.doctor.examination import examine_server
from poolwarden.tools.doctor.views import PoolMetrics, Server, Session, Slots, State

FULL = PoolMetrics("orders", "HikariCP", in_use=10, idle=0, max_size=10, waiting=30)
PIDS = count(1)


def build_sessions(session_count, state, age, **origin):
    origin = {"user": "app", "database": "shop", "host": "pod-1", **origin}
    return [Session(next(PIDS), state, age, **origin) for _ in range(session_count)]


def list_findings(clients, pool=FULL, application=None, limit=100):
    slots = Slots("server", "", len(clients), limit)
    server = Server("postgresql", "PostgreSQL", "admin", "shop", tuple(clients), slots)
    return examine_server(server, 5, [pool], [application] if application else [])


def list_causes(*args, **options):
    return [finding.kind for finding in list_findings(*args, **options)]


@pytest.mark.parametrize(
    ("state", "age", "cause"),
    [
        (State.IDLE, 60, "leak"),
        (State.IDLE, 0.01, "undersized"),
        (State.ACTIVE, 0.01, "undersized"),
        (State.ACTIVE, 2, "slow_query"),
        (State.ACTIVE, 60, "slow_query"),
        (State.IN_TRANSACTION, 60, "held_idle"),
    ],
)
def test_full_pool_cause_follows_session_state(state, age, cause):
    assert list_causes(build_sessions(10, state, age)) == [cause]


def test_pool_with_idle_connections_has_no_finding():
    assert (
        list_causes(build_sessions(10, State.IDLE, 600), replace(FULL, in_use=2, idle=8, waiting=0))
        == []
    )


def test_leak_is_found_while_remaining_connections_serve():
    assert list_causes(
        build_sessions(7, State.IDLE, 60) + build_sessions(3, State.ACTIVE, 0.01)
    ) == ["leak"]


def test_sibling_idle_connections_are_not_leak():
    assert list_causes(
        build_sessions(10, State.ACTIVE, 0.01) + build_sessions(10, State.IDLE, 600)
    ) == ["undersized"]


def test_checkout_progress_selects_among_instances():
    clients = build_sessions(10, State.IDLE, 60) + build_sessions(
        10, State.ACTIVE, 0.01, host="pod-2"
    )
    assert list_causes(clients, replace(FULL, window=1, returns=0, held=0)) == ["leak"]
    assert list_causes(clients, replace(FULL, window=1, returns=500, held=10)) == ["undersized"]


def test_leak_in_one_worker_is_found_among_busy_siblings():
    own = {"application": "poolwarden:shop"}
    clients = build_sessions(10, State.IDLE, 60, **own) + build_sessions(
        30, State.ACTIVE, 0.01, **own
    )
    pool = replace(FULL, name="shop@4711", library="poolwarden")
    assert list_causes(clients, replace(pool, window=1, returns=0, held=0)) == ["leak"]
    assert "could be a leak" in list_findings(clients, pool)[0].details[-1]


def test_ambiguous_client_adds_caveat_and_application_overrides_it():
    clients = build_sessions(10, State.IDLE, 60, application="orders-api") + build_sessions(
        10, State.ACTIVE, 0
    )
    assert "--application" in list_findings(clients)[0].details[-1]
    assert list_causes(clients, application="orders-api") == ["leak"]


def test_long_holds_are_held_idle_and_not_leak():
    pool = replace(FULL, window=1, returns=3, held=9)
    assert list_causes(build_sessions(10, State.IDLE, 2), pool) == ["held_idle"]


def test_full_pool_without_matching_sessions_is_pool_full():
    assert list_causes(build_sessions(2, State.IDLE, 60)) == ["pool_full"]


def test_pool_without_connections_is_unreachable():
    assert list_causes([], replace(FULL, in_use=0)) == ["unreachable"]


def test_empty_pool_on_full_server_is_not_unreachable():
    others = build_sessions(20, State.IDLE, 60)
    assert list_causes(others, replace(FULL, in_use=0), limit=20) == ["server_full"]
    assert list_causes(others, replace(FULL, in_use=0), limit=21) == ["server_full", "unreachable"]


def test_full_pool_of_young_lock_waits_reports_root_blocker():
    (root,) = build_sessions(1, State.IN_TRANSACTION, 3, application="psql")
    (finding,) = list_findings(
        [root, *build_sessions(10, State.BLOCKED, 2, blocked_by=(root.pid,))]
    )
    assert finding.kind == "lock_wait"
    assert f"pid IN ({root.pid})" in finding.statements[0]


@pytest.mark.parametrize("state", [State.ACTIVE, State.IN_TRANSACTION])
def test_sql_targets_only_sessions_of_full_pool(state):
    own = build_sessions(9, state, 2) + build_sessions(1, state, 60)
    (finding,) = list_findings(own + build_sessions(1, state, 2, application="cron"))
    assert set(re.findall(r"\d+", *finding.statements)) == {str(s.pid) for s in own}


def test_sql_for_ambiguous_sessions_has_caveat():
    clients = build_sessions(10, State.ACTIVE, 2) + build_sessions(
        10, State.ACTIVE, 2, host="pod-2"
    )
    (finding,) = list_findings(clients)
    assert finding.statements
    assert "--application" in finding.details[-1]


def test_lasting_queue_below_max_size_is_pool_full():
    clients, pool = build_sessions(4, State.IDLE, 60), replace(FULL, in_use=4)
    assert list_causes(clients, pool) == []
    assert list_causes(clients, replace(pool, still_waiting=True)) == ["pool_full"]


def test_hidden_sessions_rank_grant_first():
    hidden, slots = tuple(build_sessions(10, State.HIDDEN, 0)), Slots("server", "", 10, 100)
    server = Server(
        "postgresql",
        "",
        "me",
        "shop",
        hidden,
        slots,
        hidden_count=10,
        missing_grants=("pg_read_all_stats",),
    )
    first, second = examine_server(server, 5, [FULL])
    assert (first.kind, second.kind) == ("cannot_see", "pool_full")
    assert "--application" not in second.remedy


def test_undersized_remedy_rejects_growth_without_free_slots():
    assert (
        "Do not raise" in list_findings(build_sessions(10, State.ACTIVE, 0.01), limit=12)[0].remedy
    )


def test_unmatched_pool_is_not_undersized_on_congested_server():
    clients = build_sessions(4, State.IN_TRANSACTION, 0.4)
    pool = replace(FULL, window=1, returns=12, held=10)
    assert list_causes(clients, pool) == ["held_idle", "pool_full"]


def test_congested_instance_is_found_among_idle_instances():
    clients = build_sessions(5, State.IN_TRANSACTION, 0.4) + build_sessions(
        50, State.IDLE, 60, host="pod-2"
    )
    assert list_causes(clients, replace(FULL, in_use=0, waiting=0)) == ["held_idle"]


def test_congestion_spread_over_small_instances_is_found():
    clients = [
        s for n in range(8) for s in build_sessions(1, State.IN_TRANSACTION, 0.4, host=f"{n}")
    ]
    (finding,) = list_findings(clients, replace(FULL, in_use=0, waiting=0))
    assert "from 8 hosts: 100% of session time" in finding.details[0]
    assert finding.statements == (), "these transactions end sooner than the SQL can be run"
