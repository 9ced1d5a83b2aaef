"""Kills a backend or its query, but never a later backend that has the same id."""

from collections.abc import Iterable
from typing import Any, Final, Literal

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.drivers.mysql import errors
from poolwarden.drivers.mysql.server_state import get_server

# Backend ids restart with the server. The top bits of UUID_SHORT() are its id and start time.
SERVER_ID_SQL: Final = "@@hostname, uuid_short() >> 24"


async def kill_backends(
    connection: DriverConnection, scope: Literal["QUERY", "CONNECTION"], identities: dict[int, Any]
) -> None:
    """Kill each backend in `identities` whose current identity still matches."""
    for backend, identity in (await read_backend_identities(connection, identities)).items():
        if identity == identities[backend]:
            try:
                await connection.run(f"KILL {scope} {int(backend)}")
            except Exception as error:
                if errors.get_error_number(error) != errors.NO_SUCH_THREAD:
                    raise


async def read_backend_identities(
    connection: DriverConnection, backends: Iterable[object]
) -> dict[int, Any]:
    """Return the client address and server id of each of `backends` that exists."""
    rows = await connection.fetch_rows(
        f"SELECT id, host, {SERVER_ID_SQL} FROM {get_server(connection).processlist_table} "
        f"WHERE id IN ({join_ids(backends)})"
    )
    return {row[0]: tuple(row[1:]) for row in rows}


def join_ids(backends: Iterable[object]) -> str:
    return ", ".join(map(str, backends))
