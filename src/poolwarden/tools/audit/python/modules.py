"""Finds, parses and follows the imports of a source tree's Python modules."""

import ast
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from operator import attrgetter
from pathlib import Path

from poolwarden.tools.audit.python.values import get_last_name
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import (
    SourceTree,
    count_common_parts,
    normalize_path,
    split_words,
)
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.text import find_paste_artifact

# A project's own `celery.py` or `logging.py` does not shadow these.
_LIBRARIES = sys.stdlib_module_names | {
    *("celery", "django", "sqlalchemy", "sqlmodel", "flask", "fastapi", "starlette", "pydantic"),
    *("gunicorn", "uvicorn", "asyncpg", "psycopg", "psycopg2", "psycopg_pool", "poolwarden"),
}
# Parsing every file would take most of the run, so the import graph comes from this pattern.
_IMPORT = re.compile(
    r"^[ \t]*+(?:lazy[ \t]++)?(?:from[ \t]++([\w.]++)[ \t]++import[ \t]*+(\([^()]*+\)|(?:\\\n|.)*+)"
    r"|import[ \t]++(.*+))",
    re.MULTILINE,
)
_IMPORTED_NAME = re.compile(r"#.*|\bas\s+\w+|([\w.]+)")
_QUOTED_NAME = re.compile(r"""["'](\.?[A-Za-z_]\w*+(?:[.:][A-Za-z_]\w*+)++)["'](?!:)""")
# Loggers and task messages have dotted names too, but import nothing. Django's settings module
# is found separately.
_LABEL_CONTEXT = re.compile(
    r"""(?:(?:ogger|send_task|signature|patch|span)\(|name\s*=|task["']:|==|_MODULE["'],)\s*\Z"""
)
_IMPORT_CALL = re.compile(
    r"""(?:import\w{0,30}|from_object)\(\s*+f?["']([\w.{}]{1,200})["'](\s*\+)?"""
)
_DYNAMIC_IMPORT = re.compile(
    r"importlib|__import__|pkgutil|runpy|discover|load_ext|import_string|from_object|sys\.path|\bexec\("
    r"|locate|(?:from|import) (?:rq|pickle|dill|cloudpickle)\b"
)
_SERVER_SETTING = re.compile(r"postg|mysql|(?i:database_url)|\.db(?:_url)?\(")
_DATABASE_SETTING = re.compile(r"(?i)database|sqlalchemy|\bdb_")
_LAZY_KEYWORD = re.compile(r"lazy(?<![^\n]lazy) (?=from |import )")
"""Python 3.14 cannot parse it, and it does not change what a module imports."""
_LAZY_PACKAGE = re.compile(r"lazy(?:_loader)?\.attach")
TASK_MODULES = re.compile(
    r"(?i:\b(?:include|(?:celery_)?imports)[\"']?\s*[=:]|autodiscover_tasks\((?:packages=)?)\s*"
    r"[\[(]([^\])]{0,5000})"
)
"""The lists of modules that only a Celery worker imports."""
_MAX_ENTRY_DEPTH = 3
"""Below the working directory, for one of several modules with an entry module's name."""
_get_parts = attrgetter("parts")

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
type Definitions = tuple[FunctionNode | ast.ClassDef, ...]
"""The definitions that enclose a node, outermost first."""
type Occurrences = dict[str, dict[Definitions, None]]
"""For each name, the ordered set of the definitions in which it occurs."""


def is_under(path: Path, root: Path) -> bool:
    """A faster `Path.is_relative_to`."""
    return path.parts[: len(root.parts)] == root.parts


class ModuleIndex:
    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self.paths: list[Path] = []
        self.on_demand_paths: dict[Path, list[Path]] = {}
        """The modules of each skipped directory that a service turned out to run."""
        self._by_name: dict[str, list[tuple[tuple[str, ...], Path]]] = defaultdict(list)
        self._by_parts: dict[tuple[str, ...], Path] = {}
        self._packages: set[tuple[str, ...]] = set()
        self._part_names: set[str] = set()
        self._texts: dict[Path, str] = {}
        self._syntax_trees: dict[Path, ast.Module | None] = {}
        self._imports: dict[Path, list[Path]] = {}
        self._matches: dict[str, list[Path]] = {}
        self._candidates: dict[str, list[tuple[tuple[str, ...], Path]]] = {}
        self._names: dict[Path, tuple[Occurrences, Occurrences]] = {}
        self._add_modules(tree.list_files("python"))

    def _add_modules(self, paths: Iterable[Path]) -> None:
        for path in paths:
            parts = (*path.parts[:-1], path.name.removesuffix(".py"))
            if path.name == "__init__.py":
                parts = parts[:-1]
                self._packages.add(parts)
            self.paths.append(path)
            self._by_parts[parts] = path
            self._part_names.update(parts)
            if parts:
                self._by_name[parts[-1]].append((parts, path))
        for cache in (self._imports, self._matches, self._candidates):
            cache.clear()

    def include_module(self, path: Path) -> None:
        """If `path` is in a skipped directory, such as `tests`, add that directory's modules."""
        directory = self.tree.find_skipped_directory(path)
        if directory and directory not in self.on_demand_paths:
            known_paths = set(self.paths)
            paths = [p for p in self.tree.list_skipped_modules(directory) if p not in known_paths]
            self.on_demand_paths[directory] = paths
            self._add_modules(paths)

    def include_file(self, path: Path) -> None:
        """Add a file that is used as a module although its name does not end in `.py`."""
        if path not in self.paths:
            self._add_modules([path])

    def get_text(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = self.tree.read_text(path)
        return self._texts[path]

    def search_text(self, *words: str) -> list[Path]:
        """The modules whose text contains any of `words`."""
        for word in words:
            if word not in self._matches:
                paths = (path for path in self.paths if word in self.get_text(path))
                self._matches[word] = sorted(paths, key=_get_parts)
        if len(words) == 1:
            return self._matches[words[0]]
        return sorted({path for word in words for path in self._matches[word]}, key=_get_parts)

    def count_text(self, word: str, paths: Container[Path] | None = None) -> int:
        """The occurrences of `word` in `paths`, or in every module."""
        matches = (p for p in self.search_text(word) if paths is None or p in paths)
        return sum(self.get_text(path).count(word) for path in matches)

    def get_mentions(self, path: Path) -> Occurrences:
        """The names that a module calls or assigns, or has as a keyword or a string."""
        return self._index_names(path)[0]

    def get_references(self, path: Path) -> Occurrences:
        """The names that a module reads, whether or not it calls them."""
        return self._index_names(path)[1]

    def find_function(self, path: Path, line: int) -> FunctionNode | None:
        """The innermost function that contains `line`."""
        functions = (
            node
            for occurrences in self.get_references(path).values()
            for definitions in occurrences
            for node in definitions
            if isinstance(node, FunctionNode) and node.lineno <= line <= (node.end_lineno or 0)
        )
        return max(functions, key=lambda node: node.lineno, default=None)

    def _index_names(self, path: Path) -> tuple[Occurrences, Occurrences]:
        if path not in self._names:
            self._names[path] = {}, {}
            mentions, references = self._names[path]
            module = self.parse_module(path)
            pending: list[tuple[ast.AST, Definitions]] = [(module, ())] if module else []
            while pending:
                node, definitions = pending.pop()
                name, names = "", mentions
                if isinstance(node, ast.Name | ast.Attribute):
                    name = get_last_name(node)
                    names = mentions if isinstance(node.ctx, ast.Store) else references
                elif isinstance(node, ast.Call):
                    name = get_last_name(node)
                    if name == "partial" and node.args:
                        name = get_last_name(node.args[0])
                elif isinstance(node, ast.keyword):
                    name = node.arg or ""
                elif isinstance(node, ast.Constant):
                    name = node.value if isinstance(node.value, str) else ""
                elif isinstance(node, FunctionNode | ast.ClassDef):
                    definitions = (*definitions, node)
                if name:
                    names.setdefault(name, {})[definitions] = None
                if not isinstance(node, ast.Name | ast.Constant):
                    pending += [(child, definitions) for child in ast.iter_child_nodes(node)]
        return self._names[path]

    def parse_module(self, path: Path) -> ast.Module | None:
        if path not in self._syntax_trees:
            self._syntax_trees[path] = None
            with self.tree.isolate_errors(path), warnings.catch_warnings(action="ignore"):
                try:
                    self._syntax_trees[path] = ast.parse(_LAZY_KEYWORD.sub("", self.get_text(path)))
                except SyntaxError as error:
                    artifact = find_paste_artifact(error.text or "")
                    problem = "not valid Python" + (f": {artifact}" if artifact else "")
                    raise InputError(f"{path}:{error.lineno or 1}: {problem}") from None
                except MemoryError:  # the parser's own stack is full
                    raise InputError(f"{path} is nested too deeply") from None
        return self._syntax_trees[path]

    def find_module(self, name: str, importer: Path) -> Path | None:
        """The file of a dotted name. A leading dot makes it relative to `importer`."""
        if level := len(name) - len(name.lstrip(".")):
            return self._by_parts.get((*importer.parts[:-level], *filter(None, name.split("."))))
        if name not in self._candidates:
            parts = tuple(name.split("."))
            self._candidates[name] = [
                (module_parts[: -len(parts)], path)
                for module_parts, path in self._by_name.get(parts[-1], ())
                if module_parts[-len(parts) :] == parts and parts[0] not in _LIBRARIES
            ]
        # sys.path is unknown, so prefer a root that is an ancestor of the importer.
        best_rank, best_path = None, None
        for root, path in self._candidates[name]:
            is_ancestor, is_package = importer.parts[: len(root)] == root, root in self._packages
            if path != importer and (is_ancestor or not is_package):
                common_length = count_common_parts(path, importer)
                rank = (is_ancestor, not is_package, common_length, -len(root))
                if best_rank is None or rank > best_rank:
                    best_rank, best_path = rank, path
        return best_path

    def find_wildcard_module(self, name: str, importer: Path) -> Path | None:
        """A missing `local_settings` is usually copied into the package from a deploy directory."""
        if (path := self.find_module(name, importer)) or "settings" not in name.rpartition(".")[2]:
            return path
        paths = [
            path
            for _, path in self._by_name.get(name.rpartition(".")[2], ())
            if not split_words(str(path.parent)).isdisjoint({"deploy", "docker"})
        ]
        if len(paths) != 1 or paths[0] == importer:
            # An example is for development, unless it is the only source of a server.
            has_server = _SERVER_SETTING.search(self.get_text(importer))
            return None if has_server else self.find_example_module(name, importer)
        message = f"the module {name} is missing, and {paths[0]} was read in its place"
        self.tree.diagnostics.add_unknown(message, Location(str(importer)))
        return paths[0]

    def find_example_module(self, name: str, importer: Path) -> Path | None:
        """The file beside `importer` that a missing settings module is copied from."""
        stem = name.rpartition(".")[2]
        if not re.search("settings|config|secret", stem) or name.partition(".")[0] in _LIBRARIES:
            return None
        paths = self.tree.match_files(rf"{stem}(?:\.py[._-]\w+|[._-](?:example|sample)\.py)")
        paths = [path for path in paths if path.parent == importer.parent]
        if len(paths) != 1 or not _DATABASE_SETTING.search(self.get_text(paths[0])):
            return None
        message = f"the module {name} is missing, so this file was read"
        self.tree.diagnostics.add_unknown(message, Location(str(paths[0])))
        return paths[0]

    def find_entry_module(self, name: str, directory: Path) -> Path | None:
        """The file of a module that a process started in `directory` imports."""
        stem = directory.joinpath(*name.split("."))
        for file in (Path(f"{stem}.py"), stem / "__init__.py"):
            if os.path.isfile(file):
                self.include_module(normalize_path(file))
        path = self._by_parts.get((*directory.parts, *name.split(".")))
        path = path or self.find_module(name, directory / "__main__")
        # PYTHONPATH may name a directory that is also a package.
        candidates = self._candidates.get(name, [])
        path = path or next((path for _, path in candidates), None)
        depth = len(path.parts) - len(directory.parts) - name.count(".") if path else 0
        return None if depth > _MAX_ENTRY_DEPTH and len(candidates) > 1 else path

    def find_reachable(
        self, entry_paths: Iterable[Path], excluded: Path | None = None
    ) -> set[Path]:
        """The modules that `entry_paths` import, directly or not, even inside functions."""
        reachable = set(entry_paths)
        pending = list(reachable)
        while pending:
            for imported in self.list_imports(pending.pop()):
                if imported not in reachable and imported != excluded:
                    reachable.add(imported)
                    pending.append(imported)
        return reachable

    def list_imports(self, path: Path) -> list[Path]:
        if path not in self._imports:
            self._imports[path] = list(dict.fromkeys(self._iter_imports(path)))
        return self._imports[path]

    def has_static_imports(self, path: Path) -> bool:
        """False if `path` computes a module's name, or imports one that was not found."""
        text = self.get_text(path)
        names = (
            source or plain.split(maxsplit=1)[0]
            for source, _, plain in _IMPORT.findall(text)
            if source or plain.strip()
        )
        return not _DYNAMIC_IMPORT.search(text) and all(
            self.find_module(name, path)
            or name.partition(".")[0] in _LIBRARIES
            or (name[0] != "." and name.partition(".")[0] not in self._part_names)
            for name in names
        )

    def _iter_imports(self, path: Path) -> Iterator[Path]:
        package = path.parts[: -2 if path.name == "__init__.py" else -1]
        if package in self._packages:
            yield self._by_parts[package]
        for source, names, plain_names in _IMPORT.findall(self.get_text(path)):
            if source.partition(".")[0] in _LIBRARIES:
                continue
            prefix = source if source.endswith(".") or not source else f"{source}."
            modules = [prefix + n for n in _IMPORTED_NAME.findall(names or plain_names) if n]
            for name in filter(None, (source, *modules)):
                if imported := self.find_module(name, path):
                    yield imported
                    if imported.name == "__init__.py" and name != source:
                        yield from self._iter_loaded_modules(imported.parent, path)
        yield from self._iter_named_modules(path)

    def _iter_loaded_modules(self, package: Path, importer: Path) -> Iterator[Path]:
        """All of `package`, if `importer` passes it to a loader or lists its contents."""
        name, text = package.name, self.get_text(importer)
        if f"{name}.__path__" in text or (
            f"({name})" in text
            and re.search(rf"(?:load|scan|import|discover)\w*\({re.escape(name)}\)", text)
        ):
            yield from (path for path in self.paths if is_under(path, package))

    def _iter_named_modules(self, path: Path) -> Iterator[Path]:
        """The modules that strings name, as `module`, `module.attribute` or `module:attribute`."""
        text = self.get_text(path)
        if path.name == "__init__.py" and _LAZY_PACKAGE.search(text):
            yield from (p for p in self.paths if p.parent == path.parent)
        if "elery" in text:
            text = TASK_MODULES.sub("", text)
        for match in _QUOTED_NAME.finditer(text):
            name, _, attribute = match[1].replace(":", ".").rpartition(".")
            imported = self.find_module(match[1], path)
            if not imported and (owner := self.find_module(name, path)):
                definition = rf"^(?:(?:async def|def|class) {attribute}\b|{attribute} *[:=])"
                if ":" in match[1] or re.search(definition, self.get_text(owner), re.MULTILINE):
                    imported = owner
            start = match.start()
            if imported and not _LABEL_CONTEXT.search(text, max(0, start - 40), start):
                yield imported
        for template, concatenation in _IMPORT_CALL.findall(text):
            prefix, *suffixes = re.split(r"\{[^{}]*\}", template + ("{}" if concatenation else ""))
            if not suffixes:
                yield from filter(None, [self.find_module(prefix, path)])
            elif suffixes[-1].startswith("."):  # f"{application}.tasks"
                modules = self._by_name.get(suffixes[-1].rpartition(".")[2], ())
                closeness = {p: count_common_parts(p, path) for _, p in modules}
                yield from (p for p in closeness if closeness[p] == max(closeness.values()))
            elif prefix.endswith(".") and (package := self.find_module(prefix[:-1], path)):
                yield from (p for p in self.paths if p.parent == package.parent)

    def is_name_imported(self, name: str, path: Path) -> bool:
        """Whether an import statement may give another module the variable `name` of `path`."""
        for importer in self.search_text(name, "import *"):
            if path not in self.list_imports(importer):
                continue
            for source, names, plain_names in _IMPORT.findall(self.get_text(importer)):
                imported = list(filter(None, _IMPORTED_NAME.findall(names or plain_names)))
                prefix = source if source.endswith(".") or not source else f"{source}."
                if any(self.find_module(prefix + n, importer) == path for n in imported):
                    return True
                is_named = name in imported or "*" in names
                if is_named and source and self.find_module(source, importer) == path:
                    return True
        return False
