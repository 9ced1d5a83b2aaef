"""One blocking test serves every driver: on an async one it runs in SQLAlchemy's greenlet."""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import await_, greenlet_spawn

from harness.waiting import wait_until

POSTGRESQL = ["postgresql+psycopg", "postgresql+psycopg_async", "postgresql+asyncpg"]
POSTGRESQL += ["postgresql+psycopg2"]
DRIVERS = {
    "postgresql": POSTGRESQL,
    "mysql": ["mysql+pymysql", "mysql+asyncmy"],
    "sqlite": ["sqlite+pysqlite", "sqlite+aiosqlite"],
}


class Database:
    def __init__(self, url):
        self.url = url
        self.server = url.get_backend_name()
        self.is_async = url.get_dialect().is_async
        self._engines = []

    def engine(self, url=None, *, stock=False, **options):
        url = url or self.url
        url = url if stock else url.update_query_dict({"plugin": "poolwarden"})
        create = create_async_engine if self.is_async else sqlalchemy.create_engine
        engine = create(url, **options)
        self._engines.append(engine := getattr(engine, "sync_engine", engine))
        return engine

    def run(self, *statements):
        """Run `statements` outside the pool, and return the rows of the last."""
        engine = self.engine(stock=True, poolclass=sqlalchemy.NullPool)
        with engine.begin() as conn:
            for statement in statements:
                result = conn.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def sleep(self, seconds):
        await_(asyncio.sleep(seconds)) if self.is_async else time.sleep(seconds)

    def wait_until(self, condition):
        wait_until(condition, sleep=self.sleep)

    def run_concurrently(self, functions):
        """Run each function in a thread or a task of its own, and return the results."""
        if self.is_async:
            return await_(asyncio.gather(*map(greenlet_spawn, functions)))
        with ThreadPoolExecutor(len(functions)) as executor:
            return list(executor.map(lambda function: function(), functions))

    def dispose(self):
        for engine in self._engines:
            engine.dispose()


def create_database(request, driver):
    server = driver.partition("+")[0]
    if server == "sqlite":
        url = f"sqlite:///{request.getfixturevalue('tmp_path')}/shop.db"
    else:
        url = request.getfixturevalue("mysql_url" if server == "mysql" else "pg_url")
    return Database(sqlalchemy.make_url(url).set(drivername=driver))


def build_fixture(drivers):
    @pytest.fixture(params=drivers, ids=lambda driver: driver.partition("+")[2])
    def fixture(request):
        return create_database(request, request.param)

    return fixture


db = build_fixture([driver for drivers in DRIVERS.values() for driver in drivers])
pg_db = build_fixture(POSTGRESQL)
mysql_db = build_fixture(DRIVERS["mysql"])
server_db = build_fixture(POSTGRESQL + DRIVERS["mysql"])
blocking_db = build_fixture(
    ["postgresql+psycopg", "postgresql+psycopg2", "mysql+pymysql", "sqlite+pysqlite"]
)
# One sync and one async driver, for behaviour that does not depend on the driver.
either_db = build_fixture(["postgresql+psycopg", "postgresql+asyncpg"])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    db = next((value for value in arguments.values() if isinstance(value, Database)), None)
    if db is None:
        return None

    def test():
        try:
            pyfuncitem.obj(**arguments)
        finally:
            db.dispose()

    asyncio.run(greenlet_spawn(test)) if db.is_async else test()
    return True
