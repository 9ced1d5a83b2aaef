"""How many processes and threads each web server starts."""

import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.parsers.dockerfile import BASE_IMAGE_VARIABLE
from poolwarden.tools.audit.parsers.ini import iter_lines
from poolwarden.tools.audit.processes.base_images import GUNICORN_FILE, count_gunicorn_workers
from poolwarden.tools.audit.processes.invocation import (
    Invocation,
    Process,
    create_reloading_workers,
)
from poolwarden.tools.audit.processes.paste import read_paste_file
from poolwarden.tools.audit.processes.shell_words import calculate_number
from poolwarden.tools.audit.processes.uwsgi import read_uwsgi_options
from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.values import (
    Value,
    create_unresolved,
    format_value,
    get_reason,
    iter_options,
    list_strings,
    merge_values,
)
from poolwarden.tools.audit.settings import Setting

_CPU_EXPRESSION = re.compile(r"%k|%\(%k((?: [-+*/] \d{1,3}){1,5})\)")


def read_gunicorn(invocation: Invocation) -> Process:
    if extra := invocation.environment.get_variable("GUNICORN_CMD_ARGS"):
        lexer = shlex.shlex(extra.text, posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.quotes = True, ""
        invocation.words = [
            *(replace(extra, text=text.strip("\"'")) for text in lexer),
            *invocation.words,
        ]
    invocation.environment = invocation.environment.add_variables(
        replace(word, name=word.text.partition("=")[0], text=word.text.partition("=")[2])
        for flag, word in pairwise(invocation.words)
        if flag.text in ("-e", "--env")
    )
    image = invocation.environment.get_variable(BASE_IMAGE_VARIABLE)
    option = invocation.get_option("-c", "--config")
    if (
        image
        and option
        and option.text == GUNICORN_FILE
        and not invocation.resolver.find_mapped_file(GUNICORN_FILE)
    ):
        process = create_gunicorn_process(invocation, {})
        if invocation.get_option("-w", "--workers"):
            return process
        cpus = invocation.get_cpu_count("workers")
        return replace(process, workers=count_gunicorn_workers(image, invocation.environment, cpus))
    settings = _read_gunicorn_settings(invocation)
    if not (option := invocation.get_option("--paste", "--paster")):
        return create_gunicorn_process(invocation, settings)
    paste = read_paste_file(option.text, invocation.resolver)
    server = _convert_server_options(paste.server or {})
    process = create_gunicorn_process(invocation, server | settings, *paste.modules)
    if "workers" in server and process.workers.location == server["workers"].location:
        reason = "since version 20, gunicorn ignores [server:main] with --paste"
        return replace(process, workers=replace(process.workers, uncertainty=reason))
    return process


def read_pserve(invocation: Invocation) -> Process:
    name = next((word.text for word in invocation.words if ".ini" in word.text), "")
    modules, options = read_paste_file(name, invocation.resolver)
    server = options["use"].text.lower() if options and "use" in options else ""
    if options and "gunicorn" in server:
        return create_gunicorn_process(invocation, _convert_server_options(options), *modules)
    workers = invocation.get_count("workers", 1)
    if options and "waitress" in server:
        threads = invocation.get_count("threads", 4, options.get("threads"))
    else:
        reason = "no [server:main] section for Waitress or gunicorn was found"
        threads = Setting.create_unknown("threads", invocation.location, reason)
        workers = replace(workers, uncertainty=reason)
    return Process(workers, threads, invocation.create_program(*modules))


def _convert_server_options(options: dict[str, Entry]) -> dict[str, Value]:
    return {name: Value(entry.text, entry.location) for name, entry in options.items()}


def create_gunicorn_process(
    invocation: Invocation, settings: dict[str, Value], *scripts: str
) -> Process:
    workers = invocation.get_count(
        "workers",
        1,
        invocation.get_option("-w", "--workers"),
        settings.get("workers"),
        "WEB_CONCURRENCY",
    )
    option = invocation.get_option("-k", "--worker-class")
    worker_class = (
        option.text
        if option
        else format_value(settings["worker_class"])
        if "worker_class" in settings
        else "sync"
    )
    worker_class = f"{worker_class} {_find_base_classes(worker_class, invocation)}".lower()
    if "gevent" in worker_class or "eventlet" in worker_class:
        concurrency = invocation.get_count(
            "worker_connections",
            1000,
            invocation.get_option("--worker-connections"),
            settings.get("worker_connections"),
        )
    elif re.search(r"uvicorn|asgi|aiohttp|tornado", worker_class):
        concurrency = invocation.create_unlimited("an async worker has no request limit")
    elif "meinheld" in worker_class:  # its event loop blocks for each request
        concurrency = Setting("threads", 1, invocation.location)
    elif re.search(r"sync|thread", worker_class):
        concurrency = invocation.get_count(
            "threads", 1, invocation.get_option("--threads"), settings.get("threads")
        )
    else:
        concurrency = Setting.create_unknown(
            "concurrency", invocation.location, "the worker class is not recognized"
        )
    doubt = (
        option.uncertainty
        if option
        else get_reason(settings.get("worker_class", Value("", invocation.location)))
    )
    concurrency = concurrency.add_uncertainty(doubt)
    if "unread" in settings:
        reason = format_value(settings["unread"])
        workers = (
            replace(workers, uncertainty=reason)
            if not invocation.get_option("-w", "--workers")
            else workers
        )
    names = [format_value(settings["wsgi_app"]).partition(":")[0]] if "wsgi_app" in settings else []
    return Process(workers, concurrency, invocation.create_program(*scripts, *names))


def _find_base_classes(dotted_name: str, invocation: Invocation) -> str:
    """The text of the bases of a class that the source tree defines."""
    module, _, name = dotted_name.rpartition(".")
    path = module and invocation.index.find_entry_module(module, invocation.command.directory)
    text = invocation.index.get_text(path) if path else ""
    return " ".join(re.findall(rf"class {re.escape(name)}\(([^)]*)", text))


def _read_gunicorn_settings(invocation: Invocation) -> dict[str, Value]:
    option = invocation.get_option("-c", "--config")
    name = option.text.removeprefix("file:") if option else "gunicorn.conf.py"
    path = invocation.resolver.find_file(name)
    if name.startswith("python:"):
        invocation.words = [word for word in invocation.words if word.text != name]
        path = invocation.index.find_entry_module(
            name.removeprefix("python:"), invocation.command.directory
        )
    if not isinstance(path, Path) or invocation.index.parse_module(path) is None:
        return (
            {
                "unread": Value(
                    "gunicorn's configuration file could not be read", invocation.location
                )
            }
            if option or path
            else {}
        )
    if not option and path.parent not in (invocation.command.directory, invocation.root):
        return {}  # gunicorn looks for the default file only in its working directory
    libraries = Libraries(
        invocation.environment, invocation.index.tree, invocation.resolver.cpu_count
    )
    interpreter = Interpreter(invocation.index, libraries, lambda name: False)
    scope = interpreter.load_module(path)
    names = ("workers", "threads", "worker_class", "worker_connections", "wsgi_app")
    settings = {
        name: interpreter.get_name(name, scope, invocation.location)
        for name in names
        if name in scope.variables
    }
    text = invocation.index.get_text(path)
    if re.search(r"\b(?:locals|globals|vars)\(\)", text):
        # The usual loop copies each GUNICORN_* variable to the setting of that name.
        for name in names[:4]:
            default = settings.get(name, Value(None, invocation.location))
            settings[name] = (
                libraries.get_variable(f"GUNICORN_{name.upper()}", default, invocation.location)
                if "GUNICORN_" in text
                else merge_values(
                    [default, create_unresolved(f"{path} computes its names", invocation.location)]
                )
            )
        if not list_strings(settings["worker_class"]):
            del settings["worker_class"]
    if (workers := settings.get("workers")) and "workers" in scope.variables:
        # gunicorn rejects `workers = None`, so that branch does not select the default.
        options = [option for option in iter_options(workers) if option.data is not None]
        settings["workers"] = merge_values(options or [workers])
    return settings


def read_asgi_server(invocation: Invocation) -> Process:
    server = invocation.command.program
    variables = {
        "uvicorn": ("UVICORN_WORKERS", "WEB_CONCURRENCY"),
        "fastapi": ("WEB_CONCURRENCY",),
        "litestar": ("LITESTAR_WEB_CONCURRENCY", "WEB_CONCURRENCY"),
    }
    option = invocation.get_option("--workers", "-w", "--wc", "--web-concurrency")
    workers = invocation.get_count("workers", 1, option, *variables.get(server, ()))
    if option and option.name == "-w" and server == "uvicorn":
        workers = replace(workers, uncertainty="uvicorn has no option -w, and exits with an error")
    is_development = server == "fastapi" and invocation.has_word("dev")
    reload = invocation.environment.get_variable("UVICORN_RELOAD")
    if server == "uvicorn" and reload and not reload.uncertainty:
        is_development = reload.text.lower() in ("1", "true", "yes", "on")
    if is_development or (server in ("uvicorn", "fastapi") and invocation.has_word("--reload")):
        workers = create_reloading_workers(invocation.location)
    elif server == "hypercorn" and (file := invocation.get_option("-c", "--config")):
        invocation.words = [word for word in invocation.words if not word.text.endswith(file.text)]
        workers = workers if option else _read_hypercorn_workers(invocation, file.text)
    concurrency = invocation.create_unlimited(f"{server} has no request limit")
    if limit := invocation.get_option("--limit-concurrency") or invocation.environment.get_variable(
        "UVICORN_LIMIT_CONCURRENCY"
    ):
        concurrency = limit.parse_count_or_unknown()
    scripts = [word.text for word in invocation.words if word.text.endswith(".py")]
    if server == "fastapi" and not scripts:
        scripts = ["main", "app", "api", "app.main", "app.app", "app.api"]
    return Process(workers, concurrency, invocation.create_program(*scripts), is_development)


def _read_hypercorn_workers(invocation: Invocation, name: str) -> Setting:
    """From a TOML file, or a Python file that assigns a literal."""
    default = invocation.get_count("workers", 1)
    if (source := invocation.resolver.read_file(name.removeprefix("file:"))) is None:
        return replace(default, uncertainty="hypercorn's configuration file could not be read")
    entries = [
        replace(line, name="workers", text=match[1].strip())
        for line in iter_lines(source)
        if (match := re.match(r"workers\b[^=]*=([^#]*)", line.text))
    ]
    if len(entries) > 1:
        return Setting.create_unknown("workers", entries[-1].location, "it is assigned twice")
    return entries[0].parse_count_or_unknown() if entries else default


def read_sanic(invocation: Invocation) -> Process:
    workers = invocation.get_count("workers", 1, invocation.get_option("-w", "--workers"))
    if invocation.has_word("--fast"):
        workers = invocation.get_cpu_count("workers")
    # The target is `module`, `module.attribute` or `module:attribute`.
    targets = (w.text for w in invocation.words if re.fullmatch(r"[A-Za-z_][\w.:()]*", w.text))
    module = next(targets, "").partition(":")[0]
    program = invocation.create_program(module, module.rpartition(".")[0])
    concurrency = invocation.create_unlimited("sanic has no request limit")
    return Process(workers, concurrency, program, invocation.has_word("--dev", "-d"))


def read_mod_wsgi(invocation: Invocation) -> Process:
    scripts = [word.text for word in invocation.words if word.text.endswith((".py", ".wsgi"))]
    return Process(
        invocation.get_count("processes", 1, invocation.get_option("--processes")),
        invocation.get_count("threads", 5, invocation.get_option("--threads")),
        invocation.create_program(*scripts),
    )


def read_granian(invocation: Invocation) -> Process:
    def list_sources(name: str) -> list[Entry | Value | str | None]:
        return [invocation.get_option(f"--{name.replace('_', '-')}"), f"GRANIAN_{name.upper()}"]

    interface = invocation.get_option("--interface") or invocation.environment.get_variable(
        "GRANIAN_INTERFACE"
    )
    counts = count_granian(invocation, interface.text if interface else "", list_sources)
    return Process(*counts, invocation.create_program())


def count_granian(
    invocation: Invocation,
    interface: str,
    list_sources: Callable[[str], list[Entry | Value | str | None]],
) -> tuple[Setting, Setting]:
    """The workers and the concurrency. `list_sources` gives the sources of a setting's name."""
    workers = invocation.get_count("workers", 1, *list_sources("workers"))
    limit = invocation.get_count("backpressure", 0, *list_sources("backpressure"))
    is_wsgi = "wsgi" in interface.lower()
    if not limit.value and not is_wsgi:
        return workers, invocation.create_unlimited("granian has no request limit")
    if not limit.value:
        backlog = invocation.get_count("backlog", 1024, *list_sources("backlog"))
        limit = replace(
            limit,
            value=max(128, backlog.value) // max(1, workers.value) or 1,
            uncertainty=workers.uncertainty or backlog.uncertainty or limit.uncertainty,
        )
    if not is_wsgi:
        return workers, limit
    threads = invocation.get_count("blocking_threads", 0, *list_sources("blocking_threads"))
    if threads.value:
        return workers, threads
    return workers, replace(
        threads,
        value=limit.value // 2 or 1,
        remark=f"the default, half of a backpressure of {limit.format_count()}",
        uncertainty=threads.uncertainty or limit.uncertainty,
    )


def read_waitress(invocation: Invocation) -> Process:
    threads = invocation.get_count("threads", 4, invocation.get_option("--threads"))
    return Process(invocation.get_count("workers", 1), threads, invocation.create_program())


def read_uwsgi(invocation: Invocation) -> Process:
    entries, final_names = read_uwsgi_options(
        invocation.words, invocation.environment, invocation.resolver
    )
    options = {entry.name: entry for entry in entries}

    def get_option(*keys: str) -> Entry | None:
        entries = [invocation.get_option(*(f"--{key}" for key in keys)), *map(options.get, keys)]
        entries += [
            invocation.environment.get_variable(f"UWSGI_{key.upper().replace('-', '_')}")
            for key in keys
        ]
        return next(filter(None, entries), None)

    flag = invocation.get_option("-p")
    if flag and flag.text.isalpha() and not flag.uncertainty:
        flag = None  # a long option with one dash, such as `-psgi`
    option = get_option("processes", "workers")
    workers = invocation.get_count("processes", 1, flag, option, "UWSGI_PROCESSES")
    if option and (match := _CPU_EXPRESSION.fullmatch(option.text)):
        workers = replace(invocation.get_cpu_count(option.name), location=option.location)
        for symbol, operand in re.findall(r"(\S) (\d+)", match[1] or ""):  # from left to right
            text = calculate_number(symbol, [f"{workers.value:.0f}", operand])
            if workers.is_resolved and text:
                workers = replace(workers, value=max(1, int(text)), remark="from the CPU count")
    # Each mule and spooler is one more process that loads the application.
    names = [word.text.partition("=")[0].removeprefix("--") for word in invocation.words]
    extra_count = sum(name in ("mule", "spooler") for name in (*names, *(e.name for e in entries)))
    mules = invocation.get_count("mules", 0, get_option("mules"))
    if workers.is_resolved and (count := extra_count + mules.value):
        workers = replace(
            workers,
            value=workers.value + count,
            remark=f"{workers.format_count()}, and {count:.0f} for mules and spoolers",
            uncertainty=workers.uncertainty or (mules.uncertainty if mules.value else ""),
        )
    threads = invocation.get_count("threads", 1, get_option("gevent", "threads"))
    reason = "one of uWSGI's configuration files is missing, or is not an INI file"
    if final_names is not None and final_names.isdisjoint({"processes", "workers"}):
        workers = replace(workers, uncertainty=reason)
    elif final_names is not None and final_names.isdisjoint({"gevent", "threads"}):
        threads = replace(threads, uncertainty=reason)
    module = get_option("module", "wsgi", "wsgi-file") or invocation.get_option("-w")
    modules = [module.text.partition(":")[0]] if module else []
    if paste := get_option("paste", "ini-paste", "ini-paste-logged"):
        modules += read_paste_file(paste.text, invocation.resolver).modules
    program = invocation.create_program(*modules)
    return Process(workers, threads, program)
