"""Evaluates expressions to abstract values. Subclasses add calls and statements."""

import ast
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from poolwarden.tools.audit.python.control_flow import decide_condition
from poolwarden.tools.audit.python.members import MemberResolver
from poolwarden.tools.audit.python.operators import apply_operator, join_strings
from poolwarden.tools.audit.python.sequences import list_items
from poolwarden.tools.audit.python.values import (
    MISSING,
    Class,
    Dictionary,
    External,
    Function,
    Instance,
    Scope,
    Value,
    create_dictionary,
    create_unresolved,
    format_value,
    get_default_truth,
    get_reason,
    get_truth,
    is_constant,
    iter_options,
    map_options,
    merge_values,
)
from poolwarden.tools.audit.settings import Location

MAX_STEPS = 20_000
"""Statements and iterations, for each module or entry function."""
_MAX_ITERATIONS = 100
_OBJECT_TYPES = (Instance, Dictionary, Class, Function, list)


class ExpressionEvaluator(MemberResolver):
    @abstractmethod
    def _evaluate_call(self, node: ast.Call, scope: Scope) -> Value: ...

    @abstractmethod
    def _assign_target(self, target: ast.expr, value: Value, scope: Scope) -> None: ...

    def evaluate_expression(self, node: ast.expr, scope: Scope) -> Value:
        location = scope.get_location(node)
        match node:
            case ast.Constant(value=constant) if is_constant(constant):
                return Value(constant, location)
            case ast.Name(id=name):
                return self.get_name(name, scope, location)
            case ast.Attribute(value=owner, attr=name):
                return self.get_attribute(self.evaluate_expression(owner, scope), name, location)
            case ast.Subscript(value=container, slice=key):
                operands = (
                    self.evaluate_expression(container, scope),
                    self.evaluate_expression(key, scope),
                )
                return self._count_fallible(
                    map_options(lambda *pair: self._get_item(pair[0], pair[1], location), *operands)
                )
            case ast.Call():
                return self._count_fallible(self._evaluate_call(node, scope))
            case ast.Await(value=inner) | ast.FormattedValue(value=inner):
                return self.evaluate_expression(inner, scope)
            case ast.NamedExpr(target=target, value=inner):
                value = self.evaluate_expression(inner, scope)
                self._assign_target(target, value, scope)
                return value
            case ast.JoinedStr(values=parts):
                return join_strings(
                    [self.evaluate_expression(part, scope) for part in parts], location
                )
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                return Value([self.evaluate_expression(item, scope) for item in items], location)
            case ast.Dict(keys=keys, values=items):
                dictionary = create_dictionary({}, self._branches)
                for key_node, item in zip(keys, items, strict=True):
                    value = self.evaluate_expression(item, scope)
                    if key_node is None:
                        self.update_dictionary(dictionary, value)
                    else:
                        self.set_item(
                            dictionary,
                            format_value(self.evaluate_expression(key_node, scope)),
                            value,
                        )
                return Value(dictionary, location)
            case ast.BinOp(left=left, op=operator, right=right):
                values = [
                    self.evaluate_expression(left, scope),
                    self.evaluate_expression(right, scope),
                ]
                return self._apply_operator(operator, values, location)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                value = self.evaluate_expression(operand, scope)
                return map_options(_negate_value, value)
            case ast.UnaryOp(op=unary_operator, operand=operand):
                return apply_operator(
                    unary_operator, [self.evaluate_expression(operand, scope)], location
                )
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                values = [
                    self.evaluate_expression(left, scope),
                    self.evaluate_expression(right, scope),
                ]
                return self._compare_values(comparison, values[0], values[1], location)
            case ast.Compare(left=left, ops=comparisons, comparators=comparators):
                pairs = zip(comparisons, pairwise([left, *comparators]), strict=True)
                tests: list[ast.expr] = [
                    ast.copy_location(ast.Compare(first, [comparison], [second]), node)
                    for comparison, (first, second) in pairs
                ]
                return self._evaluate_boolean(ast.BoolOp(ast.And(), tests), scope)
            case ast.BoolOp():
                return self._evaluate_boolean(node, scope)
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                self.conditions[node] = self.evaluate_expression(test, scope)
                if (truth := decide_condition(test, self.conditions[node])) is not None:
                    return self.evaluate_expression(body if truth else otherwise, scope)
                values = []
                for arm_index, arm in enumerate((body, otherwise)):
                    with self._enter_branch(node, arm_index):
                        values.append(self.evaluate_expression(arm, scope))
                return merge_values(values)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp() if (
                len(node.generators) == 1
            ):
                iterable = self.evaluate_expression(node.generators[0].iter, scope)
                if any(list_items(option) is not None for option in iter_options(iterable)):
                    return map_options(
                        lambda option: self._evaluate_comprehension(node, option, scope), iterable
                    )
            case ast.Lambda(args=signature, body=body):
                self.evaluate_expression(body, scope)  # a library may call it to create a pool
                statement = ast.copy_location(ast.Return(body), node)
                definition = ast.FunctionDef("lambda", signature, [statement], [], None, None, [])
                return Value(Function(ast.copy_location(definition, node), scope), location)
        # The value is not modelled, but a pool may still be created inside it.
        with self._enter_loop(isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp)):
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.expr):
                    self.evaluate_expression(child, scope)
        return create_unresolved(f"{type(node).__name__} expressions are not evaluated", location)

    def _count_fallible(self, result: Value) -> Value:
        self._fallible_count += bool(get_reason(result))
        return result

    @contextmanager
    def _enter_branch(self, node: ast.AST, arm_index: int) -> Iterator[None]:
        outer = self._branches
        self._branches = (*outer, (node, arm_index))
        try:
            yield
        finally:
            self._branches = outer

    @contextmanager
    def _enter_loop(self, is_unbounded: bool) -> Iterator[None]:
        outer = self._is_in_loop
        self._is_in_loop = outer or is_unbounded
        try:
            yield
        finally:
            self._is_in_loop = outer

    def _list_elements(self, iterable: Value) -> list[Value] | None:
        """None if they are unresolved, or if there are too many to interpret."""
        items = list_items(iterable)
        if (
            isinstance(items, list)
            and len(items) <= _MAX_ITERATIONS
            and self._step_count < MAX_STEPS
        ):
            self._step_count += len(items)
            return items
        return None

    def _iter_bindings(
        self, target: ast.expr, elements: list[Value], scope: Scope
    ) -> Iterator[None]:
        """Yield once for each element, after assigning it to `target`."""
        outer = self._repetition
        for index, element in enumerate(elements):
            self._repetition = (*outer, index)
            self._assign_target(target, element, scope)
            yield
        self._repetition = outer

    def _evaluate_comprehension(
        self,
        node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp,
        iterable: Value,
        outer: Scope,
    ) -> Value:
        scope, location, loop = (
            Scope(outer.path, outer),
            outer.get_location(node),
            node.generators[0],
        )
        elements = self._list_elements(iterable)
        if elements is None:
            return create_unresolved(get_reason(iterable) or "its items are not known", location)
        items, dictionary, reasons = [], create_dictionary({}, self._branches), []
        for _ in self._iter_bindings(loop.target, elements, scope):
            tests = [self.evaluate_expression(test, scope) for test in loop.ifs]
            if False in map(get_truth, tests):
                continue
            reasons += [get_reason(test) for test in tests if get_truth(test) is None]
            if not isinstance(node, ast.DictComp):
                items.append(self.evaluate_expression(node.elt, scope))
            elif node.value:
                key = format_value(self.evaluate_expression(node.key, scope))
                dictionary[key] = self.evaluate_expression(node.value, scope)
        result = Value(dictionary if isinstance(node, ast.DictComp) else items, location)
        if reasons:
            reason = reasons[0] or "its condition is not decided"
            return merge_values([result, create_unresolved(reason, location)])
        return result

    def _apply_operator(self, operator: ast.AST, values: list[Value], location: Location) -> Value:
        is_mapping = any(isinstance(o.data, Dictionary) for v in values for o in iter_options(v))
        if not (isinstance(operator, ast.BitOr) and is_mapping):
            return apply_operator(operator, values, location)
        union = create_dictionary({}, self._branches)
        for value in values:
            self.update_dictionary(union, value)
        return Value(union, location)

    def _compare_values(
        self, operator: ast.cmpop, left: Value, right: Value, location: Location
    ) -> Value:
        if _is_test_run_check(left, right) or _is_test_run_check(right, left):
            return Value(isinstance(operator, ast.NotIn | ast.NotEq), location)
        if isinstance(right.data, External) and right.data.name == "os.environ":
            variable = self.libraries.get_variable(
                format_value(left), Value(None, location), location
            )
            negation = ast.IsNot() if isinstance(operator, ast.In) else ast.Is()
            return apply_operator(negation, [variable, Value(None, location)], location)
        if isinstance(operator, ast.In | ast.NotIn) and any(
            isinstance(option.data, Dictionary) for option in iter_options(right)
        ):
            is_member = map_options(_check_membership, left, right)
            is_negated = isinstance(operator, ast.NotIn)
            return map_options(_negate_value, is_member) if is_negated else is_member
        if right.data is None:
            left = merge_values(
                replace(o, data=True) if isinstance(o.data, _OBJECT_TYPES) else o
                for o in iter_options(left)
            )
        return apply_operator(operator, [left, right], location)

    def _evaluate_boolean(self, node: ast.BoolOp, scope: Scope) -> Value:
        short_circuit = isinstance(node.op, ast.Or)
        results = []
        for operand in node.values[:-1]:
            value = self.evaluate_expression(operand, scope)
            results += [o for o in iter_options(value) if get_truth(o) in (short_circuit, None)]
            if get_truth(value) is short_circuit:
                return merge_values(results)
        last = self.evaluate_expression(node.values[-1], scope)
        if not short_circuit and get_truth(last) is False:
            return last  # the result is false whatever the undecided operands are
        if not short_circuit and results and get_default_truth(merge_values(results)) is False:
            return merge_values(results)  # only a value from outside the files reaches `last`
        return merge_values([*results, last])


def _is_test_run_check(word: Value, container: Value) -> bool:
    """Whether the operands are those of a test such as `"test" in sys.argv`."""
    words = word.data if isinstance(word.data, list) else [word]
    return (
        isinstance(container.data, External)
        and container.data.name in ("sys.argv", "sys.modules")
        and list(map(format_value, words)) in (["test"], ["pytest"])
    )


def _negate_value(value: Value) -> Value:
    if (truth := get_truth(value)) is None:
        return create_unresolved(get_reason(value) or "it may be empty", value.location)
    return Value(not truth, value.location)


def _check_membership(key: Value, container: Value) -> Value:
    """`key in container`. A key that only some branches set gives both results."""
    data = container.data
    if not isinstance(data, Dictionary) or not is_constant(key.data):
        return apply_operator(ast.In(), [key, container], key.location)
    absent = Value(False, key.location)
    absent = merge_values([absent, *filter(None, [data.unresolved_keys])])
    options = iter_options(data.get(str(key.data), Value(MISSING, key.location)))
    return merge_values(absent if o.data is MISSING else Value(True, o.location) for o in options)
