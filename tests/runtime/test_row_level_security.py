"""The recipes of docs/operations.md, against a real policy."""

import asyncio
import io
import subprocess
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any
from urllib.parse import urlsplit

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from harness.pgbouncer import PgBouncer
from poolwarden import Pool, SessionStatementError, TransactionError
from poolwarden.asyncpg import create_pool
from poolwarden.fastapi import transaction
from poolwarden.psycopg_pool import ConnectionPool

SCHEMA = """
CREATE TABLE orders (tenant text);
INSERT INTO orders VALUES ('a'), ('b');
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON orders USING (tenant = current_setting('app.tenant', true));
GRANT ALL ON orders TO PUBLIC
"""
READ = "SELECT tenant FROM orders ORDER BY 1"
# The pool's own role bypasses the policy, so a checkout with no tenant sees every row.
EXPECTED_ROWS = {"a": [("a",)], "b": [("b",)], None: [("a",), ("b",)]}
SET_TENANT = "SELECT set_config('role', 'tenant_user', false), set_config('app.tenant', %s, false)"

current_tenant = ContextVar("current_tenant", default=None)


def set_tenant(conn):
    if (tenant := current_tenant.get()) is not None:
        conn.cursor().execute(SET_TENANT, [tenant])


async def set_tenant_async(conn):
    if (tenant := current_tenant.get()) is not None:
        await conn.execute(SET_TENANT.replace("%s", "$1"), tenant)


@contextmanager
def use_tenant(tenant):
    token = current_tenant.set(tenant)
    yield
    current_tenant.reset(token)


def check_isolation(read_rows):
    for tenant, expected in EXPECTED_ROWS.items():
        with use_tenant(tenant):
            assert [tuple(row) for row in read_rows()] == expected


@pytest.fixture(scope="module")
def bouncer(postgres):
    postgres.create_role("tenant_user")
    with PgBouncer(postgres, default_pool_size=1) as bouncer:
        yield bouncer


@pytest.fixture
def direct_url(bouncer, pg_url, admin):
    admin.execute(SCHEMA)
    return pg_url


@pytest.fixture
def pooled_url(bouncer, direct_url, pg_database):
    return bouncer.url(pg_database)


@pytest.fixture(params=["direct_url", "pooled_url"])
def url(request):
    return request.getfixturevalue(request.param)


def test_native_pool_isolates_tenants(url):
    with Pool(url, on_checkout=set_tenant, multiplex="always") as pool:
        check_isolation(lambda: pool.query(READ))
        check_isolation(lambda: pool.run_transaction(lambda conn: conn.execute(READ).fetchall()))


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_session_isolates_tenants(url, driver):
    engine = create_engine(
        url.replace("postgresql", f"postgresql+{driver}", 1),
        plugins=["poolwarden"],
        poolwarden={"on_checkout": set_tenant},
        pool_pre_ping=True,
    )
    with Session(engine) as session:  # one session, so that it could carry a tenant over

        def read_rows():
            rows = session.execute(text(READ)).all()
            session.commit()
            return rows

        check_isolation(read_rows)
    engine.dispose()


def test_sqlalchemy_rollback_keeps_tenant(url):
    options = {"plugins": ["poolwarden"], "poolwarden": {"on_checkout": set_tenant}}
    engine = create_engine(url, pool_pre_ping=True, **options)

    def read_rows():
        with engine.connect() as connection:
            connection.execute(text(READ))
            connection.rollback()
            return connection.execute(text(READ)).all()

    check_isolation(read_rows)
    engine.dispose()


@pytest.mark.anyio
async def test_async_sqlalchemy_isolates_concurrent_tenants(url):
    engine = create_async_engine(
        url.replace("postgresql", "postgresql+asyncpg", 1),
        plugins=["poolwarden"],
        poolwarden={"on_checkout": set_tenant_async, "max_size": 2},
        pool_pre_ping=True,
    )

    async def read_rows(tenant):
        current_tenant.set(tenant)
        async with engine.connect() as connection:
            await connection.execute(text(READ))
            await connection.commit()
            return await (await connection.stream(text(READ))).all()

    tenants = [*EXPECTED_ROWS] * 4
    assert await asyncio.gather(*map(read_rows, tenants)) == [EXPECTED_ROWS[t] for t in tenants]
    await engine.dispose()


@pytest.mark.anyio
async def test_asyncpg_pool_isolates_concurrent_tenants(direct_url):
    async def read_rows(tenant):
        current_tenant.set(tenant)
        return [tuple(row) for row in await pool.fetch(READ)]

    options = {"on_checkout": set_tenant_async}
    async with create_pool(direct_url, min_size=1, max_size=2, poolwarden=options) as pool:
        tenants = [*EXPECTED_ROWS] * 4
        assert await asyncio.gather(*map(read_rows, tenants)) == [EXPECTED_ROWS[t] for t in tenants]


def test_psycopg_pool_isolates_tenants(url):
    with ConnectionPool(url, min_size=1, on_checkout=set_tenant) as pool:

        def read_rows():
            with pool.connection() as conn:
                return conn.execute(READ).fetchall()

        check_isolation(read_rows)


@pytest.mark.anyio
async def test_asyncpg_pool_isolates_tenants(url):
    options = {"on_checkout": set_tenant_async}
    async with create_pool(url, min_size=1, max_size=1, poolwarden=options) as pool:
        for tenant, expected in EXPECTED_ROWS.items():
            with use_tenant(tenant):
                assert [*map(tuple, await pool.fetch(READ))] == expected
                async with pool.acquire() as conn:
                    await conn.copy_from_table("orders", output=(output := io.BytesIO()))
                    assert [(word,) for word in output.getvalue().decode().split()] == expected
                    async with conn.transaction():
                        assert [tuple(row) async for row in conn.cursor(READ)] == expected


@pytest.mark.parametrize("is_local", ["false", "true"])
@pytest.mark.parametrize("autocommit", [False, True])
def test_psycopg_pool_keeps_tenant_after_commit_behind_pooler(pooled_url, is_local, autocommit):
    def set_tenant(conn):
        conn.execute(SET_TENANT.replace("false", is_local), ["a"])

    options = {"min_size": 1, "kwargs": {"autocommit": autocommit}, "on_checkout": set_tenant}
    with ConnectionPool(pooled_url, **options) as pool, pool.connection() as conn:
        with conn.transaction():
            assert [*conn.cursor().stream(READ)] == [("a",)]
        assert conn.execute(READ).fetchall() == [("a",)]
        conn.commit()
        with Pool(pooled_url) as other:
            assert other.query(READ) == EXPECTED_ROWS[None]
        with conn.pipeline():
            if autocommit:
                with pytest.raises(SessionStatementError, match="inside a transaction"):
                    conn.execute(READ)
            for _ in range(2):
                with conn.transaction():
                    assert conn.execute(READ).fetchall() == [("a",)]
        with pytest.raises(SessionStatementError, match="tpc_begin"):
            conn.tpc_begin("name")


def test_psycopg2_methods_keep_tenant_behind_pooler(pooled_url):
    engine = create_engine(
        pooled_url.replace("postgresql", "postgresql+psycopg2", 1),
        plugins=["poolwarden"],
        poolwarden={"on_checkout": set_tenant},
    )
    for level in ("SERIALIZABLE", "AUTOCOMMIT"):
        with use_tenant("a"), engine.connect() as connection:
            connection.execution_options(isolation_level=level)
            cursor = connection.connection.cursor()
            cursor.copy_to(output := io.StringIO(), "orders")
            connection.connection.commit()
            cursor.callproc("current_setting", ["app.tenant"])
            assert (output.getvalue(), cursor.fetchall()) == ("a\n", [("a",)])
            assert connection.execute(text(READ)).all() == [("a",)]
            with pytest.raises(SessionStatementError, match="__enter__"):
                connection.connection.dbapi_connection.__enter__()
    engine.dispose()


def set_tenant_and_lock(conn):
    """A lock cannot be repeated, so the hook's transaction is the checkout's only one."""
    conn.cursor().execute("SELECT pg_advisory_xact_lock(1)")
    set_tenant(conn)


@pytest.mark.parametrize("is_local", ["false", "true"])
def test_statement_after_unrepeatable_hook_raises_behind_pooler(pooled_url, is_local):
    def set_tenant(conn):
        conn.execute("SELECT pg_advisory_xact_lock(1)")
        conn.execute(SET_TENANT.replace("false", is_local), ["a"])

    pool = ConnectionPool(pooled_url, min_size=1, on_checkout=set_tenant, open=False)
    with pool, pool.connection() as conn:
        with pytest.raises(TransactionError, match="would not commit"):
            conn.transaction()
        assert conn.execute(READ).fetchall() == [("a",)]
        with conn.transaction():
            assert conn.execute(READ).fetchall() == [("a",)]
        conn.commit()
        with pytest.raises(SessionStatementError):
            conn.execute(READ)


def test_psycopg2_isolation_level_cannot_drop_tenant_behind_pooler(pooled_url):
    engine = create_engine(
        pooled_url.replace("postgresql", "postgresql+psycopg2", 1),
        plugins=["poolwarden"],
        poolwarden={"on_checkout": set_tenant_and_lock},
    )
    with use_tenant("a"), engine.connect() as connection:
        with pytest.raises(SessionStatementError, match="set_isolation_level"):
            connection.execution_options(isolation_level="SERIALIZABLE")
        assert connection.execute(text(READ)).all() == [("a",)]
    engine.dispose()


def test_fastapi_dependency_isolates_tenants(url):
    async def read_tenant(tenant: str | None = None):
        current_tenant.set(tenant)

    with Pool(url, on_checkout=set_tenant) as pool:
        app = FastAPI(dependencies=[Depends(read_tenant)])

        @app.get("/")
        def list_orders(conn: Annotated[Any, transaction(pool)]):
            return conn.execute(READ).fetchall()

        with TestClient(app) as client:
            for tenant, expected in EXPECTED_ROWS.items():
                response = client.get("/", params={"tenant": tenant} if tenant else {})
                assert [*map(tuple, response.json())] == expected


DJANGO_PROGRAM = f"""
import contextvars, sys, django
from django.conf import settings
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

current_tenant = contextvars.ContextVar("current_tenant", default=None)

def set_tenant(conn):
    if (tenant := current_tenant.get()) is not None:
        conn.cursor().execute({SET_TENANT!r}, [tenant])

def tenant_middleware(get_response):
    def middleware(request):
        current_tenant.set(request.GET.get("tenant"))
        return get_response(request)
    return middleware

def list_orders(request):
    with connection.cursor() as cursor:
        cursor.execute({READ!r})
        rows = cursor.fetchall()
        with transaction.atomic():
            cursor.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            with transaction.atomic():
                transaction.set_rollback(True)
            cursor.execute({READ!r})
            assert cursor.fetchall() == rows
        return HttpResponse(repr(rows))

urlpatterns = [path("", list_orders)]
database = dict(zip(["HOST", "PORT", "NAME"], sys.argv[1:]), USER="postgres")
database |= dict(ENGINE="django.db.backends.postgresql", OPTIONS=dict(pool=dict(on_checkout=set_tenant)))
settings.configure(
    INSTALLED_APPS=["poolwarden.django"], DATABASES=dict(default=database), ALLOWED_HOSTS=["*"],
    ROOT_URLCONF="__main__", MIDDLEWARE=["__main__.tenant_middleware"],
)
django.setup()
from django.core.handlers.wsgi import WSGIHandler
from django.test import RequestFactory
for query in ("tenant=a", "tenant=b", ""):
    response = WSGIHandler()(RequestFactory().get("/?" + query).environ, lambda *_: None)
    print(response.content.decode())
    response.close()
"""  # noqa: E501


def test_django_requests_isolate_tenants(url, pg_database):
    address = urlsplit(url)
    command = [sys.executable, "-c", DJANGO_PROGRAM, address.hostname, str(address.port)]
    done = subprocess.run([*command, pg_database], capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == [*map(repr, EXPECTED_ROWS.values())], done.stderr
