"""Selects the processes of a container that run at the same time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from poolwarden.tools.audit.processes.branches import Assumption, Branch, group_concurrent
from poolwarden.tools.audit.processes.invocation import Process
from poolwarden.tools.audit.settings import Setting


def group_processes(processes: Sequence[Process], *, is_replaced: bool) -> list[list[Process]]:
    """Each alternative set, with at most one process from each job.

    `is_replaced` means that an unrecognized command follows the last of `processes`.
    """
    jobs: dict[object, list[Process]] = defaultdict(list)
    processes = _apply_assumptions(processes)
    for index, process in enumerate(processes):
        if process.is_script and any(_is_successor(p, process) for p in processes[index + 1 :]):
            continue
        if process.job is None or process.is_long_running:
            jobs[process.job].append(process)
    selected, branches = [], []
    for job, members in jobs.items():
        # Scripts before a server prepare for it, and a development server is a branch for DEBUG.
        servers = [p for p in members if p.is_long_running and p.is_server]
        is_preparation = job is None and (is_replaced or _precedes_job(members[-1], processes))
        candidates = (
            [p for p in servers if not p.is_development]
            or servers
            or ([] if is_preparation else members[-1:])
        )
        for index, process in enumerate(candidates):
            selected.append(process)
            branches.append((*process.branches, Branch(job, frozenset({index}))))
    return [[selected[index] for index in group] for group in group_concurrent(branches) if group]


def _apply_assumptions(processes: Sequence[Process]) -> Sequence[Process]:
    """Those on the assumed arm of each condition, marked uncertain if another arm starts any."""
    selected, reasons = [], []
    for process in processes:
        conflicts = [
            condition.reason
            for condition, arms in process.branches
            if isinstance(condition, Assumption) and condition.arm not in arms
        ]
        selected += [] if conflicts else [process]
        # A script that only prepares for the server does not change the count.
        is_counted = process.is_long_running and (process.is_server or process.job is not None)
        reasons += conflicts if is_counted else []
    if not any(p.is_long_running and (p.is_server or not reasons) for p in selected):
        return processes  # the assumed values start no server, so they are not the deployed ones
    if not reasons:
        return selected
    causes = "; ".join(list(dict.fromkeys(reasons))[:3])
    reason = f"the entry script's branch was assumed, and {causes}"
    dependents = [
        p
        for p in selected
        if p.is_long_running and any(isinstance(b.condition, Assumption) for b in p.branches)
    ]
    marked = dependents if any(p.is_server or p.job for p in dependents) else selected
    return [
        replace(p, workers=_add_uncertainty(p.workers, reason))
        if p in marked and p.workers.is_resolved
        else p
        for p in selected
    ]


def _add_uncertainty(count: Setting, reason: str) -> Setting:
    has_other_reason = count.uncertainty and count.uncertainty not in reason
    text = f"{count.uncertainty}. Also, {reason}" if has_other_reason else reason
    return replace(count, uncertainty=text)


def _is_successor(later: Process, script: Process) -> bool:
    """Whether `later` is a server that always starts after `script` has exited."""
    arms = dict(script.branches)
    return (
        later.is_long_running
        and later.is_server
        and script.job in (None, later.job)
        and all(
            condition in arms and arms[condition] <= taken for condition, taken in later.branches
        )
    )


def _precedes_job(process: Process, processes: Sequence[Process]) -> bool:
    index = next(i for i, other in enumerate(processes) if other is process)
    return any(p.job is not None and p.is_long_running for p in processes[index + 1 :])
