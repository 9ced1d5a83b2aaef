"""Uses Django and the psycopg_pool drop-in under an APM agent: `python -m ... ORDER MODE URL`."""

import asyncio
import contextlib
import sys
from urllib.parse import urlsplit

from tests.instrumentation.agents import list_traced_sql, start_agent

import_order, mode, url = sys.argv[1:]
TENANT = "SELECT current_setting('app.tenant', true)"

if import_order == "agent_first":
    start_agent("psycopg", "django")

import django  # noqa: E402
from django.conf import settings  # noqa: E402
from django.db import DatabaseError, connection, transaction  # noqa: E402

from poolwarden.psycopg_pool import AsyncConnectionPool, ConnectionPool  # noqa: E402
from tests.django.queries import PID, fetch_value, simulate_request  # noqa: E402


def set_up_django():
    parts = urlsplit(url)
    database = {"NAME": parts.path[1:], "USER": parts.username, "HOST": parts.hostname}
    database |= {"PORT": parts.port, "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
    engine = "django.db.backends.postgresql" if mode == "app" else "poolwarden.django.postgresql"
    settings.configure(
        DATABASES={"default": database | {"ENGINE": engine, "TIME_ZONE": "Asia/Tokyo"}},
        INSTALLED_APPS=["poolwarden.django"] if mode == "app" else [],
    )
    django.setup()
    connection.get_connection_params()  # imports the backend


def check_django():
    with simulate_request():
        pid = fetch_value(PID)
        with transaction.atomic(), connection.chunked_cursor() as cursor:
            cursor.execute("SELECT 1 AS django_marker")
            assert list(cursor) == [(1,)]
    assert connection.pool.snapshot().counters.resets == 0
    with simulate_request():
        fetch_value("SET app.tenant = 'acme'")
        try:
            with transaction.atomic():
                fetch_value("CREATE TABLE lost ()")
                with contextlib.suppress(DatabaseError):
                    fetch_value("SELECT 1 / 0")
        except DatabaseError:
            pass
        else:
            raise AssertionError("the lost write was not reported")
    with simulate_request():
        assert (fetch_value(TENANT) or None, fetch_value(PID)) == (None, pid)
        assert fetch_value("SHOW TimeZone") == "Asia/Tokyo"


def check_blocking_pool():
    with ConnectionPool(url, min_size=1, check=ConnectionPool.check_connection) as pool:
        with pool.connection() as conn, conn.cursor() as cursor:
            pid = conn.execute(PID).fetchone()
            cursor.execute("SET app.tenant = 'blocking_marker'")
        with pool.connection() as conn:
            assert not conn.execute(TENANT).fetchone()[0]
            assert conn.execute(PID).fetchone() == pid


async def check_async_pool():
    check = AsyncConnectionPool.check_connection
    async with AsyncConnectionPool(url, min_size=1, check=check) as pool:
        async with pool.connection() as conn, conn.cursor() as cursor:
            pid = await (await conn.execute(PID)).fetchone()
            await cursor.execute("SET app.tenant = 'async_marker'")
        async with pool.connection() as conn:
            assert not (await (await conn.execute(TENANT)).fetchone())[0]
            assert await (await conn.execute(PID)).fetchone() == pid


set_up_django()
if import_order == "agent_last":
    start_agent("psycopg", "django")
check_django()
check_blocking_pool()
asyncio.run(check_async_pool())
print(*list_traced_sql(), sep="\n")
