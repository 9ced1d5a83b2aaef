"""One Python process's code: its modules, its settings and the pools that it creates."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.python.call_sites import visit_mentions
from poolwarden.tools.audit.python.django_settings import read_databases
from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.modules import TASK_MODULES, ModuleIndex, is_under
from poolwarden.tools.audit.python.pool_calls import (
    CONSTRUCTOR_NAME,
    Options,
    is_pool_constructor,
    read_target,
)
from poolwarden.tools.audit.python.pool_search import (
    DRIVER_MODULES,
    find_driver_use,
    find_pool_modules,
    iter_library_pools,
)
from poolwarden.tools.audit.python.pool_selection import PoolSelector
from poolwarden.tools.audit.python.settings_module import SettingsLocator
from poolwarden.tools.audit.python.values import (
    Call,
    Class,
    Scope,
    Value,
    create_dictionary,
    create_unresolved,
    merge_values,
)
from poolwarden.tools.audit.settings import Location, PoolSettings, Setting, Target
from poolwarden.tools.audit.targets import get_server_kind

_TASK_MODULE_WORDS = ("include", "INCLUDE", "imports", "IMPORTS", "autodiscover_tasks")
_CONNECT_FUNCTION = re.compile(rf"(?:{DRIVER_MODULES})\.(?:\w+\.)*connect")
_POOL_MENTION = re.compile(rf"{CONSTRUCTOR_NAME.pattern}|add_middleware")
_MAX_CALLERS = 20
_MAIN_GUARD = re.compile(r"^if __name__ *== *.__main__", re.MULTILINE)
_DISCOVERED_NAMES = frozenset(
    {"__init__", "admin", "apps", "commands", "models", "tasks", "templatetags", "urls"}
)
"""The modules and packages that Django or Celery imports by convention."""


class Program:
    def __init__(
        self,
        index: ModuleIndex,
        root: Path,
        entry_paths: Sequence[Path],
        environment: Environment,
        cpu_count: int | None,
    ) -> None:
        """With no `entry_paths`, every module under `root` belongs to the program."""
        self._index = index
        self._root = root
        self.entry_paths = entry_paths
        self.is_entry_missing = False
        """The command names a module that is not in the source tree."""
        self.import_root: Path | None = None
        """The directory of an entry module that is run as a script, or outside any package."""
        self.arguments: Sequence[str] = ()
        """The words of the command line, which select a subcommand. Empty if it is unknown."""
        for path in entry_paths:
            index.include_module(path)
        self._cpu_count = cpu_count
        self._diagnostics = index.tree.diagnostics
        locator = SettingsLocator(index, root, entry_paths, environment)
        self.settings_path = locator.find_module()
        self._has_substitute_settings = locator.is_substitute
        self._is_task_worker = False
        self._environment = locator.environment
        self.interpreter = Interpreter(
            index, Libraries(self._environment, index.tree, cpu_count), _is_recorded
        )

    @cached_property
    def modules(self) -> set[Path]:
        if self.entry_paths and not self.settings_path:
            return self._find_imported_modules()
        # Django imports its applications by name, so imports do not show what runs.
        own = {path for path in self._index.paths if is_under(path, self._root)}
        for directory, paths in self._index.on_demand_paths.items():
            starts = filter(None, (*self.entry_paths, self.settings_path))
            if not any(is_under(path, directory) for path in starts):
                own.difference_update(paths)
        if self.entry_paths:
            scripts = own.intersection(self._index.search_text("__main__"))
            scripts.intersection_update(
                self._index.search_text("_engine", "_pool", "Pool", ".connect(")
            )
            own -= {
                p for p in scripts - {self.settings_path} if is_standalone_script(p, self._index)
            }
        return own | {*self.entry_paths}

    def _find_imported_modules(self) -> set[Path]:
        """The `__init__.py` of `import_root` runs only if a module imports that package."""
        index, root = self._index, self.import_root
        if root and root / "__init__.py" in index.paths:
            modules = index.find_reachable(self.entry_paths, root / "__init__.py")
            relative = {path: rf"\.{{{len(path.parts) - len(root.parts)},}}" for path in modules}
            name = re.escape(root.resolve().name)
            if not any(
                re.search(rf"(?:from|import) (?:{name}\b|{dots})", index.get_text(path))
                for path, dots in relative.items()
            ):
                return modules
        return index.find_reachable(self.entry_paths)

    def has_static_imports(self) -> bool:
        """Whether `modules` certainly holds every module of the source tree that it loads."""
        return bool(self.entry_paths) and all(map(self._index.has_static_imports, self.modules))

    def find_setting(self, pattern: re.Pattern[str], *words: str) -> Value | None:
        """The values that the program assigns to names matching `pattern`, on any object."""
        paths = [
            p
            for p in self._index.search_text(*words)
            if p in self.modules or p.name.startswith("celeryconfig")
        ]
        is_development_file = self._index.tree.is_development_file
        visit_mentions(
            self.interpreter,
            pattern,
            [p for p in paths if not is_development_file(p)],
            self.modules,
        )
        assignments = self.interpreter.assignments
        values = [
            value for name in assignments if pattern.fullmatch(name) for value in assignments[name]
        ]
        return merge_values(map(self.interpreter.resolve_field, values)) if values else None

    def read_django_options(self, name: str) -> Options:
        """The Django setting `name`, which is a dictionary."""
        location = Location(str(self.settings_path or self._root))
        value = create_unresolved(f"the setting {name} was not found", location)
        if self.settings_path:
            with self._index.tree.isolate_errors(self.settings_path):
                scope = self.interpreter.load_module(self.settings_path)
                if name in scope.variables:
                    value = self.interpreter.get_name(name, scope, location)
        return Options(create_dictionary({name: value}), location).get_nested(name)

    def read_django_pools(self) -> list[list[PoolSettings]]:
        """For each database alias, its possible pools."""
        if self.settings_path is None:
            return []
        databases = None
        with self._index.tree.isolate_errors(self.settings_path):
            scope = self.interpreter.load_module(self.settings_path)
            if "DATABASES" in scope.variables:
                databases = self.interpreter.get_name("DATABASES", scope, Location(str(scope.path)))
            else:
                databases = self._call_settings_method("DATABASES", scope)
        # Settings classes and included fragments define it outside the module's namespace.
        if databases is None:
            databases = self.find_setting(re.compile("DATABASES"), "DATABASES")
            text = self._index.get_text(self.settings_path)
            if match := re.search(r"\[[\"']pool[\"']\]\s*=", text):
                location = Location(str(self.settings_path), text.count("\n", 0, match.start()) + 1)
                self._diagnostics.add_unknown(
                    "a settings method may enable a pool, which was not counted", location
                )
        if databases is None:
            location = Location(str(self.settings_path))
            return [
                [
                    PoolSettings(
                        "Django", Setting.create_unknown("DATABASES", location, "it was not found")
                    )
                ]
            ]
        aliases = read_databases(databases, self.interpreter.conditions, self._diagnostics)
        if self._has_substitute_settings or self.is_entry_missing:
            return [list(map(_discard_embedded_target, pools)) for pools in aliases]
        return aliases

    def _call_settings_method(self, name: str, scope: Scope) -> Value | None:
        """A setting that django-configurations classes define as a property or a method."""
        if not self._index.search_text(f"def {name}("):
            return None
        location = Location(str(scope.path))
        variable = self._environment.get_variable("DJANGO_CONFIGURATION")
        is_selected = variable and variable.text in scope.variables and not variable.uncertainty
        names = [variable.text] if variable and is_selected else list(scope.variables)
        classes = [self.interpreter.get_name(n, scope, location).data for n in names]
        values = [
            self.interpreter.read_instance_attribute(cls, name, location)
            for cls in classes
            if isinstance(cls, Class)
            and cls.has_library_base("Configuration")
            and cls.find_member(name)
        ]
        return merge_values(values) if values else None

    def read_pools(self, candidates: Sequence[Path]) -> list[PoolSettings]:
        """The pools that constructor calls in the program's share of `candidates` create."""
        self._diagnostics.unknowns += iter_library_pools(
            self._index, self.modules, self._environment
        )
        if self._index.on_demand_paths:
            candidates = sorted({*candidates, *find_pool_modules(self._index)})
        if not candidates:
            return []
        paths = [path for path in candidates if path in self.modules]
        visit_mentions(self.interpreter, _POOL_MENTION, paths, self.modules)
        return PoolSelector(
            self.interpreter,
            self._root,
            self.modules,
            self.entry_paths,
            self.arguments,
            has_django_pools=self.settings_path is not None,
            is_task_worker=self._is_task_worker,
        ).select_pools()

    def find_server_call(self) -> Call | None:
        """The `uvicorn.run()` call of a script that starts its own server."""
        paths = [path for path in self._index.search_text("uvicorn") if path in self.modules]
        if not paths or not self.entry_paths:
            return None
        if self.settings_path and self.entry_paths[0] not in paths:
            return None
        with self._index.tree.isolate_errors(self.entry_paths[0]):
            self.interpreter.run_main(self.entry_paths[0])
        if not self.interpreter.find_call("uvicorn."):  # a console script calls a function instead
            scripts = [path for path in self.entry_paths if path in paths]
            visit_mentions(self.interpreter, re.compile("run"), scripts, ())
        return self.interpreter.find_call("uvicorn.")

    def add_task_modules(self) -> None:
        """Celery imports the modules that `include`, `imports` and `autodiscover_tasks` name."""
        self._is_task_worker = True
        reachable = self._index.find_reachable(self.entry_paths)
        names = (
            (name, path)
            for path in self._index.search_text(*_TASK_MODULE_WORDS)
            if path in reachable
            for name in _list_task_modules(self._index.get_text(path))
        )
        self.entry_paths = [
            *self.entry_paths,
            *(
                module
                for name, path in names
                for suffix in ("", ".tasks")
                if (module := self._index.find_module(name + suffix, path))
            ),
        ]

    def find_gunicorn_settings(self) -> dict[str, Value] | None:
        """The options of a script that embeds gunicorn, or None for any other script."""
        script = next(iter(self.entry_paths), None)
        if script is None or "gunicorn.app" not in self._index.get_text(script):
            return None
        with self._index.tree.isolate_errors(script):
            self.interpreter.run_main(script)
        assignments = self.interpreter.assignments
        names = ("workers", "threads", "worker_class", "worker_connections")
        unknown = create_unresolved("the script's options were not found", Location(str(script)))
        return {"workers": unknown} | {n: assignments[n][-1] for n in names if assignments.get(n)}

    def read_driver_use(self) -> PoolSettings | None:
        """A pool of unknown size, if the code uses a driver or a library that is not read."""
        if (use := find_driver_use(self._index, self.modules)) is None:
            return None
        driver, location = use
        paths = [path for path in self._index.search_text("connect(") if path in self.modules]
        visit_mentions(self.interpreter, re.compile("connect"), paths[:_MAX_CALLERS], self.modules)
        targets = [
            read_target(
                call.get_argument(0, "dsn", "conninfo"),
                Options(call.keywords, location),
                get_server_kind(call.name.lower()),
            )
            for calls in self.interpreter.calls.values()
            for call in calls
            if _CONNECT_FUNCTION.fullmatch(call.name)
        ]
        targets = [target for target in targets if target.addresses]
        is_known = len({target.addresses for target in targets}) == 1
        reason = f"the code imports {driver}, but no pool that audit reads was found"
        size = Setting.create_unknown("pool size", location, reason)
        return PoolSettings(driver, size, target=targets[0] if is_known else Target())


def is_standalone_script(path: Path, index: ModuleIndex) -> bool:
    """Whether `path` is a script, and neither Django nor another module imports it."""
    return (
        (path.parent.name == "scripts" or bool(_MAIN_GUARD.search(index.get_text(path))))
        and _DISCOVERED_NAMES.isdisjoint((path.stem, path.parent.name))
        and not any(path in index.list_imports(p) for p in index.search_text(path.stem))
    )


def _discard_embedded_target(pool: PoolSettings) -> PoolSettings:
    """SQLite in a substitute settings module says nothing about the real one's database."""
    if pool.target.kind != "embedded":
        return pool
    size = replace(pool.max_size, uncertainty="the settings module is missing")
    return replace(pool, max_size=size, target=Target())


@lru_cache(maxsize=4096)
def _list_task_modules(text: str) -> list[str]:
    lists = TASK_MODULES.findall(text)
    return [name for items in lists for name in re.findall(r"[\"']([\w.]+)[\"']", items)]


def _is_recorded(name: str) -> bool:
    is_server = name in ("uvicorn.run", "uvicorn.Config")
    return is_server or is_pool_constructor(name) or bool(_CONNECT_FUNCTION.fullmatch(name))
