"""Executes statements, and records assignments to the names of pool settings."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from poolwarden.tools.audit.python.calls import CallEvaluator
from poolwarden.tools.audit.python.control_flow import (
    decide_condition,
    is_retry_loop,
    is_setting_test,
    match_pattern,
    narrow_variables,
)
from poolwarden.tools.audit.python.expressions import MAX_STEPS
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.sequences import has_only_undecided_items
from poolwarden.tools.audit.python.values import (
    MISSING,
    Class,
    Dictionary,
    External,
    Function,
    Import,
    Instance,
    Scope,
    Value,
    create_unresolved,
    format_value,
    get_default_truth,
    get_last_name,
    get_reason,
    get_truth,
    is_error,
    iter_options,
    merge_values,
    replace_reason,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import normalize_path

_MAX_STEP_RENEWALS = 3
_DATABASE_NAME = re.compile(r"(?i)database|engine|pool|(?<![a-z])db(?![a-z])")
_RECORDED_NAME = re.compile(
    r"SQLALCHEMY_\w+|DATABASES|(?i:\w*(?:worker_|celeryd_)(?:concurrency|pool))"
    r"|workers|threads|worker_class|worker_connections"
)


class StatementExecutor(CallEvaluator):
    def __init__(
        self, index: ModuleIndex, libraries: Libraries, is_recorded: Callable[[str], object]
    ) -> None:
        super().__init__(index, libraries, is_recorded)
        self.assignments: dict[str, list[Value]] = defaultdict(list)
        """Values given to the setting names in `_RECORDED_NAME`, on any object."""
        self.class_members: set[Value] = set()
        """The values that class bodies assign."""
        self._settings_fields: dict[Value, tuple[Class, str]] = {}
        self._step_renewals = _MAX_STEP_RENEWALS
        self._included_paths: set[Path] = set()
        self._outcomes: dict[ast.If, set[bool | None]] = defaultdict(set)

    def list_disabled_statements(self) -> list[ast.stmt]:
        """Those that a setting or an environment variable excluded each time that it was tested."""
        return [
            statement
            for node, truths in self._outcomes.items()
            if truths in ({True}, {False}) and is_setting_test(node.test)
            for statement in (node.orelse if True in truths else node.body)
        ]

    def _execute_block(self, statements: Sequence[ast.stmt], scope: Scope) -> bool:
        """Return whether every path leaves the block early."""
        outer = self._branches
        try:
            for statement in statements:
                self._step_count += 1
                if self._execute_statement(statement, scope):
                    return True
            return False
        finally:
            self._branches = outer

    def _execute_statement(self, node: ast.stmt, scope: Scope) -> bool:
        location = scope.get_location(node)
        match node:
            case ast.Assign(targets=targets, value=expression):
                if self._step_count > MAX_STEPS // 2 and scope.parent is None:
                    self._renew_steps(targets[0])
                value = self.evaluate_expression(expression, scope)
                if is_error(value) and self._is_directly_in_try():
                    return True
                for target in targets:
                    self._assign_target(target, value, scope)
            case ast.AnnAssign(target=target, annotation=annotation):
                scope.annotations[get_last_name(target)] = annotation
                if node.value:
                    self._assign_target(target, self.evaluate_expression(node.value, scope), scope)
            case ast.AugAssign(target=target, op=operator, value=expression):
                operands = [
                    self.evaluate_expression(target, scope),
                    self.evaluate_expression(expression, scope),
                ]
                self._assign_target(
                    target, self._apply_operator(operator, operands, location), scope
                )
            case ast.Expr(value=expression):
                self.evaluate_expression(expression, scope)
            case ast.Import(names=aliases):
                self._fallible_count += 1
                for alias in aliases:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope.variables[alias.asname or module] = Value(
                        Import(module, scope.path), location
                    )
            case ast.ImportFrom():
                self._fallible_count += 1
                self._import_names(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                closure = scope.parent if scope.is_class and scope.parent else scope
                scope.variables[node.name] = Value(Function(node, closure), location)
            case ast.ClassDef():
                scope.variables[node.name] = Value(self._define_class(node, scope), location)
            case ast.If(test=test, body=body, orelse=otherwise):
                self.conditions[node] = self.evaluate_expression(test, scope)
                truth = decide_condition(test, self.conditions[node])
                self._outcomes[node].add(truth)
                if truth is None:
                    is_terminated = self._execute_arms(node, [body, otherwise], scope)
                    self._confirm_default_item(node, scope)
                    return is_terminated
                return self._execute_block(body if truth else otherwise, scope)
            case ast.Match():
                arms = list(self._iter_possible_cases(node, scope))
                if len(arms) > 1:
                    return self._execute_arms(node, arms, scope)
                return self._execute_block(arms[0], scope)
            case ast.With(items=items, body=body) | ast.AsyncWith(items=items, body=body):
                for item in items:
                    value = self.evaluate_expression(item.context_expr, scope)
                    if item.optional_vars:
                        self._assign_target(item.optional_vars, value, scope)
                return self._execute_block(body, scope)
            case ast.Try() | ast.TryStar():
                # A handler that assigns or returns supplies a fallback value.
                handlers = [
                    handler.body
                    for handler in node.handlers
                    if any(isinstance(s, ast.Assign | ast.Return) for s in handler.body)
                ]
                if handlers:
                    return self._execute_arms(node, self._iter_try_arms(node, handlers), scope)
                return self._execute_block([*node.body, *node.orelse], scope)
            case ast.For() | ast.AsyncFor():
                self._execute_loop(node, scope)
            case ast.While(body=body):
                self._execute_arms(node, [body, []], scope)
            case ast.Return(value=result):
                value = self.evaluate_expression(result, scope) if result else Value(None, location)
                scope.return_values.append(value)
                return True
            case ast.Continue():
                return True
            case ast.Delete(targets=targets):
                for target in targets:
                    if isinstance(target, ast.Subscript):
                        self._assign_target(target, Value(MISSING, location), scope)
            case ast.Assert():
                self._fallible_count += 1
            case ast.Raise():
                self._fallible_count += 1
                return scope.parent is not None or bool(self._branches)
        return False

    def _confirm_default_item(self, node: ast.If, scope: Scope) -> None:
        """After `if key not in mapping: mapping[key] = value`, the key is certainly present."""
        match node:
            case ast.If(
                ast.Compare(ast.Constant(key), [ast.NotIn()], [mapping]),
                [ast.Assign([ast.Subscript(owner, ast.Constant(assigned_key))]), *_],
            ) if key == assigned_key and ast.dump(mapping) == ast.dump(owner):
                for option in iter_options(self.evaluate_expression(mapping, scope)):
                    if isinstance(items := option.data, Dictionary) and key in items:
                        present = [o for o in iter_options(items[key]) if o.data is not MISSING]
                        items[key] = merge_values(present or [items[key]])

    def _execute_arms(
        self, node: ast.AST, arms: Iterable[Sequence[ast.stmt]], scope: Scope
    ) -> bool:
        initial, outcomes, returns = scope.variables, {}, []
        condition = self.conditions.get(node)
        for arm_index, arm in enumerate(arms):
            scope.variables = dict(initial)
            if isinstance(node, ast.If):
                narrow_variables(node.test, arm_index == 0, scope.variables)
            returns.append(any(isinstance(s, ast.Return | ast.Continue) for s in arm))
            with self._enter_branch(node, arm_index):
                if not self._execute_block(arm, scope):
                    outcomes[arm_index] = scope.variables
        first, *others = outcomes.values() or [initial]
        scope.variables = dict(first)
        reason = get_reason(condition) if condition else ""
        is_else_default = condition is not None and get_default_truth(condition) is False
        for variables in others:
            for name, value in variables.items():
                if (previous := scope.variables.setdefault(name, value)) is not value:
                    # Among equal pools the first counts, so the default arm's dictionary leads.
                    is_preferred = is_else_default and any(
                        isinstance(option.data, Dictionary) for option in iter_options(value)
                    )
                    merged = merge_values([value, previous] if is_preferred else [previous, value])
                    # If both arms are unresolved, the condition is the first cause.
                    is_open = reason and get_reason(previous) and get_reason(value)
                    scope.variables[name] = replace_reason(merged, reason) if is_open else merged
        if len(outcomes) == 1 < len(returns) and any(returns):
            # The rest of the block is part of the remaining arm.
            self._branches = (*self._branches, (node, next(iter(outcomes))))
        return not outcomes

    def _iter_try_arms(
        self, node: ast.Try | ast.TryStar, handlers: list[list[ast.stmt]]
    ) -> Iterator[list[ast.stmt]]:
        """The body, and then the `handlers` if executing the body may have raised an exception."""
        count = self._fallible_count
        yield [*node.body, *node.orelse]
        if self._fallible_count > count:
            yield from handlers

    def _renew_steps(self, target: ast.expr) -> None:
        """Unrelated settings must not use up the steps that a module's database settings need."""
        if self._step_renewals and _DATABASE_NAME.search(get_last_name(target)):
            self._step_renewals -= 1
            self._step_count = 0

    def _is_directly_in_try(self) -> bool:
        return any(isinstance(node, ast.Try) and not arm for node, arm in self._branches[-1:])

    def _iter_possible_cases(self, node: ast.Match, scope: Scope) -> Iterator[list[ast.stmt]]:
        """The bodies that may run. An empty one stands for no match."""
        subject = self.evaluate_expression(node.subject, scope)
        for case in node.cases:
            is_match = match_pattern(case.pattern, subject)
            if is_match is not False:
                yield case.body
            if is_match and case.guard is None:
                return
        yield []

    def _execute_loop(self, node: ast.For | ast.AsyncFor, scope: Scope) -> None:
        iterable = self.evaluate_expression(node.iter, scope)
        retries = is_retry_loop(node)
        reason = get_reason(iterable)
        lists = (option for option in iter_options(iterable) if not get_reason(option))
        known = sorted(lists, key=lambda option: not get_truth(option))
        if reason:  # a list of only undecided items adds nothing to the unresolved option
            known = [option for option in known if not has_only_undecided_items(option)]
        known = known[:1] if not any(map(get_truth, known[1:])) else known  # the rest are empty
        if known[1:] and "DATABASES" in ast.unparse(node.iter):  # it amends each branch's aliases
            items = [item for option in known for item in self._list_elements(option) or ()]
            known = [Value(items, iterable.location)]
        if len(known) == 1 and (elements := self._list_elements(known[0])) is not None:
            for _ in self._iter_bindings(node.target, elements[:1] if retries else elements, scope):
                self._execute_block(node.body, scope)
            if not reason:
                return
            # Only a value from outside the files adds further iterations.
            further = create_unresolved(reason, iterable.location)
            self.conditions[node] = merge_values([Value(False, iterable.location), further])
        item = create_unresolved("it is a loop variable", iterable.location)
        self._assign_target(node.target, item, scope)
        with self._enter_loop(not retries):
            self._execute_arms(node, [node.body, []], scope)

    def _import_names(self, node: ast.ImportFrom, scope: Scope) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if alias.name != "*":
                reference = Import(module, scope.path, alias.name)
                scope.variables[alias.asname or alias.name] = Value(
                    reference, scope.get_location(node)
                )
            elif path := self.index.find_wildcard_module(module, scope.path):
                variables = self.load_module(path).variables
                scope.variables |= {
                    name: value
                    for name, value in variables.items()
                    if not (name.startswith("_") or self._is_imported_from(value, scope.path))
                }

    def _include_files(self, names: list[Value], scope: Scope) -> None:
        """django-split-settings runs each matching file in the caller's namespace."""
        for name in names:
            if isinstance(name.data, External) and name.data.call and name.data.call.arguments:
                name = name.data.call.arguments[0]  # `optional(...)`
            pattern = normalize_path(scope.path.parent / format_value(name).replace("**", "*"))
            for path in sorted(p for p in self.index.paths if p.full_match(pattern)):
                module = self.index.parse_module(path)
                if module and path != scope.path and path not in self._included_paths:
                    self._included_paths.add(path)
                    included = Scope(path, variables=scope.variables)
                    self._execute_block(module.body, included)
                    scope.variables = included.variables

    def _is_imported_from(self, value: Value, path: Path) -> bool:
        data = value.data
        return (
            isinstance(data, Import)
            and bool(data.attribute)
            and self.index.find_module(data.module, data.importer) == path
        )

    def _define_class(self, node: ast.ClassDef, scope: Scope) -> Class:
        bases = [self.evaluate_expression(base, scope) for base in node.bases]
        cls = Class(node, Scope(scope.path, scope, is_class=True), bases)
        self._execute_block(node.body, cls.scope)
        if cls.has_library_base("BaseSettings"):
            self._settings_fields |= {v: (cls, name) for name, v in cls.scope.variables.items()}
        return cls

    def _assign_target(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                self._record_assignment(name, value)
                if scope.is_class:
                    self.class_members.add(value)
                scope.variables[name] = value
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                items = value.data
                if not isinstance(items, list) or len(items) != len(targets):
                    items = [create_unresolved("it is unpacked", value.location)] * len(targets)
                for child, item in zip(targets, items, strict=True):
                    self._assign_target(child, item, scope)
            case ast.Attribute(value=owner, attr=name):
                self._set_attribute(self.evaluate_expression(owner, scope), name, value)
            case ast.Subscript(value=owner, slice=key_node):
                key = format_value(self.evaluate_expression(key_node, scope))
                self._record_assignment(key, value)
                for option in iter_options(self.evaluate_expression(owner, scope)):
                    if isinstance(option.data, Dictionary):
                        self.set_item(option.data, key, value)

    def _set_attribute(self, owner: Value, name: str, value: Value) -> None:
        self._record_assignment(name, value)
        for option in iter_options(owner):
            if isinstance(option.data, Instance):
                self.set_item(option.data.attributes, name, value)
            elif isinstance(option.data, Class) and (previous := option.data.find_member(name)):
                # A function that is run without its caller may not run at all.
                is_certain = self._is_import_time and not self._branches
                merged = value if is_certain else merge_values([previous, value])
                option.data.scope.variables[name] = merged

    def _get_item(self, container: Value, key: Value, location: Location) -> Value:
        # `app.config[NAME]` is a library's mapping, whose recorded keys can be read back.
        if (
            isinstance(container.data, External)
            and container.data.name.endswith(".config")
            and self.assignments.get(format_value(key))
        ):
            return self.assignments[key.data][-1]
        return super()._get_item(container, key, location)

    def _record_assignment(self, name: str, value: Value) -> None:
        if _RECORDED_NAME.fullmatch(name):
            self.assignments[name].append(value)

    def set_item(self, dictionary: Dictionary, key: object, value: Value) -> None:
        self._record_assignment(str(key), value)
        super().set_item(dictionary, key, value)
