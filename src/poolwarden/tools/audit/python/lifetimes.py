"""Decides from a constructor call's syntax how long its pool lives, and what triggers the call."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from poolwarden.tools.audit.python.modules import FunctionNode, ModuleIndex
from poolwarden.tools.audit.python.values import get_last_name
from poolwarden.tools.audit.settings import Location

_MAX_CALLER_DEPTH = 3
_ENGINE_ATTRIBUTES = ("connect", "begin", "raw_connection", "dispose", "execute", "dialect", "url")
_ENGINE_CONSUMERS = re.compile(
    r"(?:Async)?Session|inspect|create_all|drop_all|reflect|to_sql|read_sql\w*"
)
ROUTE_DECORATORS = ("route", "api_route", "get", "post", "put", "patch", "delete", "websocket")
_TRANSPARENT_DECORATOR = re.compile(r"\w*contextmanager|staticmethod|classmethod")
_STARTUP_FUNCTION = re.compile(
    r"main|lifespan|start|init|setup|wait|create_(?:app|db|table)|migrat"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@lru_cache(maxsize=1024)
def is_temporary_engine(call: ast.Call, function: FunctionNode) -> bool:
    """Whether `call` creates an engine that `function` only connects with, and then discards."""
    nodes = list(ast.walk(function))[1:]
    targets = _list_targets(call, nodes)
    if "engine" not in get_last_name(call) or [type(target) for target in targets] != [ast.Name]:
        return False
    escapes = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, *_DEFINITIONS)
    if any(isinstance(node, escapes) for node in nodes):
        return False
    local_uses: set[ast.AST] = {*targets}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr in _ENGINE_ATTRIBUTES:
            local_uses.add(node.value)
        elif (
            isinstance(node, ast.Call)
            and _ENGINE_CONSUMERS.fullmatch(get_last_name(node))
            and not _is_returned(node, nodes)
            and (get_last_name(node) == "inspect" or not _list_targets(node, nodes))
        ):
            local_uses.update(node.args, (keyword.value for keyword in node.keywords))
    name = get_last_name(targets[0])
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    is_sized = any(k.arg in (None, "pool_size", "max_overflow") for k in call.keywords)
    is_disposed = any(isinstance(n, ast.Attribute) and n.attr == "dispose" for n in nodes)
    return len(uses) > 1 and local_uses.issuperset(uses) and (is_disposed or not is_sized)


@lru_cache(maxsize=1024)
def find_global_target(call: ast.Call, function: FunctionNode) -> str:
    """The global variable that `call` is assigned to, or "". A later pool replaces its value."""
    nodes = list(ast.walk(function))
    names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    targets = (getattr(target, "id", "") for target in _list_targets(call, nodes))
    return next((name for name in targets if name in names), "")


@lru_cache(maxsize=1024)
def find_module_target(call: ast.Call, module: ast.Module) -> str:
    """The variable that a top-level `if` statement assigns `call` to, or ""."""
    nodes: list[ast.AST] = [n for s in module.body if isinstance(s, ast.If) for n in s.body]
    return next((getattr(target, "id", "") for target in _list_targets(call, nodes)), "")


@lru_cache(maxsize=1024)
def find_attribute_target(call: ast.Call, function: FunctionNode) -> str:
    """The attribute of `self` or `cls` that `call` is assigned to, or ""."""
    for target in _list_targets(call, list(ast.walk(function))):
        if isinstance(target, ast.Attribute) and getattr(target.value, "id", "") in ("self", "cls"):
            return target.attr
    return ""


def count_providers(function: FunctionNode, index: ModuleIndex, program: Collection[Path]) -> int:
    """How many providers of one dependency injection module each call `function`."""
    provider = re.compile(
        rf"(?:Factory|Singleton|Resource)\(\s*(?:creator=)?{function.name}\s*[,)]"
    )
    paths = (path for path in index.search_text(function.name) if path in program)
    return max((len(provider.findall(index.get_text(path))) for path in paths), default=0)


def is_singleton(call: ast.Call, function: FunctionNode) -> bool:
    """Whether the process keeps the pool in a global variable, or in a cache with no key."""
    is_cached_once = _is_cached(function) and not function.args.args
    return bool(find_global_target(call, function)) or is_cached_once


def is_plain_function(function: FunctionNode) -> bool:
    """Whether it is at the top of its module, and no decorator may register it."""
    decorators = map(get_last_name, function.decorator_list)
    return not function.col_offset and all(
        name.endswith(("contextmanager", "cache")) for name in decorators
    )


def find_subcommand(
    function: FunctionNode,
    path: Path,
    index: ModuleIndex,
    program: Collection[Path],
    depth: int = 0,
) -> str:
    """The name of the only command-line subcommand that runs `function`, or ""."""
    if path.parts[-3:-1] == ("management", "commands"):
        importers = index.search_text(f"commands.{path.stem}", f"'{path.stem}'", f'"{path.stem}"')
        return "" if any(p != path and p in program for p in importers) else path.stem
    for decorator in function.decorator_list:
        if get_last_name(decorator) == "command":
            users = index.get_references(path).get(function.name, ())
            if any(definitions and function not in definitions for definitions in users):
                return ""  # another function invokes it
            arguments = [*decorator.args[:1]] if isinstance(decorator, ast.Call) else []
            arguments += [k.value for k in getattr(decorator, "keywords", ()) if k.arg == "name"]
            names = (str(node.value) for node in arguments if isinstance(node, ast.Constant))
            return next(names, function.name)
    if depth == _MAX_CALLER_DEPTH or not is_plain_function(function):
        return ""
    subcommands = set()
    for caller, caller_path in _list_users(function, index, program):
        name = caller and find_subcommand(caller, caller_path, index, program, depth + 1)
        subcommands.add(name)
        if not name or len(subcommands) > 1:
            return ""
    return next(iter(subcommands), "") or ""


def is_run_for_each_request(
    function: FunctionNode, index: ModuleIndex, program: Collection[Path], depth: int = 0
) -> bool:
    """Whether a request handler or dependency calls `function`, with no cache in between."""
    decorators = [get_last_name(node) for node in function.decorator_list]
    is_handler = any(name in ROUTE_DECORATORS for name in decorators)
    if _may_store_result(function) or not (is_handler or _is_called_by_name(function, index)):
        return False
    if is_handler or not all(map(_TRANSPARENT_DECORATOR.fullmatch, decorators)):
        return is_handler
    if any(path in program for path in index.search_text(f"Depends({function.name})")):
        return True
    return depth < _MAX_CALLER_DEPTH and any(
        caller and is_run_for_each_request(caller, index, program, depth + 1)
        for caller, _ in _list_users(function, index, program)
    )


def find_transient_use(
    function: FunctionNode, index: ModuleIndex, program: Collection[Path], depth: int = 0
) -> Location | None:
    """A line that gets a new engine from `function`, or an object that has one, and discards it."""
    decorators = map(get_last_name, function.decorator_list)
    is_uncached = all(map(_TRANSPARENT_DECORATOR.fullmatch, decorators))
    if _may_store_result(function) or not (is_uncached and _is_called_by_name(function, index)):
        return None
    for caller, path in _list_users(function, index, program):
        if caller is None or _STARTUP_FUNCTION.search(caller.name) or _may_run_once(caller):
            continue
        for node in ast.walk(caller):
            match node:
                case ast.withitem(ast.Call() as call) | ast.Attribute(ast.Call() as call) if (
                    get_last_name(call) == function.name
                ):
                    return Location(str(path), call.lineno)
        if depth < _MAX_CALLER_DEPTH and (
            use := find_transient_use(caller, index, program, depth + 1)
        ):
            return use
    return None


def _is_called_by_name(function: FunctionNode, index: ModuleIndex) -> bool:
    """Whether a reference to its name is a reference to it: a method may share its name."""
    if not function.col_offset:
        return True
    return index.count_text(f"def {function.name}(") == 1 and "_" in function.name.strip("_")


@lru_cache(maxsize=256)
def list_uses(module: ast.Module) -> dict[str, list[ast.AST]]:
    """By name, the nodes that read it, import it under another name, or spell it in a string."""
    uses: dict[str, list[ast.AST]] = defaultdict(list)
    for node in ast.walk(module):
        match node:
            case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name, str()):
                uses[name].append(node)
            case ast.Constant(str(text)):
                uses[re.split("[.:]", text)[-1]].append(node)
    return uses


def _list_users(
    function: FunctionNode, index: ModuleIndex, program: Collection[Path]
) -> list[tuple[FunctionNode | None, Path]]:
    """The functions that refer to `function` by name. None stands for the top of a module."""
    return [
        (
            definitions[-1] if definitions and isinstance(definitions[-1], FunctionNode) else None,
            path,
        )
        for path in index.search_text(function.name)
        if path in program
        for definitions in index.get_references(path).get(function.name, ())
        if function not in definitions
    ]


@lru_cache(maxsize=1024)
def _may_store_result(function: FunctionNode) -> bool:
    return any(
        isinstance(node, ast.Global | ast.Nonlocal)
        or (isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Call) and get_last_name(node) in ("set", "setattr", "setdefault"))
        for node in ast.walk(function)
    )


def _is_cached(function: FunctionNode) -> bool:
    return any(get_last_name(node).endswith("cache") for node in function.decorator_list)


def _may_run_once(function: FunctionNode) -> bool:
    return _is_cached(function) or any(isinstance(node, ast.Global) for node in function.body)


def _list_targets(call: ast.Call, nodes: list[ast.AST]) -> list[ast.expr]:
    return [
        target
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign)
        and call is (node.value.value if isinstance(node.value, ast.Await) else node.value)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    ]


def _is_returned(call: ast.Call, nodes: list[ast.AST]) -> bool:
    return any(isinstance(node, ast.Return) and node.value is call for node in nodes)
