"""A connection that is lost during the pool's own I/O is replaced, or reported as by its driver."""

import contextlib
import sys
from types import SimpleNamespace

import pymysql
import pytest

from harness.waiting import await_until
from poolwarden import TransactionError
from poolwarden.drivers.mysqlclient import MysqlclientDialect
from poolwarden.drivers.postgresql.dialect import PostgresqlDialect
from poolwarden.drivers.registry import classify_connect_error
from tests.contract.backends import only
from tests.multiplexing.contention import assert_pinned
from tests.pipelining.gate import GatedRelay
from tests.pipelining.test_pending_replies import roll_back_read

pytestmark = pytest.mark.anyio

INSERT = "INSERT INTO items (id) VALUES (?)"
FIRST_REPLY_SIZES = {"postgres": 5, "mysql": 11}  # ParseComplete, and an OK packet
TLS_LOSS_MESSAGES = [
    "TLS/SSL error: unexpected eof while reading",
    "TLS/SSL error: Connection reset by peer (104)",
    "TLS/SSL error: Broken pipe (32)",
    "TLS/SSL error: shutdown while in init",
]


def get_disconnect_error_class(backend):
    driver = sys.modules["asyncmy.errors" if backend.driver == "asyncmy" else backend.driver]
    return getattr(driver, "OperationalError", driver.InterfaceError)


@pytest.fixture
def gate(db, request):
    server = request.getfixturevalue("mariadb" if db.backend.server == "mysql" else "postgres")
    with GatedRelay(server.port) as gate:
        yield gate


async def wait_for_disconnect(gate):
    await await_until(lambda: not gate.open_count)
    gate.drop()  # returns after the relay has closed its sockets


@only("server", "threads")
async def test_checkout_replaces_connection_that_ended_inside_pending_replies(db, gate):
    pool = db.pool(gate.route(db.url), max_size=1)
    await pool.execute(INSERT, 1)  # the first reset is awaited
    async with pool.acquire() as conn:
        await conn.run(INSERT, 2)
        gate.reply_byte_limit = FIRST_REPLY_SIZES[db.backend.server]
    await wait_for_disconnect(gate)
    assert await pool.execute(INSERT, 3) == 1
    assert (db.ids(), pool.closed) == ([1, 2, 3], 1)


@only("postgres", "threads")
async def test_loss_of_pending_reply_raises_operational_error(db, gate):
    async with db.pool(gate.route(db.url), max_size=1).acquire() as conn:
        await roll_back_read(db, conn, lambda: setattr(gate, "reply_byte_limit", 1))
        await wait_for_disconnect(gate)
        with pytest.raises(get_disconnect_error_class(db.backend), match="connection"):
            await conn.run(INSERT, "1")  # quoting a string clears libpq's error message
        assert conn.raw.closed  # which SQLAlchemy's disconnect detection reads
    assert db.ids() == []


@only("postgres", "threads")
async def test_loss_during_detach_raises_operational_error(db, monkeypatch):
    async def terminate_backend(self, connection):
        try:
            await connection.run("SELECT pg_terminate_backend(pg_backend_pid())")
        finally:
            terminated_connections.append(connection)

    terminated_connections = []
    monkeypatch.setattr(PostgresqlDialect, "confirm_detachable", terminate_backend)
    pool = db.pool(min_size=2, max_size=2)
    with pytest.raises(get_disconnect_error_class(db.backend)):
        async with pool.transaction() as conn:
            await conn.run("SELECT 1")
            await assert_pinned(pool)
            await await_until(lambda: terminated_connections)
            await conn.run(INSERT, 1)
    assert db.ids() == []


@only("server")
async def test_commit_on_lost_connection_raises_the_drivers_error_too(db, gate):
    with pytest.raises(TransactionError) as raised:
        async with db.pool(gate.route(db.url)).transaction() as conn:
            await conn.run(INSERT, 1)
            gate.drop()
            with contextlib.suppress(Exception):
                await conn.run("SELECT 1")
    assert isinstance(raised.value, get_disconnect_error_class(db.backend))


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        *((message, "unreachable") for message in TLS_LOSS_MESSAGES),
        ("TLS/SSL error: self-signed certificate", "rejected"),
        ("SSL is required but the server doesn't support it", "rejected"),
    ],
)
def test_mysql_tls_error_is_a_rejection_unless_the_connection_was_lost(message, kind):
    assert classify_connect_error(pymysql.OperationalError(2026, message)).kind == kind


def test_call_on_closed_mysql_socket_during_setup_is_not_a_rejection():
    """SQLAlchemy's cleanup raises this error after the one that reported the loss."""
    with pytest.raises(pymysql.InterfaceError) as raised:
        pymysql.connect(defer_connect=True).rollback()
    assert classify_connect_error(raised.value).kind == "unreachable"


@pytest.mark.parametrize(
    ("arguments", "can_reset"),
    [
        ((2026, TLS_LOSS_MESSAGES[0]), True),
        ((5014, "Write error: Connection reset by peer (104)"), True),
        ((1053, "Server shutdown in progress"), True),
        ((1045, "Access denied"), False),
    ],
)
async def test_only_a_refused_login_disables_mysqlclient_resets(arguments, can_reset):
    def repeat_login():
        raise pymysql.OperationalError(*arguments)  # mysqlclient has no wheel

    server = SimpleNamespace(can_reset=True)
    connection = SimpleNamespace(server=server, abort_reason=None, repeat_login=repeat_login)
    with pytest.raises(pymysql.OperationalError):
        await MysqlclientDialect().reset(connection)
    assert server.can_reset is can_reset
