"""The demo's application: faulty request handlers, and their corrected forms.

It is loaded as `shop.py`, outside the package, because the pool never reports its own frames as a
call site. The demo prints the handlers' source, so their lines are short.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any

from poolwarden import Pool


@dataclass(frozen=True)
class Statements:
    order: str
    update: str
    report: str
    add_index: str


@dataclass
class Shop:
    pool: Pool
    sql: Statements
    carrier_port: int
    # Like an error tracker, it keeps tracebacks, and so whatever their frames refer to.
    errors: deque[Exception] = field(default_factory=lambda: deque(maxlen=100))

    def view_invoice(self, number: int) -> None:
        conn = self.pool.acquire()
        self.print_invoice(conn, number)  # may raise
        self.pool.release(conn)

    def view_invoice_fixed(self, number: int) -> None:
        with self.pool.acquire() as conn:
            self.print_invoice(conn, number)

    def bill_order(self, number: int) -> None:
        conn = self.pool.acquire()
        conn.execute("BEGIN")
        conn.execute(self.sql.update, [number])  # a write
        self.print_invoice(conn, number)  # may raise
        conn.execute("COMMIT")
        self.pool.release(conn)

    def bill_order_fixed(self, number: int) -> None:
        with self.pool.transaction() as conn:
            conn.execute(self.sql.update, [number])
            self.print_invoice(conn, number)

    def print_invoice(self, conn: Any, number: int) -> None:
        conn.execute(self.sql.order, [number]).fetchone()
        if number % 10 == 9:
            raise LookupError(f"order {number} has no address")

    def run_report(self, number: int) -> Any:
        return self.pool.query(self.sql.report)

    def track_order(self, number: int) -> None:
        with self.pool.acquire() as conn:
            conn.execute(self.sql.order, [number]).fetchone()
            time.sleep(0.02)  # a remote server's latency

    def quote_order(self, number: int) -> None:
        with self.pool.transaction(read_only=True) as conn:
            order = conn.execute(self.sql.order, [number]).fetchone()
            self.call_carrier(order)  # HTTP, 300 ms

    def quote_order_fixed(self, number: int) -> None:
        with self.pool.transaction(read_only=True) as conn:
            order = conn.execute(self.sql.order, [number]).fetchone()
        self.call_carrier(order)

    def ship_order(self, number: int) -> None:
        with self.pool.transaction() as conn:
            conn.execute(self.sql.update, [number])  # a write
            self.call_carrier(number)  # HTTP, 300 ms

    def ship_order_fixed(self, number: int) -> None:
        with self.pool.transaction() as conn:
            conn.execute(self.sql.update, [number])
        self.call_carrier(number)

    def call_carrier(self, order: object) -> None:
        carrier = HTTPConnection("127.0.0.1", self.carrier_port, timeout=5)
        try:
            carrier.request("POST", "/quote", repr(order))
            carrier.getresponse().read()
        finally:
            carrier.close()
