"""Executes templates, within limits on steps, depth and output size."""

from collections import ChainMap
from collections.abc import Iterator, Sequence

from poolwarden.tools.audit.deployments.charts.functions import SHALLOW_FUNCTIONS, call_function
from poolwarden.tools.audit.deployments.charts.syntax import (
    Block,
    Constant,
    Operand,
    Pipeline,
    Reference,
    Statement,
    parse_template,
)
from poolwarden.tools.audit.deployments.charts.values import (
    Mark,
    Text,
    Value,
    check_length,
    create_unresolved,
    format_value,
    get_marks,
    get_truth,
    is_unresolved,
    iter_values,
    join_texts,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

type _Scope = ChainMap[str, Value]
"""The variables, with dot under the name ""."""

MAX_STEPS = 500_000
_MAX_DEPTH = 40
_CHARACTERS_PER_STEP = 100
_UNCERTAIN_SCOPE = "?"
"""A key of each scope that was entered under an unresolved condition."""


class Interpreter:
    """`MAX_STEPS` is shared by all of the templates that one instance renders."""

    def __init__(self, definitions: dict[str, list[Statement]]) -> None:
        self._definitions = definitions
        self._step_count = 0.0
        self._depth = 0
        self._jump = ""
        """A `break` or `continue` that has not reached its loop."""

    def render_template(self, body: Sequence[Statement], dot: Value) -> Text:
        if self._depth >= _MAX_DEPTH:
            raise InputError(f"its templates include each other over {_MAX_DEPTH} levels deep")
        self._depth += 1
        try:
            return self._render_body(body, ChainMap({"": dot, "$": dot}))
        finally:
            self._depth -= 1
            self._jump = ""

    def _add_steps(self, count: float) -> None:
        self._step_count += count
        if self._step_count > MAX_STEPS:
            raise InputError(f"rendering the chart takes over {MAX_STEPS:,} steps")

    def _add_text_steps(self, text: str) -> None:
        check_length(len(text))
        self._add_steps(1 + len(text) / _CHARACTERS_PER_STEP + len(get_marks(text)) / 4)

    def _add_traversal_steps(self, value: Value) -> None:
        """A value may contain itself, or one list many times."""
        for item in iter_values(value):
            length = len(item) if isinstance(item, str | list | dict) else 0
            self._add_steps(0.2 + length / _CHARACTERS_PER_STEP)

    def _render_body(self, body: Sequence[Statement], scope: _Scope) -> Text:
        self._add_steps(1)
        return join_texts(self._iter_output(body, scope))

    def _iter_output(self, body: Sequence[Statement], scope: _Scope) -> Iterator[str]:
        for statement in body:
            text: str = ""
            if isinstance(statement, Block):
                text = self._render_block(statement, scope.new_child())
            elif isinstance(statement, Text):
                text = statement
            else:
                value = self._run_pipeline(statement, scope)
                if not statement.variables:
                    self._add_traversal_steps(value)
                    text = format_value(value)
            self._add_text_steps(text)
            yield text
            if self._jump:
                return

    def _render_block(self, block: Block, scope: _Scope) -> str:
        if block.keyword in ("break", "continue"):
            self._jump = block.keyword
            return ""
        is_range = block.keyword == "range"
        value = (self._evaluate_pipeline if is_range else self._run_pipeline)(block.pipeline, scope)
        truth = get_truth(value)
        if truth is False:
            return self._render_body(block.alternative, scope)
        if truth is None:
            scope[_UNCERTAIN_SCOPE] = True
        if is_range:
            text = join_texts(self._iter_iterations(block, value, scope))
        else:
            inner = scope.new_child({"": value} if block.keyword == "with" else {})
            text = self._render_body(block.body, inner)
        if truth:
            return text
        # Either branch may be taken. The longer one is the one that has a workload, if any does.
        self._jump = ""
        text = max(text, self._render_body(block.alternative, scope), key=len)
        self._jump = ""
        lines = enumerate(text.split("\n"))
        marks = [Mark(index, block.location, "", True) for index, line in lines if line.strip()]
        return Text(text).set_marks([*text.marks, *marks])

    def _iter_iterations(self, block: Block, value: Value, scope: _Scope) -> Iterator[str]:
        pairs: Iterator[tuple[Value, Value]] = iter([(UNRESOLVED, UNRESOLVED)])
        if isinstance(value, dict):
            pairs = iter([(key, value[key]) for key in sorted(value)])
        elif isinstance(value, list | int):
            pairs = enumerate(range(value) if isinstance(value, int) else value)
        for key, item in pairs:
            variables = zip(reversed(block.pipeline.variables), (item, key), strict=False)
            yield self._render_body(block.body, scope.new_child({"": item, **dict(variables)}))
            jump, self._jump = self._jump, ""
            if jump == "break":
                return

    def _run_pipeline(self, pipeline: Pipeline, scope: _Scope) -> Value:
        value = self._evaluate_pipeline(pipeline, scope)
        for name in pipeline.variables:
            stored = value
            for variables in scope.maps:
                if name in variables or not pipeline.is_assignment:
                    variables[name] = stored
                    break
                if _UNCERTAIN_SCOPE in variables:
                    stored = create_unresolved(name)
        return value

    def _evaluate_pipeline(self, pipeline: Pipeline, scope: _Scope) -> Value:
        piped: list[Value] = []
        for head, *operands in pipeline.commands:
            if head in ("and", "or"):
                piped = [self._evaluate_logic(operands, piped, scope, stops_at=head == "or")]
            else:
                arguments = [self._evaluate_operand(operand, [], scope) for operand in operands]
                piped = [self._evaluate_operand(head, arguments + piped, scope)]
        return piped[0] if piped else None

    def _evaluate_logic(
        self, operands: list[Operand], piped: list[Value], scope: _Scope, *, stops_at: bool
    ) -> Value:
        value, is_decided = None, True
        for operand in (*operands, *map(Constant, piped)):
            value = self._evaluate_operand(operand, [], scope)
            if (truth := get_truth(value)) is stops_at:
                return value
            is_decided &= truth is not None
        return value if is_decided else UNRESOLVED

    def _evaluate_operand(self, operand: Operand, arguments: list[Value], scope: _Scope) -> Value:
        self._add_steps(1)
        if isinstance(operand, Constant):
            return operand.value
        if isinstance(operand, Reference):
            value = self._resolve_reference(operand, scope)
            if callable(value):
                self._add_traversal_steps(arguments)
                value = value(format_value(arguments[0]) if arguments else "")
                self._add_traversal_steps(value)
            return value
        if operand in ("include", "tpl") and len(arguments) == 2:
            return self._render_nested(operand, *arguments)
        if operand not in SHALLOW_FUNCTIONS:
            self._add_traversal_steps(arguments)
        result = call_function(operand, arguments)
        if isinstance(result, str):
            self._add_text_steps(result)
        elif operand not in SHALLOW_FUNCTIONS:
            self._add_traversal_steps(result)
        return result

    def _resolve_reference(self, reference: Reference, scope: _Scope) -> Value:
        base = reference.base
        value = (
            scope.get(base, UNRESOLVED)
            if isinstance(base, str)
            else self._run_pipeline(base, scope)
        )
        if value is None:  # `(.Values.missing).key` is nil
            return None
        for name in reference.fields:
            if not isinstance(value, dict):
                # Helm fails on `.Values.missing.key`, so a file that is not here defines it.
                return create_unresolved(".".join(reference.fields))
            value = value.get(name)
        return value

    def _render_nested(self, function: str, source: Value, dot: Value) -> Value:
        if not isinstance(source, str) or is_unresolved(source):
            return UNRESOLVED if source else ""
        if function == "include":
            body = self._definitions.get(source)
            return create_unresolved(source) if body is None else self.render_template(body, dot)
        if "{{" not in source:
            return source
        self._add_steps(len(source) / 4)
        template = parse_template(source, Location("tpl"))
        self._definitions = self._definitions | template.definitions
        return self.render_template(template.body, dot)
