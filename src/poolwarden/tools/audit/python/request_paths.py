"""Decides from references between definitions whether requests can use a `NullPool` engine."""

import ast
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Literal

from poolwarden.tools.audit.python.lifetimes import ROUTE_DECORATORS
from poolwarden.tools.audit.python.modules import FunctionNode, ModuleIndex
from poolwarden.tools.audit.python.values import get_last_name

type Usage = Literal["requests", "background", "unknown"]

_MAX_STATEMENTS = 300
_JOB_DECORATORS = frozenset({"task", "shared_task", "periodic_task", "actor", "command"})
_HANDLER_DECORATORS = frozenset({*ROUTE_DECORATORS, "middleware", "exception_handler"})
_REGISTRATIONS = frozenset(
    {"Depends", "Security", "Provide", "Route", "WebSocketRoute", "Middleware", "GraphQLRouter"}
    | {"add_api_route", "add_route", "add_middleware", "include_router"}
)


def find_null_pool_usage(index: ModuleIndex, modules: Collection[Path]) -> Usage:
    """Follows references from `NullPool` outward. `background` means only tasks and commands."""
    pending = list(_iter_users("NullPool", None, index, modules))
    visited = set(pending)
    usage: Usage = "background" if pending else "requests"
    for path, statement in pending:
        decorators = set(map(get_last_name, getattr(statement, "decorator_list", ())))
        if decorators & _JOB_DECORATORS or _is_main_block(statement):
            continue
        if _serves_requests(statement) or len(pending) > _MAX_STATEMENTS:
            return "requests"
        names = _list_bound_names(statement)
        is_registered = any(not name.endswith(("contextmanager", "cache")) for name in decorators)
        if is_registered or not names or "lifespan" in names:
            usage = "unknown"
        for name in names - {"lifespan"}:
            users = [u for u in _iter_users(name, path, index, modules) if u not in visited]
            visited.update(users)
            pending += users
    return usage


def _iter_users(
    name: str, owner: Path | None, index: ModuleIndex, modules: Collection[Path]
) -> Iterator[tuple[Path, ast.stmt]]:
    """The top-level statements that read `name`, in the modules that import `owner`."""
    for path in index.search_text(name):
        if path in modules and (owner is None or owner in index.find_reachable([path])):
            module = index.parse_module(path)
            statements = module.body if module else ()
            yield from ((path, node) for node in statements if name in _list_read_names(node))


@lru_cache(maxsize=8192)
def _list_read_names(statement: ast.stmt) -> set[str]:
    return {
        node.name if isinstance(node, ast.alias) else get_last_name(node)
        for node in ast.walk(statement)
        if (isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load))
        or (isinstance(node, ast.alias) and node.asname)
    }


def _list_bound_names(statement: ast.stmt) -> set[str]:
    """The names through which other code can get what `statement` creates."""
    names, is_definition = set(), isinstance(statement, FunctionNode | ast.ClassDef)
    for node in ast.walk(statement):
        if isinstance(node, FunctionNode | ast.ClassDef):
            if node is statement or not is_definition:
                names.add(node.name)
        elif isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.alias) and node.asname:
            names.add(node.asname)
        elif (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not is_definition
        ):
            names.add(get_last_name(node))
    return names


def _serves_requests(statement: ast.stmt) -> bool:
    return any(
        not _HANDLER_DECORATORS.isdisjoint(map(get_last_name, getattr(node, "decorator_list", ())))
        or (isinstance(node, ast.Call) and get_last_name(node) in _REGISTRATIONS)
        for node in ast.walk(statement)
    )


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test)
