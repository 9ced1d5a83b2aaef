"""mysqlclient, where the pool has its connection parameters, as it has under Django.

This is the generic DB-API driver with a session reset. mysqlclient has no COM_RESET_CONNECTION, so
the reset is COM_CHANGE_USER, which logs in again over the same socket and needs the password.
"""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Final, cast

from poolwarden.config import Config
from poolwarden.connections.driver_connection import (
    DriverConnection,
    classify_members,
    strip_wrappers,
)
from poolwarden.connections.server_state import HiddenFunction, ServerState
from poolwarden.drivers.dbapi import DbapiConnection, GenericDialect, GenericServer
from poolwarden.drivers.mysql import errors

# An option file may hold the password or an `init_command`.
_OPTION_FILE_PARAMETERS: Final = ("read_default_file", "read_default_group")
_LOGIN_ONLY_FLAGS: Final = 0x100 | 0x400  # CLIENT_IGNORE_SPACE and CLIENT_INTERACTIVE
_NOT_REFUSALS: Final = errors.NOT_NOW | {2014}  # 2014: a result is still unread


class _Server(GenericServer):
    has_refused_login = False  # repeating a refused COM_CHANGE_USER could lock the account


class MysqlclientDialect(GenericDialect):
    def create_server_state(self, config: Config, name: str) -> ServerState:
        server = _Server(config, name, self.grammar)
        # The catalog is not scanned, so any write may have fired a trigger.
        server.hidden_function = HiddenFunction("a trigger", on_read=False)
        server.update_implied_effects()
        return server

    async def set_up(self, connection: DriverConnection) -> None:
        await super().set_up(connection)
        server = cast(_Server, connection.server)
        [(has_init_connect,)] = await connection.fetch_rows("SELECT @@init_connect <> ''")
        server.can_reset = not has_init_connect and not server.has_refused_login

    async def reset(self, connection: DriverConnection, *, precautionary: bool = False) -> None:
        server = cast(_Server, connection.server)
        connection = cast(MysqlclientConnection, connection)
        try:
            connection.repeat_login()
        except Exception as error:
            number = errors.get_error_number(error)
            is_transient = errors.is_connection_lost(error) or number in _NOT_REFUSALS
            # MariaDB delays its refusal by 1 s, so `validation_timeout` may expire first.
            if connection.abort_reason or not is_transient:
                server.has_refused_login, server.can_reset = True, False
            raise
        await connection.repeat_setup()


class MysqlclientConnection(DbapiConnection):
    dialect = MysqlclientDialect()
    members: ClassVar = DbapiConnection.members | classify_members(invalidates="set_server_option")

    def __init__(self, outer: Any, parameters: Mapping[str, Any]) -> None:
        """`parameters` are the keyword arguments of the `connect` that returned `outer`."""
        super().__init__(strip_wrappers(outer))
        self.outer = outer
        self._parameters = dict(parameters)
        self._character_set = parameters.get("charset") or self.raw.character_set_name()

    def create_own_cursor(self) -> Any:
        return self.raw.cursor(self.raw.default_cursor)

    async def enable_autocommit(self) -> None:
        if self.get_status() or not (self._autocommits and self.raw.get_autocommit()):
            await super().enable_autocommit()

    def save_attributes(self) -> Any:
        names = *vars(self.raw), "converter"  # a field of the extension type
        return super().save_attributes(), {
            name: copy.copy(getattr(self.raw, name)) for name in names
        }

    def restore_attributes(self, saved: Any) -> None:
        autocommits, values = saved
        super().restore_attributes(autocommits)
        for name, value in values.items():
            setattr(self.raw, name, copy.copy(value))

    def repeat_login(self) -> None:
        parameters = self._parameters
        password = parameters.get("passwd", parameters.get("password", ""))
        database = parameters.get("db", parameters.get("database"))
        self.raw.change_user(parameters["user"], password, *([database] if database else ()))

    async def repeat_setup(self) -> None:
        """Run what `connect` runs after the login, in its order, and then `replay`."""
        raw, parameters = self.raw, self._parameters
        if init_command := parameters.get("init_command"):
            await self.run(init_command)
        raw.set_character_set(self._character_set, parameters.get("collation"))
        if sql_mode := parameters.get("sql_mode"):
            raw.set_sql_mode(sql_mode)
        raw.autocommit(True)
        for sql in self.replay or ():
            await self.run(sql)


def can_repeat_login(parameters: Mapping[str, Any]) -> bool:
    """Return whether the keyword arguments of `connect` determine the whole session."""
    return (
        "user" in parameters
        and not any(name in parameters for name in _OPTION_FILE_PARAMETERS)
        and not parameters.get("client_flag", 0) & _LOGIN_ONLY_FLAGS
    )
