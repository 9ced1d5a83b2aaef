"""The web servers, other than uvicorn and gunicorn, that a script starts from its own code."""

import re
from dataclasses import replace

from poolwarden.tools.audit.processes.invocation import Invocation, Process
from poolwarden.tools.audit.processes.web_servers import count_granian
from poolwarden.tools.audit.python.call_sites import visit_mentions
from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.libraries import Libraries
from poolwarden.tools.audit.python.program import Program
from poolwarden.tools.audit.python.values import Call, External, Value, format_value

_SERVER_CALL = re.compile(
    r"granian\.(?:\w+\.)*(?:Granian|Server)|waitress\.(?:\w+\.)?(?:serve|create_server)"
    r"|hypercorn\.\w+\.(?:serve|run)|aiohttp\.web\.run_app|gevent\.\w+\.WSGIServer"
    r"|daphne\.server\.Server|tornado\.httpserver\.HTTPServer|tornado\.web\.Application\(\)\.listen"
    r"|eventlet\.wsgi\.server|(?:flask\.Flask|flask_socketio\.SocketIO|sanic\.Sanic|quart\.Quart)"
    r"(?:\(\))?\.run"
)
_SERVER_TEXT = re.compile(
    r"Granian|granian|waitress|hypercorn|daphne|tornado|run_app"
    r"|WSGIServer|wsgi\.server|(?:app\w*|io)\.run\("
)
_SERVER_SUBCOMMAND = re.compile(r"serve\w*|run|start|web|api|http")


def read_embedded_server(
    invocation: Invocation, program: Program, names: list[str], arguments: list[str]
) -> Process | None:
    """`names` are the script's possible names, and `arguments` the words after it."""
    subcommand = next((text for text in arguments[:1] if text.isidentifier()), "run")
    if not _SERVER_SUBCOMMAND.fullmatch(subcommand):
        return None
    if (call := _find_server_call(invocation, program)) is None:
        return None
    library, keywords = call.name.partition(".")[0], call.keywords
    workers = invocation.get_count("workers", 1, keywords.get("workers"), keywords.get("processes"))
    concurrency = invocation.create_unlimited(f"{library} has no request limit")
    if library == "granian":
        interface = keywords.get("interface")
        data = interface.data if interface else ""
        text = data.name if isinstance(data, External) else format_value(interface)
        workers, concurrency = count_granian(invocation, text, lambda name: [keywords.get(name)])
    elif library == "waitress":
        concurrency = invocation.get_count("threads", 4, keywords.get("threads"))
    elif library == "eventlet":
        concurrency = invocation.get_count("max_size", 1024, keywords.get("max_size"))
    elif library == "gevent" and "spawn" in keywords:
        concurrency = invocation.get_count("spawn", 1, keywords["spawn"])
    elif call.name == "hypercorn.run.run" or "fast" in keywords:
        workers = replace(workers, uncertainty=f"the worker count of {library} was not read")
    target: Value | None = call.get_argument(0, "target")
    if library == "granian" and (module := format_value(target).partition(":")[0]):
        program = invocation.create_program(*names, module)
    return Process(
        workers, concurrency, program, is_development=library == "flask", library=library
    )


def _find_server_call(invocation: Invocation, program: Program) -> Call | None:
    """A production server takes precedence over Flask's development server."""
    index, script = invocation.index, next(iter(program.entry_paths), None)
    if script is None or not _SERVER_TEXT.search(index.get_text(script)):
        return None
    libraries = Libraries(invocation.environment, index.tree, invocation.resolver.cpu_count)
    interpreter = Interpreter(index, libraries, lambda name: bool(_SERVER_CALL.fullmatch(name)))
    with index.tree.isolate_errors(script):
        interpreter.run_main(script)
        if not interpreter.calls:  # a console script calls a function instead
            visit_mentions(interpreter, re.compile("Granian|serve|run|Server"), [script], ())
    calls = [call for calls in interpreter.calls.values() for call in calls]
    return min(calls, key=lambda call: call.name.startswith("flask."), default=None)
