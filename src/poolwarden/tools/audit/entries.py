"""Converts the text of a configuration value to a setting."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from poolwarden.text import parse_duration
from poolwarden.tools.audit.settings import UNLIMITED, Diagnostics, Location, Setting
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

MAX_POOLS = 1000
"""In one application."""


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    text: str
    location: Location
    uncertainty: str = ""
    """Why the deployed text may differ."""
    may_be_secret: bool = False
    """The text came from an environment variable, so no message quotes it."""
    source_text: str = field(default="", compare=False)
    """A YAML scalar's own lines, if it has several, since folding joins them in `text`."""

    def parse_count(self, minimum: int = 0) -> Setting:
        if re.fullmatch(r"[+-]?[0-9]{1,9}", self.text.strip()) and int(self.text) >= minimum:
            return Setting(self.name, int(self.text), self.location, uncertainty=self.uncertainty)
        if UNRESOLVED in self.text and self.uncertainty:
            return Setting.create_unknown(self.name, self.location, self.uncertainty)
        raise self.create_error(f"is not a whole number, {minimum} or more")

    def parse_count_or_unknown(self, minimum: int = 0) -> Setting:
        try:
            # JSON and YAML writers may save the number 4 as 4.0.
            return replace(self, text=self.text.removesuffix(".0")).parse_count(minimum)
        except InputError:
            reason = self.uncertainty or f"it is not a whole number, {minimum} or more"
            return Setting.create_unknown(self.name, self.location, reason)

    def parse_duration(self, bare_unit: str) -> Setting:
        """In every format that has entries, 0 disables a timeout."""
        try:
            seconds = parse_duration(self.text, bare_unit)
        except ValueError:
            raise self.create_error("is not a duration") from None
        return Setting(self.name, seconds or UNLIMITED, self.location)

    def create_error(self, problem: str) -> InputError:
        text = "" if self.may_be_secret else f" = {self.text[:40]!r}"
        return InputError(f"{self.location}: {self.name}{text} {problem}")


def report_misspellings(
    entries: Iterable[Entry], known_names: Collection[str], program: str, diagnostics: Diagnostics
) -> None:
    """Report each name that differs from one of `known_names` by about one character."""
    for entry in entries:
        if entry.name in known_names:
            continue
        for match in get_close_matches(entry.name[:60], known_names, 1, cutoff=0.92):
            summary = f"{entry.name} is not a {program} setting."
            diagnostics.ignored_settings.append((entry.location, summary, f"Rename it to {match}."))


def find_session_timeout(name: str, text: str, location: Location) -> Setting | None:
    """A server timeout that `text` sets for each session: a URL, driver options or SQL."""
    pattern = rf"{name}['\"]?\s*(?:=|:|%3D|to\s)\s*['\"]?(\d{{1,12}} ?(?:ms|s|min|h)?)\b"
    match = re.search(pattern, text, re.IGNORECASE)
    setting = match and Entry(name, match[1], location).parse_duration("ms")
    return setting if setting and setting.value != UNLIMITED else None
