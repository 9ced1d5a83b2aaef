"""The private names of SQLAlchemy that this integration depends on.

`pyproject.toml` bounds SQLAlchemy's version, and `tests/sqlalchemy/test_internals.py` fails if one
of these names goes. Other modules use a private name only as an inherited member of a class that
they extend, and `INHERITED_NAMES` lists those.
"""

import inspect
from operator import attrgetter
from types import FrameType
from typing import Any, Final

from sqlalchemy.engine import Connection, Engine
from sqlalchemy.pool.base import _ConnectionFairy, _ConnectionRecord, _finalize_fairy, reset_commit

__all__ = ["ConnectionFairy", "ConnectionRecord", "finalize_fairy", "reset_commit"]

ConnectionFairy = _ConnectionFairy
ConnectionRecord = _ConnectionRecord
finalize_fairy: Final = _finalize_fairy

INHERITED_NAMES: Final = {
    "pool": "_close_connection _creator _dialect _do_return_conn _invalidate _invalidate_time "
    "_invoke_creator _is_asyncio _max_overflow _orig_logging_name _pre_ping _recycle "
    "_reset_on_return _should_log_debug _timeout",
    "fairy": "_checkin _connection_record _counter _echo _finalizer _pool",
    "record": "_ConnectionRecord__pool _soft_invalidate_time",
    "adapter": "_connection _execute_mutex _handle_exception",
    "psycopg_cursor": "_aenter_cursor",
    "asyncpg_adapter": "_check_type_cache_invalidation _invalidate_schema_cache_asof _prepare "
    "_prepared_statement_cache _prepared_statement_name_func _start_transaction _transaction",
}

# SQLAlchemy passes a pool nothing about its caller, so the pool reads the caller's frames.
RAW_CONNECTION_CODE: Final = inspect.unwrap(Engine.raw_connection).__code__
ENGINE_CONNECT_CODE: Final = inspect.unwrap(Engine.connect).__code__
CONNECTION_INIT_CODE: Final = inspect.unwrap(Connection.__init__).__code__
REVALIDATE_CODE: Final = inspect.unwrap(Connection._revalidate_connection).__code__
ASYNC_ENTER_QUALNAME: Final = "StartableContext.__aenter__"
_ENGINE_MODULES: Final = ("sqlalchemy.engine.create", "sqlalchemy.engine.default")
_SESSION_MODULE: Final = "sqlalchemy.orm.session"

# `get_execution_options()` would add a Python call (benchmark: checkout).
get_execution_options: Final = attrgetter("_execution_options")


def get_connect_arguments(creator: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Return the arguments that `creator` passes to the driver, or None for a custom creator."""
    if getattr(creator, "__module__", None) != "sqlalchemy.engine.create":
        return None
    variables = inspect.getclosurevars(creator).nonlocals
    return tuple(variables["cargs_tup"]), variables["cparams"]


def fire_connect_events(dispatch: Any, dbapi_connection: object, record: object) -> None:
    if dispatch.first_connect:
        first_connect = dispatch.first_connect.for_modify(dispatch)
        first_connect.exec_once_unless_exception(dbapi_connection, record)
    dispatch.connect.for_modify(dispatch)._exec_w_sync_on_first_run(dbapi_connection, record)


def has_only_builtin_connect_listeners(dispatch: Any) -> bool:
    """Return whether `create_engine` has registered every listener of a new connection."""

    def get_module(listener: Any) -> object:
        if getattr(listener, "__qualname__", None) == "only_once.<locals>.go":
            listener = inspect.getclosurevars(listener).nonlocals["fn"]
        return getattr(listener, "__module__", None)

    listeners = (*dispatch.first_connect, *dispatch.connect)
    return all(get_module(listener) in _ENGINE_MODULES for listener in listeners)


def ping_connection(dialect: Any, dbapi_connection: object) -> bool:
    """Run the dialect's ping. A failure fires `handle_error` with `is_pre_ping` set."""
    return bool(dialect._do_ping_w_event(dbapi_connection))


def raise_connect_error(connection: Connection, error: Exception) -> None:
    """Fire `handle_error` for the driver's `error`, and raise SQLAlchemy's wrapper of it."""
    connection._handle_dbapi_exception_noconnection(error, connection.dialect, connection.engine)


def has_used_savepoint(connection: Any) -> bool:
    return bool(connection._Connection__savepoint_seq)


def get_record(connection: Connection) -> object:
    fairy: Any = connection.connection
    return fairy._connection_record


def _is_session_frame(frame: FrameType, qualname: str) -> bool:
    return frame.f_code.co_qualname == qualname and frame.f_globals["__name__"] == _SESSION_MODULE


def find_acquiring_session(frame: FrameType | None) -> Any:
    """Return the `Session` that the checkout called from `frame` is for, if any."""
    is_in_connection_init = False
    while frame is not None:
        if frame.f_code is CONNECTION_INIT_CODE or frame.f_code is RAW_CONNECTION_CODE:
            if is_in_connection_init:
                return None  # a listener of the Session's checkout makes one of its own
            is_in_connection_init = frame.f_code is CONNECTION_INIT_CODE
        elif _is_session_frame(frame, "SessionTransaction._connection_for_bind"):
            variables = frame.f_locals
            # `conn` is assigned before `after_begin` listeners run.
            if is_in_connection_init and "conn" not in variables:
                return variables["self"].session
            return None
        frame = frame.f_back
    return None


def find_releasing_session(frame: FrameType | None, connection: object) -> Any:
    """Return the `Session` whose transaction closes `connection`, unless it is closing too."""
    session = None
    while frame is not None:
        if session is None:
            is_close = _is_session_frame(frame, "SessionTransaction.close")
            if is_close and frame.f_locals.get("connection") is connection:
                session = frame.f_locals["self"].session
        elif _is_session_frame(frame, "Session._close_impl") and frame.f_locals["self"] is session:
            return None
        frame = frame.f_back
    return session


def close_session(session: Any, *args: Any, **kwargs: Any) -> None:
    """Run the common part of `close()`, `reset()` and `invalidate()`, bypassing the close hook."""
    type(session)._close_impl(session, *args, **kwargs)


def get_close_hook(session: object) -> Any:
    return vars(session).get("_close_impl")


def set_close_hook(session: Any, hook: object) -> None:
    """Call `hook` in place of `close_session`, on this instance only. No event reports a close."""
    session._close_impl = hook


def remove_close_hook(session: object) -> None:
    vars(session).pop("_close_impl", None)
