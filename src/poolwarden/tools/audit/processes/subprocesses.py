"""The command lines that a Python script passes to `subprocess`, `os.system` or `os.exec*`."""

import ast
import re
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, cast

from poolwarden.tools.audit.targets import UNRESOLVED

ARGUMENTS = '"$@"'
"""Stands for `sys.argv[1:]`."""
_FUNCTION = re.compile(
    r"subprocess\.(?:run|call|check_call|check_output)|(?:subprocess\.)?Popen|os\.system"
    r"|(?:os\.)?exec[lv]p?e?"
)
_CONTROL_FLOW = (ast.If, ast.For, ast.While, ast.Match, ast.ExceptHandler, ast.ListComp)
_MAX_LENGTH = 2000


class SubprocessCall(NamedTuple):
    script: str
    """The equivalent shell command, with `UNRESOLVED` for each value that is not constant."""
    line: int
    is_conditional: bool
    """It is in a branch, a loop, or a function that the module never references."""


class _Assignment(NamedTuple):
    line: int
    block_end: int
    """The last line of the block that holds it."""
    value: ast.expr | None
    """None for a modification, such as `append`."""


@lru_cache(maxsize=1000)
def list_subprocess_calls(code: str) -> list[SubprocessCall]:
    if not re.search(r"subprocess|os\.system|exec[lv]", code):
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_CallFinder(ast.parse(code)).iter_calls())
    except SyntaxError, RecursionError, MemoryError:
        return []  # the module index reports the file


class _CallFinder:
    def __init__(self, module: ast.Module) -> None:
        self._module = module
        self._assignments: dict[str, list[_Assignment]] = defaultdict(list)
        self._references = {"handle", "main"}
        for node in ast.walk(module):
            if isinstance(node, ast.Name | ast.Attribute):
                self._references.add(node.id if isinstance(node, ast.Name) else node.attr)
            for name in ("body", "orelse", "finalbody"):
                block = getattr(node, name, None)
                for statement in block if isinstance(block, list) else ():
                    self._add_assignment(
                        statement, cast("list[ast.stmt]", block)[-1].end_lineno or 0
                    )

    def _add_assignment(self, statement: ast.stmt, block_end: int) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                assignment = _Assignment(statement.lineno, block_end, value)
            case ast.AugAssign(ast.Name(name)) | ast.Expr(
                ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" | "insert"))
            ):
                assignment = _Assignment(statement.lineno, block_end, None)
            case _:
                return
        self._assignments[name].append(assignment)

    def _find_value(self, name: str, line: int) -> ast.expr | None:
        """The only value of `name`, or the latest one if its block also holds `line`."""
        assignments = self._assignments[name]
        if len(assignments) == 1:
            return assignments[0].value
        latest = max((a for a in assignments if a.line < line), key=lambda a: a.line, default=None)
        return latest.value if latest and line <= latest.block_end else None

    def iter_calls(self) -> Iterator[SubprocessCall]:
        pending: list[tuple[ast.AST, bool]] = [(self._module, False)]
        while pending:
            node, is_conditional = pending.pop()
            if isinstance(node, ast.Call) and _FUNCTION.fullmatch(name := ast.unparse(node.func)):
                operands = node.args[1:] if "exec" in name else node.args
                if operands := operands or [k.value for k in node.keywords if k.arg == "args"]:
                    command = ast.List(operands) if "execl" in name else operands[0]
                    yield SubprocessCall(self._format_command(command), node.lineno, is_conditional)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                is_conditional |= node.name not in self._references
            elif isinstance(node, _CONTROL_FLOW):
                is_conditional |= not (
                    isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
                )
            pending += [(c, is_conditional) for c in reversed(list(ast.iter_child_nodes(node)))]

    def _format_command(self, node: ast.expr, depth: int = 0) -> str:
        def format_child(child: ast.expr) -> str:
            return self._format_command(child, depth + 1)[:_MAX_LENGTH]

        match node:
            case ast.Constant(value):
                return str(value)
            case ast.Attribute(_, "executable"):
                return "python"
            case ast.Subscript() if re.fullmatch(r"(?:sys\.)?argv\[1:\]", ast.unparse(node)):
                return ARGUMENTS
            case _ if depth > 5:
                pass
            case ast.Name(name) if assigned := self._find_value(name, node.lineno):
                return format_child(assigned)
            case ast.List(items) | ast.Tuple(items):
                return " ".join(
                    format_child(item.value)
                    if isinstance(item, ast.Starred)
                    else shlex.quote(format_child(item))
                    for item in items[:50]
                )
            case ast.JoinedStr(parts):
                return "".join(map(format_child, parts[:50]))
            case ast.BinOp(left, ast.Add(), right):
                is_list = isinstance(left, ast.List) or isinstance(right, ast.List | ast.Subscript)
                return (" " if is_list else "").join(map(format_child, (left, right)))
            case (
                ast.FormattedValue(value)
                | ast.Call(ast.Attribute(ast.Name("shlex"), "split") | ast.Name("str"), [value])
                | ast.Call(ast.Attribute(value, "split"))
            ):
                return format_child(value)
        return UNRESOLVED
