from pathlib import Path
from textwrap import dedent

import pytest

from poolwarden.tools.audit.report import run_audit
from poolwarden.tools.audit.serialization import convert_to_json
from poolwarden.tools.audit.settings import Overrides


class AuditResult:
    """The JSON report, with shortcuts to the first deployment."""

    def __init__(self, report):
        self.report = report
        self.deployments = {deployment["name"]: deployment for deployment in report["deployments"]}
        self.pools = report["deployments"][0]["pools"]
        self.servers = {
            server["name"]: (server["peak"], server["usable"])
            for server in report["deployments"][0]["servers"]
        }
        self.rules = [finding["rule"] for finding in report["findings"]]
        self.unknowns = "\n".join(
            f"{unknown['file']}:{unknown['line']}: {unknown['message']}"
            for unknown in report["unknowns"]
        )

    def list_rows(self, deployment=None):
        """Each pool's service, size, workers and instances."""
        pools = self.deployments[deployment]["pools"] if deployment else self.pools
        factors = ("pool_size", "workers", "instances")
        return [(pool["service"], *(pool[name]["value"] for name in factors)) for pool in pools]

    def get_location(self, factor):
        return "{file}:{line}".format(**self.pools[0][factor])


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Write `files` into an empty working directory, and audit it or the given `paths`."""
    monkeypatch.chdir(tmp_path)
    for name in ("DATABASE_URL", "WEB_CONCURRENCY", "DJANGO_SETTINGS_MODULE"):
        monkeypatch.delenv(name, raising=False)

    def audit_files(files, *paths, **overrides):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(dedent(text).lstrip("\n"))
        report = run_audit(list(map(Path, paths or ["."])), Overrides(**overrides))
        return AuditResult(convert_to_json(report))

    return audit_files
