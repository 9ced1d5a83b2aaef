"""Evaluates the expressions of `test`, `[` and `[[`. None is a result that is not known."""

import fnmatch
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

INTEGER = re.compile(r"-?[0-9]{1,9}")
_NUMERIC_OPERATORS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY_OPERATORS = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC_OPERATORS}
# Python's engine lacks POSIX classes, and backtracks on a repeated group or many quantifiers.
_UNSUPPORTED_REGEX = re.compile(r"\[:|\$[\w{(]|[\"']|\)[*+{]|(?:[*+?{][^*+?{]*+){4}")


class Operand(NamedTuple):
    text: str | None
    """None if it is not known."""
    pattern: str | None = None
    """The text as a glob, with its quoted parts escaped."""
    assumption: str = ""
    """Why the deployed text may differ from `text`."""


def combine_truths(truths: Iterable[bool | None], *, deciding: bool) -> bool | None:
    """A disjunction if `deciding` is True, and otherwise a conjunction."""
    values = set(truths)
    return deciding if deciding in values else None if None in values else not deciding


def match_glob(text: str | None, pattern: str | None) -> bool | None:
    if pattern == "*":
        return True
    return None if text is None or pattern is None else fnmatch.fnmatchcase(text, pattern)


def evaluate_condition(
    operands: Sequence[Operand], test_name: Callable[[str, str], bool | None], *, is_extended: bool
) -> bool | None:
    """`test_name` decides a unary operator on a file or variable. `is_extended` is for `[[`."""

    def evaluate_operands(part: Sequence[Operand]) -> bool | None:
        texts = [operand.text for operand in part]
        if len(part) == 3 and texts[1] in _BINARY_OPERATORS:
            return _compare_operands(*part, is_extended=is_extended)
        for connectives, deciding in ((("||", "-o"), True), (("&&", "-a"), False)):
            if len(terms := _split_terms(part, connectives)) > 1:
                return combine_truths(map(evaluate_operands, terms), deciding=deciding)
        match texts:
            case []:
                return False
            case [text] | ["-n", text]:
                return None if text is None else bool(text)
            case ["-z", text]:
                return None if text is None else not text
            case ["!", *_]:
                truth = evaluate_operands(part[1:])
                return None if truth is None else not truth
            case ["(", *_, ")"]:
                return evaluate_operands(part[1:-1])
            case [str(flag), str(name)]:
                # An empty, unquoted left operand makes a comparison a syntax error.
                return False if flag in _BINARY_OPERATORS else test_name(flag, name)
        return None

    return evaluate_operands(operands) if len(operands) < 200 else None


def _split_terms(operands: Sequence[Operand], connectives: Sequence[str]) -> list[list[Operand]]:
    terms: list[list[Operand]] = [[]]
    depth = 0
    for operand in operands:
        depth += (operand.text == "(") - (operand.text == ")")
        previous = terms[-1][-1].text if terms[-1] else "!"
        if depth == 0 and operand.text in connectives and previous not in ("!", "=", "==", "!="):
            terms.append([])
        else:
            terms[-1].append(operand)
    return terms


def _compare_operands(
    left: Operand, relation: Operand, right: Operand, *, is_extended: bool
) -> bool | None:
    if left.text is None or right.text is None:
        return None
    if relation.text in ("=", "==", "!="):
        is_equal = match_glob(left.text, right.pattern) if is_extended else left.text == right.text
        return None if is_equal is None else is_equal != (relation.text == "!=")
    if compare := _NUMERIC_OPERATORS.get(relation.text or ""):
        texts = [text.strip() or ("0" if is_extended else "") for text in (left.text, right.text)]
        return bool(compare(*map(int, texts))) if all(map(INTEGER.fullmatch, texts)) else None
    is_short = max(len(left.text), len(right.text)) < 100
    if relation.text == "=~" and is_short and not _UNSUPPORTED_REGEX.search(right.text):
        with suppress(re.error), warnings.catch_warnings(action="ignore"):
            return bool(re.search(right.text, left.text))
    return None
