"""Finds the command in the arguments of a wrapper, such as `env` or `poetry run`."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.processes.console_scripts import find_console_script
from poolwarden.tools.audit.processes.container_files import ContainerFiles
from poolwarden.tools.audit.processes.programs import (
    LAUNCHERS,
    PYTHON,
    SCHEDULERS,
    SHELLS,
    USER_SWITCHERS,
    WRAPPED_COMMAND,
    WRAPPERS,
)
from poolwarden.tools.audit.processes.supervisors import PROCFILE_RUNNERS


def find_wrapped_command(
    wrapper: str, arguments: list[Entry], environment: Environment, container: ContainerFiles
) -> tuple[list[Entry], Environment]:
    """The words from the first that names a command, and the environment that they run in."""
    for index, word in enumerate(arguments):
        name, previous = (
            PurePosixPath(word.text).name,
            arguments[index - 1].text if index else "",
        )
        if previous in ("--filter", "--python", "--with", "--extra", "--group", "--env-file"):
            continue
        is_last_chance = wrapper in ("exec", "nohup", "dumb-init", "tini") or previous in (
            "--",
            "run",
            "run-program",
        )
        if name.endswith(".py") and not (is_last_chance or WRAPPERS.fullmatch(wrapper)):
            continue  # an unrecognized program may be a server, and this its application
        is_data_path = "/" in word.text and not word.text.endswith(f"bin/{name}")
        if name in LAUNCHERS and is_data_path and not is_last_chance:
            continue  # such as a directory named `flask`
        if assignment := re.fullmatch(r"(\w+)=(.*)", word.text):
            environment = environment.add_variables(
                [replace(word, name=assignment[1], text=assignment[2])]
            )
        elif not re.match(r"-|.*\*", word.text) and (
            is_last_chance
            or name
            in (*LAUNCHERS, *SHELLS, *SCHEDULERS, *PROCFILE_RUNNERS, "supervisord", "make", "just")
            or (
                WRAPPERS.fullmatch(wrapper)
                and previous.startswith("--")
                and find_console_script(name, container)
            )
            or name in ("su", "runuser", *USER_SWITCHERS)
            or name.endswith((".sh", ".py"))
            or PYTHON.fullmatch(name)
            or (word.text.startswith(("/", "./")) and container.find_file(word.text))
            or container.find_executable(word.text, environment)
        ):
            return arguments[index:], environment
    return [], environment


def is_own_wrapper(name: str, container: ContainerFiles) -> bool:
    """Whether a script that is named like a wrapper starts a server of its own."""
    source = container.read_file(name) if "wait" in name and name != "wait" else None
    lines = source.text.split("\n") if source else []
    return any(WRAPPED_COMMAND.match(s[:1000].strip().removeprefix("exec ")) for s in lines)
