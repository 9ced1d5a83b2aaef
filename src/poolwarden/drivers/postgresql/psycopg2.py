"""psycopg2."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Final

import psycopg2
import psycopg2.sql
from psycopg2 import extensions

from poolwarden.config import Config
from poolwarden.connections.detached import DetachedConnection, StandIn
from poolwarden.connections.driver_connection import (
    DriverConnection,
    Status,
    classify_members,
    strip_wrappers,
)
from poolwarden.connections.flags import NEEDS_CLEANUP
from poolwarden.drivers.cursors import CURSOR, CursorConnection
from poolwarden.drivers.postgresql import libpq, psycopg2_pipelining
from poolwarden.drivers.postgresql.connection_info import guard_info
from poolwarden.drivers.postgresql.dialect import BACKEND_START_SQL, PostgresqlDialect
from poolwarden.errors import TransactionError
from poolwarden.proxies.wrappers import METHOD_DECORATORS, METHOD_REPLACEMENTS
from poolwarden.sql.effects import UNKNOWN_EFFECT

# In autocommit, setting one of the first three runs `SET`.
_ATTRIBUTES: Final = ("isolation_level", "readonly", "deferrable", "autocommit", "cursor_factory")


_CHECKOUT_WAIT_MS: Final = 50  # for a pending reply; then the connection is validated instead

METHOD_REPLACEMENTS[extensions.cursor.execute] = psycopg2_pipelining.execute
METHOD_REPLACEMENTS[extensions.connection.rollback] = psycopg2_pipelining.rollback
METHOD_DECORATORS[extensions.cursor] = psycopg2_pipelining.wait_before
METHOD_DECORATORS[extensions.connection] = psycopg2_pipelining.wait_before

_CURSOR_SETTINGS: Final = ("arraysize", "itersize", "tzinfo_factory")
_BUFFERED_METHODS: Final = frozenset(
    ["fetchone", "fetchmany", "fetchall", "scroll", "nextset", "close", "__next__", "__exit__"]
)


class _DetachedPsycopg2Connection(DetachedConnection):
    local_names = frozenset(
        [
            "closed",
            "commit",
            "rollback",
            "cancel",
            "notices",
            "encoding",
            "server_version",
            *_ATTRIBUTES,
        ]
    )

    def __init__(self, original: Psycopg2Connection) -> None:
        raw = original.raw
        stand_in: Any = StandIn(raw, ["closed", "encoding", "server_version", *_ATTRIBUTES])
        super().__init__(original, stand_in)
        stand_in.notices = [*raw.notices]
        stand_in.commit = stand_in.rollback = self._end_driver_transaction
        stand_in.cancel = lambda: None
        self.attributes = original.save_attributes()
        self.left_autocommit = original._left_autocommit

    def _end_driver_transaction(self) -> None:
        if not self.autocommits:  # in autocommit psycopg2 ignores a transaction begun in SQL
            self.end_transaction()

    def end_transaction(self) -> None:
        super().end_transaction()
        if self.left_autocommit:
            self.left_autocommit = False
            self._autocommits = self.raw.autocommit = self.attributes[0]["autocommit"] = True


class Psycopg2Connection(CursorConnection):
    dialect = PostgresqlDialect()
    can_detach = True
    extra_members: ClassVar = {"info": guard_info(extensions.ConnectionInfo)}
    buffered_row_readers: ClassVar = {
        extensions.cursor: lambda cursor: () if cursor.name else cursor
    }
    members: ClassVar = classify_members(
        identifies="fileno get_backend_pid",
        local="cursor closed cancel xid autocommit cursor_factory dsn encoding status "
        "notices async_ isexecuting protocol_version server_version "
        "get_dsn_parameters get_parameter_status get_transaction_status",
        writes="lobject",
        attribute="string_types binary_types",
        invalidates="reset set_client_encoding",
    )
    child_types: ClassVar = {
        extensions.cursor: CURSOR
        | classify_members(
            executes_sql="copy_expert",
            writes="copy_from",
            performs_io="copy_to",
            needs_connection="mogrify",
            local="cast itersize name query row_factory scrollable statusmessage tzinfo_factory "
            "withhold string_types binary_types",
        ),
        extensions.lobject: classify_members(
            performs_io="read seek tell export close",
            writes="write truncate unlink",
            local="closed mode oid",
        ),
    }

    def __init__(self, raw: Any) -> None:
        super().__init__(raw, raw.fileno())
        # Named cursors and large objects work only in a transaction that psycopg2 began, so the
        # pool's own leave autocommit, and BEGIN goes out with their first statement.
        self._left_autocommit = False
        self._default_encoding = raw.encoding
        self._cursors: set[weakref.ref[Any]] = set()
        self._cancel_request: Callable[[], object] | None = None
        self._notices, readable = raw.notices, self.poll
        self.pipeliner = pipeliner = psycopg2_pipelining.Psycopg2Pipeliner(self)

        def poll(timeout: int) -> object:
            if self.has_pending_replies and (
                not pipeliner.read_pending(_CHECKOUT_WAIT_MS)
                or raw.closed
                or raw.get_transaction_status() == extensions.TRANSACTION_STATUS_UNKNOWN
            ):
                return True
            self._notices.clear()  # they are the last borrower's
            return readable(timeout)

        self.poll = poll

    def _get_server_status(self) -> Status:
        if self.raw.closed:
            return Status.LOST
        status = libpq.STATUSES[self.raw.get_transaction_status()]
        return Status.READY if status is Status.BUSY and self.has_pending_replies else status

    def send_unawaited(self, sql: str) -> bool:
        return self.pipeliner.send_unawaited(sql)

    async def run_before_commit(self, sql: str) -> None:
        function = psycopg2_pipelining.execute_with_commit
        if not psycopg2_pipelining.run_exclusively(self.raw, function, sql):
            await super().run(sql)

    async def run(self, sql: str) -> None:
        if sql == "ROLLBACK" and self.raw.status == extensions.STATUS_BEGIN:
            extensions.connection.rollback(self.raw)  # or psycopg2 would omit its next BEGIN
        else:
            await super().run(sql)

    def defer_disconnect_error(self) -> None:
        self.pipeliner.defer_disconnect_error()

    def note_failure(self) -> None:
        self.pipeliner.complete_disconnect_error(sys.exception())

    def flush_pipeline(self) -> None:
        self.pipeliner.read_pending()

    def close_pending_operations(self) -> Status:
        self.pipeliner.read_pending(0)  # an unfinished COPY would look like a pending reply
        return self.get_status()

    async def close(self) -> None:
        self.pipeliner.close()

    def get_status(self) -> Status:
        if status := self._get_server_status():
            return status
        if self.raw.status == extensions.STATUS_READY:
            return Status.IN_TRANSACTION if self._left_autocommit else Status.READY
        # A COMMIT in SQL has gone unnoticed by psycopg2, or a two-phase one is half done.
        return Status.IN_TRANSACTION if self.raw.status == extensions.STATUS_BEGIN else Status.BUSY

    def has_uncommitted_work(self) -> bool:
        return self._get_server_status() in (Status.IN_TRANSACTION, Status.ABORTED)

    @property
    def autocommits(self) -> bool:
        return bool(self.raw.autocommit)

    @property
    def announced_backend(self) -> int:
        return int(self.raw.get_backend_pid())

    def register_child(self, child: Any) -> int:
        if getattr(child, "name", None):
            libpq.check_held_cursor(self, child)
            return UNKNOWN_EFFECT  # it may be held past its transaction
        if not isinstance(child, extensions.cursor):
            return NEEDS_CLEANUP
        self._cursors.add(weakref.ref(strip_wrappers(child), self._cursors.discard))
        return 0

    def has_unread_results(self) -> bool:
        # psycopg2 refuses to fetch once a cursor's connection is closed.
        cursors = (reference() for reference in self._cursors.copy())
        return any(
            cursor is not None
            and not cursor.closed
            and cursor.description
            and cursor.rownumber < cursor.rowcount
            for cursor in cursors
        )

    def export_state(self, block: Any) -> DetachedConnection:
        return _DetachedPsycopg2Connection(self)

    async def resume_transaction(self, detached: Any, sql: str) -> None:
        self.restore_attributes(detached.attributes)
        if detached.autocommits:  # the holder began it in SQL
            await self.run(sql)
        else:
            await self.run(sql.replace("BEGIN", "SET TRANSACTION"))

    def import_state(self, detached: Any) -> None:
        self.restore_attributes(detached.attributes)
        self._left_autocommit = detached.left_autocommit
        self._notices[:] = detached.raw.notices

    def rebind_child(self, child: Any) -> Any:
        cursor = strip_wrappers(child)
        if not isinstance(cursor, extensions.cursor) or cursor.connection is self.raw:
            return child
        replacement = self.outer.cursor(cursor_factory=type(cursor))
        for name in _CURSOR_SETTINGS:
            setattr(replacement, name, getattr(cursor, name))
        for name in ("string_types", "binary_types"):
            for caster in (getattr(cursor, name) or {}).values():
                extensions.register_type(caster, strip_wrappers(replacement))
        if cursor.closed:
            replacement.close()
        self.register_child(replacement)
        return replacement

    @staticmethod
    def needs_connection(child: Any, name: str) -> bool:
        return name not in _BUFFERED_METHODS and name != "__enter__"

    async def count_rows(self, sql: str) -> int:
        with self.create_own_cursor() as cursor:
            cursor.execute(sql)
            return int(cursor.rowcount)

    def get_sql_text(self, sql: Any) -> str:
        if isinstance(sql, psycopg2.sql.Composable):
            return str(sql.as_string(self.raw))
        return super().get_sql_text(sql)

    async def enable_autocommit(self) -> None:
        if self.get_status():
            await self.commit()
        self.raw.autocommit = True

    def create_own_cursor(self) -> Any:
        self.flush_pipeline()  # psycopg2 would discard a pending reply unchecked
        return extensions.cursor(self.raw)

    async def fetch_rows(self, sql: str) -> Sequence[Sequence[Any]]:
        # What on_connect registers must not change the pool's own rows.
        casters = self.raw.string_types
        registered = casters.copy()
        casters.clear()
        try:
            return await super().fetch_rows(sql)
        finally:
            casters.update(registered)

    async def begin(self, sql: str) -> None:
        if self.raw.autocommit:
            self._left_autocommit, self.raw.autocommit = True, False
        if modes := sql.removeprefix("BEGIN"):
            await self.run(f"SET TRANSACTION{modes}")
        elif not self._left_autocommit:
            await self.run("SELECT")

    async def commit(self) -> None:
        was_ended = self._left_autocommit and self.raw.status == extensions.STATUS_BEGIN
        was_ended = was_ended and not self._get_server_status()
        await self._end(self.raw.commit, "COMMIT")
        if was_ended:
            raise TransactionError(
                "the transaction was ended inside its block, so the block was not atomic"
            )

    async def rollback(self) -> None:
        method = type(self.raw).rollback
        await self._end(lambda: METHOD_REPLACEMENTS.get(method, method)(self.raw), "ROLLBACK")

    async def _end(self, method: Any, sql: str) -> None:
        method()
        if self._left_autocommit:
            self._left_autocommit, self.raw.autocommit = False, True
        if self._get_server_status():  # it was begun in SQL, which psycopg2 does not notice
            await self.run(sql)

    def stop_preparing(self) -> None:
        # Behind a pooler the backend is unknown, so only the protocol's own request can cancel.
        self._cancel_request = libpq.build_cancel_request(
            psycopg2._psycopg.__file__, self.raw.pgconn_ptr
        )

    async def cancel(self) -> None:
        # psycopg2's own `cancel` blocks every thread while the network is unresponsive.
        if cancel := self._cancel if self.backend and self.backend_start else self._cancel_request:
            thread = threading.Thread(target=cancel, name="poolwarden cancel", daemon=True)
            thread.start()
            thread.join(1)

    def _cancel(self) -> None:
        with contextlib.suppress(psycopg2.Error):
            with self.pipeliner.lock:
                info = self.raw.info
                options = info.dsn_parameters | {"password": info.password, "connect_timeout": 2}
            with contextlib.closing(psycopg2.connect(**options)) as other:
                other.cursor().execute(
                    "SET ROLE NONE; SELECT pg_cancel_backend(pid) FROM pg_stat_activity "
                    f"WHERE (pid, {BACKEND_START_SQL}) = (%s, %s)",
                    (self.backend, self.backend_start),
                )

    def save_attributes(self) -> Any:
        raw = self.raw
        # psycopg2 sets these with SQL, and does not notice when RESET ALL undoes them.
        self.driver_settings = ("SET DateStyle = 'ISO'",)
        if raw.encoding != self._default_encoding:
            self.driver_settings += (f"SET client_encoding = '{raw.encoding}'",)
        values = {name: getattr(raw, name) for name in (*_ATTRIBUTES, "encoding")}
        return values, raw.string_types.copy(), raw.binary_types.copy()

    def restore_attributes(self, saved: Any) -> None:
        raw = self.raw
        values, *casters = saved
        for name, value in values.items():
            if getattr(raw, name) == value:
                continue
            if name == "encoding":
                raw.set_client_encoding(value)
            else:
                setattr(raw, name, value)
        for current, saved_casters in zip(
            (raw.string_types, raw.binary_types), casters, strict=True
        ):
            current.clear()
            current.update(saved_casters)
        raw.notices, raw.notifies = self._notices, []


class Connector:
    def __init__(self, url: str, config: Config, *, is_async: bool) -> None:
        self._options = libpq.parse_options(url, config, extensions.parse_dsn, psycopg2.Error)
        self.name = self._options.get("dbname")

    def connect(self, password: str | None) -> Any:
        overrides: dict[str, Any] = {"password": password} if password else {}
        return psycopg2.connect(**self._options | overrides)


def adapt_connection(raw: object) -> DriverConnection | None:
    return Psycopg2Connection(raw) if isinstance(raw, extensions.connection) else None
