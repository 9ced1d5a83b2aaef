"""The commands that a container starts, and what was left unrecognized."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.processes.branches import Branch, merge_branches
from poolwarden.tools.audit.processes.container_files import ContainerFiles
from poolwarden.tools.audit.processes.programs import (
    DAEMON_OPTIONS,
    SCHEDULERS,
    SCRIPT_RUNNERS,
    SUPPORT_PROGRAMS,
)
from poolwarden.tools.audit.processes.shell_paths import Job
from poolwarden.tools.audit.processes.supervisors import (
    PROCFILE_RUNNERS,
    SERVICE_SCANNERS,
)


@dataclass(frozen=True)
class Command:
    program: str
    """The executable's name. `python -m celery` has the program `celery`."""
    words: list[Entry]
    """With the executable first."""
    environment: Environment
    directory: Path
    """The source directory that corresponds to the working directory."""
    branches: tuple[Branch, ...] = ()
    job: Job | None = None
    """None in the foreground."""
    working_directory: str = "/"

    def is_equivalent(self, other: Command) -> bool:
        first, second = (
            (c.job, c.directory, c.environment, [(w.text, w.uncertainty) for w in c.words])
            for c in (self, other)
        )
        return first == second


@dataclass
class CommandLog(ContainerFiles):
    commands: list[Command] = field(default_factory=list)
    """In the order in which they start."""
    last_unrecognized: Entry | None = None
    """A command that could not be followed, if no recognized one comes after it."""
    branches: list[Branch] = field(default_factory=list)
    expects_command: bool = False
    """Its script ends with `exec "$@"`, and was given no arguments."""
    mentions_server: bool = False
    """A script that was followed has the name of a server or task queue."""
    _has_unrecognized_job: bool = False
    _has_idle_command: bool = False

    @property
    def is_idle(self) -> bool:
        """Whether the container only waits, as `sleep infinity` does, or runs a support program."""
        if self.commands or self.last_unrecognized is None:
            return self._has_idle_command and not self.commands
        name = PurePosixPath(self.last_unrecognized.text).name
        is_support = SUPPORT_PROGRAMS.fullmatch(name) and name not in SCRIPT_RUNNERS
        return bool(is_support) and not self._has_unrecognized_job

    def describe_unrecognized(self) -> str:
        """Why the processes of `last_unrecognized` are unknown."""
        name = PurePosixPath(self.last_unrecognized.text if self.last_unrecognized else "").name
        if name in SCHEDULERS:
            return "any number of cron's jobs may overlap"
        if name in ("supervisord", "init", *PROCFILE_RUNNERS, *SERVICE_SCANNERS):
            return f"no program of {name} that runs Python was found"
        return "the command is not a known server or task queue"

    def _add_command(
        self, program: str, words: Sequence[Entry], environment: Environment, job: Job | None
    ) -> None:
        self.last_unrecognized, self.expects_command = None, False
        if any(w.text.partition("=")[0] in DAEMON_OPTIONS.get(program, ()) for w in words):
            job = replace(job) if job else Job()  # it runs beside the commands that follow
        command = Command(
            program,
            list(words),
            environment,
            self.directory,
            tuple(self.branches),
            job,
            self.working_directory,
        )
        # Branches that differ only in a wrapper, such as gosu, are one command.
        if self.commands and (previous := self.commands[-1]).is_equivalent(command):
            branches = merge_branches([previous.branches, command.branches])
            self.commands[-1] = replace(previous, branches=branches)
        else:
            self.commands.append(command)
