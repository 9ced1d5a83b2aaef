"""What a pool knows about its MySQL or MariaDB server."""

from typing import Any, cast

from poolwarden.config import Config
from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.connections.server_state import ServerState
from poolwarden.drivers.mysql.grammar import GRAMMAR


class MysqlServer(ServerState):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name, GRAMMAR)
        self.is_mariadb = False
        self.processlist_table = "information_schema.processlist"
        self.diagnostics_in_use = 0  # the READS_DIAGNOSTICS effects of any statement so far
        self.has_session_view = False  # a view reads the session's identity or diagnostics
        self.has_session_routine = False  # a trigger or routine does, or cannot be read
        self.abandoned: dict[int, Any] = {}  # `backend_start` by backend id


def get_server(connection: DriverConnection) -> MysqlServer:
    return cast(MysqlServer, connection.server)
