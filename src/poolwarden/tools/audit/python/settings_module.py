"""Finds the module that holds a Django process's settings."""

import ast
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.modules import ModuleIndex, is_under
from poolwarden.tools.audit.python.values import list_strings
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import (
    PRODUCTION_WORDS,
    count_common_parts,
    is_development_name,
    is_production_name,
    normalize_path,
)

_SETTINGS_VARIABLE = "DJANGO_SETTINGS_MODULE"
_SETTINGS_DEFAULT = re.compile(
    rf"{_SETTINGS_VARIABLE}[\"']\s*(?:,|\]\s*=)\s*[\"']([\w.]+)[\"'](?!\s*[%+.])"
)
_SETTINGS_ASSIGNMENT = re.compile(rf"{_SETTINGS_VARIABLE}[\"']\s*(?:,|\]\s*=)")
_CONFIGURE_CALL = "settings.configure("


def find_settings_modules(index: ModuleIndex) -> list[Path]:
    assignment = re.compile(r"^[ \t]*DATABASES\b[^\n(]*=", re.MULTILINE)
    return [
        path
        for path in index.search_text("DATABASES")
        if assignment.search(text := index.get_text(path)) and _CONFIGURE_CALL not in text
    ]


class SettingsLocator:
    def __init__(
        self, index: ModuleIndex, root: Path, entry_paths: Sequence[Path], environment: Environment
    ) -> None:
        self._index = index
        self._root = root
        self._entry_paths = entry_paths
        self._diagnostics = index.tree.diagnostics
        self.is_substitute = False
        """The module is missing, and another file is assumed to stand for it."""
        self.environment = environment
        """Gains the default for DJANGO_SETTINGS_MODULE that the code sets."""

    def find_module(self) -> Path | None:
        index = self._index
        anchor = self._entry_paths[0] if self._entry_paths else self._root / "manage.py"
        variable = self.environment.get_variable(_SETTINGS_VARIABLE)
        names = [variable.text] if variable else []
        if self._entry_paths and not variable:
            names = self._list_default_names(anchor)
        for name, directory in product(names, (anchor.parent, self._root)):
            index.find_entry_module(name, directory)  # it may be in a skipped directory
        if not index.search_text("DATABASES"):
            name = next((n for n in names if not index.find_module(n, anchor)), "")
            if path := self._find_source_file(name, anchor):
                index.include_file(path)
            return path
        for script in self._entry_paths:
            if _CONFIGURE_CALL in (text := index.get_text(script)) and "DATABASES" in text:
                return script
        reachable = index.find_reachable(self._entry_paths)
        if variable and (path := index.find_module(variable.text, anchor)):
            # A shared env_file also gives the variable to programs in other directories.
            is_beside = is_under(path, anchor.parent) or not reachable
            imports_django = any("django" in index.get_text(p).lower() for p in reachable)
            return path if is_beside or imports_django else None
        sources = [p for p in index.search_text(_SETTINGS_VARIABLE) if is_under(p, self._root)]
        if self._entry_paths:
            direct = [path for path in self._entry_paths if path in sources]
            earlier = self._select_package_sources(anchor, sources)
            # A deployment that may set the variable most likely gives it the entry module's value.
            direct = direct + earlier if self.environment.missing_source else earlier + direct
            sources = direct or sorted(reachable.intersection(sources))
            if not sources and not variable and "django" not in index.get_text(anchor):
                return None
        missing_name = variable.text if variable else ""
        for source in sorted(sources, key=lambda p: (p.name == "manage.py", len(p.parts))):
            for name in self._list_default_names(source):
                directory = source.parent / (
                    source.readlink().parent if source.is_symlink() else ""
                )
                if path := index.find_module(name, source) or self._find_beside(name, directory):
                    entry = Entry(_SETTINGS_VARIABLE, name, Location(str(source)))
                    self.environment = self.environment.add_variables([entry])
                    return self._prefer_production_settings(path)
                missing_name = missing_name or name
        if path := self._find_source_file(missing_name, anchor):
            index.include_file(path)
            return path
        candidates = [path for path in find_settings_modules(index) if is_under(path, self._root)]
        nearest = max(
            candidates,
            key=lambda p: (
                count_common_parts(p, anchor),
                not index.tree.is_development_file(p),
                -len(p.parts),
            ),
            default=None,
        )
        is_package = nearest and ".".join(nearest.parent.parts).endswith(missing_name)
        if nearest and missing_name and not (is_package and len(candidates) == 1):
            problem = "DJANGO_SETTINGS_MODULE is not set to a module's name"
            if re.fullmatch(r"[\w.]{1,100}", missing_name):
                problem = (
                    f"the module that DJANGO_SETTINGS_MODULE names ({missing_name}) is missing"
                )
            message = f"{problem}, so this one was read"
            self._diagnostics.add_unknown(message, Location(str(nearest)))
            self.is_substitute = True
        return nearest and self._prefer_production_settings(nearest)

    def _find_beside(self, name: str, directory: Path) -> Path | None:
        """A script's own directory is on `sys.path`, even if it is also a package."""
        path = self._index.find_entry_module(name, directory)
        return path if path and is_under(path, normalize_path(directory)) else None

    def _select_package_sources(self, entry: Path, sources: Sequence[Path]) -> list[Path]:
        """Those that the package of `entry` imports first, since a later default has no effect."""
        package, index = entry.with_name("__init__.py"), self._index
        if entry.name == "manage.py" or package not in index.paths:
            return []
        if re.search(rf"{_SETTINGS_VARIABLE}[\"']\s*\]\s*=", index.get_text(entry)):
            return []
        return [path for path in (package, *index.list_imports(package)) if path in sources]

    def _list_default_names(self, source: Path) -> list[str]:
        """The modules that `source` gives the variable. Of several branches, production's."""
        index, text = self._index, self._index.get_text(source)
        names: list[str] = _SETTINGS_DEFAULT.findall(text)
        if names or not _SETTINGS_ASSIGNMENT.search(text):
            return names
        libraries = Libraries(self.environment, index.tree, None)
        interpreter = Interpreter(index, libraries, lambda name: False)
        with index.tree.isolate_errors(source):
            interpreter.run_main(source)
            scope = interpreter.load_module(source)
            for node in ast.walk(index.parse_module(source) or ast.Pass()):
                match node:
                    case ast.Call(
                        args=[ast.Constant(key), value], func=ast.Attribute(attr="setdefault")
                    ) | ast.Assign([ast.Subscript(slice=ast.Constant(key))], value) if (
                        key == _SETTINGS_VARIABLE
                    ):
                        names += list_strings(interpreter.evaluate_expression(value, scope))
        names = [name for name in names if re.fullmatch(r"[\w.]+", name)]
        return names if len(names) == 1 else list(filter(is_production_name, names))

    def _find_source_file(self, name: str, anchor: Path) -> Path | None:
        """The file that a Dockerfile copies to a missing module, or else its suffixed sibling."""
        if not re.fullmatch(r"\w[\w.]{0,100}", name):
            return None
        tree = self._index.tree
        *packages, stem = name.split(".")
        target = "/".join((*packages[-1:], f"{stem}.py"))
        copy = re.compile(rf"\b(?:cp|ln|mv|COPY|ADD)(?: +-\S+)* +(\S+) +(?:\S*/)?{target}(?![\w.])")
        sources = {
            tree.find_file(match[1], anchor)
            for dockerfile in tree.list_files("dockerfile")
            if not tree.is_development_file(dockerfile)
            for match in copy.finditer(tree.read_text(dockerfile))
        }
        if len(sources) == 1 and (source := sources.pop()):
            return source
        siblings = [
            path
            for path in tree.match_files(rf"{stem}(?:\.py[._-]\w+|\.\w+\.py)")
            if is_under(path, self._root) and packages[-1:] in ([], [path.parent.name])
        ]
        sibling = min(
            siblings,
            key=lambda p: (tree.is_development_file(p), not re.search("prod|docker", p.name), p),
            default=None,
        )
        if sibling:
            message = f"the settings module {name} is missing, so this file was read"
            self._diagnostics.add_unknown(message, Location(str(sibling)))
            self.is_substitute = True
        return sibling

    def _prefer_production_settings(self, path: Path) -> Path:
        """When the variable may be set outside the files, it usually names these settings."""
        directories = path.parents[: 2 if is_development_name(path.parent.name) else 1]
        siblings = (d / f"{name}.py" for d in directories for name in sorted(PRODUCTION_WORDS))
        production = next((p for p in siblings if p in self._index.paths), path)
        if (
            production == path
            or not self.environment.missing_source
            or path in self._index.tree.explicit_files
        ):
            return path
        definitions = [
            p for p in self._index.search_text("DATABASES") if is_under(p, production.parent)
        ]
        if len(definitions) == 1 and definitions[0] != production:
            return production  # every candidate inherits the same databases
        message = (
            f"{self.environment.get_uncertainty(_SETTINGS_VARIABLE)}; these settings were read"
        )
        self._diagnostics.add_unknown(message, Location(str(production)))
        return production
