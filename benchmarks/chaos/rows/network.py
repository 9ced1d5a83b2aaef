"""Connections that are closed, or dropped silently."""

from benchmarks.chaos.cell import OTHER_BACKENDS, format_duration, register_row

HANG_TIMEOUT = 10


@register_row("S1", "Idle backends are terminated")
async def terminate_idle_backends(cell):
    pool = await cell.open_pool()
    cell.run_as_admin(f"SELECT count(pg_terminate_backend(pid, 5000)) {OTHER_BACKENDS}")
    await cell.sleep(0.05)
    failed = await cell.count_failures(pool, 20)
    return not failed, f"{failed} of 20 fail"


@register_row("S3", "Idle connections are dropped silently")
async def stall_idle_connections(cell):
    relay = cell.start_relay()
    pool = await cell.open_pool(relay.route(cell.url))
    relay.stall_existing()
    await cell.sleep(2)
    cell.set_timeout(HANG_TIMEOUT)
    failed, seconds = await cell.time_call(cell.count_failures(pool, 1))
    failed += await cell.count_failures(pool, 19)
    return (
        not failed and seconds <= 1.5,
        f"{failed} of 20 fail; the first takes {format_duration(seconds)}",
    )


@register_row("S4", "The network stalls in mid-query, under a 1 s `statement_timeout`")
async def stall_during_query(cell):
    database = cell.run_as_admin("SELECT current_database()")
    cell.run_as_admin(f"ALTER DATABASE {database} SET statement_timeout = '1s'")
    relay = cell.start_relay()
    pool = await cell.open_pool(relay.route(cell.url))
    query = cell.runtime.start(cell.time_call(pool.request("SELECT pg_sleep(0.5)")))
    await cell.sleep(0.2)
    relay.stall()
    cell.set_timeout(HANG_TIMEOUT)
    [(error, seconds)] = await cell.runtime.join([query])
    relay.resume()
    capacity = await cell.measure_capacity(pool)
    passed = isinstance(error, Exception) and seconds <= 1 + 2 and capacity == 5
    return passed, f"an error after {format_duration(seconds)}; {capacity} of 5 left"
