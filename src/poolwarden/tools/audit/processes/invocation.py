"""A command's options and environment, and the process that it starts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.processes.branches import Branch
from poolwarden.tools.audit.processes.command_log import Command
from poolwarden.tools.audit.processes.commands import CommandResolver
from poolwarden.tools.audit.processes.options import find_option
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.program import Program
from poolwarden.tools.audit.python.values import (
    CPU_COUNT_REASON,
    Value,
    convert_to_count,
)
from poolwarden.tools.audit.settings import UNLIMITED, Location, Setting

_APPLICATION = re.compile(r"([A-Za-z_][\w./]*):[A-Za-z_].*|((?:\w+\.)*\w*[aw]sgi)")


@dataclass(frozen=True)
class Process:
    workers: Setting = field(compare=False)
    """Not compared, so that a process equals its copy with an uncertain count."""
    concurrency: Setting
    """The requests or tasks that one worker handles at a time."""
    program: Program | None
    """None for a process that runs no application code."""
    is_development: bool = False
    is_long_running: bool = True
    is_server: bool = True
    """False for a script, which is taken to prepare for any server that follows it."""
    is_script: bool = False
    """A Python script or module, which may serve with one subcommand and exit with another."""
    branches: tuple[Branch, ...] = ()
    job: object = None
    label: str = ""
    """The supervised program's name, or the executable and subcommand, such as `celery beat`."""
    library: str = ""
    """The server that a script starts from its own code."""
    is_task_queue: bool = False

    @property
    def is_web_server(self) -> bool:
        return self.is_server and not self.is_task_queue


def create_reloading_workers(location: Location) -> Setting:
    return Setting("workers", 1, location, "reloading uses one worker")


class Invocation:
    def __init__(
        self, command: Command, resolver: CommandResolver, index: ModuleIndex, root: Path
    ) -> None:
        self.command = command
        self.resolver = resolver
        self.index = index
        self.root = root
        self.words = command.words[1:]
        self.environment = command.environment
        self.location = command.words[0].location

    def has_word(self, *texts: str) -> bool:
        return any(word.text in texts for word in self.words)

    def get_option(self, *flags: str) -> Entry | None:
        return find_option(self.words, *flags)

    def get_count(self, name: str, default: float, *sources: Entry | Value | str | None) -> Setting:
        """From the first source that is set: an option, a Python value or a variable's name."""
        count = self._read_count(name, default, sources)
        if CPU_COUNT_REASON not in count.uncertainty:
            return count
        if count.value <= 1:
            return Setting.create_unknown(count.name, count.location, count.uncertainty)
        return replace(count, remark=count.remark or "with one CPU")

    def _read_count(
        self, name: str, default: float, sources: Sequence[Entry | Value | str | None]
    ) -> Setting:
        uncertainty = ""
        for position, source in enumerate(sources):
            if isinstance(source, str):
                variable = self.environment.get_variable(source)
                uncertainty = uncertainty or (
                    "" if variable else self.environment.get_uncertainty(source)
                )
                source = variable
            if isinstance(source, Entry) and source.text:
                return source.parse_count_or_unknown()
            if isinstance(source, Entry) and source.name.startswith("-"):
                reason = source.uncertainty or "no file gives the option's value"
                return Setting.create_unknown(source.name, source.location, reason)
            if isinstance(source, Value):
                return convert_to_count(
                    name, source, self.get_count(name, default, *sources[position + 1 :])
                )
        return replace(
            Setting.create_default(name, default, self.location), uncertainty=uncertainty
        )

    def get_cpu_count(self, name: str) -> Setting:
        if self.resolver.cpu_count is None:
            return Setting.create_unknown(name, self.location, CPU_COUNT_REASON)
        return Setting(name, self.resolver.cpu_count, self.location, "one for each CPU")

    def create_unlimited(self, reason: str) -> Setting:
        return Setting("concurrency", UNLIMITED, self.location, reason)

    def create_program(self, *names: str) -> Program:
        """`names` are modules or scripts. Without any, the application is a positional argument."""
        if not names:
            names = tuple(
                m[1] or m[2] for word in self.words if (m := _APPLICATION.fullmatch(word.text))
            )
        directory = self.command.directory
        if subdirectory := self.get_option("--chdir", "--app-dir", "--workdir", "--pythonpath"):
            directory = (
                directory / subdirectory.text.lstrip("/")
                if (directory / subdirectory.text.lstrip("/")).is_dir()
                else directory
            )
        if settings := self.get_option("--settings"):
            self.environment = self.environment.add_variables(
                [replace(settings, name="DJANGO_SETTINGS_MODULE")]
            )
        paths = []
        for name in filter(None, names):
            is_file = name.endswith(".py") or "/" in name
            path = self._find_script(name) if is_file else self._find_module(name, directory)
            paths += [path] if isinstance(path, Path) else []
        root = self._find_code_root() if self.command.job and not names else self.root
        program = Program(self.index, root, paths, self.environment, self.resolver.cpu_count)
        program.is_entry_missing = any(names) and not paths
        is_top_level = all(name.endswith(".py") or "." not in name for name in names)
        if len(paths) == 1 and is_top_level and paths[0].name not in ("__init__.py", "__main__.py"):
            program.import_root = paths[0].parent
        program.arguments = [word.text for word in self.command.words]
        return program

    def _find_module(self, name: str, directory: Path) -> Path | None:
        """Search `directory` and PYTHONPATH, and then the whole source tree."""
        variable = self.environment.get_variable("PYTHONPATH")
        for root in (directory, *self.resolver.list_search_directories(variable)):
            stem = root.joinpath(*name.split("."))
            if os.path.isfile(f"{stem}.py") or os.path.isfile(stem / "__init__.py"):
                return self.index.find_entry_module(name, root)
        return self.index.find_entry_module(name, directory)

    def _find_code_root(self) -> Path:
        """An image's directory may hold only its supervisor's files, with the code above it."""
        roots = (self.root, *self.root.parents)
        return next(
            (root for root in roots if any(p.is_relative_to(root) for p in self.index.paths)),
            self.root,
        )

    def _find_script(self, name: str) -> Path | Entry | None:
        """`name` may also be a directory, or a module's path without its suffix."""
        names = [name, f"{name}.py", f"{name}/__main__.py", f"{name}/__init__.py"]
        mapped = next(filter(None, map(self.resolver.find_mapped_file, names)), None)
        return mapped or next(filter(None, map(self.resolver.find_file, names)), None)
