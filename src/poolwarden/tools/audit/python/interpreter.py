"""An abstract interpreter for the Python that configures pools.

It folds constants, and follows imports, calls and environment variables. When it cannot decide a
condition, it interprets every arm and merges the results into a `Choice`. Anything else that it
does not model is `Unresolved`, with a reason.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.statements import StatementExecutor
from poolwarden.tools.audit.python.values import (
    Call,
    Class,
    Dictionary,
    Function,
    Instance,
    Scope,
    Value,
)
from poolwarden.tools.audit.settings import Location

_MAX_INSTANCES = 8


class Interpreter(StatementExecutor):
    def __init__(
        self, index: ModuleIndex, libraries: Libraries, is_recorded: Callable[[str], object]
    ) -> None:
        super().__init__(index, libraries, is_recorded)
        self._modules: dict[Path, Scope] = {}

    def load_module(self, path: Path) -> Scope:
        if path not in self._modules:
            scope = self._modules[path] = Scope(path)
            scope.variables["__name__"] = Value(path.stem, Location(str(path)))
            with self._start_execution(is_import_time=True):
                if module := self.index.parse_module(path):
                    self._execute_block(module.body, scope)
        return self._modules[path]

    def resolve_field(self, value: Value) -> Value:
        """If `value` declares a field of a pydantic settings class, that field's value."""
        if value not in self._settings_fields:
            return value
        cls, name = self._settings_fields[value]
        return self.read_instance_attribute(cls, name, value.location)

    def read_instance_attribute(self, cls: Class, name: str, location: Location) -> Value:
        with self._start_execution(is_import_time=False):
            value = self.get_attribute(Value(Instance(cls, Dictionary()), location), name, location)
            if isinstance(value.data, Function):  # django-configurations calls a setting's method
                return self.call_function(value.data, [], Dictionary())
            return value

    def find_call(self, prefix: str) -> Call | None:
        calls = (call for calls in self.calls.values() for call in calls)
        return next((call for call in calls if call.name.startswith(prefix)), None)

    def run_main(self, path: Path) -> None:
        """Load `path` as a script, so that its `__main__` block is interpreted."""
        scope = self.load_module(path)
        scope.variables["__name__"] = Value("__main__", Location(str(path)))
        module = self.index.parse_module(path)
        for statement in module.body if module else ():
            if isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test):
                self._execute_block([statement], scope)

    def run_function(
        self, path: Path, definitions: Sequence[ast.AST], *, reuses_instances: bool
    ) -> None:
        """Call the last of the nested `definitions` with no caller to supply its arguments.

        With `reuses_instances`, a method runs on each instance that the program has created.
        """
        scope = self.load_module(path)
        instances = (
            self._instances.get(definitions[0], [])[:_MAX_INSTANCES] if reuses_instances else []
        )
        for instance in instances:
            self._run_definitions(definitions[1:], scope, instance)
        if not instances:
            self._run_definitions(definitions, scope, None)

    def _run_definitions(
        self, definitions: Sequence[ast.AST], scope: Scope, receiver: Value | None
    ) -> None:
        with self._start_execution(is_import_time=False):
            if receiver:
                self._branches = receiver.data.attributes.branches
            for node in definitions:
                if isinstance(node, ast.ClassDef):
                    cls = self._define_class(node, scope)
                    receiver = self._create_instance(cls, None, scope.get_location(node))
                elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    function = Function(node, scope, receiver)
                    if function.has_decorator("staticmethod"):
                        function = replace(function, receiver=None)
                    self._has_default_arguments |= bool(node.args.args or node.args.kwonlyargs)
                    scope, receiver = self._run_body(function, [], None), None

    @contextmanager
    def _start_execution(self, *, is_import_time: bool) -> Iterator[None]:
        """Set aside the state of the execution that is in progress."""
        initial = {
            "_branches": (),
            "_is_in_loop": False,
            "_call_stack": [],
            "_step_count": 0,
            "_is_import_time": is_import_time,
            "_has_default_arguments": False,
        }
        outer = {name: getattr(self, name) for name in initial}
        vars(self).update(initial)
        try:
            yield
        finally:
            vars(self).update(outer)
