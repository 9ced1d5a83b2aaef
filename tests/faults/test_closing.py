"""The pool closes a connection while its holder is about to begin a call on it."""

import contextlib
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.waiting import wait_until
from poolwarden import Pool, PoolError, TransactionError


class SlowClosingConnection(sqlite3.Connection):
    """Records each call made during `close`. In the real `close`, such a call is a segfault."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.closing, self.called = threading.Event(), threading.Event()
        self.is_closed = False

    def close(self):
        self.closing.set()
        self.called.wait(0.2)
        super().close()
        self.is_closed = True

    def execute(self, *args):
        self.record_call()
        return super().execute(*args)

    def create_function(self, *args, **kwargs):
        self.record_call()
        return super().create_function(*args, **kwargs)

    def record_call(self):
        if self.closing.is_set() and not self.is_closed:
            self.called.set()


def open_pool(tmp_path, **options):
    """Return a pool and the first connection that it opened."""
    connections = []

    def connect():
        path = tmp_path / "shop.db"
        connections.append(
            sqlite3.connect(path, check_same_thread=False, factory=SlowClosingConnection)
        )
        return connections[-1]

    pool = Pool(connect, min_size=1, max_size=1, **options)
    pool.open(20)
    return pool, connections[0]


def run_query(pool):
    pool.query("SELECT 1")


def run_in_checkout(pool):
    with pool.acquire() as conn:
        conn.execute("SELECT 1")


def run_in_transaction(pool):
    with pool.transaction() as conn:
        conn.execute("SELECT 1")


@pytest.mark.parametrize("run_statement", [run_query, run_in_checkout, run_in_transaction])
def test_checkout_that_races_with_close_makes_no_call_during_it(tmp_path, run_statement):
    pool, raw = open_pool(tmp_path)
    [entry] = pool._runtime.state_machine.slots
    entry.connection.poll = lambda timeout: not raw.closing.wait(20)  # runs inside the checkout
    with ThreadPoolExecutor() as executor:
        outcome = executor.submit(run_statement, pool)
        wait_until(lambda: pool.snapshot().in_use)
        pool.close(0)
        with pytest.raises((PoolError, sqlite3.ProgrammingError), match="closed"):
            outcome.result()
    assert raw.is_closed
    assert not raw.called.is_set()


def test_holder_past_max_hold_makes_no_call_during_the_close(tmp_path):
    pool, raw = open_pool(tmp_path, max_hold=0.05)
    with contextlib.closing(pool), contextlib.suppress(PoolError), pool.acquire() as conn:
        assert raw.closing.wait(20)
        with pytest.raises((PoolError, sqlite3.ProgrammingError)):
            conn.create_function("one", 0, lambda: 1)
    assert raw.is_closed
    assert not raw.called.is_set()


def test_holder_past_max_hold_reads_no_row_during_the_close(tmp_path):
    pool, raw = open_pool(tmp_path, max_hold=0.05)
    with contextlib.closing(pool), contextlib.suppress(PoolError), pool.acquire() as conn:
        rows = iter(conn.execute("SELECT 1"))
        assert raw.closing.wait(20)
        with pytest.raises((PoolError, sqlite3.ProgrammingError)):
            next(rows)
        assert raw.is_closed


def call_unwrapped_connection(pool, raw, pause):
    with pool.acquire() as conn:
        conn.unwrap()
        pause()


def close_cursor(pool, raw, pause):
    class SlowClosingCursor(sqlite3.Cursor):
        def close(self):
            pause()

    with pool.acquire() as conn:
        conn.cursor(SlowClosingCursor).close()


def clear_change_counters(pool, raw, pause):
    pool.execute("CREATE TABLE items (id)")
    pool.execute("INSERT INTO items VALUES (1)")
    raw.executescript = lambda script: pause()
    pool.acquire().close()


@pytest.mark.parametrize("use", [call_unwrapped_connection, close_cursor, clear_change_counters])
def test_close_does_not_begin_during_an_uncounted_call(tmp_path, use):
    def pause():
        if not closers:
            closers.append(executor.submit(pool.close, 0))
            overlaps.append(raw.closing.wait(0.1))

    (pool, raw), closers, overlaps = open_pool(tmp_path), [], []
    with ThreadPoolExecutor() as executor, contextlib.suppress(PoolError):
        use(pool, raw, pause)
    assert overlaps == [False]
    raw.called.set()
    raw.close()


def test_unwrapped_connection_past_max_hold_is_closed_by_its_release(tmp_path):
    pool, raw = open_pool(tmp_path, max_hold=0.1)
    with contextlib.closing(pool):
        with pool.acquire() as conn:
            conn.unwrap()
            [entry] = pool._runtime.state_machine.slots
            wait_until(lambda: entry not in pool._runtime.state_machine.slots)
            assert not raw.is_closed
        assert raw.is_closed


def test_statement_that_races_with_the_idle_timeout_is_not_autocommitted(tmp_path):
    def peek_while_holder_calls(entry):
        peeking.set()
        return calling.wait(20)

    def execute_after_rollback(sql):
        del raw.execute
        calling.set()
        time.sleep(0.05)
        return raw.execute(sql)

    pool, raw = open_pool(tmp_path, idle_in_transaction_timeout=0.05)
    peeking, calling = threading.Event(), threading.Event()
    [entry] = pool._runtime.state_machine.slots
    entry.connection.peek_in_transaction = peek_while_holder_calls
    with contextlib.closing(pool):
        pool.execute("CREATE TABLE items (id)")
        with contextlib.suppress(ZeroDivisionError, TransactionError), pool.transaction() as conn:
            assert peeking.wait(20)
            raw.execute = execute_after_rollback
            conn.execute("INSERT INTO items VALUES (1)")
            raise ZeroDivisionError
        assert pool.query("SELECT * FROM items") == []
