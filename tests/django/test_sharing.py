"""The budget and PgBouncer under Django."""

import pytest
from django.db import OperationalError, transaction

from harness.pgbouncer import PgBouncer
from poolwarden import Pool, SessionStatementError
from tests.django.queries import fetch_value, simulate_request
from tests.sharing.test_pgbouncer import read_leaked_state


@pytest.fixture
def pooled_url(postgres, pg_database):
    with PgBouncer(postgres, default_pool_size=2, server_round_robin=1) as bouncer:
        yield bouncer.url(pg_database)


def test_budget_is_shared_with_pool_of_same_name(configure, pg_url):
    options = {"pool": {"name": "shop", "budget": 2, "max_size": 2, "timeout": 2}}
    wrapper = configure(OPTIONS=options, TIME_ZONE="Asia/Tokyo")
    with Pool(pg_url, name="shop", budget=2, timeout=20) as other:
        with other.acquire(), other.acquire():
            with pytest.raises(OperationalError, match="budget of 2") as refused:
                wrapper.ensure_connection()
            assert refused.value.diagnosis.cause == "server_full"
        assert fetch_value("SELECT 1") == 1


def test_budget_behind_pgbouncer_is_rejected(configure, pooled_url):
    with pytest.raises(OperationalError, match="budget cannot work behind a pooler"):
        configure(pooled_url, OPTIONS={"pool": {"budget": 2}}).ensure_connection()


def test_pgbouncer_keeps_time_zone_and_no_other_state(configure, pooled_url, caplog):
    read_leaked_state(pooled_url)  # which opens both server connections
    options = {"server_side_binding": True, "prepare_threshold": 0}
    wrapper = configure(pooled_url, OPTIONS=options, TIME_ZONE="Asia/Tokyo")
    for n in range(8):
        with transaction.atomic():
            assert fetch_value("SELECT %s::int + 1", [n]) == n + 1
        assert fetch_value("SHOW TimeZone") == "Asia/Tokyo"
        wrapper.close()
    assert read_leaked_state(pooled_url) == []
    wrapper.close_pool()
    assert "pooler" not in caplog.text


def test_set_behind_transaction_pooler_is_refused(configure, pooled_url):
    configure(pooled_url)
    with pytest.raises(SessionStatementError, match="SET LOCAL"):
        fetch_value("SET work_mem = '9MB'")
    assert read_leaked_state(pooled_url) == []


def test_request_state_is_reset_behind_session_pooler(configure, postgres, pg_database):
    with PgBouncer(postgres, pool_mode="session") as bouncer:
        wrapper = configure(bouncer.url(pg_database), CONN_MAX_AGE=None)
        with simulate_request():
            fetch_value("SET app.tenant = 'acme'")
            assert fetch_value("SHOW app.tenant") == "acme"
        with simulate_request():
            assert not fetch_value("SELECT current_setting('app.tenant', true)")
        wrapper.close_pool()


def test_assume_role_behind_pgbouncer_is_rejected(configure, pooled_url):
    wrapper = configure(pooled_url, OPTIONS={"assume_role": "pg_monitor"})
    with pytest.raises(OperationalError, match="ALTER ROLE"):
        wrapper.ensure_connection()
    assert read_leaked_state(pooled_url) == []


def test_iterator_behind_pgbouncer_leaves_no_cursor(configure, pooled_url):
    wrapper = configure(pooled_url)
    with wrapper.chunked_cursor() as cursor:
        cursor.execute("SELECT generate_series(1, 5)")
        assert [len(cursor.fetchmany(3)), len(cursor.fetchmany(3))] == [3, 2]
        assert [fetch_value("SELECT count(*) FROM pg_cursors WHERE is_holdable") for _ in "ab"] == [
            0,
            0,
        ]
