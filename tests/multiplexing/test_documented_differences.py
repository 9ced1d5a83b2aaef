"""The differences from a dedicated connection that docs/multiplexing.md states."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from poolwarden import Lane, Pool, PoolExhausted


def test_detached_reader_does_not_block_ddl_and_gets_new_start_time(pg_url):
    pool = Pool(pg_url, min_size=2, max_size=2)
    with psycopg.connect(pg_url, autocommit=True) as admin, pool:
        pool.open()  # a statement that precedes the catalog scan pins its checkout
        admin.execute("CREATE TABLE items (id int); SET lock_timeout = '100ms'")
        with pool.transaction() as reader:
            reader.execute("SELECT * FROM items").fetchall()
            with pytest.raises(psycopg.errors.LockNotAvailable):
                admin.execute("ALTER TABLE items ADD name text")
            with pool.transaction() as pinned:
                pinned.execute("SELECT now()")
                pool.query("SELECT 1")
            admin.execute("RESET lock_timeout; ALTER TABLE items ADD name text")
            [altered_at] = admin.execute("SELECT now()").fetchone()
            assert reader.execute("SELECT now()").fetchone()[0] > altered_at


def test_reattachment_waits_for_timeout_of_its_lane(pg_url):
    pool = Pool(pg_url, max_size=2, timeout=60, lanes={"api": Lane(timeout=0.2)})
    with pool, pool.lane("api").acquire(timeout=60) as conn, pool.transaction() as first:
        first.execute("SELECT now()")
        with pool.transaction() as second, ThreadPoolExecutor() as executor:
            second.execute("SELECT now()")
            with pytest.raises(PoolExhausted, match=r"in [\d.]+ ms"):
                executor.submit(conn.execute, "SELECT 1").result()
