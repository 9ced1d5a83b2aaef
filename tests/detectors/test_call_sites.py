"""The site is the line that keeps the connection, whatever helpers stand between."""

import asyncio
import contextlib
import inspect
import sys
import types

import fastapi
import greenlet
import pytest

from poolwarden import AsyncRepository, Repository
from poolwarden.callsites import resolver, stacks
from tests.detectors.helpers import find_line


def returning(pool):
    return pool.acquire()


def preparing(pool):
    conn = pool.acquire()
    try:
        conn.execute("SELECT 1")
    except Exception:
        conn.close()
        raise
    return conn


def two_deep(pool):
    return preparing(pool)


def with_a_cursor(pool):
    conn = pool.acquire()
    return conn, conn.cursor()


def only_a_cursor(pool):
    return pool.acquire().cursor()


class Wrapper:
    def __init__(self, conn, label=None):
        self.conn = conn


def wrapping(pool):
    return Wrapper(pool.acquire())


def wrapping_by_keyword(pool):
    conn = pool.acquire()
    return Wrapper(conn=conn, label=str(pool))


def closing(pool):
    return contextlib.closing(pool.acquire())


def caching(pool):
    request = types.SimpleNamespace(db=None)
    if request.db is None:
        request.db = pool.acquire()
    return request.db


class Gateway:
    def __init__(self, pool):
        self.conn = pool.acquire()


class Store:
    def connect(self, pool):
        self.conn = pool.acquire()


STORE = Store()
MANUAL = [
    *(returning, preparing, two_deep, with_a_cursor, only_a_cursor, wrapping, wrapping_by_keyword),
    *(closing, caching, Gateway, STORE.connect, lambda pool: pool.acquire()),
]


@pytest.mark.parametrize("helper", MANUAL, ids=lambda helper: helper.__name__)
def test_helper_that_returns_connection_is_skipped(make_pool, helper):
    pool, kept = make_pool(), []
    kept.append(helper(pool))  # line: manual
    [holder] = pool.snapshot().holders
    assert holder.site.endswith(find_line("manual"))
    assert holder.stack[0] != f"{holder.site} in {holder.function}()"


@contextlib.contextmanager
def managed(pool):
    with pool.transaction() as conn:
        yield conn


@contextlib.contextmanager
def managed_by_hand(pool):
    conn = pool.acquire()
    try:
        yield conn.cursor().execute("SELECT 1")
    finally:
        pool.release(conn)


@contextlib.contextmanager
def managed_twice(pool):
    with managed(pool):
        yield


class Unit:
    def __init__(self, pool):
        self.pool = pool

    def __enter__(self):
        self.conn = self.pool.acquire()

    def __exit__(self, *outcome):
        self.conn.close()

    async def __aenter__(self):
        self.conn = await self.pool.acquire()

    async def __aexit__(self, *outcome):
        await self.conn.close()


def repository(pool):
    return Repository(pool).acquire()


@pytest.mark.parametrize(
    "helper", [returning, closing, managed, managed_by_hand, managed_twice, Unit, repository]
)
def test_block_made_by_a_helper_belongs_to_the_with_statement(make_pool, helper):
    pool = make_pool()
    for _ in range(2):  # the second time from what has been learnt
        with helper(pool):  # line: block
            assert pool.snapshot().holders[0].site.endswith(find_line("block"))


def test_helper_is_not_cached_as_call_site_of_next_caller(make_pool):
    pool = make_pool(size=2)
    with (
        returning(pool),  # line: first
        returning(pool),  # line: second
    ):
        found = sorted(holder.site.rpartition("/")[2] for holder in pool.snapshot().holders)
    assert found == sorted([find_line("first"), find_line("second")])


def test_function_that_returns_what_it_read_is_no_helper(make_pool):
    pool, kept = make_pool(size=3), []

    def load(conn):
        kept.append(conn)

    def reads():
        conn = pool.acquire()  # line: reads
        kept.append(conn)
        return conn.execute("SELECT 1").fetchall()

    def delegates():
        conn = pool.acquire()  # line: delegates
        return load(conn)

    def builds():
        conn = pool.acquire()  # line: builds
        kept.append(conn)
        return Wrapper(conn.execute("SELECT 1").fetchone())

    reads(), delegates(), builds()
    found = {holder.site.rpartition("/")[2] for holder in pool.snapshot().holders}
    assert found == {find_line("reads"), find_line("delegates"), find_line("builds")}


def test_report_lists_callers_of_helper_that_keeps_connection(make_pool, start, over):
    pool = make_pool()

    def run_in_database(work):
        with pool.acquire():
            work()

    def checkout():
        run_in_database(over.wait)  # line: caller

    start(checkout)
    with pytest.raises(TimeoutError) as caught:
        while True:
            pool.acquire(timeout=0.2).close()
    assert find_line("caller") in str(caught.value)


async def awaiting(pool):
    return await pool.acquire()


async def awaiting_twice(pool):
    conn = await awaiting(pool)
    await conn.execute("SELECT 1")
    return conn


async def hurrying(pool):
    return await asyncio.wait_for(pool.acquire(), 10)


@contextlib.asynccontextmanager
async def async_managed(pool):
    async with pool.transaction() as conn:
        yield conn


def async_repository(pool):
    return AsyncRepository(pool).acquire()


async def test_async_helpers_are_skipped(make_async_pool):
    pool = await make_async_pool()
    for helper in [returning, awaiting, awaiting_twice, hurrying]:
        conn = await helper(pool)  # line: awaited
        assert pool.snapshot().holders[0].site.endswith(find_line("awaited")), helper
        await pool.release(conn)
    for helper in [returning, async_managed, Unit, async_repository]:
        async with helper(pool):  # line: async block
            assert pool.snapshot().holders[0].site.endswith(find_line("async block")), helper


@pytest.fixture
def lending(make_pool):
    pool = make_pool()
    with pool.acquire():  # line: fixture
        yield pool


def test_yield_fixture_is_the_site_and_not_what_launched_pytest(lending):
    [holder] = lending.snapshot().holders
    assert holder.site.endswith(find_line("fixture"))
    assert len(holder.stack) == 1


async def test_yield_dependency_is_the_site_and_not_the_middleware(make_async_pool):
    pool, api, answer = await make_async_pool(), fastapi.FastAPI(), []

    async def database():
        async with pool.acquire() as conn:  # line: dependency
            yield conn

    @api.get("/", dependencies=[fastapi.Depends(database)])
    async def view():
        answer.extend(pool.snapshot().holders)

    request = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
    await api(request, asyncio.Queue().get, asyncio.Queue().put)
    assert answer[0].site.endswith(find_line("dependency"))


def test_helper_that_runs_as_a_task_is_the_site_and_not_what_started_the_loop():
    def acquire():
        return resolver.get_call_site(sys._getframe(1))

    async def connect():
        return acquire()  # line: task

    assert asyncio.run(connect()).origin.location.endswith(find_line("task"))


def test_generator_that_an_unknown_framework_drives_is_the_site(make_pool):
    pool = make_pool()
    inject = framework(
        """
        def execute(provider, handler):
            next(dependency := provider())
            return handler(), dependency.close()
        """,
        module="unheard_of",
        file="/venv/site-packages/unheard_of.py",
    )

    def database():
        with pool.acquire() as conn:  # line: provider
            yield conn

    snapshot, _ = inject(database, pool.snapshot)
    assert snapshot.holders[0].site.endswith(find_line("provider"))


def framework(source, module="sqlalchemy.imaginary", file="<string>"):
    """A function as a library would define it."""
    namespace = {"__name__": module, "site_of": resolver.get_call_site, "sys": sys}
    exec(compile(inspect.cleandoc(source), file, "exec"), namespace)
    return namespace["execute"]


execute = framework("""
    def execute(depth=35):
        return execute(depth - 1) if depth else site_of(sys._getframe())
""")


def test_function_that_returns_an_orms_result_is_the_site():
    def find_user():
        return execute()  # line: orm

    assert find_user().origin.location.endswith(find_line("orm"))


def test_site_is_found_beyond_the_greenlet_that_an_async_orm_runs_in():
    site = greenlet.greenlet(execute).switch()  # line: greenlet
    assert site.frames[0].location.endswith(find_line("greenlet"))


def test_with_block_is_never_walked_twice(make_pool, monkeypatch):
    pool = make_pool()
    for _ in range(2):
        with pool.acquire():
            pass
        monkeypatch.setattr("poolwarden.pool.resolve_call_site", None)
    assert pool.snapshot().counters.checkouts == 2


def test_frame_without_line_number_is_formatted_with_first_line():
    code = returning.__code__
    frame = types.SimpleNamespace(f_code=code, f_lineno=None)
    assert stacks.format_frame(frame).endswith(f".py:{code.co_firstlineno} in returning()")
