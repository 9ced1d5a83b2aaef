"""Parses shell scripts."""

import functools
import re
from collections.abc import Iterable

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_NEGATED_REDIRECTION = re.compile(r"(?<![^\s;&|(])![ \t]*(?=\d*[<>])")


@functools.cache
def _get_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse_script(text: str) -> Node:
    root = _get_parser().parse(text.encode()).root_node
    if root.has_error:
        # The grammar rejects `! <file`, and misreads what follows. `! : <file` is equivalent.
        root = _get_parser().parse(_NEGATED_REDIRECTION.sub("! : ", text).encode()).root_node
    return root


def group_adjacent(nodes: Iterable[Node]) -> list[list[Node]]:
    """The parts of each word. The grammar leaves those of a pattern such as `*"a"*` separate."""
    words: list[list[Node]] = []
    for node in nodes:
        previous = words[-1][-1] if words else None
        if (
            previous
            and previous.is_named
            and node.is_named
            and previous.end_byte == node.start_byte
        ):
            words[-1].append(node)
        else:
            words.append([node])
    return words


def get_text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def get_last_command(node: Node) -> Node:
    """The command that a redirection applies to. The grammar attaches it to the whole list."""
    while node.type in ("redirected_statement", "list", "pipeline") and node.named_children:
        node = node.named_children[0 if node.type == "redirected_statement" else -1]
    return node


def find_child(node: Node | None, node_type: str) -> Node | None:
    return next((c for c in node.named_children if c.type == node_type), None) if node else None


def is_literal_document(redirect: Node) -> bool:
    """Whether a here-document's delimiter is quoted, which disables expansion."""
    return get_text(find_child(redirect, "heredoc_start")).startswith(("'", '"', "\\"))
