"""The base class of drivers that run SQL through DB-API cursors."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from poolwarden.connections.coroutines import maybe_await, run_sync
from poolwarden.connections.driver_connection import DriverConnection, classify_members

CURSOR: Final = classify_members(
    executes_sql="execute",
    executes_many="executemany",
    performs_io="fetchone fetchmany fetchall nextset scroll close",
    local="arraysize closed connection description lastrowid mogrify rowcount rownumber "
    "setinputsizes setoutputsize setoutputsizes __enter__ __aenter__",
)


class CursorConnection(DriverConnection):
    """Each statement uses a new cursor. Closing it reads any further results and their errors."""

    def create_own_cursor(self) -> Any:
        """Return a cursor for the pool's own statements, which yields tuples."""
        return self.raw.cursor()

    def query(self, sql: Any, params: Any) -> Any:
        return self._run_statement(self.outer.cursor(), sql, params, _get_all_rows)

    def query_one(self, sql: Any, params: Any) -> Any:
        return self._run_statement(self.outer.cursor(), sql, params, _get_first_row)

    def execute(self, sql: Any, params: Any) -> Any:
        return self._run_statement(self.outer.cursor(), sql, params, _get_row_count)

    async def run(self, sql: str) -> None:
        await maybe_await(self._run_statement(self.create_own_cursor(), sql, None, _get_row_count))

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        rows: list[Any] = await maybe_await(
            self._run_statement(self.create_own_cursor(), sql, None, _get_all_rows)
        )
        return rows

    def _run_statement(
        self, cursor: Any, sql: Any, params: Any, get_result: Callable[..., Any]
    ) -> Any:
        procedure = _run_on_cursor(
            cursor, (sql,) if params is None else (sql, params), get_result, self.is_async
        )
        return procedure if self.is_async else run_sync(procedure)


async def _run_on_cursor(
    cursor: Any, statement: Any, get_result: Callable[..., Any], is_async: bool
) -> Any:
    # `maybe_await` is too slow for every statement (benchmark: select).
    outcome = cursor.execute(*statement)
    if is_async:
        await outcome
    rows = ()
    if get_result is not _get_row_count and cursor.description:
        rows = await cursor.fetchall() if is_async else cursor.fetchall()
    result = get_result(cursor, rows)
    outcome = cursor.close()
    if is_async:
        await outcome
    return result


def _get_all_rows(cursor: Any, rows: Sequence[Any]) -> list[Any]:
    return rows if isinstance(rows, list) else list(rows)


def _get_first_row(cursor: Any, rows: Sequence[Any]) -> Any:
    return rows[0] if rows else None


def _get_row_count(cursor: Any, rows: Sequence[Any]) -> int:
    return max(int(cursor.rowcount), 0)
