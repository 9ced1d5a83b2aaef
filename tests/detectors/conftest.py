import contextlib
import logging
import threading

import pytest

from poolwarden import AsyncPool, Pool


@pytest.fixture
def over():
    """Set when the test ends. Waiting for it stands for a call to another service."""
    return threading.Event()


@pytest.fixture
def start(over):
    """Run a function on threads. Their errors are dropped: the pool is closed under them."""
    threads = []

    def start(function, *args, count=1):
        def work():
            with contextlib.suppress(Exception):
                function(*args)

        new = [threading.Thread(target=work, daemon=True) for _ in range(count)]
        threads.extend(new)
        for thread in new:
            thread.start()
        return new

    yield start
    over.set()
    for thread in threads:
        thread.join(10)


@pytest.fixture
def make_pool(start, over, tmp_path):
    """An open, full pool: on SQLite, unless it is given a URL."""
    pools = []

    def make(url=f"sqlite:///{tmp_path}/shop.db", *, size=1, **options):
        pools.append(Pool(url, **{"min_size": size, "max_size": size} | options))
        pools[-1].open(20)
        return pools[-1]

    yield make
    over.set()
    for pool in pools:
        pool.close(0)


@pytest.fixture(params=["postgresql", "postgresql+asyncpg"])
async def make_async_pool(request, anyio_backend, postgres):
    pools = []

    async def make(*, size=1, **options):
        url = postgres.url(scheme=request.param)
        pools.append(AsyncPool(url, min_size=size, max_size=size, **options))
        await pools[-1].open(20)
        return pools[-1]

    yield make
    for pool in pools:
        await pool.close(0)


@pytest.fixture
def log():
    """The warnings of any pool named "watched", as they are written."""
    messages = []

    class Handler(logging.Handler):
        def emit(self, record):
            if getattr(record, "pool", None) == "watched":
                messages.append(record.getMessage())

    handler = Handler(logging.WARNING)
    logging.getLogger("poolwarden").addHandler(handler)
    yield messages
    logging.getLogger("poolwarden").removeHandler(handler)
