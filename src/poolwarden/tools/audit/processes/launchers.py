"""Selects the reader for the program that a command runs."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

from poolwarden.tools.audit.processes.command_log import Command
from poolwarden.tools.audit.processes.commands import CommandResolver
from poolwarden.tools.audit.processes.invocation import Invocation, Process
from poolwarden.tools.audit.processes.options import split_python_arguments
from poolwarden.tools.audit.processes.programs import TASK_QUEUES
from poolwarden.tools.audit.processes.scripts import read_script
from poolwarden.tools.audit.processes.task_queues import (
    read_celery,
    read_dramatiq,
    read_huey_consumer,
    read_taskiq,
)
from poolwarden.tools.audit.processes.web_servers import (
    read_asgi_server,
    read_granian,
    read_gunicorn,
    read_mod_wsgi,
    read_pserve,
    read_sanic,
    read_uwsgi,
    read_waitress,
)
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.settings import Setting


def read_process(
    command: Command, resolver: CommandResolver, index: ModuleIndex, root: Path
) -> Process:
    with resolver.enter_directory():
        resolver.directory = command.directory
        resolver.working_directory = command.working_directory
        process = _read_invocation(Invocation(command, resolver, index, root))
    process = replace(
        process,
        branches=command.branches,
        job=command.job,
        is_script=command.program == "python",
        is_task_queue=command.program in TASK_QUEUES,
        label=_get_label(command),
    )
    if copies := command.job and command.job.copies:
        workers = replace(
            copies
            if process.workers.value == 1 and process.workers.is_resolved
            else process.workers,
            value=process.workers.value * copies.value,
        )
        uncertainty = process.workers.uncertainty or copies.uncertainty
        return replace(process, workers=replace(workers, uncertainty=uncertainty))
    return process


def _get_label(command: Command) -> str:
    if command.job and command.job.name:
        return command.job.name
    name, words = command.program, command.words[1:]
    if name == "python":
        mode, operands = split_python_arguments(words)
        if operands and mode != "-c":
            name, words = Path(operands[0].text).name, operands[1:]
    # Any other word may be an option's value, which may be a secret.
    subcommands = (
        word.text
        for previous, word in pairwise([None, *words])
        if word
        and re.fullmatch(r"[a-z][a-z_-]{1,29}", word.text)
        and not (previous and re.fullmatch(r"-[^=]*", previous.text))
    )
    return " ".join([name[:40], *islice(subcommands, 1)])


def _read_invocation(invocation: Invocation) -> Process:
    readers: dict[str, Callable[[Invocation], Process]] = {
        "gunicorn": read_gunicorn,
        "granian": read_granian,
        "sanic": read_sanic,
        "mod_wsgi-express": read_mod_wsgi,
        "uwsgi": read_uwsgi,
        "celery": read_celery,
        "flower": read_celery,
        "dramatiq": read_dramatiq,
        "taskiq": read_taskiq,
        "pserve": read_pserve,
        "huey_consumer": read_huey_consumer,
        "waitress-serve": read_waitress,
        **dict.fromkeys(
            ("uvicorn", "fastapi", "hypercorn", "daphne", "litestar"),
            read_asgi_server,
        ),
    }
    if invocation.has_word("--check-config", "--print-config", "--version", "--help"):
        one = Setting("processes", 1, invocation.location)
        return Process(one, one, None, is_long_running=False)
    process = readers.get(invocation.command.program, read_script)(invocation)
    # gunicorn keeps all of its workers with --reload.
    is_reloading = invocation.has_word("--reload") and invocation.command.program != "gunicorn"
    return replace(process, is_development=process.is_development or is_reloading)
