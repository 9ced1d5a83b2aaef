"""Sources and options: validation, and redaction of secrets."""

import json
import logging
import subprocess
import sys
import traceback

import pytest

from poolwarden import AsyncPool, ConnectFailed, Lane, Pool, PoolExhausted
from tests.contract.backends import only
from tests.contract.facade import AnyPool

SECRET = "hunter2"
both_pools = pytest.mark.parametrize("pool_class", [Pool, AsyncPool])


def format_error(error):
    return "".join(traceback.format_exception(error)) + repr(error)


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


@only("psycopg")
@pytest.mark.parametrize("form", ["short scheme", "keywords", "callable"])
async def test_each_form_of_source_returns_an_autocommitting_pool(db, pg_database, form):
    port = db.outside.server.port
    source = {
        "short scheme": db.url.replace("postgresql://", "postgres://"),
        "keywords": f"host=127.0.0.1 port={port} user=postgres dbname={pg_database}",
        "callable": lambda: db.backend.connection_type.connect(db.url),
    }[form]
    pool = AnyPool(db.backend.pool_class(source), db.backend)
    db.pools.append(pool)
    await pool.execute("INSERT INTO items (id) VALUES (?)", 1)
    assert db.ids() == [1]


@only("server")
async def test_password_works_in_the_url_and_as_an_option(db):
    password = "p@ss/w:rd%20 '#"
    server, database = db.outside.server, db.url.rpartition("/")[2]
    user = server.create_role(password=password)
    assert await db.pool(server.url(database, user=user, password=password)).value("SELECT 1") == 1
    assert await db.pool(server.url(database, user=user), password=password).value("SELECT 1") == 1


@only("server")
async def test_hash_in_a_password_needs_no_escape(db):
    server, database = db.outside.server, db.url.rpartition("/")[2]
    url = server.url(database, user=server.create_role(password="1#a"), password="1#a")
    assert await db.pool(url.replace("%23", "#")).value("SELECT 1") == 1


@both_pools
@pytest.mark.parametrize(
    "source",
    [
        "",
        "shop",
        f"oracle://app:{SECRET}@127.0.0.1/shop",
        f"postgresql+nodriver://app:{SECRET}@127.0.0.1/shop",
        f"postgresql:/app:{SECRET}@127.0.0.1/shop",
        f"postgresql://app:{SECRET}@127.0.0.1:port/shop",
        f"postgresql://app:{SECRET}@[::1/shop",
        f"mysql://app:1?{SECRET}@127.0.0.1/shop",
        f"mysql://app:1/a?{SECRET}@127.0.0.1/shop",
        f"postgresql+asyncpg://app:?{SECRET}@127.0.0.1/shop",
        f"app:{SECRET}@127.0.0.1/shop",
        f"host=127.0.0.1 password='{SECRET}",
    ],
)
def test_bad_url_is_refused_without_its_password(pool_class, source):
    with pytest.raises(ValueError) as caught:
        pool_class(source)
    assert SECRET not in format_error(caught.value)


def test_async_driver_on_the_threaded_pool_points_to_the_other_pool(postgres):
    with pytest.raises(ValueError, match="AsyncPool"):
        Pool(postgres.url(scheme="postgresql+asyncpg"))


@pytest.mark.parametrize(
    ("driver", "making"),
    [
        ("psycopg", "Pool('postgresql://127.0.0.1:{port}/shop').open()"),
        ("asyncpg", "asyncio.run(AsyncPool('postgresql+asyncpg://127.0.0.1:{port}/shop').open())"),
    ],
)
def test_missing_driver_names_the_extra_to_install(postgres, driver, making):
    output = run_python(
        f"import asyncio, sys; sys.modules[{driver!r}] = None\n"
        f"from poolwarden import *; {making.format(port=postgres.port)}"
    )
    last_line = output.splitlines()[-1]
    assert last_line.startswith(("ImportError", "ModuleNotFoundError"))
    assert f"poolwarden[{driver}]" in last_line


def test_importing_the_package_loads_only_the_standard_library():
    output = run_python(
        "import sys; before = set(sys.modules); import poolwarden\n"
        "loaded = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "print(loaded - sys.stdlib_module_names)"
    )
    assert output == "{'poolwarden'}\n"


DURATIONS = """timeout idle_timeout max_lifetime keepalive validation_timeout connect_timeout
leak_threshold statement_timeout idle_in_transaction_timeout""".split()  # noqa: SIM905


@both_pools
@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 0},
        {"max_size": 2.5},
        {"max_size": "10"},
        {"max_size": True},
        {"min_size": -1},
        {"min_size": 5, "max_size": 2},
        {"max_waiting": -1},
        {"on_connect": "SET ROLE app"},
        {"password": 1234},
        *({name: bad} for name in DURATIONS for bad in (-1, float("nan"), "soon")),
    ],
    ids=str,
)
def test_bad_option_is_refused_by_name(postgres, pool_class, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pool_class(postgres.url(), **options)


@pytest.mark.parametrize(
    "lanes",
    [
        [{"reserved": 3}, {"reserved": 2}],
        [{"reserved": 3, "max_size": 2}],
        [{"reserved": -1}],
    ],
    ids=str,
)
def test_reserves_that_cannot_be_honoured_are_refused(postgres, lanes):
    with pytest.raises(ValueError, match="reserve"):
        lanes = {f"lane {n}": Lane(**options) for n, options in enumerate(lanes)}
        Pool(postgres.url(), max_size=4, lanes=lanes)


def test_misspelt_option_is_refused_by_name(postgres):
    with pytest.raises((TypeError, ValueError), match="maxsize"):
        Pool(postgres.url(), maxsize=3)


@pytest.mark.parametrize("option", ["timeout", "statement_timeout"])
async def test_bad_option_of_one_checkout_is_refused_by_name(pool, option):
    await pool.open()
    with pytest.raises(ValueError, match=option):
        await pool.take(**{option: -1})
    assert pool.now.in_use == 0


def collect_output(pool, error, caplog):
    diagnosis = error.diagnosis
    shown = [format_error(error), json.dumps(diagnosis.to_dict()), caplog.text]
    return " ".join(shown + [repr(thing) for thing in (pool.raw, pool.now, diagnosis)])


@only("postgres")
async def test_no_report_shows_a_password_a_parameter_or_a_literal(db, pg_database, caplog):
    caplog.set_level(logging.DEBUG, "poolwarden")
    server = db.outside.server
    url = server.url(pg_database, user=server.create_role(password=SECRET), password=SECRET)
    pool = db.pool(url, max_size=1, leak_threshold=0.05)
    async with pool.acquire() as conn:
        await conn.run(f"SELECT ?::text, '{SECRET}', $q${SECRET}$q$, 4111111111111111", SECRET)
        with pytest.raises(PoolExhausted) as caught:
            await pool.take(timeout=0.15)
        shown = collect_output(pool, caught.value, caplog) + repr(conn.raw)
    assert "SELECT" in shown
    assert SECRET not in shown
    assert "4111111111111111" not in shown


@only("postgres")
async def test_failed_login_does_not_show_the_password(db, pg_database, caplog):
    caplog.set_level(logging.DEBUG, "poolwarden")
    server = db.outside.server
    pool = db.pool(server.url(pg_database, user=server.create_role(password="x"), password=SECRET))
    with pytest.raises(ConnectFailed) as caught:
        await pool.open()
    assert SECRET not in collect_output(pool, caught.value, caplog)
