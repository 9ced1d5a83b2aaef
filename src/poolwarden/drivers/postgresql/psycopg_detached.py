"""A detached psycopg connection: the same class, with no libpq connection under it."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Generator
from typing import Any, Final

from psycopg.pq import ConnStatus, PipelineStatus, TransactionStatus

from poolwarden.connections.detached import DetachedConnection
from poolwarden.connections.driver_connection import DriverConnection

_REPORTED_SETTINGS: Final = (
    *(b"TimeZone", b"DateStyle", b"IntervalStyle", b"client_encoding", b"server_encoding"),
    *(b"server_version", b"application_name", b"standard_conforming_strings", b"is_superuser"),
    *(b"integer_datetimes", b"session_authorization", b"in_hot_standby"),
    b"default_transaction_read_only",
)
_LIBPQ_ATTRIBUTES: Final = ("db", "user", "host", "port", "options", "server_version", "_encoding")
# What `ConnectionInfo` can answer from those.
DETACHED_INFO: Final = frozenset(
    "dbname user host port options server_version encoding timezone vendor status "  # noqa: SIM905
    "transaction_status pipeline_status parameter_status".split()
)


class _DetachedPGconn:
    status, pipeline_status = ConnStatus.OK, PipelineStatus.OFF

    def __init__(self, pgconn: Any, detached: DetachedConnection) -> None:
        self._detached = weakref.proxy(detached)
        self.parameter_status = {
            name: pgconn.parameter_status(name) for name in _REPORTED_SETTINGS
        }.get
        vars(self).update({name: getattr(pgconn, name) for name in _LIBPQ_ATTRIBUTES})

    @property
    def transaction_status(self) -> int:
        return (
            TransactionStatus.INTRANS if self._detached.in_transaction else TransactionStatus.IDLE
        )


class DetachedPsycopgConnection(DetachedConnection):
    """psycopg's own code runs on the stand-in, up to the point where it would send a command."""

    local_names = frozenset(
        "closed broken commit rollback cancel cancel_safe connection autocommit "  # noqa: SIM905
        "isolation_level read_only deferrable set_autocommit set_isolation_level set_read_only "
        "set_deferrable row_factory cursor_factory server_cursor_factory prepare_threshold "
        "prepared_max adapters add_notice_handler remove_notice_handler".split()
    )

    def __init__(self, original: DriverConnection, block: Any) -> None:
        raw = original.raw
        stand_in = object.__new__(type(raw))
        super().__init__(original, stand_in)
        self.block = block
        self._connection_class: Any = type(original)
        vars(stand_in).update(
            vars(raw),
            pgconn=_DetachedPGconn(raw.pgconn, self),
            lock=type(raw.lock)(),
            _prepared=type(raw._prepared)(),
            _notice_handlers=[*raw._notice_handlers],
            _notify_handlers=[*raw._notify_handlers],
            _notifies_backlog=None,
            _pool=None,  # or its finalizer warns that it is open
            _exec_command=self._execute_command,
            wait=_run_async if self.is_async else _run,
            cancel=lambda: None,
            cancel_safe=lambda **options: (_run_async if self.is_async else _run)(iter(())),
        )
        stand_in.prepare_threshold, stand_in.prepared_max = raw.prepare_threshold, raw.prepared_max
        if self.is_async:  # where these two plain methods cannot wait for a connection
            stand_in.pipeline = self._enter_pipeline
            vars(self)["local_names"] = self.local_names | {"cursor", "pipeline"}
        move_block(block, raw, stand_in)

    @property
    def autocommits(self) -> bool:
        return bool(self.raw.autocommit)

    def register_child(self, child: object) -> int:
        return int(self._connection_class.register_child(self, child))

    def get_sql_text(self, sql: Any) -> str:
        return sql.as_string(None) if hasattr(sql, "as_string") else super().get_sql_text(sql)

    def _execute_command(self, command: bytes) -> Generator[Any]:
        if command not in (b"COMMIT", b"ROLLBACK"):
            self.query(command, None)
        self.end_transaction()
        yield from ()

    @contextlib.asynccontextmanager
    async def _enter_pipeline(self) -> AsyncIterator[Any]:
        proxy = self.proxy_ref()
        await proxy._pw_pin()
        async with proxy._pw_raw.pipeline() as pipeline:
            yield pipeline


def move_block(block: Any, source: Any, target: Any) -> None:
    """Move the open `Transaction`, if there is one, from one connection object to another."""
    count, source._num_transactions = source._num_transactions, 0
    target._num_transactions = count
    if count:
        block._conn, block.pgconn = target, target.pgconn


def _run(generator: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        next(generator)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a detached connection cannot wait for the server")


async def _run_async(generator: Any, *args: Any, **kwargs: Any) -> Any:
    return _run(generator)
