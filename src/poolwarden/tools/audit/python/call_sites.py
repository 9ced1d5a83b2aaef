"""Drives the interpreter to each statement in a program that mentions a given name."""

import ast
import re
from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from pathlib import Path

from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.modules import FunctionNode, ModuleIndex
from poolwarden.tools.audit.python.values import get_last_name

_MAX_CALLER_DEPTH = 4
_MAX_CALLERS = 20


def visit_mentions(
    interpreter: Interpreter,
    pattern: re.Pattern[str],
    paths: Collection[Path],
    program: Collection[Path],
) -> None:
    """Interpret each function in `paths` that uses a name matching `pattern`.

    Its callers in `program` run first, so that its parameters have their real values.
    """
    visited: set[ast.AST] = set()
    for path in paths:
        with interpreter.index.tree.isolate_errors(path):
            _visit_file(interpreter, pattern, path, program, 0, visited)


def _visit_file(
    interpreter: Interpreter,
    pattern: re.Pattern[str],
    path: Path,
    program: Collection[Path],
    depth: int,
    visited: set[ast.AST],
) -> None:
    index = interpreter.index
    module = index.parse_module(path)
    if module is None:
        return
    aliases = {alias for name, alias in _list_aliases(module) if pattern.fullmatch(name)}
    mentions = {
        definitions: name
        for name, occurrences in index.get_mentions(path).items()
        if name in aliases or pattern.fullmatch(name)
        for definitions in occurrences
    }
    for definitions in sorted(mentions, key=lambda nodes: [node.lineno for node in nodes]):
        interpreter.load_module(path)
        function = definitions[-1] if definitions else None
        if not isinstance(function, FunctionNode):
            continue
        if depth and len(definitions) == 1 and pattern.fullmatch(function.name):
            continue  # a wrapper that is named like its callee is not one of its own callers
        is_method = len(definitions) > 1 and isinstance(definitions[-2], ast.ClassDef)
        names = [function.name] if function.name != "__init__" else []
        if is_method and (not depth or not names):  # the constructor's arguments set attributes
            names.insert(0, definitions[-2].name)
        if (
            depth < _MAX_CALLER_DEPTH
            and function not in visited
            and _depends_on_caller(function, mentions[definitions] if depth else None)
        ):
            visited.add(function)
            for name in names:
                callers = (p for p in index.search_text(f"{name}(") if p in program)
                callers = (p for p in callers if _may_refer_to(p, path, index))
                for caller in islice(callers, _MAX_CALLERS):
                    name_pattern = re.compile(re.escape(name))
                    _visit_file(interpreter, name_pattern, caller, program, depth + 1, visited)
        if function not in interpreter.called_functions:
            interpreter.run_function(path, definitions, reuses_instances=not depth)


def _may_refer_to(path: Path, target: Path, index: ModuleIndex) -> bool:
    """Whether `path` is `target`, or imports it directly or through one other module."""
    imports = index.list_imports(path)
    return target in (path, *imports) or any(target in index.list_imports(p) for p in imports)


@lru_cache(maxsize=4096)
def _list_aliases(module: ast.Module) -> list[tuple[str, str]]:
    """Each imported name with its `as` name, and each base class with its subclass."""
    aliases = []
    pending: list[ast.AST] = [module]
    for node in pending:
        if isinstance(node, ast.ImportFrom):
            aliases += [(alias.name, alias.asname) for alias in node.names if alias.asname]
        elif isinstance(node, ast.ClassDef):
            aliases += [(get_last_name(base), node.name) for base in node.bases]
        for field in ("body", "orelse", "handlers"):
            pending += getattr(node, field, ())
    return aliases


@lru_cache(maxsize=4096)
def _depends_on_caller(function: FunctionNode, callee: str | None) -> bool:
    """Whether `function` has parameters, and uses one in a call to `callee` if that is given."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    if callee is None:
        return bool(parameters)
    return any(
        isinstance(node, ast.Name)
        and node.id in parameters
        and (argument is not call.func or node.id not in ("self", "cls"))
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and get_last_name(call) == callee
        for argument in (call.func, *call.args, *call.keywords)
        for node in ast.walk(argument)
    )
