"""Timeouts, cancellation, refusals, restarts, failover and TLS, on MariaDB and MySQL."""

import asyncio

import pytest

from harness.install import require_executable
from harness.mariadb import MariaDB
from harness.waiting import await_until
from poolwarden import ConnectFailed, Pool, PoolError
from poolwarden.drivers.mysql import dialect
from poolwarden.drivers.mysql.kill import kill_backends
from tests.contract.backends import only
from tests.contract.facade import Stopwatch

# Unlike SLEEP, this never notices that its client has gone.
ENDLESS = "SELECT count(*) FROM (SELECT 1 UNION SELECT 2) t WHERE benchmark(100000000000, rand())"
TIMEOUTS = "SELECT @@max_statement_time, @@idle_transaction_timeout"


def list_running_sessions(db):
    return db.outside.sessions("info LIKE 'SELECT count%'")


@pytest.fixture(scope="session")
def own_server():
    """One that tests may restart and reconfigure. It offers TLS, for the name localhost."""
    server = MariaDB()
    server.certificate, key = (
        server.work_directory / "server.crt",
        server.work_directory / "server.key",
    )
    server.run(
        *(
            require_executable("openssl"),
            "req",
            "-x509",
            "-nodes",
            "-days",
            "2",
            "-subj",
            "/CN=localhost",
        ),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", server.certificate),
    )
    server.settings |= {"ssl_cert": server.certificate, "ssl_key": key}
    with server:
        yield server


@only("mysql")
async def test_default_timeouts_yield_to_account_settings(db):
    assert await db.pool().query_one(TIMEOUTS) == (30, 60)
    off = db.pool(statement_timeout=None, idle_in_transaction_timeout=None)
    assert await off.query_one(TIMEOUTS) == (0, 0)
    server = db.outside.server
    user = server.create_role()
    server.execute(f"ALTER USER {user} WITH MAX_STATEMENT_TIME 77")
    pool = db.pool(server.url(db.url.rpartition("/")[2], user=user), max_size=1)
    async with pool.acquire(statement_timeout=7) as conn:
        assert await conn.run(TIMEOUTS) == [(7, 60)]
        await conn.run("SET @reset = 1")
    assert await pool.query_one(TIMEOUTS) == (77, 60)


@only("mysql")
async def test_server_timeout_stops_statement_and_keeps_connection(db):
    pool = db.pool(max_size=1, statement_timeout=0.2)
    with pytest.raises(Exception, match="max_statement_time"):
        await pool.query(ENDLESS)
    await pool.use_all()
    assert pool.now.counters.opened == 1


@only("asyncmy")
async def test_idle_transaction_is_ended_and_block_raises(db):
    pool = db.pool(max_size=1, idle_in_transaction_timeout=0.3)
    with pytest.raises(PoolError, match="not committed"):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items (id) VALUES (1)")
            await await_until(lambda: not db.outside.sessions())
            await asyncio.sleep(0.01)
    assert await pool.query("SELECT * FROM items") == []


@pytest.fixture
def as_mysql(monkeypatch):
    """Take MySQL's code path on MariaDB, with the server's own timeout off."""
    if MariaDB.is_mysql:
        return

    def parse_as_mysql(rows):
        values = dict(rows) | {"version": "8.4.0", "max_execution_time": "0"}
        del values["max_statement_time"], values["idle_transaction_timeout"]
        return values

    monkeypatch.setattr(dialect, "_parse_variables", parse_as_mysql)
    monkeypatch.setattr(
        dialect.MysqlDialect, "_build_timeout_setting", lambda *_: "max_statement_time = 0"
    )


@only("mysql")
async def test_pool_enforces_timeouts_that_server_lacks(db, as_mysql):
    pool = db.pool(max_size=1, statement_timeout=0.2, idle_in_transaction_timeout=0.2)
    with pytest.raises(Exception, match="interrupted"):
        await pool.execute(f"INSERT INTO items (id) {ENDLESS}")
    with pytest.raises(PoolError, match="idle_in_transaction_timeout"):
        async with pool.transaction() as conn:
            await conn.run("INSERT INTO items (id) VALUES (1)")
            await await_until(lambda: not db.outside.sessions())
    reset_count = pool.now.counters.resets
    assert await pool.query("SELECT * FROM items") == []
    assert pool.now.counters.resets == reset_count


@only("mysql")
async def test_abandoned_query_is_killed(db):
    pool = db.pool(min_size=0, max_size=1)
    running = asyncio.ensure_future(pool.query(ENDLESS))
    await await_until(lambda: list_running_sessions(db))
    if db.backend.runtime == "asyncio":
        running.cancel()
    await pool.close(timeout=0)
    await await_until(lambda: not list_running_sessions(db), timeout=3)
    await asyncio.gather(running, return_exceptions=True)


@only("asyncmy")
async def test_abandoned_backend_is_killed_after_network_recovers(db, relay):
    pool = db.pool(relay.route(db.url), max_size=1, connect_timeout=0.3)
    running = asyncio.ensure_future(pool.query(ENDLESS))
    await await_until(lambda: list_running_sessions(db))
    relay.stall()
    running.cancel()
    await await_until(lambda: pool.closed)
    assert list_running_sessions(db)
    relay.drop()
    relay.resume()
    await pool.use_all()
    await await_until(lambda: not list_running_sessions(db))


@only("mysql")
async def test_reused_backend_id_is_not_killed(db):
    async with db.pool().acquire() as victim, db.pool().acquire() as killer:
        theirs, ours = (conn.raw._pw_checkout.connection for conn in (victim, killer))
        await kill_backends(ours, "CONNECTION", {theirs.backend: ours.backend_start})
        assert await victim.value("SELECT 1") == 1
        await kill_backends(ours, "CONNECTION", {theirs.backend: theirs.backend_start})
        await await_until(lambda: theirs.backend not in db.outside.sessions())


@only("mysql")
@pytest.mark.parametrize(
    ("holding", "waiting", "is_named"),
    [
        ("UPDATE items SET name = 'a'", "UPDATE items SET name = 'b'", True),
        ("SELECT * FROM items", "TRUNCATE items", False),  # without performance_schema
    ],
    ids=["row", "metadata"],
)
async def test_lock_wait_is_diagnosed(db, pool, holding, waiting, is_named):
    await pool.execute("INSERT INTO items (id) VALUES (1)")
    async with db.pool().transaction() as blocker:
        await blocker.run(holding)
        blocked = asyncio.ensure_future(pool.execute(waiting))
        await await_until(lambda: db.outside.sessions("info IS NOT NULL"))
        with pytest.raises(PoolError) as caught:
            await pool.take(timeout=0.5)
        assert caught.value.diagnosis.cause == "lock_wait"
        if is_named:
            assert f"KILL {await blocker.value(db.outside.session_id)}" in str(caught.value)
    await blocked


@only("mysql")
@pytest.mark.parametrize("mistake", ["password", "database"])
async def test_rejected_login_fails_immediately_with_server_message(db, mariadb, mistake):
    url, expected_text = mariadb.url("nowhere"), "Unknown database"
    if mistake == "password":
        url = mariadb.url(user=mariadb.create_role(password="right"), password="hunter2")
        expected_text = "Access denied"
    watch = Stopwatch()
    with pytest.raises(ConnectFailed, match=expected_text) as caught:
        await db.pool(url, timeout=30).open()
    assert watch.seconds < 5
    assert "hunter2" not in str(caught.value)


@only("mysql")
async def test_password_may_contain_any_character(db, mariadb):
    user = mariadb.create_role(password="pässwörd✓")
    assert await db.pool(mariadb.url("", user=user), password="pässwörd✓").value("SELECT 1") == 1


@only("mysql")
async def test_pool_at_user_limit_keeps_serving_and_reports_limit(db, mariadb):
    user = mariadb.create_role(connection_limit=1)
    pool = db.pool(mariadb.url("", user=user), max_size=3, multiplex=False)
    held = await pool.take()
    with pytest.raises(PoolError, match="MAX_USER_CONNECTIONS") as caught:
        await pool.take(timeout=0.4)
    assert caught.value.diagnosis.cause == "server_full"
    await pool.release(held)
    assert await pool.value("SELECT 1") == 1


@only("mysql")
async def test_stalled_handshake_times_out_and_is_retried(db, relay):
    relay.stall()
    pool = db.pool(relay.route(db.url), connect_timeout=0.2)
    query = asyncio.ensure_future(pool.value("SELECT 1"))
    await await_until(lambda: relay.accepted >= 2 and relay.open_count < relay.accepted)
    relay.resume()
    assert await query == 1


@only("mysql")
async def test_pool_recovers_from_restart_and_crash(db, own_server):
    pool = await db.pool(own_server.url(), min_size=3, max_size=3, timeout=0.2).open()
    await asyncio.to_thread(own_server.kill if db.backend.runtime == "threads" else own_server.stop)
    try:
        with pytest.raises(PoolError) as caught:
            await pool.query("SELECT 1")
    finally:
        await asyncio.to_thread(own_server.start)
    assert caught.value.diagnosis.cause == "unreachable"
    await pool.use_all()


@only("mysql")
async def test_read_only_error_after_failover_replaces_every_connection(db, own_server, relay):
    database = db.url.rpartition("/")[2]
    own_server.create_database(database)
    own_server.execute("CREATE TABLE items (id int)", database=database)
    for server in (own_server, db.outside.server):
        server.create_role(database)
    relay.redirect(own_server.port)
    url = relay.route(own_server.url(database, user=database))
    pool = await db.pool(url, min_size=3, max_size=3).open()
    own_server.execute("SET GLOBAL read_only = ON")
    relay.redirect(db.outside.server.port)
    try:
        with pytest.raises(Exception, match="read-only"):
            await pool.execute("INSERT INTO items (id) VALUES (0)")
        await asyncio.gather(
            *(pool.execute("INSERT INTO items (id) VALUES (?)", n) for n in range(9))
        )
    finally:
        own_server.execute("SET GLOBAL read_only = OFF")
    assert db.ids() == list(range(9))


@only("pymysql")
async def test_init_connect_state_survives_dirty_checkout(db, own_server):
    url = own_server.url("", user=own_server.create_role())
    own_server.execute("SET GLOBAL init_connect = 'SET @from_server = 1'")
    try:
        pool = db.pool(url, max_size=1)
        assert [await pool.value("SELECT @from_server") for _ in range(2)] == [1, 1]
    finally:
        own_server.execute("SET GLOBAL init_connect = ''")


@only("mysql")
async def test_tls_follows_ssl_mode(db, own_server):
    async def is_encrypted(url):
        pool = db.pool(url, max_size=1, timeout=30)
        answers = [await pool.query_one("SHOW STATUS LIKE 'Ssl_cipher'") for _ in range(3)]
        assert pool.closed == 0
        return bool(answers[0][1])

    trusting = {"ssl_ca": own_server.certificate}
    assert await is_encrypted(own_server.url())
    assert not await is_encrypted(db.url)
    assert not await is_encrypted(own_server.url(ssl_mode="DISABLED"))
    assert await is_encrypted(own_server.url(ssl_mode="verify_ca", **trusting))
    assert await is_encrypted(own_server.url(**trusting).replace("127.0.0.1", "localhost"))
    watch = Stopwatch()
    for url, expected_text in [
        (own_server.url(**trusting), "mismatch"),
        (own_server.url(ssl_mode="verify_ca"), "certificate verify failed"),
        (own_server.url(ssl_ca=own_server.work_directory / "absent"), "cannot load ssl_ca"),
        (f"{db.url}?ssl-mode=required", "SSL is required"),
    ]:
        with pytest.raises(ConnectFailed, match=expected_text):
            await is_encrypted(url)
    assert watch.seconds < 20


@only("mysql")
async def test_unix_socket_parameter_is_used(db, mariadb):
    url = f"mariadb://root@/mysql?unix_socket={mariadb.work_directory / 'socket'}"
    assert await db.pool(url).value("SELECT database()") == "mysql"


@pytest.mark.parametrize(
    ("rest", "expected_text"),
    [
        (":port/shop", "port"),
        ("/shop?sslmode=require", "no parameter 'sslmode'"),
        ("/shop?ssl_mode=yes", "ssl_mode must be"),
        ("/shop?ssl_mode=required&ssl_ca=ca.pem", "ssl_ca needs"),
        ("/shop?ssl_key=key.pem", "ssl_key needs"),
    ],
)
def test_invalid_url_error_names_cause_and_omits_password(rest, expected_text):
    with pytest.raises(ValueError, match=expected_text) as caught:
        Pool(f"mysql://app:hunter2@127.0.0.1{rest}")
    assert "hunter2" not in str(caught.value)
