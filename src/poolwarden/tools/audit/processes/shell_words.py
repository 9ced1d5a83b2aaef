"""Expands the words of a shell script: parameters, arithmetic and simple command substitutions."""

import fnmatch
import glob
import operator
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tree_sitter import Node

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.shell_syntax import get_text, parse_script
from poolwarden.tools.audit.processes.shell_conditions import INTEGER
from poolwarden.tools.audit.python.values import CPU_COUNT_REASON
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.targets import UNRESOLVED

MAX_ITERATIONS = 200
EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_MAX_LENGTH = 10_000
_CPU_COMMAND = re.compile(r"\bnproc\b|cpuinfo|_NPROCESSORS|cpu_count|ncpu")
_ARITHMETIC_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_PARAMETER = re.compile(r"([#!]?)(\w+|[@*#])(?:\[([@*]|[0-9]{1,3})\])?(:?[-=+?])?(.*)", re.DOTALL)
_SLICE = re.compile(r":([0-9]{1,4})(?::([0-9]{1,4}))?")
_ARGUMENT_LIST = re.compile(rf"\$(?:[@*]|\{{[@*](?:{_SLICE.pattern}|:?-)?\}})")
_RUNTIME_VARIABLE = re.compile(
    r"HOME|HOSTNAME|PATH|USER|E?UID|PPID|RANDOM|SECONDS|OSTYPE|BASH\w*|PIPESTATUS|KUBERNETES_\w+"
)


@dataclass
class Expander:
    source: Entry
    """The script that is being read."""
    script_name: Entry
    """`$0`."""
    arguments: list[Entry]
    environment: Environment
    cpu_count: int | None
    get_working_directory: Callable[[], str]

    def get_location(self, node: Node) -> Location:
        path, line = self.source.location
        return Location(path, line + node.start_point.row)

    def set_variable(self, name: str, value: Entry) -> None:
        self.environment = self.environment.add_variables([replace(value, name=name)])

    def read_assignment(self, node: Node) -> Entry:
        name, value = get_text(node.child_by_field_name("name")), node.child_by_field_name("value")
        entry = self.expand_word(value) if value else Entry(name, "", self.get_location(node))
        if node.children[1].type == "+=" and (previous := self.environment.get_variable(name)):
            separator = " " if value and value.type == "array" else ""
            entry = replace(
                entry,
                text=f"{previous.text}{separator}{entry.text}"[:_MAX_LENGTH],
                uncertainty=entry.uncertainty or previous.uncertainty,
            )
        return replace(entry, name=name, may_be_secret=True)

    def expand_command(self, node: Node) -> list[Entry]:
        """The words of a simple command, without its assignments and redirections."""
        return [
            field
            for child in node.named_children
            if child.type != "variable_assignment" and not child.type.endswith("redirect")
            for field in self.expand_fields(
                child.children[0] if child.type == "command_name" else child
            )
        ]

    def expand_fields(self, node: Node) -> list[Entry]:
        text = get_text(node)
        if match := _ARGUMENT_LIST.fullmatch(text.strip('"')):
            return _slice_items([self.script_name, *self.arguments], match[1] or "1", match[2])
        word = self.expand_word(node)
        if node.type in (*EXPANSIONS, "brace_expression") or "[@]" in text:
            return [replace(word, text=field) for field in word.text.split()]
        return [word]

    def expand_pattern(self, nodes: Sequence[Node]) -> str | None:
        """A glob for `fnmatch`, or None if it is uncertain or uses an unsupported syntax."""
        parts = list(map(self._expand_pattern_part, nodes))
        return None if None in parts else "".join(filter(None, parts))

    def _expand_pattern_part(self, node: Node) -> str | None:
        if node.type == "concatenation":
            return self.expand_pattern(node.children)
        word = self.expand_word(node)
        if word.uncertainty:
            return None
        if node.type in ("string", "raw_string"):
            return glob.escape(word.text)
        return None if re.search(r"[\"'$(\\]|\[[:^]", word.text) else word.text

    def expand_word(self, node: Node) -> Entry:
        text, location = get_text(node), self.get_location(node)
        word = Entry(
            "", text, location, self.source.uncertainty if UNRESOLVED in text else "", True
        )
        match node.type:
            case "raw_string":
                return replace(word, text=text[1:-1])
            case "string_content":
                return replace(word, text=re.sub(r'\\(["$`\\])', r"\1", text))
            case "string" | "concatenation" | "array":
                parts = [self.expand_word(child) for child in node.named_children]
                joined = (" " if node.type == "array" else "").join(part.text for part in parts)
                if node.type == "string":  # the grammar omits some of the whitespace between parts
                    joined = _substitute_children(node, parts)[1:-1]
                if len(parts) == 1:
                    is_expansion = node.named_children[0].type in EXPANSIONS
                    return replace(parts[0], text=joined[:_MAX_LENGTH] if is_expansion else joined)
                sources = [p for p in parts if p.uncertainty]
                sources += [p for p in parts if p.location.path != location.path]
                result = replace(sources[0] if sources else word, text=joined[:_MAX_LENGTH])
                # Several words, such as a command line, are located where they are written.
                return replace(result, location=location) if " " in joined else result
            case "simple_expansion" | "expansion":
                return self._expand_parameter(node, word)
            case "brace_expression":
                numbers = _format_sequence(re.findall(r"-?\d+", text))
                return replace(word, text=numbers) if numbers else _mark_unsupported(word)
            case "command_substitution":
                return self._substitute_command(node, word)
            case "arithmetic_expansion" | "parenthesized_expression" if node.named_children:
                return self.evaluate_arithmetic(node.named_children[0])
        return word

    def evaluate_arithmetic(self, node: Node) -> Entry:
        location = self.get_location(node)
        unknown = Entry("", UNRESOLVED, location, "its arithmetic could not be evaluated")
        if node.type in ("variable_name", "word"):
            return self.environment.get_variable(get_text(node)) or unknown
        if not node.type.endswith("_expression") or node.type == "parenthesized_expression":
            return self.expand_word(node)
        operands = [self.evaluate_arithmetic(child) for child in node.named_children]
        uncertainty = next((operand.uncertainty for operand in operands if operand.uncertainty), "")
        symbol = next((child.type for child in node.children if not child.is_named), "")
        texts = [operand.text for operand in operands]
        if symbol in ("++", "--"):
            symbol, texts = f"{symbol[0]}=", [*texts, "1"]
        is_assignment = symbol in ("+=", "-=", "*=", "/=")
        number = calculate_number(symbol[0] if is_assignment else symbol, texts)
        result = replace(unknown, uncertainty=uncertainty or unknown.uncertainty)
        if node.type == "ternary_expression" and len(texts) == 3 and INTEGER.fullmatch(texts[0]):
            result = replace(operands[1 if int(texts[0]) else 2], uncertainty=uncertainty)
        elif number is not None:
            result = Entry("", number, location, uncertainty)
        elif symbol == "=" and operands:
            result = operands[-1]
        if is_assignment or symbol == "=":
            self.set_variable(get_text(node.named_children[0]), result)
        return result

    def _substitute_command(self, node: Node, word: Entry) -> Entry:
        if word.text.startswith("$(("):  # the grammar misreads arithmetic in `${name:-default}`
            statements = parse_script("\n" * node.start_point.row + f"x={word.text}").children
            value = statements[0].child_by_field_name("value") if statements else None
            if value and value.type == "arithmetic_expansion":
                return self.expand_word(value)
        commands = node.named_children
        if len(commands) == 1 and commands[0].type in ("list", "pipeline"):
            commands = commands[0].named_children
        commands = [c.children[0] if c.type == "redirected_statement" else c for c in commands]
        lines = [self.expand_command(c) if c.type == "command" else [word] for c in commands]
        words = [field for line in lines for field in line]
        uncertainty = next((field.uncertainty for field in words if field.uncertainty), "")
        output = self._compute_output([[field.text for field in line] for line in lines])
        if output is not None:
            if self.cpu_count is None and _CPU_COMMAND.search(word.text):
                uncertainty = CPU_COUNT_REASON
            return replace(word, text=output, uncertainty=uncertainty)
        is_cpu_count = _CPU_COMMAND.search(word.text) or uncertainty == CPU_COUNT_REASON
        reason = CPU_COUNT_REASON if is_cpu_count else "it is a command's output"
        return replace(word, text=UNRESOLVED, uncertainty=reason)

    def _compute_output(self, commands: list[list[str]]) -> str | None:
        """The output of the commands that depend only on their arguments."""
        match [[text for text in texts if text != "--"] for texts in commands]:
            case [
                ["nproc"]
                | ["nproc", "--all"]
                | ["getconf", "_NPROCESSORS_ONLN"]
                | ["grep", "-c", "processor" | "^processor", "/proc/cpuinfo"]
            ]:
                return str(self.cpu_count or 1)
            case [["which", name] | ["command", "-v", name] | ["type", "-p" | "-P", name]]:
                return name
            case [["dirname", path]]:
                return posixpath.dirname(path) or "."
            case [["basename", path]]:
                return posixpath.basename(path)
            case [["pwd", *_]]:
                return self.get_working_directory()
            case [["cd", *_, path], ["pwd", *_]] | [["realpath" | "readlink", *_, path]]:
                return posixpath.normpath(posixpath.join(self.get_working_directory(), path))
            case [["echo", text]]:
                return text
            case [["echo", text], ["tr", "[:upper:]" | "A-Z", "[:lower:]" | "a-z"]]:
                return text.lower()
            case [["echo", text], ["tr", "," | ":" | ";" as separator, " " | "\\n"]]:
                return text.replace(separator, " ")
            case [["seq", *bounds]]:
                return _format_sequence(["1", *bounds] if len(bounds) == 1 else bounds)
            case [["expr", left, symbol, right]]:
                return calculate_number(symbol.lstrip("\\"), [left, right])
        return None

    def _get_parameter(self, name: str, word: Entry) -> Entry | None:
        """None if it is unset."""
        if name == "#":
            return replace(word, text=str(len(self.arguments)))
        if name in ("@", "*"):
            return _join_words(self.arguments, word)
        if name.isdecimal():
            return dict(enumerate([self.script_name, *self.arguments])).get(int(name[:3]))
        if name == "BASH_SOURCE":
            return replace(word, text=self.source.name)
        if name == "PWD":
            return replace(word, text=self.get_working_directory())
        variable = self.environment.get_variable(name)
        if variable is None and _RUNTIME_VARIABLE.fullmatch(name):
            return replace(word, text=UNRESOLVED, uncertainty=f"{name} is set at run time")
        return variable

    def _expand_parameter(self, node: Node, word: Entry) -> Entry:
        text = word.text.strip().removeprefix("$")
        match = _PARAMETER.fullmatch(text[1:-1] if text.startswith("{") else text)
        if match is None or match[1] == "!":
            return _mark_unsupported(word)
        prefix, name, subscript, operation, remainder = match.groups("")
        if name in ("@", "*") and not operation and remainder:
            if not (bounds := _SLICE.fullmatch(remainder)):
                return _mark_unsupported(word)
            arguments = _slice_items([self.script_name, *self.arguments], bounds[1], bounds[2])
            return _join_words(arguments, word)
        variable = self._get_parameter(name, word)
        is_named = variable is None and not name.isdecimal()
        uncertainty = self.environment.get_uncertainty(name) if is_named else ""
        if variable and subscript.isdecimal() and UNRESOLVED not in variable.text:
            element = _slice_items(variable.text.split(), subscript, "1")
            variable = replace(variable, text="".join(element))
        if not operation or operation.endswith("?"):
            value = variable or replace(
                word, text=UNRESOLVED if uncertainty else "", uncertainty=uncertainty
            )
            if prefix and UNRESOLVED not in value.text:
                is_list = subscript in ("@", "*") or name in ("@", "*")
                return replace(value, text=str(len(value.text.split() if is_list else value.text)))
            if operation or not remainder or value.text == UNRESOLVED:
                return value
            modified = _apply_modifier(value.text, remainder)
            if modified is None or subscript in ("@", "*"):
                return _mark_unsupported(word)
            return replace(value, text=modified)
        is_set = variable is not None and bool(variable.text or not operation.startswith(":"))
        if variable and is_set and not operation.endswith("+"):
            return variable
        parts = [self.expand_word(child) for child in node.named_children[1:]]
        default = replace(word, text="".join(p.text for p in parts))
        if parts:  # the grammar omits the whitespace between them
            start = node.named_children[1].start_byte - node.start_byte
            joined = _substitute_children(node, parts, start)[:-1]
            default = replace(min(parts, key=lambda p: not p.uncertainty), text=joined)
        uncertainty = default.uncertainty or (variable.uncertainty if variable else uncertainty)
        default = replace(default, name=name, uncertainty=uncertainty)
        if operation.endswith("="):
            self.set_variable(name, default)
        return replace(default, text="") if operation.endswith("+") and not is_set else default


def _mark_unsupported(word: Entry) -> Entry:
    return replace(word, text=UNRESOLVED, uncertainty="its expansion is not supported")


def _join_words(words: Sequence[Entry], default: Entry) -> Entry:
    first = min(words, key=lambda word: not word.uncertainty, default=default)
    return replace(first, text=" ".join(word.text for word in words)[:_MAX_LENGTH])


def _slice_items[T](items: list[T], offset: str, length: str | None) -> list[T]:
    return items[int(offset) :][: int(length) if length else None]


def calculate_number(symbol: str, texts: Sequence[str]) -> str | None:
    function = _ARITHMETIC_OPERATORS.get(symbol)
    if function is None or len(texts) != 2 or not all(map(INTEGER.fullmatch, texts)):
        return None
    left, right = map(int, texts)
    # Python rounds a negative quotient down, and the shell rounds it towards 0.
    is_defined = symbol not in "/%" or (left >= 0 and right > 0)
    return str(int(function(left, right))) if is_defined else None


def _format_sequence(bounds: Sequence[str]) -> str | None:
    if len(bounds) != 2 or not all(map(INTEGER.fullmatch, bounds)):
        return None
    numbers = range(int(bounds[0]), int(bounds[1]) + 1)
    return " ".join(map(str, numbers)) if len(numbers) <= MAX_ITERATIONS else None


def _apply_modifier(text: str, modifier: str) -> str | None:
    """The result of `${name MODIFIER}`: case conversion, a substring, removal or replacement."""
    if modifier in (",,", "^^"):
        return text.lower() if modifier == ",," else text.upper()
    if bounds := _SLICE.fullmatch(modifier):
        return "".join(_slice_items(list(text), bounds[1], bounds[2]))
    if match := re.fullmatch(r"/(/?)([\w ,.:=-]+)(?:/([\w ,.:=+-]*))?", modifier):
        return text.replace(match[2], match[3] or "", -1 if match[1] else 1)[:_MAX_LENGTH]
    match = re.fullmatch(r"(##?|%%?)([^\"'$\\(]*)", modifier)
    if match is None or len(text) > 1000:
        return None
    is_prefix = match[1][0] == "#"
    for length in sorted(range(len(text) + 1), reverse=len(match[1]) == 2):
        index = length if is_prefix else len(text) - length
        removed, kept = (text[:index], text[index:])[:: 1 if is_prefix else -1]
        if fnmatch.fnmatchcase(removed, match[2]):
            return kept
    return text


def _substitute_children(node: Node, parts: Sequence[Entry], offset: int = 0) -> str:
    """The text of `node` from `offset`, with its last named children replaced by `parts`."""
    source, pieces = node.text or b"", []
    children = node.named_children[len(node.named_children) - len(parts) :]
    for child, part in zip(children, parts, strict=True):
        text = get_text(child)
        indentation = text[: len(text) - len(text.lstrip())] if child.type in EXPANSIONS else ""
        pieces += [
            source[offset : child.start_byte - node.start_byte].decode(),
            indentation,
            part.text,
        ]
        offset = child.end_byte - node.start_byte
    return "".join([*pieces, source[offset:].decode()])
