"""The files to audit: those named on the command line, and those under a named directory."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from poolwarden.tools.audit.file_access import can_access, read_file
from poolwarden.tools.audit.settings import Diagnostics, Location, Unknown
from poolwarden.tools.common.errors import InputError

_EXCLUDED_DIRECTORIES = re.compile(
    r"\.(?!(?:envs?|aws|do|ebextensions|docker|deploy|k8s|helm|kube|infra)$).*|node_modules|site-packages|__pycache__"
    r"|(?:(?:unit|integration|functional|load)[-_]?)?tests?|testing|__tests__|e2e|testdata|fixtures|docs?|examples?|samples?|benchmarks?"
    r"|migrations|alembic|target|vendor"
)
_THIRD_PARTY_DIRECTORIES = re.compile(r"\..*|node_modules|site-packages|__pycache__")
_VENV_DIRECTORIES = ("bin", "etc", "include", "lib", "lib64", "local", "scripts", "share")
_DOCUMENTATION_DIRECTORIES = frozenset({"doc", "docs", "example", "examples", "samples"})
_KINDS = {
    "python": r"(?!test_|conftest\.|tests\.).*(?<!_test)\.py",
    "dockerfile": r"(?:docker|container)file(?:[._-](?!.*(?:dockerignore|md)$).*)?|.*\.dockerfile",
    "procfile": r"procfile(?:[._-](?!(?:.*\.)?(?:sh|py|md)$).*)?",
    "yaml": r".*\.ya?ml|.*compose\.ya?ml-[\w-]+",
    "dotenv": r"\.?env(?:[._-].*)?|.*\.env(?:[._-].*)?",
    "properties": r".*\.properties",
    "ini": r".*\.ini",
    "mysql": r".*\.cnf",
    "conf": r".*\.conf",
    "toml": r".*\.toml",
    "shell": r".*\.(?:ba)?sh",
    "systemd": r".*\.service",
    "sql": r"init.*\.sql",
    "requirements": r"requirements.*\.(?:txt|in)|pipfile",
}
_KIND_PATTERN = re.compile("|".join(f"(?P<{kind}>{text})" for kind, text in _KINDS.items()))
_SEARCHED_KINDS = ("systemd", "sql", "requirements")
"""Searched for omissions only: no reader takes settings from them."""
SUPERVISOR_PROGRAM = re.compile(r"(?im)^[ \t]*\[(?:fcgi-)?program:")
_DATA_FILE_NAME = re.compile(r"(?<![\w.-])[\w.-]{1,100}\.(?:ya?ml|toml|json|ini|cfg|conf)\b")
_MAX_PATH_PARTS = 50
_NAME_SEPARATOR = re.compile(r"[^a-z0-9]+")
PRODUCTION_WORDS = frozenset({"prod", "production"})
_DEVELOPMENT_WORDS = frozenset(
    {"dev", "devel", "develop", "development", "local", "test", "tests", "testing", "ci", "debug"}
    | {"e2e", "docs", "devcontainer", "unittests", "selenium", "cypress", "travis"}
    | {"jenkins", "loadtest", "locust", "k6", "benchmark", "integration"}
)


def get_file_kind(name: str) -> str | None:
    """The last known suffix decides, so `postgresql.conf.sample` has the kind `conf`."""
    while name:
        if match := _KIND_PATTERN.fullmatch(name.lower()):
            return match.lastgroup
        name = name.rpartition(".")[0]
    return None


def split_words(name: str) -> set[str]:
    return set(_NAME_SEPARATOR.split(name.lower())) - {""}


def join_words(name: str) -> str:
    return _NAME_SEPARATOR.sub("", name.lower())


def is_production_name(name: str) -> bool:
    return not split_words(name).isdisjoint(PRODUCTION_WORDS)


def is_development_name(name: str) -> bool:
    words = split_words(name)
    return words.isdisjoint(PRODUCTION_WORDS) and not words.isdisjoint(_DEVELOPMENT_WORDS)


def normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path))


def correct_case(path: Path) -> Path:
    """If `path` is missing, the only one that differs in case, which macOS and Windows accept."""
    if os.path.exists(path) or len(path.parts) > _MAX_PATH_PARTS or path.parent == path:
        return path
    parent, name = correct_case(path.parent), path.name.lower()
    with suppress(OSError, ValueError):
        matches = [p for p in parent.iterdir() if p.name.lower() == name and can_access(p)]
        if len(matches) == 1:
            return matches[0]
    return parent / path.name


def count_common_parts(first: Path, second: Path) -> int:
    pairs = zip(first.parts, second.parts, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class SourceTree:
    def __init__(
        self, paths: Sequence[Path], diagnostics: Diagnostics, excluded_patterns: Sequence[str]
    ) -> None:
        self._excluded_patterns = [
            pattern.strip("/") for pattern in excluded_patterns if Path(pattern.strip("/")).parts
        ]
        self.diagnostics = diagnostics
        self.directories: list[Path] = []
        self.explicit_files: set[Path] = set()
        self.file_count = 0
        self._files_by_kind: dict[str, list[Path]] = defaultdict(list)
        self._files_by_name: dict[str, list[Path]] = defaultdict(list)
        self._visited: set[str] = set()
        for path in sorted(map(normalize_path, paths), key=Path.is_dir):
            if path.is_dir():
                self.directories.append(path)
                self._add_directory(path)
            else:
                self._add_explicit_file(path)

    def list_files(self, *kinds: str) -> list[Path]:
        return [path for kind in kinds for path in self._files_by_kind[kind]]

    def match_files(self, name_pattern: str) -> list[Path]:
        """The files of any kind whose whole name matches, ignoring case."""
        names = filter(re.compile(name_pattern, re.IGNORECASE).fullmatch, self._files_by_name)
        return [path for name in names for path in self._files_by_name[name]]

    @cached_property
    def mentioned_file_names(self) -> frozenset[str]:
        """The names of the data files that a YAML file mentions, as a mount or a ConfigMap does."""
        texts = map(self.read_text, self.list_files("yaml"))
        return frozenset(name for text in texts for name in _DATA_FILE_NAME.findall(text))

    @cached_property
    def directory_names(self) -> list[str]:
        """The real name of each audited directory, which is usually its project's."""
        return [directory.resolve().name for directory in self.directories]

    def contains(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.directories))

    def is_development_file(self, path: Path) -> bool:
        """Whether the path marks the file as for development or tests only."""
        root = next((d for d in self.directories if path.is_relative_to(d)), path.parent)
        return path not in self.explicit_files and is_development_name(str(path.relative_to(root)))

    def find_file(self, container_path: str, near: Path) -> Path | None:
        """The file with the longest common path suffix, and then the nearest one to `near`."""
        reversed_path = Path(*reversed(Path(container_path.lstrip("/")).parts))
        return max(
            self._files_by_name.get(Path(container_path).name, ()),
            key=lambda path: (
                count_common_parts(
                    Path(*reversed(path.parts[-20:][bool(path.root) :])), reversed_path
                ),
                count_common_parts(path, near),
                not self.is_development_file(path),
                -len(path.parts),
            ),
            default=None,
        )

    def find_skipped_directory(self, path: Path) -> Path | None:
        """The outermost directory of `path` that was skipped for its name, such as `tests`."""
        root = next((d for d in self.directories if path.is_relative_to(d)), None)
        if root is None or any(map(self.is_excluded, (path, *path.parents))):
            return None
        for name in path.relative_to(root).parts[:-1]:
            root /= name
            if _EXCLUDED_DIRECTORIES.fullmatch(name):
                return None if _THIRD_PARTY_DIRECTORIES.fullmatch(name) else root
        return None

    def read_text(self, path: Path) -> str:
        """The file's text, or "" after reporting that it is unreadable."""
        with self.isolate_errors(path):
            return read_file(path)
        return ""

    @contextmanager
    def isolate_errors(self, *paths: Path) -> Iterator[None]:
        """Report an error as an unknown, unless one of `paths` was named on the command line."""
        try:
            yield
        except (InputError, RecursionError) as error:
            message = str(error)
            if isinstance(error, RecursionError):
                message = f"{paths[0]} is nested too deeply"
            if self.explicit_files.intersection(paths):
                raise InputError(message) from None
            location = Location(str(paths[0]))
            if prefix := re.match(rf"{re.escape(location.path)}(?::(\d+))?: ", message):
                location = location._replace(line=int(prefix[1] or 0))
                message = message[prefix.end() :]
            diagnostics, is_module = self.diagnostics, paths[0].suffix == ".py"
            unknowns = diagnostics.module_errors if is_module else diagnostics.unknowns
            unknowns.append(Unknown(f"not audited: {message}", location))

    def list_skipped_modules(self, directory: Path) -> list[Path]:
        return SourceTree([directory], Diagnostics(), self._excluded_patterns).list_files("python")

    def _add_explicit_file(self, path: Path) -> None:
        text = read_file(path)
        kind = "python" if path.suffix == ".py" else get_file_kind(path.name)
        if kind in ("conf", "ini") and SUPERVISOR_PROGRAM.search(text):
            kind = "supervisor"
        if kind is None or kind in _SEARCHED_KINDS:
            raise InputError(
                f"cannot tell the format of {path}: audit reads directories, Dockerfiles, "
                "Procfiles, and .py, .yml, .properties, .ini, .conf, .cnf, .toml, .sh "
                "and .env files"
            )
        self.explicit_files.add(path)
        self._add_file(path, os.path.realpath(path), kind)

    def _add_directory(self, root: Path) -> None:
        def report_error(error: OSError) -> None:
            message = f"cannot list the directory: {error.strerror}"
            self.diagnostics.add_unknown(message, Location(str(error.filename)))

        for directory, subdirectories, names in os.walk(root, onerror=report_error):
            is_venv = "pyvenv.cfg" in names
            # `python -m venv .` creates one in a project's own directory.
            is_project = is_venv and {"dockerfile", "requirements"} & set(map(get_file_kind, names))
            if (is_venv and not is_project) or self.is_excluded(Path(directory)):
                subdirectories.clear()
                continue
            if is_venv:
                subdirectories[:] = [
                    n for n in subdirectories if n.lower() not in _VENV_DIRECTORIES
                ]
            for name in sorted(_DOCUMENTATION_DIRECTORIES.intersection(subdirectories)):
                self._report_examples(Path(directory, name))
            subdirectories[:] = sorted(
                name for name in subdirectories if not _EXCLUDED_DIRECTORIES.fullmatch(name)
            )
            parent, real_parent = Path(directory), os.path.realpath(directory)
            for name in sorted(names):
                is_template = name.endswith((".example", ".sample", ".template", ".tmpl", ".dist"))
                match = _KIND_PATTERN.fullmatch(name.lower())
                kind = match.lastgroup if match else get_file_kind(name) if is_template else None
                path, real_path = parent / name, f"{real_parent}/{name}"
                if kind and path.is_symlink():
                    real_path = os.path.realpath(path)
                # Opening a FIFO would block.
                if (path.is_file() or not path.exists()) and not self.is_excluded(path):
                    self._add_file(path, real_path, kind)

    def _report_examples(self, directory: Path) -> None:
        names = (name for _, _, names in os.walk(directory) for name in names)
        if any(re.search(r"(?:compose|deployment|values).*\.ya?ml$", name) for name in names):
            self.diagnostics.notes.append(
                f"The deployment files under {directory} were skipped. "
                "Add one as an argument to audit it."
            )

    def is_excluded(self, path: Path) -> bool:
        return any(map(path.match, self._excluded_patterns))

    def _add_file(self, path: Path, real_path: str, kind: str | None) -> None:
        if real_path not in self._visited:
            self._visited.add(real_path)
            self.file_count += 1
            self._files_by_name[path.name].append(path)
            if kind:
                self._files_by_kind[kind].append(path)
