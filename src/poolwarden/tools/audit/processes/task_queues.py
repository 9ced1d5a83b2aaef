"""How many processes and threads each task queue starts."""

import re
from dataclasses import replace
from itertools import pairwise

from poolwarden.tools.audit.processes.invocation import (
    Invocation,
    Process,
    create_reloading_workers,
)
from poolwarden.tools.audit.python.program import Program
from poolwarden.tools.audit.python.values import (
    convert_to_count,
    format_value,
)
from poolwarden.tools.audit.settings import Setting

_CURRENT_CONCURRENCY = re.compile(r"(?i)(?:celery_)?worker_concurrency")
_CELERY_CONCURRENCY = re.compile(rf"{_CURRENT_CONCURRENCY.pattern}|celeryd_concurrency")
_CELERY_POOL = re.compile(r"(?i)(?:celery_)?worker_pool|celeryd_pool")


def read_celery(invocation: Invocation) -> Process:
    one = Setting("processes", 1, invocation.location)
    option = invocation.get_option("-A", "--app") or invocation.environment.get_variable(
        "CELERY_APP"
    )
    module = option.text.partition(":")[0] if option else ""
    # `-A` may name a module, a package with a `celery` module, or an attribute of a module.
    modules = [module, f"{module}.celery"] if module else []
    if module and not invocation.index.find_entry_module(module, invocation.command.directory):
        modules.append(module.rpartition(".")[0])
    if included := invocation.get_option("-I", "--include"):
        modules += included.text.split(",") if modules else []
    program = invocation.create_program(*modules)
    program.add_task_modules()
    # The application's module may itself be named `worker`.
    subcommand = next(
        (
            word.text
            for flag, word in pairwise(invocation.command.words)
            if word.text in ("worker", "multi", "beat", "flower", "events")
            and flag.text not in ("-A", "--app")
        ),
        invocation.command.program,
    )
    if subcommand == "multi" and not invocation.has_word("start", "restart"):
        return Process(one, one, None, is_long_running=False)
    if subcommand not in ("worker", "multi"):
        # A monitor imports the application only if it is named.
        is_beat, is_monitor = subcommand == "beat", subcommand in ("flower", "events")
        has_application = is_beat or (is_monitor and option is not None)
        return Process(
            one, one, program if has_application else None, is_long_running=is_beat or is_monitor
        )
    node_count = _count_celery_nodes(invocation)
    counts_by_node = [] if invocation.get_option("--autoscale") else _list_node_counts(invocation)
    invocation.words = [word for word in invocation.words if not word.text.startswith("-c:")]
    concurrency = _read_concurrency(invocation, program)
    counts_by_node += [concurrency] * (max(node_count, 1) - len(counts_by_node))
    option = invocation.get_option("-P", "--pool")
    pool = (
        option.text
        if option
        else format_value(
            program.find_setting(_CELERY_POOL, "worker_pool", "WORKER_POOL", "CELERYD_POOL")
        )
    )
    threads = one
    if re.search(r"solo|thread|gevent|eventlet", pool):
        threads = one if pool == "solo" else max(counts_by_node, key=lambda c: c.value)
        counts_by_node = [one] * len(counts_by_node)
    count = _sum_counts(counts_by_node)
    if subcommand == "multi" and not node_count:
        count = count.add_uncertainty("no list of nodes follows `multi start`")
    if invocation.has_word("-B", "--beat") and count.is_resolved:
        remark = f"{count.format_count()}, and 1 for the embedded beat"
        count = replace(count, value=count.value + 1, remark=remark)
    return Process(count, threads, program)


def _read_concurrency(invocation: Invocation, program: Program) -> Setting:
    """Of a Celery worker, or of each node that has no count of its own."""
    words = ("oncurrency", "ONCURRENCY")
    option = invocation.get_option("-c", "--concurrency")
    if autoscale := invocation.get_option("--autoscale"):
        # The order is maximum,minimum, but Celery starts the minimum even if it is the larger.
        bounds = [replace(autoscale, text=text) for text in autoscale.text.split(",")]
        counts = {bound: bound.parse_count_or_unknown() for bound in bounds}
        option = max(bounds, key=lambda b: (not counts[b].is_resolved, counts[b].value))
    uncertainty = ""
    if option and option.text == "0":  # Celery takes 0 for unset
        uncertainty, option = option.uncertainty, None
    setting = None if option else program.find_setting(_CELERY_CONCURRENCY, *words)
    count = invocation.get_count("concurrency", 0, option, "CELERY_WORKER_CONCURRENCY", setting)
    if count.value == 0:
        count = invocation.get_cpu_count("concurrency")
    if (
        setting
        and not program.modules.isdisjoint(invocation.index.search_text("namespace="))
        and not program.find_setting(_CURRENT_CONCURRENCY, *words)
    ):
        uncertainty = "some Celery versions ignore CELERYD_CONCURRENCY under a namespace"
    return count.add_uncertainty(uncertainty)


def _list_node_counts(invocation: Invocation) -> list[Setting]:
    """`-c:NODES COUNT` replaces `-c COUNT` for a list of names, or for a range such as `1-3`."""
    counts = []
    for flag, word in pairwise(invocation.words):
        for nodes in flag.text.split(",") if flag.text.startswith("-c:") else ():
            bounds = re.fullmatch(r"(?:-c:)?(\d\d?)-(\d\d?)", nodes)
            node_count = int(bounds[2]) - int(bounds[1]) + 1 if bounds else 1
            count = replace(word, name="-c").parse_count_or_unknown()
            counts += [count if count.value else invocation.get_cpu_count("-c")] * node_count
    return counts


def _sum_counts(counts: list[Setting]) -> Setting:
    if len(counts) == 1:
        return counts[0]
    return replace(
        max(counts, key=lambda count: count.is_resolved),
        value=sum(count.value for count in counts),
        remark=f"the sum of {len(counts)} nodes",
        uncertainty=next((count.uncertainty for count in counts if count.uncertainty), ""),
    )


def _count_celery_nodes(invocation: Invocation) -> int:
    """`celery multi start` takes a list of node names, or their count."""
    match = re.search(
        r"\bmulti (?:re)?start((?: \w[\w@.%-]*)+)", " ".join(w.text for w in invocation.words)
    )
    names = match[1].split() if match else []
    return int(names[0][:4]) if len(names) == 1 and names[0].isdecimal() else len(names)


def read_taskiq(invocation: Invocation) -> Process:
    one = Setting("processes", 1, invocation.location)
    modules = _list_argument_modules(invocation)
    program = invocation.create_program(*modules[1:])  # the first is the subcommand
    if invocation.has_word("--fs-discover", "-fsd"):
        option = invocation.get_option("--tasks-pattern", "-tp")
        pattern = f"**/{option.text if option else 'tasks.py'}"
        tasks = [
            path
            for path in invocation.index.paths
            if path.is_relative_to(invocation.command.directory) and path.full_match(pattern)
        ]
        program.entry_paths = [*program.entry_paths, *tasks]
    if not invocation.has_word("worker"):
        return Process(one, one, program)
    workers = invocation.get_count("workers", 2, invocation.get_option("--workers"))
    if invocation.has_word("--reload"):
        workers = create_reloading_workers(invocation.location)
    return Process(workers, one, program)


def read_huey_consumer(invocation: Invocation) -> Process:
    return read_huey(invocation, invocation.create_program(*list_attribute_modules(invocation)))


def list_attribute_modules(invocation: Invocation) -> list[str]:
    """The module of each argument of the form `module.attribute`."""
    matches = (re.fullmatch(r"([A-Za-z_][\w.]*)\.\w+", word.text) for word in invocation.words)
    return [match[1] for match in matches if match]


def read_huey(invocation: Invocation, program: Program) -> Process:
    options = program.read_django_options("HUEY").get_nested("consumer")
    one = Setting("processes", 1, invocation.location)
    count = invocation.get_count(
        "workers", 1, invocation.get_option("-w", "--workers"), options.get_value("workers")
    )
    option = invocation.get_option("-k", "--worker-type")
    if (option.text if option else options.get_text("worker_type")) == "process":
        return Process(count, one, program)
    return Process(one, count, program)


def read_django_q(invocation: Invocation, program: Program) -> Process:
    options = program.read_django_options("Q_CLUSTER")
    workers = convert_to_count(
        "workers", options.get_value("workers"), invocation.get_cpu_count("workers")
    )
    if workers.is_resolved:
        # The sentinel runs the scheduler, and the monitor saves results.
        count = 3 if options.get_text("orm") else 2
        remark = f"{workers.format_count()}, and {count} of the cluster's own processes"
        workers = replace(workers, value=workers.value + count, remark=remark)
    return Process(workers, Setting("threads", 1, invocation.location), program)


def read_dramatiq(invocation: Invocation) -> Process:
    option = invocation.get_option("-p", "--processes")
    workers = option.parse_count_or_unknown() if option else invocation.get_cpu_count("processes")
    threads = invocation.get_count("threads", 8, invocation.get_option("-t", "--threads"))
    return Process(workers, threads, invocation.create_program(*_list_argument_modules(invocation)))


def _list_argument_modules(invocation: Invocation) -> list[str]:
    """The arguments that may name a module, as `module` or `module:attribute`."""
    texts = (word.text for word in invocation.words)
    return [text.partition(":")[0] for text in texts if re.fullmatch(r"[A-Za-z_][\w.:]*", text)]
