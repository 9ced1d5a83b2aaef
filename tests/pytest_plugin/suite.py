"""A user's tests, for test_plugin.py to run. A name starts with the outcome that it must have.

A line that ends in `# reported` must be shown in the report.
"""

import asyncio
import contextvars
import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sqlalchemy
from django import db
from django.conf import settings
from django.db import transaction
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from poolwarden import AsyncPool, Pool

URL = os.environ["DATABASE_URL"]
SELECT = sqlalchemy.text("SELECT 1")
REQUEST = b"GET / HTTP/1.1\r\n\r\n"
kept = []


class Service(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(204)
        self.end_headers()


@pytest.fixture(scope="session")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


@pytest.fixture
def http(address):
    client = HTTPConnection(*address)
    client.connect()
    yield client
    client.close()


@pytest.fixture(scope="module")
def pool():
    pool = Pool(URL, max_size=20)
    yield pool
    pool.close(0)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["postgresql", "postgresql+asyncpg"])
async def apool(request, anyio_backend):
    pool = AsyncPool(URL.replace("postgresql", request.param, 1))
    yield pool
    await pool.close(0)


@pytest.fixture
def engine():
    engine = sqlalchemy.create_engine(
        URL.replace("postgresql", "postgresql+psycopg", 1), plugins=["poolwarden"]
    )
    yield engine
    engine.dispose()


async def send_request(address):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(REQUEST)
    await reader.readline()
    writer.close()


# Leaks


def test_leak_dropped(pool):
    pool.acquire().execute("SELECT 1")  # reported


def test_leak_in_a_cycle(pool):
    cycle = [pool.acquire()]  # reported
    cycle.append(cycle)


def test_leak_kept(pool):
    kept.append(pool.acquire())  # reported


@pytest.fixture
def small_pool():
    pool = Pool(URL, min_size=2, max_size=2)
    pool.open()  # a statement that precedes the catalog scan pins its checkout
    yield pool
    pool.close(0)


def detach_holders(pool):
    """Pin both connections at once. It runs in another thread, so these checkouts do not nest."""
    barrier = threading.Barrier(2)

    def pin_connection(_):
        with pool.transaction() as conn:
            conn.execute("SELECT now()")
            barrier.wait(20)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(pin_connection, range(2)))
    assert pool.snapshot().detached == 1


def test_leak_kept_while_detached(small_pool):
    kept.append(small_pool.acquire())  # reported
    detach_holders(small_pool)


def test_leak_dropped_while_detached(small_pool):
    conn = small_pool.acquire()  # reported
    detach_holders(small_pool)
    del conn


def test_network_while_detached(small_pool, http):
    with small_pool.transaction() as conn:  # reported
        conn.execute("SELECT 1")
        detach_holders(small_pool)
        http.request("GET", "/")  # reported


def test_ok_released_while_detached(small_pool):
    with small_pool.acquire():
        detach_holders(small_pool)


def test_ok_after_the_leak_of_another_test(pool):
    pool.query("SELECT 1")


def test_leak_before_the_pool_closes():
    pool = Pool("sqlite:///:memory:")
    conn = pool.acquire()  # reported
    conn.execute("SELECT 1")
    pool.close(0)


async def test_leak_async(apool):
    await apool.acquire()  # reported


def test_leak_in_a_loop_that_has_ended():
    pool = AsyncPool(URL)

    async def job():
        kept.append(await pool.acquire())  # reported

    asyncio.run(job())


def test_leak_sqlalchemy(engine):
    Session(engine).execute(SELECT)  # reported


@pytest.fixture
def leaked_connection(pool):
    kept.append(conn := pool.acquire())
    yield conn


def test_leak_by_a_fixture(leaked_connection):
    pass


def test_ok_returned_by_a_fixture(pool, request):
    request.addfinalizer(pool.acquire().close)


class TestWideFixture:
    @pytest.fixture(scope="class")
    @staticmethod
    def conn(pool):
        with pool.acquire() as conn:
            yield conn

    def test_ok_beside_a_fixtures_connection(self, conn, pool):
        pool.query("SELECT 1")

    def test_network_on_a_fixtures_connection(self, conn, http):
        with conn.transaction():
            http.request("GET", "/")  # reported


class TestLazyWideFixture:
    @pytest.fixture(scope="class")
    @staticmethod
    def session():
        url = URL.replace("postgresql", "postgresql+psycopg", 1)
        with Session(sqlalchemy.create_engine(url, plugins=["poolwarden"])) as session:
            yield session

    def test_ok_session_acquires_during_test(self, session):
        session.execute(SELECT)

    def test_ok_session_is_reused_beside_second_connection(self, session):
        session.execute(SELECT)
        session.get_bind().connect().close()

    def test_leak_beside_session(self, session):
        kept.append(session.get_bind().connect())  # reported


class TestWideFixtureThatNeverReleases:
    @pytest.fixture(scope="class")
    @staticmethod
    def connections():
        kept.append(connections := [])
        return connections

    def test_ok_until_fixture_ends(self, connections, pool):
        connections.append(pool.acquire())

    def test_leak_when_fixture_ends(self, connections):
        assert connections


@pytest.fixture(scope="module")
def background():
    done = threading.Event()
    with ThreadPoolExecutor() as threads:
        yield threads, done
        done.set()


def test_ok_in_use_by_background_thread(pool, background):
    (threads, done), holding = background, threading.Event()

    def work():
        with pool.acquire():
            holding.set()
            done.wait()

    threads.submit(work)
    holding.wait()


@pytest.fixture(scope="module")
def django_connection():
    address = conninfo_to_dict(URL)
    database = {"ENGINE": "poolwarden.django.postgresql", "NAME": address.pop("dbname")}
    settings.configure(DATABASES={"default": database | {"OPTIONS": address}})
    return db.connection


def test_ok_django_keeps_the_main_threads_connection(django_connection):
    django_connection.cursor().execute("SELECT 1")


def test_network_django(django_connection, http):
    with transaction.atomic():
        django_connection.cursor().execute("SELECT 1")
        http.request("GET", "/")  # reported


# Second checkouts


def test_nested(pool):
    with pool.acquire():  # reported
        pool.query("SELECT 1")  # reported


async def test_nested_async(apool):
    async with apool.transaction():  # reported
        await apool.query("SELECT 1")  # reported


async def test_nested_in_an_awaited_task(apool):
    async with apool.acquire():  # reported
        await asyncio.gather(apool.query("SELECT 1"))  # reported


def test_nested_sqlalchemy(engine):
    with engine.connect():  # reported
        engine.connect().close()  # reported


async def test_ok_concurrent_tasks(apool):
    await asyncio.gather(*(apool.query("SELECT pg_sleep(0.01)") for _ in range(12)))


def test_ok_two_pools(pool):
    with pool.acquire(), Pool("sqlite:///:memory:") as other:
        other.query("SELECT 1")


def test_ok_worker_thread_serves_next_request(pool):
    with ThreadPoolExecutor(1) as worker:
        requests = [worker.submit(contextvars.Context().run, pool.acquire) for _ in range(2)]
    for request in requests:
        request.result().close()


# Network I/O


def test_network_connect(pool, address):
    with pool.transaction():  # reported
        socket.create_connection(address).close()  # reported


def test_network_kept_alive(pool, http):
    with pool.acquire() as conn:  # reported
        conn.execute("BEGIN")
        http.request("GET", "/")  # reported
        conn.commit()


def test_network_tls(pool):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        raw = socket.create_connection(server.getsockname())
        with context.wrap_socket(raw, server_hostname="x", do_handshake_on_connect=False) as tls:
            tls.setblocking(False)
            with pool.transaction(), pytest.raises(ssl.SSLWantReadError):
                tls.sendall(REQUEST)  # reported


async def test_network_async_kept_alive(apool, address):
    _, writer = await asyncio.open_connection(*address)
    async with apool.transaction():  # reported
        writer.write(REQUEST)  # reported
    writer.close()


async def test_network_in_an_awaited_task(apool, address):
    async with apool.transaction(), asyncio.TaskGroup() as group:  # reported
        group.create_task(send_request(address))


async def test_network_to_thread(apool, http):
    async with apool.transaction():  # reported
        await asyncio.to_thread(http.request, "GET", "/")  # reported


def test_network_sqlalchemy(engine, http):
    with Session(engine) as session:
        session.execute(SELECT)  # reported
        http.request("GET", "/")  # reported


@pytest.mark.anyio
async def test_network_sqlalchemy_async(address):
    url = URL.replace("postgresql", "postgresql+asyncpg", 1)
    engine = create_async_engine(url, plugins=["poolwarden"])
    async with engine.begin() as conn:  # reported
        await conn.execute(SELECT)
        await send_request(address)
    await engine.dispose()


def test_ok_outside_a_transaction(pool, http):
    with pool.acquire() as conn:
        with conn.transaction():
            conn.execute("SELECT 1")
        http.request("GET", "/")


def test_ok_another_threads_call(pool, http):
    with pool.transaction(), ThreadPoolExecutor() as threads:
        threads.submit(http.request, "GET", "/").result()


async def test_ok_another_tasks_call_and_the_pools_own_traffic(apool, address):
    async with asyncio.TaskGroup() as group, apool.transaction() as conn:
        others = [
            group.create_task(send_request(address)),
            group.create_task(apool.query("SELECT 1")),
        ]
        while not all(task.done() for task in others):
            await conn.execute("SELECT pg_sleep(0.01)")


@pytest.fixture
def wrapped(pool):
    with pool.transaction() as conn:
        yield conn


def test_ok_in_a_transaction_that_wraps_the_test(wrapped, http):
    wrapped.execute("SELECT 1")
    http.request("GET", "/")


# The marker


@pytest.mark.poolwarden_allow("nested", reason="an audit row must outlive a rollback")
def test_ok_allowed(pool):
    with pool.acquire():
        pool.query("SELECT 1")


@pytest.mark.poolwarden_allow
def test_ok_all_allowed(pool):
    kept.append(pool.acquire())
    pool.acquire()


@pytest.mark.poolwarden_allow("network")
def test_leak_with_another_check_allowed(pool):
    pool.acquire()  # reported


@pytest.mark.poolwarden_allow("leaks")
def test_misspelled():
    pass
