"""The SQL that the pool runs on SQLite, and SQLite's statement classification."""

import math
import re
from collections.abc import Collection
from typing import Final

from poolwarden.connections.dialect import Dialect
from poolwarden.connections.driver_connection import DriverConnection, Isolation
from poolwarden.diagnosis.evidence import Backend, ProbeResult
from poolwarden.sql.effects import PLAIN, SESSION_SCOPED, UNKNOWN_EFFECT, WRITES, Grammar

BEGIN_READ_ONLY: Final = "BEGIN DEFERRED"
DEFAULT_BUSY_TIMEOUT: Final = 30.0  # seconds; used if there is no statement timeout

_SESSION_NEUTRAL_PRAGMA: Final = re.compile(
    r"\s*pragma\s+(?:\w+\.)?(?:(?:table|index|foreign_key)_(?:x?info|list|check)\b|\w+\s*$"
    r"|user_version|journal_mode\s*=\s*wal|wal_checkpoint|integrity_check|optimize)"
)


def _classify_special_statement(verb: str, statement: str) -> int | None:
    match verb:
        case "pragma":
            return (
                PLAIN
                if _SESSION_NEUTRAL_PRAGMA.match(statement)
                else UNKNOWN_EFFECT | SESSION_SCOPED
            )
        case "explain" if "pragma" in statement:  # many take effect as they are compiled
            return UNKNOWN_EFFECT
        case "attach" | "detach":
            return UNKNOWN_EFFECT | SESSION_SCOPED
        case "create" | "alter" | "drop":
            # A quoted name reads as `?`, and may be the schema "temp".
            temporary = re.search(r"\btemp(?:orary)?\b|\?\s*\.", statement)
            return WRITES | (UNKNOWN_EFFECT if temporary else PLAIN)
        case "vacuum" | "analyze" | "reindex":
            return PLAIN
    return UNKNOWN_EFFECT if "load_extension" in statement else None


class SqliteDialect(Dialect):
    """Opening is cheap, so a dirty connection is replaced instead of reset."""

    grammar = Grammar(dialect="sqlite", harmless=None, special=_classify_special_statement)

    async def set_up(self, connection: DriverConnection) -> None:
        await super().set_up(connection)
        connection.backend = id(connection) >> 4 & 0xFFFFFF

    async def after_on_connect(self, connection: DriverConnection) -> None:
        connection.server.has_temp_tables = bool(
            await connection.fetch_rows("SELECT 1 FROM temp.sqlite_master WHERE type = 'table'")
        )

    async def set_timeout(self, connection: DriverConnection, timeout: float | None) -> None:
        # An interrupt does not end a wait for a lock.
        await connection.fetch_rows(
            f"PRAGMA busy_timeout = {math.ceil((timeout or DEFAULT_BUSY_TIMEOUT) * 1000)}"
        )

    def build_begin(self, isolation: Isolation | None, *, read_only: bool) -> str:
        # Every SQLite transaction is serializable. One that read first could not wait for the
        # write lock later, and would fail with "database is locked".
        return BEGIN_READ_ONLY if read_only else "BEGIN IMMEDIATE"

    def infer_probe_result(
        self, running: Collection[int], writing: Collection[int]
    ) -> ProbeResult | None:
        """SQLite locks the whole file, so every running statement waits for any writer."""
        backends = {id_: Backend(id=id_, running=id_ in running) for id_ in writing}
        for id_ in running:
            if id_ not in writing:
                backends[id_] = Backend(id=id_, running=True, blocked_by=tuple(writing))
        return ProbeResult(backends=backends)
