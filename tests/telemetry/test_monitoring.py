"""The alert rules and the dashboard in monitoring/, against the exporter's real output."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.install import require_executable

MONITORING = Path(__file__).parents[2] / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]


def promtool(*args):
    done = subprocess.run([require_executable("promtool"), *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def samples(registry, new_pool):
    pool = new_pool()
    pool.query("SELECT 1")
    return [s for f in registry.collect() for s in f.samples if s.labels["pool"] == pool.name]


def test_alerts_fire_only_on_their_conditions():
    cases = MONITORING / "alerts.test.yml"
    promtool("test", "rules", cases)
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == {r["alert"] for r in RULES}


def test_every_referenced_metric_is_exported(samples):
    pages = [*MONITORING.iterdir(), MONITORING.parent / "docs/metrics.md"]
    named = {name for page in pages for name in re.findall(r"poolwarden_\w+", page.read_text())}
    exported = {sample.name for sample in samples}
    assert named <= exported | {name.removesuffix("_bucket") for name in exported}


def test_dashboard_panels_return_series_with_legend_labels(samples, tmp_path):
    series = []
    for sample in samples:
        labels = ",".join(f'{k}="{v}"' for k, v in ({"job": "web"} | sample.labels).items())
        series.append({"series": f"{sample.name}{{{labels}}}", "values": "1+1x5"})
    checks = []
    for target in TARGETS:
        query = re.sub(r"\$job|\$pool", ".*", target["expr"]).replace("$__rate_interval", "5m")
        legend = ", ".join(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        # One line for each legend, or the query lacks a label or has one too many.
        one_each = f"max(count by ({legend}) ({query}))"
        checks.append({"expr": one_each, "eval_time": "5m", "exp_samples": [{"value": 1}]})
    tests = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "panels.yml").write_text(yaml.safe_dump(tests))
    promtool("test", "rules", tmp_path / "panels.yml")
