"""Maps the paths in a container to the files of the source tree."""

import codecs
import fnmatch
import glob
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.file_access import can_access, check_access
from poolwarden.tools.audit.parsers.dotenv import read_dotenv
from poolwarden.tools.audit.parsers.image_files import FileMap, find_source
from poolwarden.tools.audit.parsers.ini import read_source
from poolwarden.tools.audit.source_tree import SourceTree, normalize_path

_MAX_WILDCARD_PARTS = 3
_EXECUTABLE_DIRECTORIES = ("/usr/local/bin", "/usr/local/sbin", "/usr/bin", "/usr/sbin", "/bin")


@dataclass
class ContainerFiles:
    tree: SourceTree
    directory: Path
    """The source directory that corresponds to `working_directory`."""
    cpu_count: int | None
    files: FileMap = field(default_factory=dict)
    """What is copied or mounted at each container path."""
    working_directory: str = "/"

    def get_absolute_path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.working_directory, name))

    def change_directory(self, name: str) -> None:
        self.working_directory = self.get_absolute_path(name)
        path = PurePosixPath(self.working_directory)
        candidates = [
            source / path.relative_to(destination)
            for destination, source in reversed(self.files.items())
            if isinstance(source, Path) and path.is_relative_to(destination)
        ]
        candidates += [] if name.startswith("/") else [self.directory / name]
        self.directory = normalize_path(next(filter(os.path.isdir, candidates), self.directory))

    @contextmanager
    def enter_directory(self, name: str = ".") -> Iterator[None]:
        """A child process's `cd` does not affect its parent."""
        previous = self.directory, self.working_directory
        if name != ".":
            self.change_directory(name)
        try:
            yield
        finally:
            self.directory, self.working_directory = previous

    def find_mapped_file(self, name: str) -> Path | Entry | None:
        """The source of a file that a COPY or a mount puts at exactly this path."""
        source = find_source(self.files, self.get_absolute_path(name))
        return None if isinstance(source, Path) and not os.path.isfile(source) else source

    def list_search_directories(self, variable: Entry | None) -> list[Path]:
        """The source directories that a variable such as PYTHONPATH names."""
        names = variable.text.split(":")[:50] if variable else []
        sources = (
            find_source(self.files, self.get_absolute_path(name)) or self.directory / name
            for name in names
            if not name.startswith("/") or find_source(self.files, self.get_absolute_path(name))
        )
        return [normalize_path(s) for s in sources if isinstance(s, Path) and os.path.isdir(s)]

    def find_executable(self, name: str, environment: Environment) -> str:
        """The container path of a bare command that is on the image's PATH, or else ""."""
        variable = None if "/" in name else environment.get_variable("PATH")
        directories = variable.text.split(":")[:50] if variable else []
        paths = (posixpath.join(directory, name) for directory in directories if directory)
        return next(filter(self.find_mapped_file, paths), "")

    def find_file(self, name: str) -> Path | Entry | None:
        """The source of a file in the container, or else the likeliest file with its name."""
        names = [name, *(f"{d}/{name}" for d in _EXECUTABLE_DIRECTORIES if "/" not in name)]
        if source := next(filter(None, map(self.find_mapped_file, names)), None):
            return source
        if not name.startswith("/") and os.path.isfile(self.directory / name):
            return normalize_path(self.directory / name)
        found = self.tree.find_file(name, self.directory / name.lstrip("/"))
        # A bare name is an installed program's, unless a directory that may be on PATH has it.
        is_own = found and ("." in found.name or "/" in name or found.parent.name == "bin")
        return found if is_own else None

    def match_files(self, pattern: str) -> list[str]:
        """The paths of the copied and mounted files that match a glob."""
        parts = PurePosixPath(self.get_absolute_path(pattern.replace("**", "*"))).parts
        names = set()
        if "\0" in pattern or sum(map(glob.has_magic, parts)) > _MAX_WILDCARD_PARTS:
            return []
        for destination, source in self.files.items():
            prefix = PurePosixPath(destination).parts
            if len(prefix) > len(parts) or not all(
                map(fnmatch.fnmatchcase, prefix, parts, strict=False)
            ):
                continue
            if len(prefix) == len(parts):
                names.add(destination)
            elif isinstance(source, Path):
                paths = filter(can_access, source.glob("/".join(parts[len(prefix) :])))
                names |= {posixpath.join(destination, p.relative_to(source)) for p in paths}
        return sorted(filter(self.find_mapped_file, names))

    def read_file(self, name: str) -> Entry | None:
        source = self.find_file(name) if name else None
        return self.read_path(source) if isinstance(source, Path) else source

    def read_path(self, path: Path) -> Entry | None:
        with self.tree.isolate_errors(path):
            check_access(path)
            return None if _is_binary(path) else read_source(path)
        return None

    def load_dotenv(self, name: str, environment: Environment, *, overrides: bool) -> Environment:
        """`overrides` means that the file's values replace those of `environment`."""
        source = self.find_mapped_file(name)
        path = source if isinstance(source, Path) else self.directory / PurePosixPath(name).name
        file = read_dotenv(path, self.tree)
        add_entries = environment.add_variables if overrides else environment.add_defaults
        return replace(
            add_entries(file.variables.values()),
            missing_source=file.missing_source or environment.missing_source,
        )

    def find_management_command(self, name: str) -> Path | None:
        """The module of one of the project's own Django commands."""
        path = self.tree.find_file(f"management/commands/{name}.py", self.directory)
        return path if path and path.parent.name == "commands" else None


def _is_binary(path: Path) -> bool:
    """UTF-16 text also has null bytes, but `read_source` reports it."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(1024)
        return b"\0" in header and not header.startswith((codecs.BOM_LE, codecs.BOM_BE))
    return False
