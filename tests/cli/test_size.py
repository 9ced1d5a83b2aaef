import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).with_name("samples")
LOAD = ("--rate", 500, "--hold", "20ms")


def test_size_exceeds_little_s_law_mean(report):
    plan = report("size", *LOAD)
    assert (plan["little"], plan["recommended"], plan["fleet_total"]) == (10, 19, 19)
    assert plan["wait_probability"] == pytest.approx(0.0079, abs=5e-5)
    assert (plan["fits"], plan["status"]) == (None, 0)


def test_rate_is_divided_among_instances_and_workers(report):
    plan = report("size", "--rate", 4000, "--hold", "20ms", "--instances", 4, "--workers", 2)
    assert (plan["little"], plan["recommended"], plan["fleet_total"]) == (80, 19, 152)
    assert plan["deploy_total"] == 190


@pytest.mark.parametrize(
    ("flags", "fits"),
    [((41,), True), ((40,), False), ((40, "--reserved", 2), True), ((22, "--overlap", 0), True)],
)
def test_fit_counts_reserved_slots_and_deploy_overlap(report, flags, fits):
    plan = report("size", *LOAD, "--max-connections", *flags)
    assert (plan["fits"], plan["status"]) == (fits, 0 if fits else 1)


def test_advised_hold_makes_fleet_fit(report):
    fleet = ("--rate", 2000, "--instances", 10, "--max-connections", 100)
    plan = report("size", *fleet, "--hold", "50ms")
    assert plan["binds"] == "max_connections"
    assert "PgBouncer" in plan["advice"][-1]
    hold = re.search(r"holds to (\S+ ms)", " ".join(plan["advice"]))[1]
    assert report("size", *fleet, "--hold", hold)["fits"]


def test_core_limit_applies_to_whole_database(report):
    plan = report("size", "--rate", 1000, "--hold", "20ms", "--instances", 10, "--cores", 4)
    assert (plan["core_limit"], plan["binds"], plan["status"]) == (9, "cores", 1)
    assert report("size", *LOAD, "--instances", 10, "--cores", 8)["binds"] == "load"


def test_peak_is_ignored_if_current_size_capped_it(report):
    plan = report("size", *LOAD, "--peak", 30)
    assert (plan["peak_range"], plan["recommended"], plan["binds"]) == ([36, 45], 36, "peak")
    assert report("size", *LOAD, "--peak", 30, "--current-size", 30)["recommended"] == 19


def test_load_is_read_from_metrics_of_one_process(report, refusal):
    plan = report("size", "--metrics", SAMPLES / "micrometer.txt", "--instances", 3)
    assert (plan["rate"], plan["hold"], plan["recommended"]) == (1500, 0.02, 19)
    assert "give --rate" in refusal("size", "--metrics", SAMPLES / "actuator.json")


@pytest.mark.parametrize("rate", [0.001, 500, 250_000, 400_000_000])
def test_calculation_and_chart_fit_80_columns(run, rate):
    text = run("size", "--rate", rate, "--hold", "20ms", "--max-connections", 30).stdout
    assert "<- recommended" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), "--peak"),
        (("--rate", 500), "--hold"),
        (("--hold", "1s", "--peak", 4), "--rate"),
        (("--rate", 500, "--hold", 20), "write 20ms or 20s"),
        (("--rate", "nan", "--hold", "1s"), "--rate"),
        (("--rate", 5, "--hold", "0ms"), "--hold"),
        (("--rate", 1e300, "--hold", "1s"), "over the limit"),
        ((*LOAD, "--instances", 0), "--instances"),
    ],
)
def test_invalid_input_error_names_option(refusal, flags, expected):
    assert expected in refusal("size", *flags)


@pytest.mark.parametrize(
    ("flags", "recommended", "basis", "fits"),
    [
        ("--peak 14", 17, "peak", None),
        ("--peak 14 --instances 10 --max-connections 100", 17, "peak", False),
        ("--peak 20 --size 20", 20, "current_size", None),
        ("--cores 8", 17, "cores", None),
        ("--cores 8 --instances 2 --workers 2", 4, "cores", None),
        ("--cores 64 --instances 4 --max-connections 53", 10, "max_connections", True),
        ("--instances 8 --max-connections 103", 10, "max_connections", True),
        ("--instances 200 --max-connections 100", 1, "max_connections", False),
        ("--instances 8 --size 10 --max-connections 103", 10, "current_size", True),
        ("--instances 8 --current-size 10 --max-connections 102", 10, "current_size", False),
    ],
)
def test_size_is_computed_without_rate_and_hold(report, run, flags, recommended, basis, fits):
    plan = report("size", *flags.split())
    assert (plan["recommended"], plan["basis"], plan["fits"]) == (recommended, basis, fits)
    result = run("size", *flags.split())
    assert result.stdout.startswith(f"Pool size: {recommended} (")
    assert result.exit_code == (1 if fits is False else 0)


def test_current_size_that_does_not_fit_is_reported_beside_smaller_recommendation(report):
    plan = report("size", "--peak", 5, "--size", 50, "--instances", 4, "--max-connections", 100)
    assert (plan["recommended"], plan["fits"]) == (6, True)
    assert "current size of 50 does not fit" in plan["advice"][0]


@pytest.fixture
def save_query_result(tmp_path):
    def save_file(*results, result_type="vector"):
        data = {"resultType": result_type, "result": results}
        (path := tmp_path / "peak.json").write_text(json.dumps({"status": "success", "data": data}))
        return path

    return save_file


def test_peak_is_highest_instance_in_query_result(report):
    plan = report("size", "--metrics", SAMPLES / "peak.json")
    assert (plan["peak"], plan["recommended"]) == (14, 17)


def test_range_query_gives_peak_of_in_use_series_and_current_size(report, save_query_result):
    def build_series(name, values, **labels):
        points = [[index, value] for index, value in enumerate(values)]
        return {"metric": {"__name__": name, "pool": "shop", **labels}, "values": points}

    path = save_query_result(
        build_series("poolwarden_connections", ["3", "NaN", "10", "2"], state="in_use"),
        build_series("poolwarden_connections", ["28"], state="idle"),
        build_series("poolwarden_connections_max", ["30"]),
        result_type="matrix",
    )
    plan = report("size", "--metrics", path)
    assert (plan["peak"], plan["current_size"], plan["recommended"]) == (10, 30, 12)


def test_query_result_keeps_applications_apart(report, refusal, save_query_result):
    path = save_query_result(
        {"metric": {"pool": "main", "application": "orders"}, "value": [0, "10"]},
        {"metric": {"pool": "main", "application": "billing"}, "value": [0, "30"]},
    )
    assert "main@orders, main@billing" in refusal("size", "--metrics", path)
    assert report("size", "--metrics", path, "--pool", "main@orders")["peak"] == 10


def test_empty_query_result_is_rejected(refusal, save_query_result):
    assert "matched no series" in refusal("size", "--metrics", save_query_result())


def test_gauges_without_hold_times_give_one_reading_as_peak(report, tmp_path):
    (path := tmp_path / "metrics.txt").write_text(
        "db_pool_connections_in_use 10\ndb_pool_connections_max 30\n"
    )
    assert report("size", "--metrics", path)["recommended"] == 12


@pytest.mark.parametrize(("rate", "has_note"), [(100, True), (10, False)])
def test_growth_of_poolwarden_pool_has_multiplexing_note(run, tmp_path, rate, has_note):
    (path := tmp_path / "metrics.txt").write_text(
        'poolwarden_connections{pool="shop",state="in_use"} 10\n'
        'poolwarden_connections_max{pool="shop"} 10\n'
        'poolwarden_hold_seconds_count{pool="shop"} 100\n'
        'poolwarden_hold_seconds_sum{pool="shop"} 10\n'
    )
    result = run("size", "--metrics", path, "--rate", rate)
    assert result.exit_code == 0
    assert ("poolwarden_detaches_total" in result.stdout) == has_note


SCRAPE_PROGRAM = """
import sys
from prometheus_client import generate_latest
from poolwarden import Pool
from poolwarden.telemetry import prometheus

prometheus.export()
# Pools with the same name are summed, like those of several workers.
for pool in (pools := [Pool(sys.argv[1], name="shop", max_size=10) for _ in range(2)]):
    for _ in range(50):
        pool.query("SELECT 1")
print(generate_latest().decode() + "process_uptime_seconds 10")
"""


@pytest.mark.parametrize(
    ("is_multiprocess", "rate", "current_size"), [(True, 30, 10), (False, 60, 20)]
)
def test_page_that_sums_workers_is_multiplied_by_instances_only(
    report, tmp_path, monkeypatch, is_multiprocess, rate, current_size
):
    if is_multiprocess:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    command = [sys.executable, "-c", SCRAPE_PROGRAM, f"sqlite:///{tmp_path}/shop.sqlite"]
    (path := tmp_path / "metrics.txt").write_bytes(subprocess.check_output(command, timeout=60))
    plan = report("size", "--metrics", path, "--instances", 3, "--workers", 2)
    assert (plan["rate"], plan["current_size"]) == (rate, current_size)
