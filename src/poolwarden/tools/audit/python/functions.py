"""Runs the repository's own functions and constructors."""

import ast
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, islice

from poolwarden.tools.audit.python.expressions import MAX_STEPS, ExpressionEvaluator
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.pydantic_settings import iter_initialization_hooks
from poolwarden.tools.audit.python.values import (
    Call,
    Class,
    Dictionary,
    Function,
    Instance,
    Scope,
    Unresolved,
    Value,
    create_dictionary,
    create_unresolved,
    get_last_name,
    get_truth,
    merge_values,
)
from poolwarden.tools.audit.settings import Location

_MAX_CALL_DEPTH = 10
SIZE_NAME = re.compile(r"\w*(?:pool_size|overflow|max_?size|min_size|max_?conn(?:ections)?)")
UNPACKED = Unresolved("it may be in an unpacked sequence")
"""Stands for any number of positional arguments."""


class FunctionEvaluator(ExpressionEvaluator):
    def __init__(self, index: ModuleIndex, libraries: Libraries) -> None:
        super().__init__(index, libraries)
        self.called_functions: set[ast.AST] = set()
        self._recorded_count = 0
        self._cached_results: dict[Function, Value] = {}
        self._call_stack: list[ast.AST] = []
        self._receiver: Value | None = None
        self._instances: dict[ast.AST, list[Value]] = defaultdict(list)
        """The instances that constructor calls have created, by class."""

    @abstractmethod
    def _execute_block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool: ...

    def call_function(
        self, function: Function, arguments: list[Value], keywords: Dictionary | None
    ) -> Value:
        node = function.node
        location = function.scope.get_location(node)
        is_exhausted = len(self._call_stack) >= _MAX_CALL_DEPTH or self._step_count > MAX_STEPS
        if is_exhausted or node in self._call_stack:
            result = create_unresolved(f"{node.name}() is too complex to evaluate", location)
            for argument in (*arguments, *(keywords or {}).values()):
                if isinstance(argument.data, Dictionary):  # the function may write to it
                    argument.data.unresolved_keys = result
            return result
        is_cached = not (arguments or keywords or function.receiver) and (
            function.has_decorator("cache", "lru_cache")
            or any(isinstance(statement, ast.Global) for statement in node.body)
        )
        if is_cached and function in self._cached_results:
            return self._cached_results[function]
        call_count = self._recorded_count
        result = merge_values(self._run_body(function, arguments, keywords).return_values)
        # A function that creates a pool is run again, to record the conditions of each call.
        if is_cached and call_count == self._recorded_count and self._step_count <= MAX_STEPS:
            self._cached_results[function] = result
        return result

    def _create_instance(
        self, cls: Class, call: Call | None, location: Location, origin: ast.Call | None = None
    ) -> Value:
        attributes = create_dictionary({}, self._branches)
        instance = Value(Instance(cls, attributes, origin=origin), location)
        for ancestor in cls.iter_hierarchy() if call else ():
            self._instances[ancestor.node].append(instance)
        initializer = cls.find_member("__init__")
        if initializer and isinstance(initializer.data, Function):
            function = replace(initializer.data, receiver=instance)
            self.call_function(
                function, call.arguments if call else [], call.keywords if call else None
            )
        elif call:
            instance.data.attributes.update(
                zip(cls.scope.annotations, call.arguments, strict=False)
            )
            instance.data.attributes.update(call.keywords)
            instance.data.attributes.unresolved_keys = call.keywords.unresolved_keys
        for hook in iter_initialization_hooks(cls):
            self.call_function(replace(hook, receiver=instance), [], Dictionary())
        return instance

    def _find_inherited_method(self, name: str) -> Value | None:
        """`super().name`, if the repository defines it."""
        receiver = self._receiver
        if not (receiver and isinstance(receiver.data, Instance) and self._call_stack):
            return None
        classes = dropwhile(
            lambda cls: self._call_stack[-1] not in cls.node.body,
            receiver.data.cls.iter_hierarchy(),
        )
        for cls in islice(classes, 1, None):
            if (member := cls.scope.variables.get(name)) and isinstance(member.data, Function):
                return replace(member, data=replace(member.data, receiver=receiver))
        return None

    def _run_body(
        self, function: Function, arguments: list[Value], keywords: Dictionary | None
    ) -> Scope:
        """`keywords` is None when the caller is unknown."""
        node = function.node
        scope = Scope(function.scope.path, function.scope)
        self.called_functions.add(node)
        self._call_stack.append(node)
        outer_receiver, self._receiver = self._receiver, function.receiver
        try:
            self._bind_parameters(function, arguments, keywords, scope)
            if not self._execute_block(node.body, scope):
                scope.return_values.append(Value(None, scope.get_location(node)))
        finally:
            self._call_stack.pop()
            self._receiver = outer_receiver
        if not scope.return_values:
            reason = f"{node.name}() raises an error"
            scope.return_values.append(create_unresolved(reason, scope.get_location(node)))
        return scope

    def _is_size_passed(self, function: Function, parameter: str) -> bool:
        """Whether a call passes `function` along with a size, as a dependency container does."""
        if not SIZE_NAME.fullmatch(parameter):
            return False
        name = function.node.name
        if (
            name == "__init__"
            and function.receiver
            and isinstance(function.receiver.data, Instance)
        ):
            name = function.receiver.data.cls.node.name
        paths = set(self.index.search_text(name)).intersection(self.index.search_text(parameter))
        return any(
            isinstance(node, ast.Call)
            and any(keyword.arg == parameter for keyword in node.keywords)
            and name in map(get_last_name, (node.func, *node.args))
            for path in sorted(paths)
            if not self.index.tree.is_development_file(path)
            for node in ast.walk(self.index.parse_module(path) or ast.Pass())
        )

    def _bind_parameters(
        self, function: Function, arguments: list[Value], keywords: Dictionary | None, scope: Scope
    ) -> None:
        signature = function.node.args
        positional = [*signature.posonlyargs, *signature.args]
        defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
        defaults |= {
            p: d for p, d in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if d
        }
        arguments = [*filter(None, [function.receiver]), *arguments]
        unpacked = next((value for value in arguments if value.data is UNPACKED), None)
        known = arguments[: arguments.index(unpacked)] if unpacked else arguments
        given = dict(zip(positional, known, strict=False))
        if signature.vararg:
            rest = Value(known[len(positional) :], scope.get_location(signature.vararg))
            scope.variables[signature.vararg.arg] = unpacked or rest
            if keywords is None:
                scope.variables[signature.vararg.arg] = replace(rest, data=UNPACKED)
        remaining = create_dictionary(keywords if keywords is not None else {}, self._branches)
        for parameter in (*positional, *signature.kwonlyargs):
            location = scope.get_location(parameter)
            value = create_unresolved(f"it is the parameter {parameter.arg}", location)
            if parameter in defaults:
                value = self.evaluate_expression(defaults[parameter], function.scope)
                if keywords is None and self._is_size_passed(function, parameter.arg):
                    reason = f"a call that was not followed passes {parameter.arg}"
                    value = merge_values([value, create_unresolved(reason, location)])
            if unpacked and parameter in positional:
                value = merge_values([value, unpacked])
            value = given.get(parameter) or remaining.get_item(parameter.arg, value)
            remaining.pop(parameter.arg, None)
            if parameter.annotation and get_truth(value) is None:
                # An unresolved argument that is annotated with a settings class is its instance.
                cls = self.evaluate_expression(parameter.annotation, function.scope).data
                if isinstance(cls, Class) and cls.has_library_base("BaseSettings"):
                    value = self._create_instance(cls, None, location)
            scope.variables[parameter.arg] = value
        if signature.kwarg:
            location = scope.get_location(signature.kwarg)
            if keywords is None:
                reason = f"it may be in **{signature.kwarg.arg}"
                remaining.unresolved_keys = create_unresolved(reason, location)
            scope.variables[signature.kwarg.arg] = Value(remaining, location)
