"""An application with every fault, on threads. A comment names each expected call site."""

import threading
import time
from contextlib import contextmanager

from benchmarks.incidents.plan import PIN
from poolwarden import Repository


class Shop:
    def __init__(self, pool, helper):
        self.pool = pool
        self.kept = []
        self.over = threading.Event()
        self.block = {
            "none": pool.transaction,
            "function": self.connect,
            "contextmanager": self.session,
            "class": lambda: UnitOfWork(pool),
            "nested": self.audited_session,
            "repository": Repository(pool).acquire,
        }[helper]
        self.take = {"none": pool.acquire, "nested": self.connect_as_tenant}.get(
            helper, self.connect
        )

    def connect(self):
        return self.pool.acquire()

    def connect_as_tenant(self):
        conn = self.connect()
        conn.execute("SELECT 'tenant'")
        return conn

    @contextmanager
    def session(self):
        with self.pool.transaction() as conn:
            yield conn

    @contextmanager
    def audited_session(self):
        with self.session() as conn:
            yield conn

    def browse(self, seconds, in_sql):
        with self.block() as conn:
            conn.execute(f"SELECT pg_sleep({seconds * in_sql})")
            time.sleep(seconds * (not in_sql))

    def remember(self):
        conn = self.take()  # line: remember
        conn.execute(PIN)
        self.kept.append(conn)

    def fail(self):
        conn = self.take()  # line: fail
        conn.execute(PIN)
        conn.execute("SELECT 1 / 0")
        self.pool.release(conn)

    def report(self, seconds):
        with self.block() as conn:  # line: report
            conn.execute(f"SELECT pg_sleep({seconds})")

    def export(self, seconds):
        self.pool.query(f"SELECT pg_sleep({seconds})")  # line: export

    def pay(self, seconds):
        with self.block() as conn:  # line: pay
            conn.execute(PIN)
            self.charge_card(seconds)

    def ship(self, seconds):
        conn = self.take()  # line: ship
        try:
            conn.execute(PIN)
            self.charge_card(seconds)
        finally:
            self.pool.release(conn)

    def charge_card(self, seconds):
        self.over.wait(seconds)  # line: charge_card

    def restock(self, sql, seconds):
        with self.pool.transaction() as conn:  # line: restock
            conn.execute(sql)
            self.charge_card(seconds)

    def sell(self, sql):
        with self.block() as conn:  # line: sell
            conn.execute(sql)

    def transfer(self, seconds):
        with self.block() as conn:  # line: transfer
            conn.execute(PIN)
            time.sleep(seconds)
            self.audit()

    def refund(self, seconds):
        conn = self.take()  # line: refund
        try:
            conn.execute(PIN)
            time.sleep(seconds)
            self.audit()
        finally:
            self.pool.release(conn)

    def audit(self):
        self.pool.query("SELECT 'audit'")  # line: audit


class UnitOfWork:
    def __init__(self, pool):
        self.pool = pool

    def __enter__(self):
        self.conn = self.pool.acquire()
        return self.conn

    def __exit__(self, *outcome):
        self.pool.release(self.conn)
