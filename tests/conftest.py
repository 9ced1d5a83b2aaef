"""Fixtures for every test. Each server starts at first use, once for each xdist worker."""

import signal
from urllib.parse import urlsplit

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from harness.mariadb import MariaDB
from harness.postgres import Postgres
from harness.relay import Relay

# A shell's background job ignores SIGINT, and so would the child processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    """Shared by many tests: to stop or reconfigure a server, start a `Postgres` of your own."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


def fresh_database(server):
    name = server.create_database()
    yield server.url(name)
    server.drop_database(name)


@pytest.fixture
def pg_url(postgres):
    """The superuser's URL of an empty database."""
    yield from fresh_database(postgres)


@pytest.fixture
def mysql_url(mariadb):
    """Root's URL of an empty database."""
    yield from fresh_database(mariadb)


@pytest.fixture
def pg_database(pg_url):
    """The name of the database at `pg_url`."""
    return urlsplit(pg_url).path.lstrip("/")


@pytest.fixture
def admin(pg_url):
    """An autocommit connection to `pg_url`, outside any pool."""
    with psycopg.connect(pg_url, autocommit=True, application_name="admin") as conn:
        yield conn


@pytest.fixture
def relay(postgres):
    """A fault relay in front of `postgres`: connect to `relay.route(pg_url)`."""
    with Relay(postgres.port) as relay:
        yield relay
