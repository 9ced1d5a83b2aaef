"""Limits that the installed PgBouncer may lack. The rows have the format of PgBouncer 1.26.1."""

import pytest

from poolwarden.tools.doctor.collectors.pgbouncer import build_pgbouncer
from poolwarden.tools.doctor.pgbouncer import find_pgbouncer_findings

POOL = {"database": "shop", "user": "app", "pool_mode": "transaction", "maxwait": 2}
DATABASE = {"name": "shop", "pool_size": 20, "max_connections": 0, "max_client_connections": 0}
USER = {"name": "app", "pool_size": "", "max_user_connections": 0, "max_user_client_connections": 0}
USAGE = {"current_connections": 2, "current_client_connections": 9}


def read_console(waiting, database, user):
    rows = {
        "CONFIG": [{"key": "max_client_conn", "value": "100"}],
        "VERSION": [{"version": "PgBouncer 1.26.1"}],
        "POOLS": [POOL | {"cl_active": 9 - waiting, "cl_waiting": waiting, "sv_active": 2}],
        "DATABASES": [DATABASE | USAGE | database],
        "USERS": [USER | USAGE | user],
    }
    pgbouncer = build_pgbouncer(rows.__getitem__, duration=0)
    return pgbouncer, list(find_pgbouncer_findings(pgbouncer, [], None))


@pytest.mark.parametrize(
    ("database", "user", "expected"),
    [
        ({"pool_size": 1}, {"pool_size": "        2"}, "raise the user's pool_size"),
        ({}, {"max_user_connections": 2}, "raise max_user_connections"),
        ({"pool_size": 0, "max_connections": 2}, {}, "raise max_db_connections"),
    ],
)
def test_queue_remedy_names_binding_limit(database, user, expected):
    pgbouncer, (finding,) = read_console(7, database, user)
    assert pgbouncer.pools[0].size == 2
    assert expected in finding.remedy


@pytest.mark.parametrize(
    ("database", "user", "expected"),
    [
        ({"pool_size": 0}, {}, []),
        ({"max_client_connections": 11}, {"max_user_client_connections": 11}, []),
        (
            {"max_client_connections": 10},
            {"max_user_client_connections": 9},
            [
                "Database shop has 9 clients, and max_db_client_connections is 10.",
                "User app has 9 clients, and max_user_client_connections is 9.",
            ],
        ),
    ],
)
def test_client_limit_is_finding_from_90_percent(database, user, expected):
    _, findings = read_console(0, database, user)
    assert [finding.summary for finding in findings] == expected
