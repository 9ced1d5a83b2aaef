"""Forks and merges the execution paths of a script at conditions that are undecided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import CONDITIONAL_REMARK, Environment, is_assumed
from poolwarden.tools.audit.processes.branches import Assumption, Branch, merge_branches
from poolwarden.tools.audit.processes.shell_words import Expander
from poolwarden.tools.audit.settings import Setting
from poolwarden.tools.audit.targets import UNRESOLVED


@dataclass(frozen=True, eq=False)
class Job:
    """The commands of one background statement or supervised program, which run in sequence."""

    copies: Setting | None = None
    """How many identical jobs run."""
    name: str = ""
    """The supervised program's."""


class Host(Protocol):
    """The container in which a script runs."""

    cpu_count: int | None
    working_directory: str
    branches: list[Branch]
    """The stack of undecided conditions."""

    def resolve_command(
        self, words: Sequence[Entry], environment: Environment, job: Job | None
    ) -> Environment: ...

    def read_file(self, name: str) -> Entry | None: ...

    def match_files(self, pattern: str) -> list[str]: ...

    def find_mapped_file(self, name: str) -> Path | Entry | None: ...


class Status(Enum):
    SUCCESS = auto()
    FAILURE = auto()
    UNDECIDED = auto()
    ASSUMED_SUCCESS = auto()
    ASSUMED_FAILURE = auto()
    """The result with values that a missing source of variables may replace."""
    EXTERNAL = auto()
    """A program's own. `&&` takes it for a success, and a condition leaves it undecided."""
    JUMP = auto()
    """No path reaches the next statement."""


STATUSES = {True: Status.SUCCESS, False: Status.FAILURE, None: Status.UNDECIDED}
TRUTHS = {Status.SUCCESS: True, Status.FAILURE: False}
ASSUMED_STATUSES = {True: Status.ASSUMED_SUCCESS, False: Status.ASSUMED_FAILURE}
ASSUMED_TRUTHS = {Status.ASSUMED_SUCCESS: True, Status.ASSUMED_FAILURE: False}

type Action = Callable[[], Status]


class State(NamedTuple):
    """The end of one path."""

    status: Status
    environment: Environment
    arguments: list[Entry]
    branches: tuple[Branch, ...]


class PathTracker(Expander):
    def __init__(
        self, source: Entry, arguments: Sequence[Entry], environment: Environment, host: Host
    ) -> None:
        name, *remainder = arguments
        super().__init__(
            source, name, remainder, environment, host.cpu_count, lambda: host.working_directory
        )
        self._host = host
        self._jumps: dict[str, list[State]] = {}
        """The paths that wait at the target of the innermost `return`, `break` and `continue`."""
        self._assumption_reason = ""
        """Why the latest assumed status may differ."""

    def _run_subshell(self, action: Action) -> Status:
        state, jumps, self._jumps = self._get_state(Status.EXTERNAL), self._jumps, {}
        action()
        self._jumps = jumps
        return self._merge_states([state])

    def _get_state(self, status: Status) -> State:
        return State(status, self.environment, self.arguments, tuple(self._host.branches))

    def _merge_states(self, states: Sequence[State]) -> Status:
        """Continue after any of `states`. A variable that differs keeps its largest value."""
        if not states:
            return Status.JUMP
        self.environment = max((s.environment for s in states), key=lambda e: e.missing_source)
        self.arguments = max((state.arguments for state in states), key=len)
        self._host.branches[:] = merge_branches([state.branches for state in states])
        tables = {id(s.environment): s.environment.variables for s in states}.values()
        variables = []
        for name in {name for table in tables for name in table} if len(tables) > 1 else ():
            entries = [table.get(name) for table in tables]
            largest = max(
                filter(None, entries), key=lambda e: (UNRESOLVED not in e.text, len(e.text), e.text)
            )
            reason = next((e.uncertainty for e in entries if e and e.uncertainty), "")
            if len({entry and entry.text for entry in entries}) > 1:
                reason = reason or f"{name} is set conditionally"
                if is_assumed(replace(largest, uncertainty=reason)):
                    reason += CONDITIONAL_REMARK
            variables.append(replace(largest, uncertainty=reason) if reason else largest)
        if variables:
            self.environment = self.environment.add_variables(variables)
        statuses = {state.status for state in states}
        if statuses == {Status.SUCCESS, Status.EXTERNAL}:
            return Status.EXTERNAL
        return statuses.pop() if len(statuses) == 1 else Status.UNDECIDED

    def _run_arms(self, arms: Sequence[Action], assumption: Assumption | None = None) -> Status:
        """Run the alternatives of an undecided condition."""
        initial, condition, states = self._get_state(Status.SUCCESS), assumption or object(), {}
        for index, arm in enumerate(arms):
            self._merge_states([initial])
            self._host.branches.append(Branch(condition, frozenset({index})))
            if (status := arm()) is not Status.JUMP:
                states[index] = self._get_state(status)
        status = self._merge_states(list(states.values()))
        if assumption and (assumed := states.get(assumption.arm)):
            self._assume_state(assumed, assumption.reason)
            truth = (TRUTHS | ASSUMED_TRUTHS).get(assumed.status)
            if status is Status.UNDECIDED and truth is not None:
                status = ASSUMED_STATUSES[truth]
        if len(states) == len(arms):
            self._host.branches[:] = initial.branches
        return status

    def _assume_state(self, state: State, reason: str) -> None:
        """After a merge, restore the values of `state`. Those that differed stay uncertain."""
        self.arguments, self._assumption_reason = state.arguments, reason
        variables = state.environment.variables
        self.environment = self.environment.add_variables(
            replace(entry, uncertainty=entry.uncertainty or reason)
            for name, merged in self.environment.variables.items()
            if (entry := variables.get(name, replace(merged, text="", uncertainty=""))) != merged
        )

    def _choose_arm(self, status: Status, if_true: Action, if_false: Action) -> Status:
        if status in ASSUMED_TRUTHS:
            assumption = Assumption(int(not ASSUMED_TRUTHS[status]), self._assumption_reason)
            return self._run_arms([if_true, if_false], assumption)
        if (truth := TRUTHS.get(status)) is None:
            return self._run_arms([if_true, if_false])
        return if_true() if truth else if_false()

    def _run_to_target(self, keyword: str, action: Action) -> Status:
        """Run `action`, and join the paths that leave it with `keyword`."""
        outer, self._jumps = self._jumps, self._jumps | {keyword: []}
        status = action()
        states, self._jumps = self._jumps[keyword], outer
        if status is not Status.JUMP:
            states.append(self._get_state(status))
        return self._merge_states(states)
