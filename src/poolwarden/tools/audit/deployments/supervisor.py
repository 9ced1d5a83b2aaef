"""supervisord files that are named on the command line."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.workload import Stack, Workload
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.settings import Location, Setting
from poolwarden.tools.audit.source_tree import SourceTree


def read_supervisor_stacks(tree: SourceTree, overrides: Environment) -> Iterator[Stack]:
    """The files form one stack, because a host's supervisord runs the programs of each."""
    paths = tree.list_files("supervisor")
    workloads = []
    for path in paths:
        location = Location(str(path))
        reason = "a supervisord file has no host count; give --instances"
        destination = "/etc/supervisor/programs.conf"
        workloads.append(
            Workload(
                path.stem,
                location,
                Setting.create_unknown("instances", location, reason),
                Entry("surge", "0", location),  # a program stops before it restarts
                replace(overrides, missing_source="the host's environment"),
                command=tuple(
                    Entry("command", word, location) for word in ("supervisord", "-c", destination)
                ),
                source_directory=next(
                    (d for d in tree.directories if path.is_relative_to(d)),
                    next(iter(tree.directories), Path(path.anchor)),
                ),
                mounts={destination: path},
            )
        )
    if workloads:
        yield Stack(" + ".join(map(str, paths)), workloads)
