"""Follows a container's command through shells, wrappers and supervisors to its processes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import PurePosixPath

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.processes.base_images import create_start_script
from poolwarden.tools.audit.processes.command_log import CommandLog
from poolwarden.tools.audit.processes.console_scripts import find_console_script, find_pipenv_script
from poolwarden.tools.audit.processes.justfile import iter_just_recipes
from poolwarden.tools.audit.processes.makefile import iter_recipes
from poolwarden.tools.audit.processes.options import find_option, split_python_arguments
from poolwarden.tools.audit.processes.programs import (
    DOTENV_OPTIONS,
    IDLE_COMMAND,
    LAUNCHERS,
    MODULE_PROGRAMS,
    PROGRAM_ALIASES,
    PYTHON,
    PYTHON_RUNNERS,
    SCHEDULERS,
    SERVER_COMMAND,
    SHELLS,
    SUPPORT_PROGRAMS,
    USER_SWITCHERS,
    UTILITIES,
    WRAPPED_COMMAND,
    WRAPPERS,
)
from poolwarden.tools.audit.processes.shell import Shell
from poolwarden.tools.audit.processes.shell_paths import Job
from poolwarden.tools.audit.processes.subprocesses import ARGUMENTS, list_subprocess_calls
from poolwarden.tools.audit.processes.supervisors import (
    PROCFILE_RUNNERS,
    SERVICE_SCANNERS,
    SupervisedProgram,
    find_consul_child,
    iter_procfile_programs,
    iter_service_programs,
    iter_supervisord_programs,
)
from poolwarden.tools.audit.processes.uwsgi import iter_daemon_commands, read_uwsgi_options
from poolwarden.tools.audit.processes.wrappers import find_wrapped_command, is_own_wrapper
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_MAX_DEPTH = 8
_MAX_COMMANDS = 5000


@dataclass
class CommandResolver(CommandLog):
    _depth: int = 0
    _command_count: int = 0

    def resolve_command(
        self, words: Sequence[Entry], environment: Environment, job: Job | None
    ) -> Environment:
        """Record the processes that `words` starts. Return the environment after it."""
        if not words:
            # With no command of its own, an image that installs services runs its base's init.
            if not self._command_count and (
                programs := list(iter_service_programs([], environment, self))
            ):
                self._command_count += 1
                self._run_programs(replace(programs[0].script, text="init"), programs)
                self.last_unrecognized = None  # the init itself is only assumed
            return environment
        self._command_count += 1
        if self._depth > _MAX_DEPTH or self._command_count > _MAX_COMMANDS:
            raise InputError(
                f"{words[0].location}: the scripts are nested over {_MAX_DEPTH} levels deep, "
                f"or run over {_MAX_COMMANDS:,} commands"
            )
        first, *arguments = words
        name = PurePosixPath(first.text).name
        name = PROGRAM_ALIASES.get(name, name)
        texts = [word.text for word in arguments]
        if name in DOTENV_OPTIONS and (option := find_option(arguments, *DOTENV_OPTIONS[name])):
            environment = self.load_dotenv(option.text, environment, overrides=name == "dotenv")
        if IDLE_COMMAND.fullmatch(" ".join([name, *texts])):
            self._has_idle_command |= job is None and (
                name not in ("cat", "true") or not self._depth
            )
        elif name == "exec" and not arguments:
            self.expects_command = True
        elif name in ("cd", "pushd"):
            self.change_directory(texts[-1] if texts else ".")
        elif first.text in (".", "source") or name in SHELLS:
            return self._resolve_shell(first, arguments, environment, job)
        elif name in ("su", "runuser") and (option := _find_su_command(arguments)):
            self._run_shell(option, [], environment, job)
        elif name in ("concurrently", "multirun"):
            scripts = (word for word in arguments if " " in word.text)
            self._run_programs(first, (SupervisedProgram(s, environment) for s in scripts))
        elif name == "uv" and "-m" in texts and not any(map(PYTHON.fullmatch, texts)):
            python = [replace(first, text="python"), *arguments[texts.index("-m") :]]
            self.resolve_command(python, environment, job)
        elif (
            name == "pipenv"
            and texts[:1] == ["run"]
            and texts[1:]
            and (script := find_pipenv_script(texts[1], self))
        ):
            script = replace(script, text=f'{script.text} "$@"')
            self._run_shell(script, arguments[1:], environment, job)
        elif name in USER_SWITCHERS:
            self.resolve_command(arguments[1:], environment, job)
        elif name in ("busybox", "npx") or (name == "service" and texts[:1] == ["cron"]):
            self.resolve_command(arguments, environment, job)
        elif WRAPPERS.fullmatch(name) and not is_own_wrapper(first.text, self):
            self._resolve_wrapper(first, arguments, environment, job)
        elif name in ("cp", "ln") and texts and "supervisor" in texts[-1]:
            for source_name in texts[:-1]:
                if not source_name.startswith("-") and (file := self.find_file(source_name)):
                    is_file = texts[-1].endswith((".conf", ".ini"))
                    path = PurePosixPath(
                        texts[-1], "" if is_file else PurePosixPath(source_name).name
                    )
                    self.files[self.get_absolute_path(str(path))] = file
        elif name in SCHEDULERS:
            self.last_unrecognized = first
            self._has_unrecognized_job = True
            message = "cron's jobs were not counted, and any number of them may overlap"
            self.tree.diagnostics.add_unknown(message, first.location)
        elif name == "nginx" and job is None and not self._has_unrecognized_job:
            self.last_unrecognized = None  # the commands before it only prepared for it
            self._has_idle_command = True
        elif name in ("make", "just"):
            self._resolve_recipes(first, texts, environment, job)
        elif name.endswith("consul-template") and (child := find_consul_child(arguments, self)):
            self._run_shell(child, [], environment, job)
        elif name == "supervisord":
            self._run_programs(first, iter_supervisord_programs(words, environment, self))
        elif name in PROCFILE_RUNNERS and "run" in texts[:1]:
            self.resolve_command(arguments[1:], environment, job)
        elif name in PROCFILE_RUNNERS:
            self._run_programs(first, iter_procfile_programs(words, environment, self))
        elif name in SERVICE_SCANNERS or (first.text == "/init" and not self.find_file("/init")):
            self._run_programs(first, iter_service_programs(words, environment, self))
            if name in ("init", "my_init"):
                self._resolve_wrapper(first, arguments, environment, job)
        elif name == "huey_consumer.py":
            self._add_command("huey_consumer", words, environment, job)
        elif PYTHON.fullmatch(name):
            self._resolve_python(first, arguments, environment, job)
        elif name.endswith(".py"):
            self._resolve_python(replace(first, text="python"), list(words), environment, job)
        elif name in LAUNCHERS:
            if name == "uwsgi":
                options, _ = read_uwsgi_options(arguments, environment, self)
                for daemon in iter_daemon_commands(options):
                    self._run_shell(daemon, [], environment, Job())
            self._add_command(name, words, environment, job)
        elif module := find_console_script(name, self):
            python = [replace(first, text=text) for text in ("python", "-m", module)]
            self.resolve_command([*python, *arguments], environment, job)
        elif not UTILITIES.fullmatch(name):
            if source := self._read_script(first.text, environment):
                if re.match(r"#!.*(?:python|uv run)", source.text):
                    script = replace(
                        first, text=first.text if "/" in first.text else source.location.path
                    )
                    self.resolve_command(
                        [replace(first, text="python"), script, *arguments],
                        environment,
                        job,
                    )
                else:
                    self._run_shell(source, words, environment, job)
            else:
                # A script that is not in the source tree usually ends with `exec "$@"`.
                self.last_unrecognized = first
                self._has_unrecognized_job |= job is not None
                if any(re.fullmatch(r"[&|;]+", text) for text in texts):
                    message = f"{name[:40]} may run several commands, and at most one was counted"
                    self.tree.diagnostics.add_unknown(message, first.location)
                self._resolve_wrapper(first, arguments, environment, job)
        return environment

    def _resolve_python(
        self, python: Entry, arguments: list[Entry], environment: Environment, job: Job | None
    ) -> None:
        mode, operands = split_python_arguments(arguments)
        target = operands[0].text if operands else ""
        package = target.partition(".")[0] if mode == "-m" else ""
        name = PurePosixPath(target).name
        if package in PYTHON_RUNNERS or (not mode and name in PYTHON_RUNNERS):
            starts = (i for i, w in enumerate(operands) if w.text == "-m" or w.text.endswith(".py"))
            if start := next(starts, 0):
                self.resolve_command([python, *operands[start:]], environment, job)
                return
        elif program := MODULE_PROGRAMS.get(package):
            self.resolve_command(
                [replace(operands[0], text=program), *operands[1:]], environment, job
            )
            return
        elif not mode and name in LAUNCHERS and "bin/" in target:
            self.resolve_command(operands, environment, job)
            return
        if (
            name == "manage.py"
            and len(operands) == 2
            and PurePosixPath(operands[1].text).name in SHELLS
        ):
            self._has_idle_command = True  # a shell that the image's ENTRYPOINT turns into an error
            return
        source = self.read_file(target) if not mode else None
        calls = list_subprocess_calls(source.text) if source else []
        if operands[1:] and any(call.script == ARGUMENTS for call in calls):
            self.resolve_command(operands[1:], environment, job)  # an entry point
            return
        self._add_command("python", [python, *arguments], environment, job)
        if operands[1:]:  # the arguments may select any part of a script
            is_management = name == "manage.py"
            path = self.find_management_command(operands[1].text) if is_management else None
            source = self.read_path(path) if path else None
        if source:
            self._resolve_subprocesses(source, environment, job)
        # A script may wait for a server, or watch files, and then run the rest of its arguments.
        for index, (previous, word) in enumerate(pairwise(operands[:50]), 1):
            text = " ".join(operand.text for operand in operands[index:50])[:1000]
            is_value = previous.text.startswith("-") and previous.text != "--"
            if (
                mode != "-c"
                and not is_value
                and " " not in word.text
                and WRAPPED_COMMAND.match(text)
            ):
                self.resolve_command(operands[index:], environment, job)
                return

    def _resolve_subprocesses(
        self, source: Entry, environment: Environment, job: Job | None
    ) -> None:
        """Follow the servers and task queues that a Python module always starts."""
        calls = [c for c in list_subprocess_calls(source.text) if SERVER_COMMAND.match(c.script)]
        for call in () if any(call.is_conditional for call in calls) else calls:
            location = source.location._replace(line=source.location.line + call.line - 1)
            reason = "the script computes it" if UNRESOLVED in call.script else ""
            script = Entry("", call.script, location, reason)
            self._run_shell(script, [], environment, replace(job) if job else Job())

    def _read_script(self, name: str, environment: Environment) -> Entry | None:
        path = self.find_executable(name, environment) or name
        source = create_start_script(name, environment, self) or self.read_file(path)
        self.mentions_server |= bool(
            source and any(name in source.text for name in (*LAUNCHERS, "runserver"))
        )
        return source

    def _run_shell(
        self, source: Entry, words: Sequence[Entry], environment: Environment, job: Job | None
    ) -> None:
        """`words` start with `$0`."""
        words = words or [replace(source, text="sh")]
        self._depth += 1
        try:
            with self.enter_directory():
                source = replace(source, name=words[0].text)
                Shell(source, words, environment, self, job).run_script()
        finally:
            self._depth -= 1

    def _resolve_shell(
        self, shell: Entry, arguments: list[Entry], environment: Environment, job: Job | None
    ) -> Environment:
        index = next(
            (i for i, w in enumerate(arguments) if not re.fullmatch(r"-.*|pipefail", w.text)), None
        )
        if index is None:
            self._has_idle_command = True
            return environment
        operand, remainder = arguments[index], arguments[index + 1 :]
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", word.text) for word in arguments[:index]):
            self._run_shell(operand, remainder or [shell], environment, job)
        elif source := self._read_script(operand.text, environment):
            self._run_shell(source, arguments[index:], environment, job)
        elif PurePosixPath(operand.text).name.startswith(".env"):
            return self.load_dotenv(operand.text, environment, overrides=True)
        elif not operand.text.endswith("activate"):
            self.last_unrecognized = operand
            if shell.text in (".", "source") and "secret" in operand.text:
                return replace(
                    environment, missing_source=f"the file that {shell.location} sources"
                )
        return environment

    def _resolve_wrapper(
        self, first: Entry, arguments: list[Entry], environment: Environment, job: Job | None
    ) -> None:
        wrapper = PurePosixPath(first.text).name
        if wrapper in ("watchfiles", "watchgod"):
            if (option := find_option(arguments, "--args")) and any(
                w.text.startswith("celery.") for w in arguments
            ):
                arguments = [replace(option, text=f"celery {option.text}")]
            for word in arguments:
                if " " in word.text:
                    self._run_shell(word, [], environment, job)
                    return
        for word in (first, *arguments):
            if PurePosixPath(word.text).name.startswith("start-pgbouncer"):
                message = "each instance has its own PgBouncer, whose pool size was not applied"
                self.tree.diagnostics.add_unknown(message, word.location)
        words, environment = find_wrapped_command(wrapper, arguments, environment, self)
        self.resolve_command(words, environment, job)

    def _resolve_recipes(
        self, first: Entry, texts: list[str], environment: Environment, job: Job | None
    ) -> None:
        is_make = first.text.endswith("make")
        names = ("./Makefile",) if is_make else ("./justfile", "./Justfile", "./.justfile")
        file = next(filter(None, map(self.read_file, names)), None)
        recipes: list[Entry] = []
        if file and is_make:
            recipes += iter_recipes(file, texts, environment, self.read_file)
        elif file:
            recipes += iter_just_recipes(file, texts)
        if not recipes:
            self.last_unrecognized = first
        for recipe in recipes:
            self._run_shell(recipe, [], environment, job)

    def _run_programs(self, supervisor: Entry, programs: Iterable[SupervisedProgram]) -> None:
        first_index = len(self.commands)
        scheduler, has_only_support = None, None
        for program in programs:
            start, self.last_unrecognized = len(self.commands), None
            with self.enter_directory(program.directory):
                self._run_shell(
                    program.script, [], program.environment, Job(program.copies, program.name)
                )
            word: Entry | None = self.last_unrecognized
            texts = [word.text] if word else program.script.text.split()
            is_support = any(SUPPORT_PROGRAMS.fullmatch(PurePosixPath(t).name) for t in texts)
            has_only_support = is_support and has_only_support is not False
            if word and PurePosixPath(word.text).name in SCHEDULERS:
                scheduler = word
            elif word and not is_support:
                message = "this supervised command was not recognized, so it was not counted"
                # Programs may share a script, so the location is that of the program.
                self.tree.diagnostics.add_unknown(message, program.script.location)
            if program.autostart and self.commands[start:]:
                message = "this program was counted, but autostart may be off"
                self.tree.diagnostics.add_unknown(message, program.autostart.location)
        is_empty = len(self.commands) == first_index and not has_only_support
        self.last_unrecognized = (scheduler or supervisor) if is_empty else None


def _find_su_command(arguments: list[Entry]) -> Entry | None:
    """The first `-c`. A later one belongs to the command's own arguments."""
    options = (
        find_option(pair, "-c", "--command") for pair in pairwise([*arguments, *arguments[-1:]])
    )
    return next((option for option in options if option and option.text), None)
