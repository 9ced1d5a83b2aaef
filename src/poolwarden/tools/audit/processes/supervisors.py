"""The programs that supervisord, a Procfile runner, s6, runit or Consul Template starts."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.dotenv import read_dotenv
from poolwarden.tools.audit.parsers.ini import iter_lines, parse_python_ini, read_source
from poolwarden.tools.audit.processes.container_files import ContainerFiles
from poolwarden.tools.audit.processes.options import find_option
from poolwarden.tools.audit.settings import Setting
from poolwarden.tools.audit.targets import UNRESOLVED

PROCFILE_RUNNERS = ("honcho", "foreman", "forego", "goreman", "overmind", "hivemind")
SERVICE_SCANNERS = ("s6-svscan", "runsvdir", "svscan", "my_init", "runsvinit")
_SERVICE_DIRECTORIES = ("/etc/services.d", "/etc/s6-overlay/s6-rc.d", "/etc/service")
_SUPERVISORD_FILES = (
    "supervisord.conf",
    "etc/supervisord.conf",
    "/etc/supervisord.conf",
    "/etc/supervisor/supervisord.conf",
)
_ASSIGNMENT = re.compile(r"""\b(\w++)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^,\s]*))""")
_CONSUL_COMMAND = re.compile(
    r"""\bexec\s*+\{[^{}]{0,1000}?command\s*+=\s*+("[^"]*+"|\[[^\]]*+\])"""
)
_REFERENCE = re.compile(r"%\((?:ENV_(\w+)|(\w+))\)[0-9]*[sd]")


class SupervisedProgram(NamedTuple):
    script: Entry
    environment: Environment
    copies: Setting | None = None
    directory: str = "."
    autostart: Entry | None = None
    """Set if it may be off."""
    name: str = ""


def iter_supervisord_programs(
    words: Sequence[Entry], environment: Environment, container: ContainerFiles
) -> Iterator[SupervisedProgram]:
    sections = _read_supervisord_sections(words, environment, container)

    def add_variables(base: Environment, options: dict[str, Entry]) -> Environment:
        entry = options.get("environment")
        return base.add_variables(
            base.interpolate_entry(replace(entry, name=name, text="".join(texts)))
            for name, *texts in (_ASSIGNMENT.findall(entry.text) if entry else ())
            if entry
        )

    environment = add_variables(environment, sections.get("supervisord", {}))
    for name, options in sections.items():
        if not name.startswith(("program:", "fcgi-program:")) or "command" not in options:
            continue
        values = {key: environment.interpolate_entry(entry) for key, entry in options.items()}
        autostart = values.get("autostart")
        is_started = not autostart or autostart.text.lower() in ("true", "yes", "on", "1")
        yield SupervisedProgram(
            options["command"],
            add_variables(environment, options),
            values["numprocs"].parse_count_or_unknown() if "numprocs" in values else None,
            values["directory"].text if "directory" in values else ".",
            None if is_started else options["autostart"],
            name.partition(":")[2],
        )


def _read_supervisord_sections(
    words: Sequence[Entry], environment: Environment, container: ContainerFiles
) -> dict[str, dict[str, Entry]]:
    """The sections of the main file and its includes, with `${NAME}` for each `%(ENV_NAME)s`."""
    sections: dict[str, dict[str, Entry]] = {}

    def add_file(name: str, source: Entry | None) -> None:
        constants = {"here": posixpath.dirname(container.get_absolute_path(name))}

        def convert_reference(match: re.Match[str]) -> str:
            return f"${{{match[1]}}}" if match[1] else constants.get(match[2], "0")

        for section in parse_python_ini(source) if source else ():
            constants["program_name"] = section.name.partition(":")[2]
            sections.setdefault(section.name, {}).update(
                (e.name, replace(e, text=_REFERENCE.sub(convert_reference, e.text)))
                for e in section.entries
            )

    option = find_option(words, "-c", "--configuration")
    default = next(filter(container.find_mapped_file, _SUPERVISORD_FILES), _SUPERVISORD_FILES[0])
    name = option.text if option else default
    add_file(name, source := container.read_file(name))
    names = []
    if not container.find_mapped_file(name):
        # A distribution's own main file includes the files that the image adds beside it.
        patterns = [
            posixpath.join(destination, suffix) if suffix else destination
            for destination in container.files
            if "supervisor" in destination
            for suffix in ("", "*")
        ]
        names = [
            path
            for pattern in (*patterns, "/etc/supervisor*/conf.d/*", "/etc/supervisor*/*")
            for path in container.match_files(pattern)
            if path.endswith((".conf", ".ini"))
        ]
    if source is None and not names:
        message = "supervisord's configuration file was not found"
        container.tree.diagnostics.add_unknown(message, words[0].location)
    include = sections.get("include", {}).get("files")
    for pattern in environment.interpolate_entry(include).text.split() if include else ():
        matches = container.match_files(posixpath.join(posixpath.dirname(name), pattern))
        names += matches
        if include and UNRESOLVED in pattern:
            message = "the files that supervisord includes are named at run time, and were not read"
            container.tree.diagnostics.add_unknown(message, include.location)
        elif source and not matches and re.match(r"[./]*[^./]", pattern) and pattern[0] != "/":
            paths = Path(source.location.path).parent.glob(pattern.replace("**", "*"))
            for path in sorted(filter(os.path.isfile, paths)):
                add_file(name, read_source(path))
    for included in dict.fromkeys(names):
        add_file(included, container.read_file(included))
    return sections


def iter_procfile_programs(
    words: Sequence[Entry], environment: Environment, container: ContainerFiles
) -> Iterator[SupervisedProgram]:
    """`honcho start [-f FILE] [-c NAME=COUNT] [NAME ...]`, and its relatives."""
    option = find_option(words, "-f", "--procfile")
    operands = [
        word.text
        for previous, word in pairwise(words)
        if not word.text.startswith("-") and not re.fullmatch(r"-\w|--(?!no-)\w+", previous.text)
    ]
    name = option.text if option else next((t for t in operands if "Procfile" in t), "./Procfile")
    source = container.read_file(name)
    entries = {
        match[1]: replace(line, text=match[2])
        for line in (iter_lines(source) if source else ())
        if (match := re.fullmatch(r"([\w-]+)\s*:\s*(.*)", line.text))
    }
    if isinstance(dotenv := container.find_mapped_file(".env"), Path):
        variables = read_dotenv(dotenv, container.tree).variables
        environment = environment.add_variables(variables.values())
    formation = find_option(words, "-m", "--formation", "-c", "--concurrency")
    counts = {
        match[1]: replace(formation, text=match[2]).parse_count_or_unknown()
        for match in re.finditer(r"([\w-]++)=([^,]*)", formation.text if formation else "")
        if formation
    }
    selected = [text for text in operands if text in entries] or entries
    for name in selected:
        copies = counts.get(name, counts.get("all"))
        if copies is None or copies.value:
            yield SupervisedProgram(entries[name], environment, copies, name=name)


def iter_service_programs(
    words: Sequence[Entry], environment: Environment, container: ContainerFiles
) -> Iterator[SupervisedProgram]:
    """The `run` script of each service directory of s6 or runit."""
    is_scanner = bool(words) and words[0].text.endswith(("svscan", "runsvdir"))
    operands = [word.text for word in words[1:] if is_scanner and not word.text.startswith("-")]
    for directory in operands[:1] or _SERVICE_DIRECTORIES:
        for name in container.match_files(f"{directory}/*/run"):
            # s6-rc finishes a one-shot service before it starts those that depend on it.
            type_name = f"{posixpath.dirname(name)}/type"
            kind = container.read_file(type_name) if container.find_mapped_file(type_name) else None
            if not (kind and "oneshot" in kind.text) and (script := container.read_file(name)):
                parent = posixpath.dirname(name)
                autostart = script if container.find_mapped_file(f"{parent}/down") else None
                yield SupervisedProgram(
                    script, environment, autostart=autostart, name=posixpath.basename(parent)
                )


def find_consul_child(words: Sequence[Entry], container: ContainerFiles) -> Entry | None:
    """The command of Consul Template's `-exec` option, or of its `exec` block."""
    option = find_option(words, "-config")
    source = container.read_file(option.text) if option else None
    command = None
    if source and (match := _CONSUL_COMMAND.search(source.text)):
        location = source.location._replace(line=source.text.count("\n", 0, match.start(1)) + 1)
        command = Entry("", " ".join(re.findall(r'"([^"]*)"', match[1])), location)
    return find_option(words, "-exec") or command
