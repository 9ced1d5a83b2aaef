"""The fixtures that the contract and the fault tests share."""

import asyncio

import pytest

from tests.contract.backends import BACKENDS
from tests.contract.databases import DATABASES
from tests.contract.facade import RUNTIMES, AnyPool, Conn


class DatabaseFixture:
    """A fresh database with a table `items`, and a way to make pools that the test need not close.

    `call`, `enter` and `collect` run a driver's own method, `with` block or iterator on the
    backend's runtime.
    """

    def __init__(self, backend, outside):
        self.backend = backend
        self.outside = outside
        self.url = outside.url
        runtime = RUNTIMES[backend.runtime]
        self.call, self.enter, self.collect = runtime.call, runtime.enter, runtime.collect
        self.pools = []
        self.default_options = {}
        outside.run("CREATE TABLE items (id integer PRIMARY KEY, name text)")

    def pool(self, url=None, **options):
        options = self.default_options | options
        raw = self.backend.pool_class(self.backend.source(url or self.url), **options)
        self.pools.append(AnyPool(raw, self.backend))
        return self.pools[-1]

    def ids(self):
        """What has been committed to `items`."""
        return [id for (id,) in self.outside.run("SELECT id FROM items ORDER BY id")]

    def sleep(self, seconds):
        return self.outside.sleep.format(seconds)

    def hook(self, set_up):
        """An `on_connect` for this runtime, from an async function of a `Conn`."""
        if self.backend.runtime == "asyncio":
            return lambda raw: set_up(Conn(raw, self.backend))
        return lambda raw: asyncio.run(set_up(Conn(raw, self.backend)))


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    return request.param


@pytest.fixture
def outside(backend, request):
    return DATABASES[backend.server](request.getfixturevalue)


@pytest.fixture
async def db(anyio_backend, backend, outside):
    fixture = DatabaseFixture(backend, outside)
    yield fixture
    for pool in fixture.pools:
        await pool.close(timeout=0.1)


@pytest.fixture
def pool(db):
    """A pool of one, so that each borrower follows the last on the same connection."""
    return db.pool(max_size=1)
