"""Evaluates `test`, `[[ ]]` and `(( ))` with a script's variables and files."""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import is_assumed
from poolwarden.tools.audit.parsers.shell_syntax import (
    get_text,
    group_adjacent,
)
from poolwarden.tools.audit.processes.shell_conditions import (
    INTEGER,
    Operand,
    evaluate_condition,
)
from poolwarden.tools.audit.processes.shell_paths import (
    ASSUMED_STATUSES,
    STATUSES,
    PathTracker,
    Status,
)
from poolwarden.tools.audit.processes.shell_words import EXPANSIONS

_PROGRAM_LOOKUP = re.compile(r"(?:\$\(|`) ?(?:which|command|type) ")


def create_operand(word: Entry) -> Operand:
    if is_assumed(word):
        return Operand(word.text, assumption=word.uncertainty)
    return Operand(None if word.uncertainty else word.text)


class ConditionEvaluator(PathTracker):
    def _test_arithmetic(self, nodes: Sequence[Node]) -> Status:
        results = [self.evaluate_arithmetic(node) for node in nodes if node.is_named]
        if not results or results[-1].uncertainty or not INTEGER.fullmatch(results[-1].text):
            return Status.UNDECIDED
        return STATUSES[int(results[-1].text) != 0]

    def _iter_operands(self, nodes: Sequence[Node], *, is_extended: bool) -> Iterator[Operand]:
        """Flatten a test's expressions, which the grammar nests with the wrong precedence."""
        for node, *parts in group_adjacent(nodes):
            # The grammar reads `--name` as a decrement.
            if node.type.endswith("_expression") and not get_text(node).replace("-", "").isalnum():
                yield from self._iter_operands(node.children, is_extended=is_extended)
            elif parts:
                pattern = self.expand_pattern([node, *parts])
                yield Operand(pattern, pattern)
            elif (word := self.expand_word(node)).uncertainty:
                yield create_operand(word)
            elif _PROGRAM_LOOKUP.search(get_text(node)):  # the program may not be installed
                yield Operand(None)
            elif node.type in EXPANSIONS and not is_extended:
                yield from map(Operand, word.text.split())
            else:
                yield Operand(word.text, self.expand_pattern([node]))

    def _test_operands(self, operands: Sequence[Operand], *, is_extended: bool) -> Status:
        def test_name(flag: str, name: str) -> bool | None:
            if flag == "-v" and (variable := self.environment.get_variable(name)):
                return None if variable.uncertainty else True
            if flag == "-v":
                return None if self.environment.get_uncertainty(name) else False
            # A file that the source tree lacks may be created by the build or at run time.
            return (flag in ("-e", "-f", "-r") and bool(self._host.find_mapped_file(name))) or None

        certain = [Operand(None) if operand.assumption else operand for operand in operands]
        truth = evaluate_condition(certain, test_name, is_extended=is_extended)
        if truth is None and (reason := max((o.assumption for o in operands), default="")):
            assumed = evaluate_condition(operands, test_name, is_extended=is_extended)
            if assumed is not None:
                self._assumption_reason = reason
                return ASSUMED_STATUSES[assumed]
        return STATUSES[truth]
