"""The processes of Python scripts and management commands."""

import ast
import re
import sys
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from poolwarden.tools.audit.processes.embedded_servers import read_embedded_server
from poolwarden.tools.audit.processes.invocation import (
    Invocation,
    Process,
    create_reloading_workers,
)
from poolwarden.tools.audit.processes.options import split_python_arguments
from poolwarden.tools.audit.processes.programs import LAUNCHERS, PYTHON, SHELLS, WRAPPERS
from poolwarden.tools.audit.processes.subprocesses import list_subprocess_calls
from poolwarden.tools.audit.processes.task_queues import (
    list_attribute_modules,
    read_django_q,
    read_dramatiq,
    read_huey,
)
from poolwarden.tools.audit.processes.web_servers import (
    create_gunicorn_process,
)
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.program import Program
from poolwarden.tools.audit.python.values import (
    External,
    format_value,
    get_truth,
)
from poolwarden.tools.audit.settings import UNLIMITED, Setting
from poolwarden.tools.audit.targets import UNRESOLVED

_SINGLE_PROCESS_COMMANDS = re.compile(r"rqworker|rqscheduler|db_worker|process_tasks|clear\w+")
_PROCESS_CONSTRUCTOR = re.compile(
    r"ProcessPoolExecutor\(|(?:multiprocessing|mp|ctx|(?i:context))\.(?:Pool|Process)\("
    r"|from multiprocessing import [\w, ]{0,200}\b(?:Pool|Process)\b"
)
_CLIENT_PROGRAM = re.compile(r"psql|pg_\w+|mysql\w*|\S*\.(?:py|sh)|make|just")
_WORKER_LOOP = re.compile(
    r"(?:run|start)(?:_?(?:service|server|workers?|app))?|serve\w*|\w*Worker\w*"
)
_SINGLE_PROCESS_LIBRARIES = frozenset(
    {"django", "anyio", "trio", "uvloop", "asgiref", "rq", "django_rq", *sys.stdlib_module_names}
)
_THREAD_CONSTRUCTOR = re.compile(
    r"threading\.Thread[()]|from threading import [\w, ]{0,200}\bThread\b|ThreadPool\w*\("
    r"|(?:from|import) waitress|run_app\("
    r"|(?:app|socketio)\.run\(|(?:HTTP|TCP|UDP|WSGI|RPC)Server\(|(?:Blocking|Background)Scheduler\("
)
_ONE_OFF_COMMANDS = re.compile(
    r"migrate|makemigrations|collectstatic|compilemessages|createsuperuser|createcachetable|check"
    r"|loaddata|flush|wait_?for.*|db|shell|test|compress|translate|--help|--version"
)
_SETUP_TASK = re.compile(
    r"(?:.*[/.])?(?:init|initial|initialize|setup|seed|create|load|populate|bootstrap|migrate|wait"
    r"|prestart|warm(?:up)?|rebuild|reindex|clear|ensure)(?:[_-]\w+|db|sessions|cache)?(?:\.py)?"
)
_ENDLESS_LOOP = re.compile(r"while |_forever\(|Scheduler\(|consum")


def read_script(invocation: Invocation) -> Process:
    """`python`, `manage.py`, `flask`, and task queues that start one process."""
    texts = [word.text for word in invocation.command.words]
    one = Setting("processes", 1, invocation.location)
    is_python = invocation.command.program == "python"
    mode, operands = split_python_arguments(invocation.words) if is_python else ("", [])
    target = operands[0].text if operands else ""
    if (
        mode == "-c"
        or (mode == "-m" and target in ("compileall", "http.server", "ensurepip", "unittest"))
        or invocation.has_word("pip", "venv", "alembic", "pytest")
        or len(texts) == 1
        or (is_python and not target)
    ):
        return Process(one, one, None, is_long_running=False)
    if invocation.has_word("rundramatiq"):
        return read_dramatiq(invocation)
    names = []
    if mode == "-m":
        names = [f"{target}.__main__", target]
    elif is_python:
        names = [target if "/" in target or target.endswith(".py") else f"./{target}"]
    elif invocation.command.program == "flask":
        names = _list_flask_modules(invocation)
    elif invocation.command.program == "arq":
        names = list_attribute_modules(invocation)
    program = invocation.create_program(*names)
    is_flask = invocation.command.program == "flask" or any(
        "FlaskGroup" in invocation.index.get_text(path) for path in program.entry_paths
    )
    if _runs_django_server(invocation, texts) or (is_flask and "run" in texts):
        concurrency = invocation.create_unlimited(
            "the development server starts a thread for each request"
        )
        return Process(one, concurrency, program, is_development=True)
    if any(map(_ONE_OFF_COMMANDS.fullmatch, texts)):
        return Process(one, one, program, is_long_running=False)
    if call := program.find_server_call():
        workers = invocation.get_count(
            "workers", 1, call.keywords.get("workers"), "WEB_CONCURRENCY"
        )
        app = call.get_argument(0, "app")
        application = format_value(app).partition(":")[0]
        if call.name == "uvicorn.Config" and not invocation.index.search_text("Multiprocess("):
            workers = Setting("workers", 1, call.location, "uvicorn.Server runs one")
        elif app and isinstance(app.data, External) and app.data.name.endswith("()"):
            workers = Setting("workers", 1, call.location, "an application object allows only one")
        concurrency = invocation.get_count(
            "limit_concurrency", UNLIMITED, call.keywords.get("limit_concurrency")
        )
        reload = call.keywords.get("reload") if call.name == "uvicorn.run" else None
        if is_reloading := bool(reload and get_truth(reload)):
            workers = create_reloading_workers(call.location)
        program = invocation.create_program(*names, application)
        return Process(
            workers, concurrency, program, is_development=is_reloading, library="uvicorn"
        )
    if (settings := program.find_gunicorn_settings()) is not None:
        code = invocation.index.get_text(program.entry_paths[0])
        if "WSGIApplication()" in code and "sys.argv" not in code and "cfg.set" not in code:
            settings = {}  # gunicorn's own application parses the command line
        return replace(create_gunicorn_process(invocation, settings, *names), library="gunicorn")
    arguments = [word.text for word in operands[1:]]
    if is_python and (process := read_embedded_server(invocation, program, names, arguments)):
        return process
    if invocation.command.job and _is_setup_task(texts, program, invocation):
        return Process(one, one, program, is_long_running=False)
    if invocation.has_word("run_huey"):
        return read_huey(invocation, program)
    if invocation.has_word("qcluster"):
        return read_django_q(invocation, program)
    if invocation.has_word("procrastinate"):
        option = invocation.get_option("-c", "--concurrency")
        return Process(one, invocation.get_count("concurrency", 1, option), program)
    short_flags = ["-n"] if invocation.has_word("worker-pool") else []
    workers = invocation.get_count(
        "processes",
        1,
        invocation.get_option("--workers", "--num-workers", "--processes", *short_flags),
    )
    if invocation.command.program in ("rq", "arq"):
        return Process(workers, one, program)
    return _read_custom_script(invocation, workers, program)


def _runs_django_server(invocation: Invocation, texts: list[str]) -> bool:
    """Whether the command is `runserver`, or one of the project's that extends it."""
    paths = filter(None, map(invocation.resolver.find_management_command, texts[1:3]))
    return any(text.startswith(("runserver", "runsslserver")) for text in texts) or any(
        "commands.runserver import" in invocation.index.get_text(path) for path in paths
    )


def _is_setup_task(texts: list[str], program: Program, invocation: Invocation) -> bool:
    """Whether a script or subcommand is named for setup, and its code has no endless loop."""
    name = next((text for text in texts[1:3] if _SETUP_TASK.fullmatch(text)), None)
    if name is None:
        return False
    command = invocation.resolver.find_management_command(name)
    paths = [*program.entry_paths, *([command] if command else [])]
    return not any(_ENDLESS_LOOP.search(invocation.index.get_text(path)) for path in paths)


def _list_flask_modules(invocation: Invocation) -> list[str]:
    """Empty if the application may be in any module."""
    app = invocation.get_option("--app", "-A") or invocation.environment.get_variable("FLASK_APP")
    text = app.text if app else ""
    if not text and (dotenv := invocation.resolver.read_file("./.flaskenv")):
        text = "".join(re.findall(r"\bFLASK_APP *= *[\"']?([\w./]+)", dotenv.text)[:1])
    if UNRESOLVED in text:
        return []
    return [text.partition(":")[0]] if text else ["wsgi", "app"]


def _find_library_loop(path: Path, index: ModuleIndex) -> str:
    """The library whose worker loop or management command the module at `path` runs, or ""."""
    nodes = list(ast.walk(module)) if (module := index.parse_module(path)) else []
    imports = {
        alias.asname or alias.name.partition(".")[0]: (
            f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        )
        for node in nodes
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level)
        for alias in node.names
    }
    names = [name for name in imports.values() if ".management.commands." in name]
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            root, *attributes = ast.unparse(node.func).split(".")
            name = ".".join([imports.get(root, ""), *attributes])
            names += [name] if _WORKER_LOOP.fullmatch(name.rpartition(".")[2]) else []
    for name in names:
        package = name.partition(".")[0]
        modules = (package, name.rpartition(".")[0] or package, name)
        is_own = any(index.find_module(module_name, path) for module_name in modules)
        if package and package not in _SINGLE_PROCESS_LIBRARIES and not is_own:
            return package
    return ""


def _read_custom_script(invocation: Invocation, workers: Setting, program: Program) -> Process:
    """One process and one thread, unless the code that it runs can start more."""
    threads = Setting("threads", 1, invocation.location)
    paths = program.entry_paths
    text = " ".join(word.text for word in invocation.command.words)
    match = re.search(r"(?:\bmanage(?:\.py)?|django-admin) (\w[\w-]*)", text)
    reason = ""
    if match and program.settings_path:
        path = invocation.resolver.find_management_command(match[1])
        paths = [path] if path else []
        if not paths and not _SINGLE_PROCESS_COMMANDS.fullmatch(match[1]):
            reason = f"the management command {match[1][:40]} is a library's, and may start more"
        elif paths and (library := _find_library_loop(paths[0], invocation.index)):
            reason = f"{paths[0]} runs {library}, which may start more"
    elif program.is_entry_missing and invocation.command.program == "python":
        reason = "the module is not in the source tree, and may start more"
    for path in paths:
        calls = list_subprocess_calls(invocation.index.get_text(path))
        if call := next((call for call in calls if _may_connect(call.script)), None):
            reason = reason or f"{path}:{call.line} may start a server, a task queue or a client"
    if reason and workers.remark:
        workers, threads = (replace(s, uncertainty=reason) for s in (workers, threads))
    # The last reason stands, so the entry module comes last.
    reachable = sorted(invocation.index.find_reachable(paths), reverse=True)
    for path in sorted(reachable, key=paths.__contains__):
        code = invocation.index.get_text(path)
        is_celery_worker = ".worker_main(" in code and (path in paths or "worker" in text)
        if (is_celery_worker or _has_match(_PROCESS_CONSTRUCTOR, code)) and workers.remark:
            workers = replace(workers, uncertainty=f"{path} may start processes")
        if _has_match(_THREAD_CONSTRUCTOR, code):
            threads = replace(threads, uncertainty=f"{path} may start threads")
    return Process(workers, threads, program, is_server=False)


def _may_connect(script: str) -> bool:
    """False for a command line that runs a constant program other than Python or a client."""
    name = Path("".join(script.split()[:1]).strip("'")).name
    patterns = (PYTHON, WRAPPERS, _CLIENT_PROGRAM)
    is_known = name in (*LAUNCHERS, *SHELLS) or any(p.fullmatch(name) for p in patterns)
    return is_known or UNRESOLVED in name


@lru_cache(maxsize=50_000)
def _has_match(pattern: re.Pattern[str], code: str) -> bool:
    """Cached, because each service searches most of the same modules."""
    return bool(pattern.search(code))
