"""The catalog scan: which functions force a reset, and when the scan is deferred."""

import pytest

from poolwarden import Pool
from tests.drivers.postgresql_proxy import PostgresqlProxy

READ_SETTING = "SELECT coalesce(current_setting('app.tenant', true), '')"


@pytest.mark.parametrize(("parallel", "reset_count"), [("SAFE", 0), ("UNSAFE", 1)])
def test_volatile_c_aggregate_forces_reset_unless_parallel_safe(
    pg_url, admin, parallel, reset_count
):
    admin.execute(
        "CREATE FUNCTION accumulate(int, int) RETURNS int AS 'int4pl' LANGUAGE internal "
        f"PARALLEL {parallel}; CREATE AGGREGATE total(int) (sfunc = accumulate, stype = int)"
    )
    with Pool(pg_url) as pool:
        pool.query("SELECT 1")
        assert pool.snapshot().counters.resets == reset_count


def test_short_lived_pool_skips_scan_and_resets_instead(pg_url, admin, postgres):
    with PostgresqlProxy(postgres.port) as proxy:
        url = proxy.route(pg_url)
        for _ in range(2):
            with Pool(url) as pool:
                pool.query("SELECT 1")
        admin.execute("CREATE VIEW leaky AS SELECT set_config('app.tenant', 'a', false)")
        proxy.sent.clear()
        with Pool(url, multiplex=False) as pool:
            assert pool.query("SELECT * FROM leaky") == [("a",)]
            assert pool.query(READ_SETTING) == [("",)]
            assert b"pg_proc" not in proxy.sent
            assert b"pg_stat_activity" not in proxy.sent

            admin.execute("DROP VIEW leaky")
            with pool.acquire(), pool.acquire():  # a second connection ends the deferral
                assert b"pg_proc" in proxy.sent
            reset_count = pool.snapshot().counters.resets
            pool.query("SELECT 1")
            assert pool.snapshot().counters.resets == reset_count


def test_reopened_pool_that_stays_busy_scans_after_five_checkouts(pg_url):
    for _ in range(2):
        with Pool(pg_url) as pool:
            pool.query("SELECT 1")
    with Pool(pg_url, max_size=1) as pool:
        for _ in range(20):
            pool.query("SELECT 1")
        assert 1 <= pool.snapshot().counters.resets <= 5
