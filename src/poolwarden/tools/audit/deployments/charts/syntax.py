"""Parses Go's text/template syntax."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from poolwarden.tools.audit.deployments.charts.values import SourceMap, Text, Value
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.common.errors import InputError

_MAX_ACTIONS = 50_000
_OPENING = re.compile(r"\{\{(-\s)?(?:\s*+/\*.*?(?:\*/|\Z))?", re.DOTALL)
_TOKEN = re.compile(
    r"""\s*+(-?\}\}|"(?:\\.|[^"\\\n])*+"|`[^`]*+`|'\\?.'|:=|[=|(,]|\)(?:\.\w+)*+"""
    r"|[+-]?\d[\w.]{0,30}|[$.][\w.]*+|\w++)"
)
_ESCAPE = re.compile(r"\\(x[\da-fA-F]{2}|u[\da-cA-CefEF][\da-fA-F]{3}|.)")
_ESCAPED_CHARACTERS = {"n": "\n", "t": "\t", "r": "\r"}
_CONSTANTS = {"true": True, "false": False, "nil": None}


class Constant(NamedTuple):
    value: Value


class Reference(NamedTuple):
    base: str | Pipeline
    """A variable's name, "" for dot, or a pipeline in parentheses."""
    fields: list[str]


type Operand = Constant | Reference | str
"""A string is a function's name."""


class Pipeline(NamedTuple):
    commands: list[list[Operand]]
    variables: list[str]
    is_assignment: bool
    """The operator is `=`, not `:=`."""


@dataclass
class Block:
    keyword: str
    pipeline: Pipeline
    location: Location
    body: list[Statement] = field(default_factory=list)
    alternative: list[Statement] = field(default_factory=list)


type Statement = Text | Pipeline | Block


class Template(NamedTuple):
    body: list[Statement]
    definitions: dict[str, list[Statement]]


def parse_template(text: str, default: Location) -> Template:
    if text.count("{{") > _MAX_ACTIONS:
        raise InputError(f"{default}: the template has over {_MAX_ACTIONS:,} actions")
    template = Template([], {})
    body = template.body
    # Each open block, with the body that its `end` returns to.
    stack: list[tuple[Block, list[Statement]]] = []
    for literal, tokens, location in _iter_actions(text, default):
        body += [literal] if literal else []
        keyword = tokens[0] if tokens else ""
        try:
            if keyword == "end":
                body = stack.pop()[1]
            elif keyword == "else":
                body = stack[-1][0].alternative
                if tokens[1:]:
                    body.append(block := Block(tokens[1], _parse_action(tokens[2:]), location))
                    stack[-1], body = (block, stack[-1][1]), block.body
            elif keyword in ("if", "with", "range", "break", "continue", "define", "block"):
                block = Block(keyword, _parse_action(tokens[1:]), location)
                if keyword in ("define", "block"):
                    template.definitions[_parse_string(tokens[1])] = block.body
                if keyword != "define":
                    body.append(_parse_call(tokens) if keyword == "block" else block)
                if keyword not in ("break", "continue"):
                    stack.append((block, body))
                    body = block.body
            elif tokens:
                body.append(_parse_call(tokens) if keyword == "template" else _parse_action(tokens))
        except IndexError, ValueError:
            raise InputError(f"{location}: not a valid template action") from None
    if stack:
        raise InputError(f"{stack[-1][0].location}: the {stack[-1][0].keyword} has no end")
    return template


def _iter_actions(text: str, default: Location) -> Iterator[tuple[Text, list[str], Location]]:
    """The trimmed text before each action, and the action's tokens and location."""
    source_map = SourceMap(text, default)
    offset = line_index = 0
    trims_left = False
    while True:
        opening = _OPENING.search(text, offset)
        source = text[offset : opening.start() if opening else None]
        literal = source.lstrip() if trims_left else source
        first_index = line_index + source.count("\n", 0, len(source) - len(literal))
        literal = literal.rstrip() if opening and opening[1] else literal
        marks = [
            source_map.find_mark(first_index + index)._replace(line_index=index, text=None)
            for index, line in enumerate(literal.split("\n"))
            if line.strip(" \t\"'")
        ]
        line_index += source.count("\n")
        location = source_map.find_mark(line_index).location
        tokens: list[str] = []
        if opening:
            offset = opening.end()
            while (token := _TOKEN.match(text, offset)) and token[1] not in ("}}", "-}}"):
                tokens.append(token[1])
                offset = token.end()
            if token is None:
                raise InputError(f"{location}: not a valid template action")
            offset, trims_left = token.end(), token[1] == "-}}"
            line_index += text.count("\n", opening.start(), offset)
        yield Text(literal).set_marks(marks), tokens, location
        if opening is None:
            return


def _parse_call(tokens: list[str]) -> Pipeline:
    """`template NAME PIPELINE` prints what `include NAME (PIPELINE)` returns."""
    return _parse_action(["include", tokens[1], "(", *(tokens[2:] or ["nil"]), ")"])


def _parse_action(tokens: list[str]) -> Pipeline:
    remaining = [")", *reversed(tokens)]
    pipeline = _parse_pipeline(remaining)
    if remaining != [")"]:
        raise ValueError("unbalanced parentheses")
    return pipeline


def _parse_pipeline(tokens: list[str]) -> Pipeline:
    """Pop `tokens`, which are in reverse order, up to the closing parenthesis."""
    variables, operator = [], ""
    while tokens[-1][0] == "$" and tokens[-2] in (",", ":=", "=") and operator in ("", ","):
        variables.append(tokens.pop())
        operator = tokens.pop()
    commands: list[list[Operand]] = [[]]
    while tokens[-1][0] != ")":
        if (token := tokens.pop()) == "|":
            commands.append([])
        elif token == "(":
            pipeline = _parse_pipeline(tokens)
            commands[-1].append(Reference(pipeline, tokens.pop().split(".")[1:]))
        else:
            commands[-1].append(_parse_operand(token))
    return Pipeline(list(filter(None, commands)), variables, operator == "=")


def _parse_operand(token: str) -> Operand:
    if token[0] in '"`':
        return Constant(_parse_string(token))
    if token[0] == "'":
        return Constant(ord(_parse_string(token)))
    if token[0] in "$.":
        base, *fields = token.split(".")
        return Reference(base, list(filter(None, fields)))
    if token[0] in "+-0123456789":
        is_octal = re.fullmatch(r"0\d+", token)
        return Constant(float(token) if "." in token else int(token, 8 if is_octal else 0))
    return Constant(_CONSTANTS[token]) if token in _CONSTANTS else token


def _parse_string(token: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code[1:], 16)) if code[1:] else _ESCAPED_CHARACTERS.get(code, code)

    return token[1:-1] if token[0] == "`" else _ESCAPE.sub(decode_escape, token[1:-1])
