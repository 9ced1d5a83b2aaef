"""The borrower's mistakes."""

from contextlib import suppress
from functools import partial

from benchmarks.chaos.cell import format_duration, get_cause, register_row
from benchmarks.chaos.contenders import TIMEOUT
from harness.runtimes import THREADS

TABLE = "CREATE TABLE items (id integer PRIMARY KEY)"
INSERT = "INSERT INTO items VALUES (1)"
COUNT = "SELECT count(*) FROM items"
CALL_SITE = "contenders.py:"


async def begin_write(pool, conn) -> None:
    """Pin `conn` with an uncommitted write."""
    await pool.run(conn, "BEGIN")
    await pool.run(conn, "UPDATE items SET id = id")


async def wait_for_call_site_in_log(cell, timeout: float) -> tuple[bool, str]:
    is_logged = await cell.runtime.wait_until(lambda: CALL_SITE in "".join(cell.log), timeout)
    return is_logged, "line logged" if is_logged else "no line logged"


async def drop_connections(cell, is_pinned):
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool()

    async def drop_connection():
        cycle = [await pool.acquire()]
        cycle.append(cycle)
        await (begin_write(pool, cycle[0]) if is_pinned else pool.run(cycle[0], COUNT))

    await cell.gather(drop_connection() for _ in range(5))
    result, seconds = await cell.time_call(pool.request())
    capacity = await cell.measure_capacity(pool)
    if isinstance(result, Exception):
        return False, f"times out; {capacity} of 5 come back"
    text = f"served in {format_duration(seconds)}; {capacity} of 5 back"
    if not is_pinned:  # the pool needs no garbage collection, so it has nothing to report yet
        return capacity == 5, text
    is_logged, log_text = await wait_for_call_site_in_log(cell, timeout=1)
    return capacity == 5 and is_logged, f"{text}; {log_text}"


register_row("B1", "Every connection is dropped after a read, in a reference cycle")(
    partial(drop_connections, is_pinned=False)
)
register_row("B1P", "The same, after an uncommitted write")(
    partial(drop_connections, is_pinned=True)
)


@register_row("B2", "Every connection is leaked after a read, but still referenced")
async def leak_after_read(cell):
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool(leak_threshold=1)
    leaked = await cell.gather(pool.acquire() for _ in range(5))
    for conn in leaked:
        await pool.run(conn, COUNT)
    result, seconds = await cell.time_call(pool.request())
    if isinstance(result, Exception):
        return False, "times out"
    is_logged, log_text = await wait_for_call_site_in_log(cell, timeout=5)
    are_usable = [await pool.run(conn, "SELECT 1") for conn in leaked] == [1] * 5
    return is_logged and are_usable, f"served in {format_duration(seconds)}; {log_text}"


@register_row("B2P", "The same, after an uncommitted write")
async def leak_after_write(cell):
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool()
    leaked = await cell.gather(pool.acquire() for _ in range(5))
    for conn in leaked:
        await begin_write(pool, conn)
    error, _ = await cell.time_call(pool.request())
    are_usable = [await pool.run(conn, "SELECT 1") for conn in leaked] == [1] * 5
    if not (cause := get_cause(error)):
        return False, "a timeout with no cause"
    is_explained = CALL_SITE in str(error) and "pinned by" in str(error)
    text = f"`{cause}`" + ", with the line and what pins it" * is_explained
    return cause == "leak" and is_explained and are_usable, text


@register_row("B3", "A connection is used after its return")
async def use_after_release(cell):
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool(size=1)
    async with pool.checkout() as stale:
        pass
    async with pool.transaction() as conn:
        await pool.run(conn, INSERT)
        result, _ = await cell.time_call(pool.run(stale, COUNT))
    if isinstance(result, Exception):
        return True, f"`{type(result).__name__}`"
    return False, "reads the next borrower's uncommitted row" if result else "still runs"


@register_row("B4", "A connection is released twice")
async def release_twice(cell):
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool(size=1)
    await pool.release(stale := await pool.acquire())
    with suppress(Exception):
        async with pool.transaction() as conn:
            await pool.run(conn, INSERT)
            await cell.time_call(pool.release(stale))
    return (
        (True, "harmless")
        if cell.run_as_admin(COUNT)
        else (False, "the next borrower's write is lost")
    )


@register_row("B5", "A SQL error is caught inside a transaction block")
async def catch_sql_error(cell):
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool()

    async def run_transaction():
        async with pool.transaction() as conn:
            await pool.run(conn, INSERT)
            await cell.time_call(pool.run(conn, INSERT))

    if error := (await cell.time_call(run_transaction()))[0]:
        return True, f"`{type(error).__name__}`"
    return (
        (True, "the write is kept") if cell.run_as_admin(COUNT) else (False, "no error; write lost")
    )


STATE = {
    "setting": ("SELECT set_config('app.user', '7', false)", "current_setting('app.user') = '7'"),
    "table": ("CREATE TEMP TABLE scratch ()", "to_regclass('scratch') IS NOT NULL"),
    "lock": ("SELECT pg_advisory_lock(1)", "pg_advisory_unlock(1)"),
    "role": ("SET ROLE pg_monitor", "current_user = 'pg_monitor'"),
}


@register_row("B6", "A setting, temporary table, advisory lock and role are left behind")
async def leave_session_state(cell):
    pool = await cell.open_pool(size=1)
    inherited = []
    for name, (change, probe_sql) in STATE.items():
        await pool.request(change)
        if (await cell.time_call(pool.request(f"SELECT {probe_sql}")))[0] is True:
            inherited.append(name)
    return not inherited, f"inherited: {', '.join(inherited) or 'none'}"


async def nest_checkouts(cell, is_pinned) -> list[tuple[float, str | None]]:
    """Return the wait and the cause of each inner checkout that fails."""
    cell.run_as_admin(TABLE)
    pool = await cell.open_pool()
    holders, failures = [], []

    async def request_second_connection(conn):
        await (begin_write(pool, conn) if is_pinned else pool.run(conn, COUNT))
        holders.append(True)
        await cell.runtime.wait_until(lambda: len(holders) == 5, timeout=5)
        result, seconds = await cell.time_call(pool.request())
        if isinstance(result, Exception):
            failures.append((seconds, get_cause(result)))
        if is_pinned:
            await pool.run(conn, "ROLLBACK")

    async def hold_first_connection():
        # The pool's own block, with no wrapper, shows which thread or task holds the connection.
        if cell.runtime is THREADS:
            with pool.open_block() as conn:
                await request_second_connection(conn)
        else:
            async with pool.open_block() as conn:
                await request_second_connection(conn)

    if errors := list(filter(None, await cell.gather(hold_first_connection() for _ in range(5)))):
        raise errors[0]
    return failures


def describe_failures(failures: list[tuple[float, str | None]]) -> str:
    if not failures:
        return "0 of 5 fail"
    seconds, cause = min(failures)
    text = f"{len(failures)} of 5 fail after {format_duration(seconds)}"
    return f"{text}, as `{cause}`" if cause else text


@register_row("B7", "Every holder reads, and then requests a second connection")
async def nest_after_read(cell):
    failures = await nest_checkouts(cell, is_pinned=False)
    return not failures, describe_failures(failures)


@register_row("B7P", "The same, after an uncommitted write")
async def nest_after_write(cell):
    failures = await nest_checkouts(cell, is_pinned=True)
    is_prompt = all(seconds < TIMEOUT / 4 and cause == "deadlock" for seconds, cause in failures)
    return len(failures) == 1 and is_prompt, describe_failures(failures)
