"""A process's environment variables, and `${NAME}` interpolation."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.targets import UNRESOLVED

_MAX_LENGTH = 10_000
_REFERENCE = re.compile(
    r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?[-=+?])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*+\})*+))?\})"
)
CONDITIONAL_REMARK = ", and it is set conditionally"
EXAMPLE_REMARK = " is from an example of "
REPLACEABLE_REASON = re.compile(f" may be set by | is a parameter of |{EXAMPLE_REMARK}")


def is_assumed(entry: Entry) -> bool:
    """Whether the text is a default or an example's value, which a missing source may replace."""
    is_known = bool(entry.text) and UNRESOLVED not in entry.text
    is_replaceable = bool(REPLACEABLE_REASON.search(entry.uncertainty))
    return is_known and is_replaceable and not entry.uncertainty.endswith(CONDITIONAL_REMARK)


@dataclass(frozen=True)
class Environment:
    variables: Mapping[str, Entry] = field(default_factory=dict)
    missing_source: str = ""
    """A source of further variables that could not be read, such as a Secret."""
    overrides: Mapping[str, Entry] = field(default_factory=dict)
    """From `--env`. No file replaces these."""

    def get_variable(self, name: str) -> Entry | None:
        return self.overrides.get(name) or self.variables.get(name)

    def list_variables(self) -> list[Entry]:
        return list({**self.variables, **self.overrides}.values())

    def add_variables(self, entries: Iterable[Entry]) -> Environment:
        return replace(self, variables={**self.variables, **{e.name: e for e in entries}})

    def add_defaults(self, entries: Iterable[Entry]) -> Environment:
        """Add variables of lower precedence, which `missing_source` may also replace."""
        defaults = {
            entry.name: replace(
                entry, uncertainty=entry.uncertainty or self.get_uncertainty(entry.name)
            )
            for entry in entries
        }
        return replace(self, variables={**defaults, **self.variables})

    def get_uncertainty(self, name: str) -> str:
        """Why a variable that no file sets may still be set, or "" if it is certainly unset."""
        return f"{name} may be set by {self.missing_source}" if self.missing_source else ""

    def interpolate_entry(self, entry: Entry) -> Entry:
        """Expand `$NAME`, `${NAME}` and `${NAME:-default}` with its relatives, as sh does."""
        sources: list[Entry] = []

        def expand_reference(match: re.Match[str]) -> str:
            if match[1]:
                return "$"
            name, operator = match[2] or match[3], match[4] or ""
            variable = self.get_variable(name)
            is_set = variable is not None and bool(variable.text or not operator.startswith(":"))
            if operator.endswith("+"):
                return _REFERENCE.sub(expand_reference, match[5]) if is_set else ""
            if variable and is_set:
                sources.append(variable)
                return variable.text
            if operator.endswith(("-", "=")):
                uncertainty = "" if variable else self.get_uncertainty(name)
                sources.append(replace(entry, uncertainty=uncertainty))
                return _REFERENCE.sub(expand_reference, match[5])
            sources.append(replace(entry, uncertainty=f"no file sets {name}"))
            return UNRESOLVED

        if "$" not in entry.text:
            return entry
        text = _REFERENCE.sub(expand_reference, entry.text[:_MAX_LENGTH])[:_MAX_LENGTH]
        is_copy = bool(sources) and sources[-1].text == text
        return replace(
            entry,
            text=text,
            location=sources[-1].location if is_copy else entry.location,
            uncertainty=next((e.uncertainty for e in (*sources, entry) if e.uncertainty), ""),
            may_be_secret=True,
        )


def read_shell_variables() -> list[Entry]:
    """The environment of the `audit` command itself."""
    return [
        Entry(name, text, Location(f"${name}"), may_be_secret=True)
        for name, text in os.environ.items()
    ]
