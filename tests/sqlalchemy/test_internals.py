"""SQLAlchemy still has each private name that the integration uses."""

import inspect
import re
from pathlib import Path

import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.connectors.asyncio import AsyncAdapt_dbapi_connection
from sqlalchemy.dialects.postgresql import asyncpg, psycopg
from sqlalchemy.ext.asyncio.base import StartableContext

from poolwarden.sqlalchemy import internals

BASE_CLASSES = {
    "pool": sqlalchemy.QueuePool,
    "fairy": internals.ConnectionFairy,
    "record": internals.ConnectionRecord,
    "adapter": AsyncAdapt_dbapi_connection,
    "psycopg_cursor": psycopg.AsyncAdapt_psycopg_cursor,
    "asyncpg_adapter": asyncpg.AsyncAdapt_asyncpg_connection,
}


@pytest.mark.parametrize("kind", internals.INHERITED_NAMES)
def test_base_class_has_inherited_names(kind):
    base_class = BASE_CLASSES[kind]
    instance = base_class(object) if kind == "pool" else base_class
    names = internals.INHERITED_NAMES[kind].split()
    assert [name for name in names if not hasattr(instance, name)] == []


def test_methods_found_by_frame_have_expected_names_and_variables():
    for method, variables in [
        (orm.SessionTransaction._connection_for_bind, {"self", "conn"}),
        (orm.SessionTransaction.close, {"self", "connection"}),
        (orm.Session._close_impl, {"self", "invalidate", "is_reset"}),
        (StartableContext.__aenter__, {"self"}),
    ]:
        code = inspect.unwrap(method).__code__
        assert variables <= set(code.co_varnames)
        assert f'"{code.co_qualname}"' in inspect.getsource(internals)


@pytest.mark.parametrize("name", ["close", "reset", "invalidate"])
def test_session_method_calls_close_hook(name):
    session, calls = orm.Session(), []
    internals.set_close_hook(session, lambda invalidate, is_reset=False: calls.append(invalidate))
    getattr(session, name)()
    assert calls == [name == "invalidate"]


def test_accessors_read_a_stock_engine(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/a.db", execution_options={"a": 1})
    assert internals.get_execution_options(engine) == {"a": 1}
    assert internals.get_connect_arguments(engine.pool._creator)[0] == (f"{tmp_path}/a.db",)
    with engine.connect() as conn:
        assert isinstance(internals.get_record(conn), internals.ConnectionRecord)
        assert internals.ping_connection(engine.dialect, conn.connection.dbapi_connection)
        assert not internals.has_used_savepoint(conn)
        conn.begin_nested()
        assert internals.has_used_savepoint(conn)
        with pytest.raises(sqlalchemy.exc.OperationalError, match="refused"):
            try:
                raise engine.dialect.loaded_dbapi.OperationalError("refused")
            except Exception as error:
                internals.raise_connect_error(conn, error)
    engine.dispose()


def test_only_internals_imports_private_names():
    package = Path(internals.__file__).parent
    private_import = re.compile(r"from sqlalchemy\S* import (?:\([^)]*|[^\n]*)\b_\w")
    modules = [
        path.name for path in package.rglob("*.py") if private_import.search(path.read_text())
    ]
    assert modules == ["internals.py"]


def test_sqla_logger_namespace_gives_queue_pools_logger():
    engine = sqlalchemy.create_engine("postgresql://app@127.0.0.1/shop?plugin=poolwarden")
    assert engine.pool.logger.name == sqlalchemy.QueuePool(object).logger.name
