"""Procfiles, with the formation and variables of the app.json beside them."""

import re
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.workload import Stack, Workload, read_variable_list
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.dotenv import read_dotenv
from poolwarden.tools.audit.parsers.ini import iter_lines, read_source
from poolwarden.tools.audit.parsers.yaml_tree import (
    Node,
    get_entry,
    get_node,
    iter_entries,
    parse_yaml,
)
from poolwarden.tools.audit.settings import Setting
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_HOOK = re.compile(r"release|(?:pre|post)[-_]?(?:deploy|compile|build)")


def read_procfile(path: Path, tree: SourceTree, overrides: Environment) -> Stack:
    app: Node | None = None
    if (app_path := path.with_name("app.json")).is_file():
        with tree.isolate_errors(app_path):
            app = next(iter(parse_yaml(read_file(app_path).expandtabs(), app_path)), None)
    environment = replace(overrides, missing_source="the platform's config vars")
    if (dotenv := path.with_name(".env")).is_file():
        environment = environment.add_defaults(read_dotenv(dotenv, tree).variables.values())
    for addon in (e for e in iter_entries(get_node(app, "addons")) if "postgres" in e.text):
        url = Entry("DATABASE_URL", f"postgres://{UNRESOLVED}", addon.location, "an add-on sets it")
        environment = environment.add_variables([url])
    environment = environment.add_variables(read_variable_list(get_node(app, "env")))
    workloads = []
    for line in iter_lines(read_source(path)):
        if not (match := re.fullmatch(r"([\w-]+)\s*:\s*(.*)", line.text)):
            raise InputError(f"{line.location}: not `name: command`")
        name, location = match[1], line.location
        if _HOOK.fullmatch(name):  # these exit before the new instances start
            continue
        instances = Setting.create_unknown(
            "instances", location, "a Procfile has no count; give --instances"
        )
        if quantity := get_entry(app, "formation", name, "quantity"):
            instances = quantity.parse_count_or_unknown()
        command = tuple(Entry("command", word, location) for word in ("sh", "-c", match[2]))
        workloads.append(
            Workload(
                name,
                location,
                instances,
                None,
                environment.add_variables([Entry("DYNO", f"{name}.1", location)]),
                command=command,
                source_directory=path.parent,
            )
        )
    return Stack(str(path), workloads, tree.is_development_file(path))
