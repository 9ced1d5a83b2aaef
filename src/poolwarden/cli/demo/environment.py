"""The demo's temporary database and slow HTTP service."""

import contextlib
import math
import os
import socketserver
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any, Final
from urllib.parse import quote

from poolwarden import ConnectFailed, Pool
from poolwarden.cli.demo.shop import Statements
from poolwarden.cli.output import Failure

TIMEOUT: Final = 0.5
_ORDER_COUNT: Final = 50_000
_REPORT_SECONDS: Final = 0.4
_CARRIER_SECONDS: Final = 0.3


@dataclass(frozen=True)
class Database:
    url: str
    description: str
    orders: str  # the table's full name
    is_sqlite: bool

    def create_pool(self, size: int, *, multiplex: bool) -> Pool:
        return Pool(self.url, name="shop", max_size=size, timeout=TIMEOUT, multiplex=multiplex)

    def build_statements(self, report_rows: int = 1) -> Statements:
        placeholder, orders = "?" if self.is_sqlite else "%s", self.orders
        return Statements(
            order=f"SELECT total FROM {orders} WHERE id = {placeholder}",
            update=f"UPDATE {orders} SET total = total + 1 WHERE id = {placeholder}",
            report=f"SELECT id, (SELECT sum(total) FROM {orders} WHERE customer = o.customer) "
            f"FROM {orders} o WHERE id <= {report_rows}",
            add_index=f"CREATE INDEX by_customer ON {orders} (customer)",
        )

    def build_slow_statements(self) -> Statements:
        """Calibrate the report, so that it takes `_REPORT_SECONDS` on this machine."""
        row_count, duration = 10, math.inf
        with Pool(self.url) as pool:
            for _ in range(3):
                started = time.perf_counter()
                pool.query(self.build_statements(row_count).report)
                duration = min(duration, time.perf_counter() - started)
        return self.build_statements(math.ceil(row_count * _REPORT_SECONDS / duration))

    def run_statements(self, *statements: str) -> None:
        try:
            with Pool(self.url) as pool:
                for statement in statements:
                    pool.execute(statement)
        except (ValueError, ImportError) as error:
            raise Failure(str(error)) from None
        except ConnectFailed as error:
            reason = error.diagnosis.findings[0].evidence[0] if error.diagnosis.cause else error
            raise Failure(f"cannot connect: {reason}") from None


@contextlib.contextmanager
def create_database(url: str | None) -> Iterator[Database]:
    with _create_sqlite_file() if url is None else _create_postgresql_schema(url) as database:
        database.run_statements(
            f"CREATE TABLE {database.orders} "
            "(id integer PRIMARY KEY, customer integer, total integer)",
            f"INSERT INTO {database.orders} WITH RECURSIVE n(i) AS "
            f"(SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {_ORDER_COUNT}) "
            "SELECT i, i / 5, i / 7 FROM n",
            f"ANALYZE {database.orders}",
        )
        yield database


@contextlib.contextmanager
def _create_sqlite_file() -> Iterator[Database]:
    with tempfile.TemporaryDirectory(prefix="poolwarden-demo-") as directory:
        url = f"sqlite:///{quote(directory)}/shop.db"
        yield Database(url, "a temporary SQLite file", "orders", is_sqlite=True)


@contextlib.contextmanager
def _create_postgresql_schema(url: str) -> Iterator[Database]:
    scheme, is_url, _ = url.strip().lower().partition("://")
    if is_url and scheme not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise Failure("the demo takes a postgresql:// URL; with none, it makes its own SQLite file")
    schema = f"poolwarden_demo_{os.urandom(3).hex()}"
    # Every statement names the schema: a search path could fall through to a user's table.
    database = Database(url, f"PostgreSQL, in schema {schema}", f"{schema}.orders", is_sqlite=False)
    try:
        database.run_statements(f"CREATE SCHEMA {schema}")
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"the demo needs to create a schema of its own: {error}") from None
    try:
        yield database
    finally:
        database.run_statements(f"DROP SCHEMA {schema} CASCADE")


class _CarrierHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(_CARRIER_SECONDS)
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


@contextlib.contextmanager
def serve_carrier() -> Iterator[int]:
    """Start a slow HTTP service, and yield its loopback port."""
    with _Server(("127.0.0.1", 0), _CarrierHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
