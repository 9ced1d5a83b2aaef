"""The finding that `doctor` and `audit` report."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    kind: str
    """A cause for `doctor`, a rule for `audit`."""
    summary: str
    remedy: str
    details: tuple[str, ...] = ()
    statements: tuple[str, ...] = ()
    """SQL that is printed for the user to run."""
    pids: tuple[int, ...] = ()

    def to_dict(self, kind_key: str) -> dict[str, Any]:
        fields: dict[str, Any] = {
            kind_key: self.kind,
            "evidence": "\n".join((self.summary, *self.details)),
            "remedy": "\n".join((self.remedy, *self.statements)),
        }
        if self.statements:
            fields["statements"] = list(self.statements)
        if self.pids:
            fields["pids"] = list(self.pids)
        return fields
