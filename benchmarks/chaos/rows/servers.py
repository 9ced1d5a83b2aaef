"""Servers that restart, fail over, refuse, or move."""

import socket
import time

from benchmarks.chaos.cell import OTHER_BACKENDS, format_duration, get_cause, register_row
from benchmarks.chaos.contenders import TIMEOUT, Asyncpg
from harness.postgres import Postgres

OUTAGE = 4


@register_row(
    "S2", f"The server is down for {OUTAGE} s, under 20 callers that keep trying", timeout=60
)
async def stop_server(cell):
    server = cell.servers.enter_context(Postgres(tls=True))
    relay = cell.start_relay(server.port)
    pool = await cell.open_pool(relay.route(server.url(sslmode="require")))
    await cell.runtime.run_blocking(server.stop)

    async def retry_until_served():
        while await cell.count_failures(pool, 1):
            await cell.sleep(0.1)
        return time.monotonic()

    before = relay.accepted
    callers = [cell.runtime.start(retry_until_served()) for _ in range(20)]
    await cell.sleep(OUTAGE)
    attempts = (relay.accepted - before) / OUTAGE
    await cell.runtime.run_blocking(server.start)
    restarted_at = time.monotonic()
    seconds = max(min(await cell.runtime.join(callers)) - restarted_at, 0)
    text = (
        f"serves {format_duration(seconds)} after its return; {attempts:.0f} attempts/s meanwhile"
    )
    return seconds <= 0.5 and attempts <= 20, text


@register_row(
    "S5", "A standby is promoted, and the old primary turns read-only", timeout=60, concurrency=4
)
async def promote_standby(cell):
    primary = cell.servers.enter_context(Postgres(tls=True))
    primary.execute("CREATE TABLE ledger (n integer)")
    standby = cell.servers.enter_context(primary.create_standby())
    relay = cell.start_relay(primary.port)
    pool = await cell.open_pool(relay.route(primary.url(sslmode="require")))
    standby.promote()
    primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
    primary.execute("SELECT pg_reload_conf()")
    await cell.runtime.wait_until(
        lambda: primary.execute("SHOW transaction_read_only") == [("on",)], timeout=5
    )
    relay.redirect(standby.port)
    failed = await cell.count_failures(pool, 100, "INSERT INTO ledger VALUES (1)")
    kept = standby.execute("SELECT count(*) FROM ledger") == [(100 - failed,)]
    return failed <= 1 and kept, f"{failed} of 100 writes fail"


@register_row("S6", "The password is wrong", concurrency=4)
async def use_wrong_password(cell):
    _, url = cell.create_role_url("PASSWORD 'right' IN ROLE password_users")
    error, seconds = await cell.time_call(cell.open_pool(url, password=lambda: "wrong"))
    explained = "password authentication failed" in str(error)
    description = "the server's message" if explained else "a timeout with no cause"
    return explained and seconds < TIMEOUT / 2, f"{description} after {format_duration(seconds)}"


@register_row("S7", "The role may have 2 connections, and 10 workers need more")
async def exceed_connection_limit(cell):
    _, url = cell.create_role_url("CONNECTION LIMIT 2")
    pool = await cell.open_pool(url, min_size=2)
    work = (cell.count_failures(pool, 10, "SELECT pg_sleep(0.01)") for _ in range(10))
    failed = sum(await cell.gather(work))
    held = [await pool.acquire_pinned() for _ in range(2)]
    [error] = await cell.gather([pool.request()])
    for conn in held:
        await pool.release(conn)
    explained = "too many connections" in str(error)
    description = "the server's message" if explained else "a timeout with no cause"
    cause = get_cause(error)
    return (
        explained and not failed,
        f"{failed} of 100 fail; {f'`{cause}`' if cause else description}",
    )


@register_row("S8", "The password rotates and the host name moves")
async def rotate_credentials(cell):
    token, resolve = "first", socket.getaddrinfo
    role, url = cell.create_role_url(f"PASSWORD '{token}' IN ROLE password_users")
    current = old = cell.start_relay()
    new = cell.start_relay(host="127.0.0.2", port=old.port)

    def resolve_moved_host(host, *args, **kwargs):
        return resolve(current.host if host == "localhost" else host, *args, **kwargs)

    socket.getaddrinfo = resolve_moved_host
    url = old.route(url).replace(old.host, "localhost")
    pool = await cell.open_pool(url, min_size=1, password=lambda: token)
    async with pool.checkout():
        token, current = "second", new
        cell.run_as_admin(f"ALTER ROLE {role} PASSWORD '{token}'")
        old.refuse()
        [failed] = await cell.gather([cell.count_failures(pool, 1)])
    followed = not failed and new.accepted > 0
    return followed, "follows both" if followed else "cannot connect"


@register_row(
    "S9",
    "10 connections reach a 4 s lifetime together; connecting takes 150 ms",
    applies_to=lambda kind: kind is not Asyncpg,  # it has no lifetime
    concurrency=3,
)
async def expire_connections(cell):
    relay = cell.start_relay()
    relay.connect_delay = 0.15
    pool = await cell.open_pool(relay.route(cell.url), size=10, lifetime=4)
    opened_before, end = cell.run_as_admin("SELECT now()::text"), time.monotonic() + 7
    waits = []

    async def worker():
        while (started_at := time.monotonic()) < end:
            async with pool.checkout() as conn:
                waits.append(time.monotonic() - started_at)
                await pool.run(conn, "SELECT pg_sleep(0.02)")

    errors = [error for error in await cell.gather(worker() for _ in range(6)) if error]
    old = cell.run_as_admin(
        f"SELECT count(*) {OTHER_BACKENDS} AND backend_start < '{opened_before}'"
    )
    passed = not errors and not old and max(waits) < relay.connect_delay / 2
    return passed, f"{10 - old} replaced; the longest wait is {format_duration(max(waits))}"
