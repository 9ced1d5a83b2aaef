"""`--observe`. Each program runs in its own process, because the observers patch the libraries."""

from harness.server import HOST, reserve_port


def test_leak_is_reported_and_exported_but_not_reclaimed(run_program, pg_url):
    program = """
    import logging.handlers, os, queue
    import prometheus_client, psycopg_pool

    records = queue.SimpleQueue()
    logging.getLogger("poolwarden").addHandler(logging.handlers.QueueHandler(records))
    pool = psycopg_pool.ConnectionPool(os.environ["URL"], min_size=1, name="shop", open=True)

    def leak_connection():
        pool.getconn().execute("SELECT 'secret'")

    for _ in range(5):
        with pool.connection() as connection:
            connection.execute("SELECT 1")
    leak_connection()
    print(records.get(timeout=30).getMessage())
    try:
        pool.getconn(timeout=0.3)
    except psycopg_pool.PoolTimeout as error:
        print(error, error.diagnosis.cause)
    print(prometheus_client.generate_latest().decode())
    """
    process = run_program(
        program, "--observe", URL=pg_url, POOLWARDEN_LEAK_THRESHOLD="1s", POOLWARDEN_MAX_SIZE="9"
    )
    assert "ignores max_size" in process.stderr
    assert "secret" not in process.stdout
    for expected in (
        "leak: the connection taken at program.py:10 in leak_connection()",
        "couldn't get a connection after 0.30 sec leak\n",
        'poolwarden_connections{pool="shop",state="in_use"} 1.0',
        'poolwarden_connections_max{pool="shop"} 1.0',
        'poolwarden_hold_seconds_count{lane="default",pool="shop"} 5.0',
        'poolwarden_timeouts_total{cause="leak",lane="default",pool="shop"} 1.0',
    ):
        assert expected in process.stdout


def test_slow_query_is_diagnosed_in_each_async_pool(run_program, pg_url):
    program = """
    import asyncio, os
    import asyncpg, psycopg_pool
    from sqlalchemy.ext.asyncio import create_async_engine
    from poolwarden import pools

    url, SQL = os.environ["URL"], "SELECT pg_sleep(60)"

    async def exhaust(check_out, method):
        async def run_query():
            async with check_out() as connection:
                await getattr(connection, method)(SQL)

        holder = asyncio.create_task(run_query())
        mirror = None
        while not (mirror and any(each.running for each in mirror.snapshot().holders)):
            await asyncio.sleep(0.01)
            mirror = next((each for each in pools() if each.snapshot().holders), None)
        (error,) = await asyncio.gather(run_query(), return_exceptions=True)
        print(type(error).__module__, error.diagnosis.cause, error.diagnosis.holders[0].function)
        holder.cancel()
        await asyncio.wait([holder])
        snapshot = mirror.snapshot()
        assert (snapshot.holders, snapshot.waiting) == ((), 0), snapshot

    async def main():
        async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
            await exhaust(lambda: pool.acquire(timeout=0.5), "fetch")
        async with psycopg_pool.AsyncConnectionPool(url, min_size=1, open=False) as pool:
            await pool.wait()
            await exhaust(lambda: pool.connection(0.5), "execute")
        engine = create_async_engine(
            url.replace(":", "+asyncpg:", 1), pool_size=1, max_overflow=0, pool_timeout=0.5
        )
        await exhaust(engine.connect, "exec_driver_sql")
        await engine.dispose()

    asyncio.run(main())
    """
    assert run_program(program, "--observe", URL=pg_url).stdout.splitlines() == [
        f"{module} slow_query run_query"
        for module in ("builtins", "psycopg_pool", "sqlalchemy.exc")
    ]


def test_unreachable_server_is_diagnosed(run_program):
    port, port_holder = reserve_port()
    program = f"""
    import psycopg_pool
    with psycopg_pool.ConnectionPool("host={HOST} port={port}", timeout=0.5) as pool:
        try:
            pool.getconn()
        except psycopg_pool.PoolTimeout as error:
            print(error.diagnosis.cause)
    """
    with port_holder:
        assert run_program(program, "--observe").stdout == "unreachable\n"


def test_counts_stay_consistent_under_threads_and_garbage_collection(run_program):
    program = """
    import gc
    from concurrent.futures import ThreadPoolExecutor
    from sqlalchemy import create_engine
    from poolwarden import pools

    engine = create_engine("sqlite:///a.db", pool_size=2, max_overflow=1)

    def run_request(index):
        connection = engine.connect()
        connection.exec_driver_sql("SELECT 1").all()
        if index % 7 == 0:
            connection.invalidate()
        elif index % 11 == 0:
            connection.detach()
        connection.close()

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(run_request, range(500)))
    engine.connect()
    gc.collect()
    snapshot = pools()[0].snapshot()
    print(snapshot.counters.checkouts, len(snapshot.holders), snapshot.waiting, snapshot.max_size)
    engine.dispose()
    print(pools())
    """
    assert run_program(program, "--observe").stdout == "501 0 0 3\n[]\n"


def test_repeated_checkouts_keep_their_own_call_site_and_statement(run_program, pg_url):
    program = """
    import os, psycopg_pool
    from poolwarden import pools

    pool = psycopg_pool.ConnectionPool(os.environ["URL"], min_size=1, open=True)

    def print_holder():
        (holder,) = pools()[0].snapshot().holders
        print(holder.function, holder.statement)

    def get_connection():
        return pool.getconn()

    def read_orders():
        with pool.connection() as connection:
            connection.execute("SELECT current_date")
            print_holder()

    def run_no_statement():
        with pool.connection():
            print_holder()

    def use_helper():
        connection = get_connection()
        print_holder()
        pool.putconn(connection)

    def use_helper_again():
        connection = get_connection()
        print_holder()
        pool.putconn(connection)

    def print_caller():
        connection = pool.getconn()
        print(pools()[0].snapshot().holders[0].stack[1].split()[-1])
        return_connection(connection)

    def first_caller():
        print_caller()

    def second_caller():
        print_caller()

    return_connection = pool.putconn
    for _ in range(3):
        read_orders(), run_no_statement(), use_helper(), use_helper_again()
        first_caller(), second_caller()
    """
    assert run_program(program, "--observe", URL=pg_url).stdout.splitlines() == 3 * [
        "read_orders SELECT current_date",
        "run_no_statement None",
        "use_helper None",
        "use_helper_again None",
        "first_caller()",
        "second_caller()",
    ]


def test_concurrent_snapshots_lose_no_checkout(run_program):
    program = """
    import sys
    from concurrent.futures import ThreadPoolExecutor
    from sqlalchemy import create_engine
    from poolwarden import pools

    sys.setswitchinterval(1e-5)
    engine = create_engine("sqlite:///a.db", pool_size=4, max_overflow=0)
    engine.connect().close()

    def run_requests():
        for _ in range(500):
            with engine.connect() as connection:
                connection.exec_driver_sql("SELECT 1").all()

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(run_requests) for _ in range(4)]
        while not all(future.done() for future in futures):
            assert len(pools()[0].snapshot().holders) <= 4
    snapshot = pools()[0].snapshot()
    print(snapshot.counters.checkouts, snapshot.lanes["default"].hold.count, snapshot.holders)
    """
    assert run_program(program, "--observe").stdout == "2001 2001 ()\n"
