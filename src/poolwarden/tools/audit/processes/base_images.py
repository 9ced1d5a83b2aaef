"""The start scripts and worker counts of the tiangolo base images."""

import re
from dataclasses import replace

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.dockerfile import BASE_IMAGE_VARIABLE
from poolwarden.tools.audit.processes.container_files import ContainerFiles
from poolwarden.tools.audit.settings import Setting

GUNICORN_FILE = "/gunicorn_conf.py"
"""The image's own, unless the Dockerfile replaces it."""
_SCRIPTS = ("/start.sh", "/start-reload.sh", "/entrypoint.sh")


def create_start_script(
    name: str, environment: Environment, container: ContainerFiles
) -> Entry | None:
    """An equivalent of the base image's script at `name`, on the line of its FROM."""
    image = environment.get_variable(BASE_IMAGE_VARIABLE)
    if image is None or name not in _SCRIPTS or container.find_mapped_file(name):
        return None

    def find_first(*names: str) -> str:
        return next(filter(container.find_mapped_file, names), "")

    module = "app.main" if find_first("/app/app/main.py") else "main"
    module = _get_text(environment, "MODULE_NAME") or module
    application = _get_text(environment, "APP_MODULE") or f"{module}:app"
    prestart = find_first(_get_text(environment, "PRE_START_PATH") or "/app/prestart.sh")
    commands = [f". {prestart}"] if prestart else []
    if name == "/entrypoint.sh":
        commands = ['exec "$@"']
    elif name == "/start-reload.sh":
        commands.append(f"exec uvicorn --reload '{application}'")
    elif "gunicorn" in image.text:
        file = find_first("/app/gunicorn_conf.py", "/app/app/gunicorn_conf.py") or GUNICORN_FILE
        file = _get_text(environment, "GUNICORN_CONF") or file
        worker_class = "uvicorn.workers.UvicornWorker" if "uvicorn" in image.text else "meinheld"
        worker_class = _get_text(environment, "WORKER_CLASS") or worker_class
        commands.append(f"exec gunicorn -k '{worker_class}' -c '{file}' '{application}'")
    else:
        if container.match_files("/etc/supervisor/conf.d/*"):
            commands.append("supervisord")
        if not find_first("/etc/supervisor/conf.d/supervisord.conf"):
            # The image has a uwsgi.ini of its own, which loads `main`.
            has_own_file = _get_text(environment, "UWSGI_INI") != "/app/uwsgi.ini"
            if has_own_file or find_first("/app/uwsgi.ini"):
                commands.append("exec uwsgi")
            else:
                commands.append("unset UWSGI_INI; exec uwsgi --module main")
    return Entry(name, "; ".join(commands), image.location)


def count_gunicorn_workers(image: Entry, environment: Environment, cpus: Setting) -> Setting:
    """The count that `GUNICORN_FILE` computes."""
    if (variable := environment.get_variable("WEB_CONCURRENCY")) and variable.text:
        return variable.parse_count_or_unknown()
    is_uvicorn = "uvicorn" in image.text
    names = ("WEB_CONCURRENCY", "WORKERS_PER_CORE")
    ratio = _get_text(environment, names[1]) or ("1" if is_uvicorn else "2")
    if cpus.is_resolved and not re.fullmatch(r"[0-9]{0,4}\.?[0-9]{1,4}", ratio):
        cpus = Setting.create_unknown("workers", cpus.location, f"{names[1]} is not a number")
    if cpus.is_resolved:
        count = max(int(cpus.value * float(ratio)), 2 if is_uvicorn else 1)
        entry = environment.get_variable(names[1])
        uncertainty = (entry and entry.uncertainty) or environment.get_uncertainty(names[0])
        remark = f"the base image starts {ratio} for each CPU"
        cpus = replace(cpus, value=count, remark=remark, uncertainty=uncertainty)
    if is_uvicorn and (variable := environment.get_variable("MAX_WORKERS")) and variable.text:
        maximum = variable.parse_count_or_unknown(1)
        if not cpus.is_resolved or maximum.value < cpus.value:
            uncertainty = maximum.uncertainty or environment.get_uncertainty(names[0])
            return replace(maximum, uncertainty=uncertainty)
    return cpus


def _get_text(environment: Environment, name: str) -> str:
    variable = environment.get_variable(name)
    return variable.text if variable else ""
