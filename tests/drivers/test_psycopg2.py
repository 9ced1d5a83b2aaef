import io
import subprocess
import sys
import uuid
from contextlib import suppress

import psycopg2
import pytest
from psycopg2 import extensions, extras, sql

from poolwarden import ConnectionReleased, Pool, TransactionError
from tests.contract.backends import only

pytestmark = only("psycopg2")
UPPER_CASE_TYPE = extensions.new_type(
    (25,), "UPPER_CASE_TYPE", lambda value, _: value and value.upper()
)


def test_batch_helpers_work_through_the_proxy_and_keep_the_connection(db, pool):
    with pool.raw.transaction() as conn, conn.cursor() as cursor:
        extras.execute_values(cursor, "INSERT INTO items VALUES %s", [(1, "it's"), (2, "a\\")])
        extras.execute_batch(cursor, "INSERT INTO items (id) VALUES (%s)", [(3,), (4,)])
        cursor.execute(sql.SQL("DELETE FROM {} WHERE id = 4").format(sql.Identifier("items")))
    assert db.ids() == [1, 2, 3]
    assert (pool.now.counters.resets, pool.closed) == (1, 0)


@pytest.mark.parametrize("factory", [extras.DictCursor, extras.RealDictCursor])
def test_cursor_factory_works_and_ends_with_the_checkout(pool, factory):
    with pool.raw.acquire() as conn:
        conn.cursor_factory = factory
        cursor = conn.cursor()
        cursor.execute("SELECT 1 AS n")
        assert [row["n"] for row in cursor] == [1]
    with pytest.raises(ConnectionReleased):
        cursor.execute("SELECT 1")
    assert type(pool.raw.query_one("SELECT 1")) is tuple


def test_named_cursor_streams_in_a_transaction_and_a_held_one_is_closed(pool):
    with pool.raw.transaction() as conn, conn.cursor("numbers") as cursor:
        cursor.itersize = 10
        cursor.execute("SELECT generate_series(1, 25)")
        assert sum(n for (n,) in cursor) == 325
    with pool.raw.acquire() as conn:
        conn.cursor("kept", withhold=True).execute("SELECT 1")
    assert pool.raw.query("SELECT name FROM pg_cursors") == []


def test_copy_and_large_objects_work_and_end_with_the_checkout(db, pool):
    with pool.raw.transaction() as conn:
        conn.cursor().copy_expert("COPY items FROM STDIN", io.StringIO("1\ta\n"))
        conn.cursor().copy_from(io.StringIO("2\tb\n"), "items")
        blob = conn.lobject()
        blob.write("abc")
    assert db.ids() == [1, 2]
    assert db.outside.run(f"SELECT lo_get({blob.oid})") == [(b"abc",)]
    with pytest.raises(ConnectionReleased):
        blob.write("z")


def test_type_registered_by_a_borrower_ends_with_the_checkout(pool):
    with pool.raw.acquire() as conn:
        extensions.register_type(UPPER_CASE_TYPE, conn.unwrap())
        cursor = conn.cursor()
        cursor.execute("SELECT 'a'::text")
        assert cursor.fetchone() == ("A",)
    assert pool.raw.query_one("SELECT 'a'::text") == ("a",)


def test_on_connect_types_and_settings_survive_a_reset(db):
    def set_up(conn):
        extensions.register_type(UPPER_CASE_TYPE, conn.unwrap())
        extras.register_uuid(conn_or_curs=conn.unwrap())
        conn.isolation_level = "serializable"

    pool = db.pool(max_size=1, on_connect=set_up)
    for _ in range(2):
        with pool.raw.transaction() as conn, conn.cursor() as cursor:
            cursor.execute("SELECT current_setting('transaction_isolation'), gen_random_uuid()")
            level, id = cursor.fetchone()
            assert (level, type(id)) == ("SERIALIZABLE", uuid.UUID)
            cursor.execute("SET work_mem = '77MB'")
        assert pool.raw.query_one("SHOW transaction_isolation") == ("SERIALIZABLE",)
    assert (pool.now.counters.resets, pool.closed) == (2, 0)


def test_inner_with_is_a_real_transaction(db, pool):
    with pool.raw.acquire() as conn:
        with conn:
            conn.cursor().execute("INSERT INTO items (id) VALUES (1)")
            assert db.ids() == []
        with suppress(ZeroDivisionError), conn:
            conn.cursor().execute("INSERT INTO items (id) VALUES (2)")
            raise ZeroDivisionError
        assert conn.autocommit
    assert db.ids() == [1]


def test_borrowers_commit_mode_and_notices_do_not_reach_the_next(db, pool):
    with pool.raw.acquire() as conn:
        conn.set_session(autocommit=False, readonly=True)
        conn.cursor().execute("DO $$ BEGIN RAISE NOTICE 'private'; END $$")
        assert "private" in conn.notices[0]
        conn.commit()
    with pool.raw.acquire() as conn:
        assert conn.notices == []
        conn.cursor().execute("INSERT INTO items (id) VALUES (1)")
        assert db.ids() == [1]


@pytest.mark.parametrize("raises", [False, True])
def test_unguarded_commit_in_a_block_is_not_silent_and_leaves_autocommit_on(db, pool, raises):
    expected = ZeroDivisionError if raises else TransactionError
    with pytest.raises(expected), pool.raw.transaction() as conn:
        conn.unwrap().cursor().execute("COMMIT")
        if raises:
            raise ZeroDivisionError
    pool.raw.execute("INSERT INTO items (id) VALUES (1)")
    assert db.ids() == [1]


def test_callables_connection_keeps_its_own_class_and_factory(db):
    with Pool(
        lambda: psycopg2.connect(db.url, connection_factory=extras.RealDictConnection)
    ) as pool:
        assert pool.query("SELECT 1 AS n") == [{"n": 1}]


CLOSE_ON_STALLED_NETWORK = """
import sys, threading, time
from poolwarden import Pool
pool = Pool(sys.argv[1])
pool.open()
print(flush=True)
input()
threading.Thread(target=pool.query, args=["SELECT 1"], daemon=True).start()
while not pool.snapshot().holders or not pool.snapshot().holders[0].statement:
    time.sleep(0.01)
pool.close(0)
"""


def test_cancelling_over_a_stalled_network_does_not_freeze_the_process(db, relay):
    command = [sys.executable, "-c", CLOSE_ON_STALLED_NETWORK]
    url = db.backend.source(relay.route(db.url))
    with subprocess.Popen([*command, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            relay.stall()
            child.communicate(b"\n", timeout=15)
        finally:
            child.kill()
    assert child.returncode == 0


@pytest.mark.parametrize("is_replayable", [True, False])
def test_reset_keeps_client_encoding_from_on_connect(db, is_replayable):
    def set_encoding(conn):
        (conn if is_replayable else conn.unwrap()).set_client_encoding("LATIN1")

    pool = db.pool(max_size=1, on_connect=set_encoding).raw
    for _ in range(3):
        with pool.acquire() as conn:
            conn.cursor().execute("SET work_mem = 777")
        pool.execute("DELETE FROM items")
        assert pool.query_one("SELECT chr(233)") == ("\xe9",)


def test_reset_restores_client_encoding_of_unwrapped_connection(pool):
    with pool.raw.acquire() as conn:
        conn.unwrap().set_client_encoding("LATIN1")
    assert pool.raw.query_one("SELECT chr(233)") == ("\xe9",)


def test_reset_keeps_iso_date_style(db, pool, pg_database):
    db.outside.run(f"ALTER DATABASE {pg_database} SET DateStyle = 'SQL, DMY'")
    for _ in range(2):
        pool.raw.execute("DELETE FROM items")
        assert str(pool.raw.query_one("SELECT '1/2/2020'::date")[0]) == "2020-02-01"
