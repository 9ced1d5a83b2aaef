import sqlite3
import subprocess
import sys

import pytest

from poolwarden import ConnectionReleased, Pool

# Runs in a subprocess, because a failure would block every thread while holding the GIL.
INSPECT_BUSY_POOL = """
import sqlite3, threading, time
from poolwarden import Pool

pool = Pool("sqlite://", statement_timeout=0.5)

def inspect_pool():
    while True:
        pool.snapshot(), pool.diagnose()
        time.sleep(0.02)

with pool.transaction() as conn:
    threading.Thread(target=inspect_pool, daemon=True).start()
    try:
        conn.execute("WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n")
    except sqlite3.OperationalError as error:
        print(error)
"""


def test_endless_statement_can_be_inspected_and_is_interrupted():
    command = [sys.executable, "-c", INSPECT_BUSY_POOL]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.stdout == "interrupted\n", done.stderr


COUNT_UP = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"


def test_loop_reads_no_row_ahead_and_raises_after_release():
    with Pool("sqlite://") as pool:
        with pool.acquire() as conn:
            cursor = conn.cursor().execute(COUNT_UP)
            rows = iter(cursor)
            assert [next(rows), cursor.fetchone(), next(rows)] == [(1,), (2,), (3,)]
            assert list(conn.execute(f"{COUNT_UP} LIMIT 2")) == [(1,), (2,)]
        with pytest.raises(ConnectionReleased):
            next(rows)


def test_statement_timeout_interrupts_endless_step_of_loop():
    rows = []
    with Pool("sqlite://", statement_timeout=0.3) as pool, pool.acquire() as conn:
        cursor = conn.execute(f"{COUNT_UP} WHERE i <= 3")
        with pytest.raises(sqlite3.OperationalError, match="interrupted"):
            rows.extend(cursor)
    assert rows == [(1,), (2,)]  # sqlite3 steps to the next row before it returns one
