"""A detached MySQL connection: the driver's own class, with no socket under it."""

from typing import Any, Final

from poolwarden.connections.detached import DetachedConnection
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.mysql.diagnostics import DiagnosticsTracker
from poolwarden.sql.effects import COMMITS

# A checkout with a further result pending is pinned, so these never reach the server. `_await_call`
# is the guard of asyncmy's `await conn.cursor()`.
OFFLINE_CURSOR_METHODS: Final = frozenset(
    "close nextset __enter__ __exit__ __aenter__ __aexit__ _await_call".split()  # noqa: SIM905
)


class DetachedMysqlConnection(DetachedConnection):
    """Never in a transaction, since any MySQL transaction pins its checkout."""

    local_names = frozenset(
        "cursor commit rollback affected_rows insert_id character_set_name escape "  # noqa: SIM905
        "escape_string literal get_autocommit get_host_info get_proto_info get_server_info "
        "get_transaction_status server_status server_version open connected last_usage loop "
        "cursorclass use_unicode encoding encoders decoders charset host port user db".split()
    )

    def __init__(self, original: Any, diagnostics: DiagnosticsTracker) -> None:
        connection: DriverConnection = original
        internals = original.internals
        super().__init__(connection, internals.create_stand_in(connection.raw))
        self.diagnostics = diagnostics
        self._unbuffered_cursor = original.unbuffered_cursor
        stand_in = self.raw
        for name in ("query", "show_warnings"):  # shadowed by `original`, and bound to it
            vars(stand_in).pop(name, None)

        def end_transaction() -> None:
            diagnostics.record_statement(COMMITS)
            diagnostics.record_move()
            internals.set_last_result(stand_in, None, stand_in.affected_rows())

        async def end_transaction_async() -> None:
            end_transaction()

        stand_in.commit = stand_in.rollback = (
            end_transaction_async if self.is_async else end_transaction
        )

    def register_child(self, child: object) -> int:
        return NEEDS_CLEANUP if isinstance(child, self._unbuffered_cursor) else 0
