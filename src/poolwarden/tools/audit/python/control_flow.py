"""Facts that the syntax of conditions, patterns and loops gives."""

import ast
from functools import lru_cache

from poolwarden.tools.audit.python.values import (
    Value,
    get_default_truth,
    get_last_name,
    get_truth,
    is_constant,
    iter_options,
    merge_values,
)


def narrow_variables(test: ast.expr, truth: bool, variables: dict[str, Value]) -> None:
    """Remove the options of a tested variable that contradict `test` having the value `truth`."""
    is_none_test = False
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return narrow_variables(operand, not truth, variables)
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
            is_none_test, truth = True, truth == isinstance(test.ops[0], ast.IsNot)
            test = test.left
    test = test.target if isinstance(test, ast.NamedExpr) else test
    if isinstance(test, ast.Name) and test.id in variables:
        options = [
            option
            for option in iter_options(variables[test.id])
            if not is_constant(option.data)
            or (option.data is not None if is_none_test else bool(option.data)) == truth
        ]
        variables[test.id] = merge_values(options or [variables[test.id]])
    return None


def decide_condition(test: ast.expr, value: Value) -> bool | None:
    """An undecided test for SQLite selects the server's arm, unless the files select SQLite."""
    if (truth := get_truth(value)) is not None:
        return truth
    truth = _get_server_truth(test)
    return truth if get_default_truth(value) in (truth, None) else None


def _get_server_truth(test: ast.expr) -> bool | None:
    """The result of a test for SQLite when the database is a server. None for any other test."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return None if (truth := _get_server_truth(operand)) is None else not truth
        case (
            ast.Call(func=ast.Attribute(attr="startswith"), args=[ast.Constant(value=str(text))])
            | ast.Compare(left=ast.Constant(value=str(text)), ops=[ast.In() | ast.NotIn()])
            | ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=str(text))])
        ) if text.startswith("sqlite"):
            return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotIn | ast.NotEq)
    return False if get_last_name(test).lstrip("_").lower() == "is_sqlite" else None


def is_setting_test(test: ast.expr) -> bool:
    """Whether `test` reads only constants, settings and the environment, and no mutable state."""
    match test:
        case ast.UnaryOp(operand=operand):
            return is_setting_test(operand)
        case ast.Compare(left=left, comparators=[ast.Constant(value=str())]):
            return is_setting_test(left)
        case ast.Call(func=function):
            return ast.unparse(function) in ("os.getenv", "os.environ.get")
        case ast.Attribute(value=ast.Name(id="settings" | "config")):
            return True
    return isinstance(test, ast.Name) and test.id.isupper() and not test.id.startswith("_")


def match_pattern(pattern: ast.pattern, subject: Value) -> bool | None:
    """None unless `pattern` is a wildcard, or both it and `subject` are constants."""
    match pattern:
        case ast.MatchAs(pattern=None):
            return True
        case ast.MatchOr(patterns=patterns):
            results = {match_pattern(alternative, subject) for alternative in patterns}
            return True if True in results else None if None in results else False
        case ast.MatchValue(value=ast.Constant(value=literal)) if is_constant(subject.data):
            return bool(literal == subject.data)
    return None


@lru_cache(maxsize=4096)
def is_retry_loop(node: ast.For | ast.AsyncFor) -> bool:
    """A loop over attempts, which it leaves on success, creates one pool."""
    kinds = {type(child) for child in ast.walk(node)}
    has_attempts = ast.Try in kinds or get_last_name(node.iter) == "range"
    return has_attempts and bool(kinds & {ast.Break, ast.Return})
