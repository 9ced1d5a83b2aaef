"""Searches the modules' text for code that opens database connections."""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.pool_calls import (
    CONSTRUCTOR_NAME,
)
from poolwarden.tools.audit.settings import Location, Unknown

_LIBRARY_WORDS = (
    "sqlalchemy",
    "sqlmodel",
    "psycopg",
    "asyncpg",
    "aiopg",
    "mysql",
    "asyncmy",
    "poolwarden",
)
_CONSTRUCTOR_WORDS = (
    "_engine",
    "engine_from_config",
    "SQLAlchemy",
    "create_pool",
    "Pool",
    "Database(",
    "db_url=",
)
_CONSTRUCTOR_CALL = re.compile(
    rf"\b({CONSTRUCTOR_NAME.pattern})(?:\[[^()\n]*\])?(?:\(| as |\):)"
    rf"|partial\(\s*(?:\w+\.)*(?:{CONSTRUCTOR_NAME.pattern}),"
)
_DATABASES_IMPORT = re.compile(r"^[ \t]*(?:from|import) databases\b", re.MULTILINE)
DRIVER_MODULES = r"psycopg2?|asyncpg|aiopg|pg8000|pymysql|MySQLdb|mysql\.connector|aiomysql|asyncmy"
"""A pattern for the modules that have a `connect()` function."""
_DRIVER_IMPORT = re.compile(
    rf"^[ \t]*(?:from|import) ({DRIVER_MODULES}|peewee|playhouse|tortoise|databases|gino|pony"
    r"|piccolo|prisma|sqlalchemy|advanced_alchemy|sqla_wrapper|flask_mysqldb|flaskext\.mysql"
    r"|mariadb|pyodbc|asyncpgsa|ormar)\b",
    re.MULTILINE,
)
_DRIVER_WORDS = (
    *_LIBRARY_WORDS,
    "MySQLdb",
    "pg8000",
    "peewee",
    "playhouse",
    "tortoise",
    "databases",
    "gino",
    "pony",
    "piccolo",
    "prisma",
    "advanced_alchemy",
    "sqla_wrapper",
    "mariadb",
    "pyodbc",
    "ormar",
)
_CONNECTION_CALL = re.compile(
    r"^[^#\n]*?\b(?:(\w+)\.(?:create_pool|connect)|Tortoise\.init|register_tortoise"
    r"|RegisterTortoise)\(",
    re.MULTILINE,
)
_CONNECTION_CLASSES = ("Connection", "AsyncConnection")
_UNBOUND_EXTENSION = re.compile(r"^(\w+)(?:: *\w+)? *= *SQLAlchemy\(\)", re.MULTILINE)
_CELERY_DATABASE_URL = re.compile(r"\b(?:db|sqla|sqlalchemy)\+(?:postgres|mysql|mariadb)")
_CELERY_DATABASE_CODE = re.compile(
    r"""^[^#\n]*?["']db\+(?:postgres|mysql|mariadb|\{|["'])""", re.MULTILINE
)
_LIBRARY_ENGINES = (
    *("PGVector", "PGVectorStore.from_params", "PGEngine.from_connection_string", "PgVector"),
    *("SQLDatabase.from_uri", "SQLChatMessageHistory", "SQLRecordManager", "PostgresDb"),
    *("DatabaseSessionService", "SQLAlchemyDataStore", "PsycopgConnector", "dataset.connect"),
    *("SQLAlchemyAsyncConfig", "SQLAlchemySyncConfig", "records.Database"),
    "SQLAlchemySession.from_url",
)
"""Calls that create a pool inside a library, unless they are given an engine."""
_LIBRARY_ENGINE_CALL = re.compile(
    rf"^[^#\n]*?\b(?<!class )({'|'.join(map(re.escape, _LIBRARY_ENGINES))})\("
    r"(?![^)]{0,500}engine\b|[^)]{0,500}engine_instance)",
    re.MULTILINE,
)
_LIBRARY_CLIENT_CALL = re.compile(
    r"\b((?:Async)?(?:Postgre|MySQL)\w{1,40})(?<!Dsn)\([^)]{0,300}?"
    r"\b(?:dsn|conninfo|connection_string|(?:db_)?ur[il])="
)


def find_pool_modules(index: ModuleIndex) -> list[Path]:
    """The modules whose text suggests a call to a pool's constructor."""

    def has_constructor_call(path: Path) -> bool:
        text = index.get_text(path)
        if path.name == "env.py" and "alembic" in text:  # only `alembic` runs it
            return False
        if " databases" in text and _DATABASES_IMPORT.search(text):
            return "Database(" in text
        if "db_url=" in text and re.search(r"from fastapi_(?:async_)?sqlalchemy", text):
            return True
        if not any(word in text for word in _LIBRARY_WORDS):
            return False
        call_count = sum(match[1] != "Database" for match in _CONSTRUCTOR_CALL.finditer(text))
        return call_count > len(list_unbound_extensions(index, path))

    return list(filter(has_constructor_call, index.search_text(*_CONSTRUCTOR_WORDS)))


def list_unbound_extensions(index: ModuleIndex, path: Path) -> list[Location]:
    """The `SQLAlchemy()` calls whose result no code can bind to an application."""
    text = index.get_text(path)
    return [
        _locate_match(path, match)
        for match in _UNBOUND_EXTENSION.finditer(text)
        if not _may_bind_extension(index.parse_module(path), match[1])
        and not index.is_name_imported(match[1], path)
    ]


def _may_bind_extension(module: ast.Module | None, name: str) -> bool:
    """Whether `module` calls `name.init_app`, or passes `name` on."""
    nodes = list(ast.walk(module)) if module else []
    owners = {n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr != "init_app"}
    return any(
        isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load) and n not in owners
        for n in nodes
    )


def find_driver_use(index: ModuleIndex, modules: Collection[Path]) -> tuple[str, Location] | None:
    """An imported driver's name, with its first connection call, or else its import."""
    first_import = None
    for path in index.search_text(*_DRIVER_WORDS):
        text = index.get_text(path)
        imports = _DRIVER_IMPORT.finditer(text) if path in modules else ()
        if match := next((m for m in imports if _is_import_used(index, path, m[1])), None):
            first_import = first_import or (match[1], _locate_match(path, match))
            for call in _CONNECTION_CALL.finditer(text):
                owner = (call[1] or "tortoise").lower()
                if match[1].lower().endswith(owner) or call[1] in _CONNECTION_CLASSES:
                    return match[1], _locate_match(path, call)
    return first_import


def _is_import_used(index: ModuleIndex, path: Path, driver: str) -> bool:
    """Whether any code can read a name that `path` imports from `driver`."""
    module = index.parse_module(path)
    names = [
        alias.asname or alias.name.partition(".")[0]
        for node in (ast.walk(module) if module else ())
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).startswith(driver)
    ]
    references = index.get_references(path)
    return module is None or any(
        name == "*" or name in references or index.is_name_imported(name, path) for name in names
    )


def iter_library_pools(
    index: ModuleIndex, modules: Collection[Path], environment: Environment
) -> Iterator[Unknown]:
    """An unknown for each library that is configured to create its own engine."""
    celery_message = "Celery's database backend opens connections that were not counted"
    for variable in environment.list_variables():
        if _CELERY_DATABASE_URL.match(variable.text):
            yield Unknown(celery_message, variable.location)
    for path in index.search_text("db+"):
        is_loaded = path in modules or path.name.startswith("celeryconfig")
        if index.tree.is_development_file(path):
            continue
        if is_loaded and (match := _CELERY_DATABASE_CODE.search(index.get_text(path))):
            yield Unknown(celery_message, _locate_match(path, match))
    for path in index.search_text("Postgre", "MySQL"):
        for match in _LIBRARY_CLIENT_CALL.finditer(index.get_text(path)) if path in modules else ():
            if not index.search_text(f"class {match[1]}"):
                message = f"{match[1]}() opens connections that were not counted"
                yield Unknown(message, _locate_match(path, match))
    for path in index.search_text(*_LIBRARY_ENGINES):
        if path in modules and (match := _LIBRARY_ENGINE_CALL.search(index.get_text(path))):
            message = f"{match[1]}() opens connections that were not counted"
            yield Unknown(message, _locate_match(path, match))


def _locate_match(path: Path, match: re.Match[str]) -> Location:
    return Location(str(path), match.string.count("\n", 0, match.start()) + 1)
