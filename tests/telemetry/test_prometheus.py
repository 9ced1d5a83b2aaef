import asyncio
import gc
import json
import os
import signal
import subprocess
import weakref
from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from harness.install import require_executable
from harness.waiting import wait_until
from harness.web import Gunicorn
from poolwarden import AsyncPool, Lane, PoolExhausted
from poolwarden.cli.main import main
from poolwarden.telemetry import prometheus, tracker


def reader(registry, pool):
    return lambda name, **labels: registry.get_sample_value(
        f"poolwarden_{name}", {"pool": pool.name, **labels}
    )


def test_scrape_reports_current_pool_state(registry, new_pool):
    pool = new_pool(max_size=3, lanes={"batch": Lane(max_size=1)})
    value = reader(registry, pool)
    pool.query("SELECT 1")
    with pool.lane("batch").acquire(), pool.acquire():
        with pytest.raises(PoolExhausted) as refusal:
            pool.lane("batch").acquire(timeout=0.01)
        assert value("connections", state="in_use") == 2
        assert value("connections", state="idle") == value("connections_total_size") - 2
        assert (value("connections_max"), value("waiting")) == (3, 0)
        assert value("lane_in_use", lane="batch") == value("lane_max", lane="batch") == 1
    assert value("timeouts_total", lane="batch", cause=refusal.value.diagnosis.cause) == 1
    assert value("timeouts_total", lane="batch", cause="server_full") == 0
    assert value("wait_seconds_count", lane="default") == 2
    assert value("hold_seconds_bucket", lane="batch", le="0.005") == 0
    assert value("hold_seconds_bucket", lane="batch", le="+Inf") == 1
    assert value("hold_seconds_sum", lane="batch") >= 0.01
    assert value("connect_seconds_count") == value("connections_opened_total") >= 2
    subprocess.run(
        [require_executable("promtool"), "check", "metrics"],
        input=generate_latest(registry),
        check=True,
    )


def test_leak_is_counted(registry, new_pool):
    pool = new_pool()
    pool.acquire()
    wait_until(lambda: reader(registry, pool)("leaks_total") == 1)


def test_pools_with_same_name_are_summed(registry, new_pool):
    first, second = new_pool(max_size=2), new_pool(max_size=3)
    with first.acquire(), second.acquire():
        assert reader(registry, first)("connections", state="in_use") == 2
        assert reader(registry, first)("connections_max") == 5


def test_pool_closed_between_scrapes_is_counted(registry, new_pool):
    with new_pool() as pool:
        pool.query("SELECT 1")
    value = reader(registry, pool)
    assert value("hold_seconds_count", lane="default") == 1
    assert value("connections_closed_total", reason="pool_closed") == 1
    assert value("connections_max") is None


def test_counters_continue_across_event_loops(registry, pg_url):
    pool = AsyncPool(pg_url)

    async def job():
        await pool.query("SELECT 1")

    for _ in range(3):
        asyncio.run(job())
    assert reader(registry, pool)("hold_seconds_count", lane="default") == 3
    asyncio.run(pool.close())


def test_closed_pools_are_freed_without_scrape(registry, new_pool):
    with new_pool() as pool:
        engine = weakref.ref(pool._runtime)
    pool._replace_runtime()
    with new_pool():
        gc.collect()
        assert engine() is None


def test_export_includes_only_given_pools(new_pool):
    selected, other, registry = new_pool(), new_pool(name="other"), CollectorRegistry()
    with prometheus.export(selected, registry=registry) as exporter:
        assert prometheus.export(selected, registry=registry) is exporter
        assert reader(registry, selected)("connections_max") == 10
        assert reader(registry, other)("connections_max") is None
    assert generate_latest(registry) == b""


def test_pool_labels_are_bounded_and_escaped(new_pool):
    odd = 'a"b\\c} 1'
    pools = [
        new_pool(name=odd),
        *(new_pool(name=f"t{n}") for n in range(tracker.MAX_POOL_NAMES + 4)),
    ]
    registry = CollectorRegistry()
    with prometheus.export(*pools, registry=registry):
        families = text_string_to_metric_families(generate_latest(registry).decode())
        samples = next(f for f in families if f.name == "poolwarden_connections_max").samples
    sizes = {sample.labels["pool"]: sample.value for sample in samples}
    assert (len(sizes), sizes[odd], sizes[tracker.OVERFLOW]) == (tracker.MAX_POOL_NAMES + 1, 10, 50)


def test_invalid_arguments_are_named_in_errors(monkeypatch, tmp_path):
    with pytest.raises(TypeError, match="takes pools, not a CollectorRegistry"):
        prometheus.export(CollectorRegistry())
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with pytest.raises(ValueError, match="PROMETHEUS_MULTIPROC_DIR"):
        prometheus.export()


def test_doctor_parses_real_scrape(new_pool, pg_url, tmp_path):
    pool, registry = new_pool(name="shop", max_size=1), CollectorRegistry()
    with prometheus.export(pool, registry=registry), pool.acquire():
        with pytest.raises(PoolExhausted):
            pool.acquire(timeout=0)
        (tmp_path / "scrape.txt").write_bytes(generate_latest(registry))
    result = CliRunner().invoke(main, ["doctor", pg_url, "--metrics", f"{tmp_path}/scrape.txt"])
    assert "pool shop: 1 of 1 in use, 0 waiting, 1 timed out" in result.stdout, result.output


@pytest.mark.parametrize(
    ("options", "page"), [((), "/metrics"), (("--preload",), "/own-registry")], ids=["", "preload"]
)
def test_each_worker_reports_sum_of_running_workers(options, page, tmp_path):
    metrics_directory = tmp_path / "metrics"
    metrics_directory.mkdir()
    environment = {"PROMETHEUS_MULTIPROC_DIR": metrics_directory, "DATABASE": tmp_path / "shop.db"}
    here = Path(__file__).parent
    with Gunicorn("served:app", here, "--workers=2", *options, **environment) as server:

        def total(name, **labels):
            samples = [
                sample.value
                for family in text_string_to_metric_families(server.get(page).text)
                for sample in family.samples
                if sample.name == f"poolwarden_{name}" and labels.items() <= sample.labels.items()
            ]
            assert len(samples) <= 1
            return sum(samples)

        answers = []

        def both_have_answered():
            answers.extend(json.loads(r.text) for r in server.send_concurrently(4, "GET", "/query"))
            return len(set(answers)) == 2

        wait_until(both_have_answered)
        # The application runs one query as it loads: once in the master, or once in each worker.
        loading = 1 if options else 2
        processes = 3 if options else 2
        wait_until(lambda: total("hold_seconds_count") == len(answers) + loading)
        wait_until(lambda: total("connections_max") == 5 * processes)

        holder = server.get("/hold").json()
        wait_until(lambda: total("connections", state="in_use") == 1)
        os.kill(holder, signal.SIGKILL)
        wait_until(lambda: total("connections", state="in_use") == 0)
        assert total("hold_seconds_count") >= len(answers) + loading
