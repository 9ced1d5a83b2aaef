import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).with_name("samples")
VALID_OPTIONS = {
    "maximum-pool-size": 10,
    "connection-timeout": 5000,
    "keepalive-time": 60000,
    "leak-detection-threshold": 30000,
}
SERVER = "statement_timeout = 30s\nidle_in_transaction_session_timeout = 60s\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def write_hikari(name="application.properties", **changes):
    settings = VALID_OPTIONS | {key.replace("_", "-"): value for key, value in changes.items()}
    lines = [f"spring.datasource.hikari.{k}={v}" for k, v in settings.items() if v is not None]
    return write_file(name, "\n".join(lines))


@pytest.fixture
def list_rules(report):
    return lambda *args, **env: [f["rule"] for f in report("audit", *args, **env)["findings"]]


@pytest.fixture
def count_connections(report):
    """Return the connection count in the oversubscribed finding."""

    def count_connections(*args, **env):
        finding = report("audit", *args, "--max-connections", 1, **env)["findings"][0]
        return int(re.search(r"can open (\d+)", finding["evidence"])[1])

    return count_connections


def test_valid_configuration_passes_and_lists_unchecked_limits(report):
    options = ("--idle-drop", "350s", "--instances", 2)
    result = report("audit", write_hikari(), write_file("postgresql.conf", SERVER), *options)
    assert [result[key] for key in ("findings", "unknowns", "notes")] == [[], [], []]
    assert (result["can_exhaust"], result["status"]) == (False, 0)
    result = report("audit", write_hikari())
    assert (len(result["unknowns"]), len(result["notes"]), result["can_exhaust"]) == (2, 2, None)


@pytest.mark.parametrize("spring", ["application.yml", "application.properties"])
def test_findings_across_files_name_file_setting_and_value(report, run, spring):
    args = [
        "audit",
        shutil.copy(SAMPLES / spring, "."),
        shutil.copy(SAMPLES / "postgresql.conf", "."),
    ]
    result = report(*args, "--instances", 12)
    assert [finding["rule"] for finding in result["findings"]] == [
        "oversubscribed",
        "floors_fill_server",
        "outlives_idle_drop",
        "long_checkout_timeout",
        "leak_detection_off",
        "no_statement_timeout",
    ]
    first = result["findings"][0]
    assert re.search(rf"{spring}:\d: \S+maximum-pool-size is 20", first["evidence"])
    assert "postgresql.conf:2: max_connections is 60, less 5 reserved" in first["evidence"]
    assert "maximum-pool-size = 3," in first["remedy"]
    text = run(*args).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "hunter2" not in text


def test_applying_every_remedy_clears_findings(report):
    file = write_file("application.properties", "spring.datasource.url=jdbc:postgresql://db/shop\n")
    args = ("audit", file, "--instances", 20, "--max-connections", 100, "--idle-drop", "350s")
    remedies = [re.match(r"Set (\S+ = \d+)", f["remedy"])[1] for f in report(*args)["findings"]]
    assert len(remedies) == 4
    write_file(file, "\n".join(remedies))
    assert report(*args)["findings"] == []


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("[ap][pgo]*.*")), ids=lambda path: path.name)
def test_crlf_and_byte_order_mark_give_same_result(report, sample):
    args = ("audit", sample.name, "--instances", 12, "--max-connections", 50)
    shutil.copy(sample, ".")
    expected = report(*args)
    assert expected["findings"]
    Path(sample.name).write_text(sample.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert report(*args) == expected


@pytest.mark.parametrize(
    ("changes", "outlives"),
    [
        ({"keepalive_time": None}, True),
        ({"keepalive_time": 400_000}, True),
        ({"keepalive_time": 10_000}, True),
        ({"keepalive_time": 0, "max_lifetime": 300_000}, False),
        ({"keepalive_time": 0, "max_lifetime": 20_000, "leak_detection_threshold": 2000}, True),
        ({"keepalive_time": 0, "idle_timeout": 60_000}, True),
        ({"keepalive_time": 0, "idle_timeout": 60_000, "minimum_idle": 0}, False),
    ],
)
def test_idle_drop_is_compared_with_effective_hikaricp_values(list_rules, changes, outlives):
    assert (
        list_rules(write_hikari(**changes), "--idle-drop", "350s")
        == ["outlives_idle_drop"] * outlives
    )


def test_values_that_disable_a_timeout_are_reported(list_rules):
    file = write_hikari(connection_timeout=0, leak_detection_threshold=500)
    assert list_rules(file) == ["long_checkout_timeout", "leak_detection_off"]


def test_session_timeout_substitutes_for_server_timeout(list_rules):
    server = write_file("postgresql.conf", "# all defaults\n")
    assert list_rules(write_hikari(), server) == [
        "no_statement_timeout",
        "no_idle_in_transaction_timeout",
    ]
    file = write_hikari(connection_init_sql="SET statement_timeout TO '30s'")
    assert list_rules(file, server) == ["no_idle_in_transaction_timeout"]
    assert list_rules(write_file("pool.toml", "max_size = 5"), server) == []


@pytest.mark.parametrize(
    "text",
    [
        "spring.datasource.hikari.maximumPoolSize: 42",
        "spring.datasource:\n  hikari.maximum_pool_size: '42'",
        "spring: {datasource: {hikari: {maximum-pool-size: 4_2}}}",
        "size: 42\nspring.datasource.hikari.maximum-pool-size: ${NOT_SET:${size}}",
        "app.datasource.maximum-pool-size: 40\napp.reports.datasource.maximum-pool-size: 2",
        "a.datasource: {jdbc-url: 'jdbc:postgresql://a/x', maximum-pool-size: 42}\n"
        "b.datasource: {jdbc-url: 'jdbc:postgresql://replica/x', maximum-pool-size: 30}",
    ],
)
def test_relaxed_binding_spellings_are_read(count_connections, text):
    assert count_connections(write_file("application.yml", text)) == 42


def test_yaml_anchor_and_thread_pool_are_not_counted(count_connections):
    text = (
        "hikari-defaults: &x {maximum-pool-size: 42}\nspring.datasource.hikari:\n  <<: *x\n"
        "mail.executor.maximum-pool-size: 8"
    )
    assert count_connections(write_file("application.yml", text)) == 42


def test_placeholder_reads_environment_or_is_rejected(count_connections, refusal):
    file = write_hikari(maximum_pool_size="${SHOP_POOL}")
    assert count_connections(file, SHOP_POOL="42") == 42
    assert "set SHOP_POOL" in refusal("audit", file)
    assert "hunter2" not in refusal("audit", file, SHOP_POOL="hunter2")


def test_each_profile_is_audited_on_top_of_base(count_connections, report, refusal):
    file = write_file(
        "application.yml",
        "spring.datasource.hikari: {maximum-pool-size: 5, connection-timeout: 2000}\n---\n"
        "spring.config.activate.on-profile: prod & !cheap\n"
        "spring.datasource.hikari: {maximum-pool-size: 50, leak-detection-threshold: 9000}\n---\n"
        "spring.profiles: [dev, test]\nspring.datasource.hikari.maximum-pool-size: 2\n",
    )
    assert count_connections(file) == 50
    assert [count_connections(file, "--profile", p) for p in ("prod", "test", "default")] == [
        50,
        2,
        5,
    ]
    (finding,) = report("audit", file)["findings"]
    assert finding["evidence"].endswith("In profile: default; dev; test")
    assert count_connections(file, "--profile", "prod,cheap") == 5
    assert "profile prdo" in refusal("audit", file, "--profile", "prdo")


def test_properties_file_holds_several_documents(count_connections):
    size = "spring.datasource.hikari.maximum-pool-size"
    text = f"{size}=5\n#---\nspring.config.activate.on-profile=prod\n{size}=50\n"
    file = write_file("application.properties", text)
    assert (count_connections(file), count_connections(file, "--profile", "default")) == (50, 5)


def test_profile_file_overrides_its_application_and_applications_add_up(count_connections):
    prod = write_file("shop/application-prod.yml", "spring.datasource.hikari.maximum-pool-size: 30")
    shop, billing = (
        write_hikari("shop/application.properties"),
        write_hikari("billing/application.properties"),
    )
    assert count_connections(prod, shop) == 30
    assert count_connections(prod, shop, billing, billing) == 40


def test_pgbouncer_pools_count_against_server_and_clients_against_pgbouncer(report, list_rules):
    pgbouncer = SAMPLES / "pgbouncer.ini"
    (finding,) = report("audit", pgbouncer, "--max-connections", 60)["findings"]
    assert finding["rule"] == "pgbouncer_oversubscribed"
    assert "can open 75 connections" in finding["evidence"]
    assert list_rules(pgbouncer, write_hikari(), "--instances", 12, "--max-connections", 80) == []
    (finding,) = report("audit", pgbouncer, write_hikari(), "--instances", 20)["findings"]
    assert finding["remedy"] == "Set max_client_conn = 250 or more."


def write_options(file="pool.toml", **options):
    return write_file(file, "\n".join(f"{key} = {value!r}" for key, value in options.items()))


THIRTY_INSTANCES = ("--instances", 30, "--max-connections", 100)


def test_budget_caps_maximum_and_minimum_sizes(list_rules, count_connections):
    file = write_options(min_size=5, max_size=20)
    assert list_rules(file, *THIRTY_INSTANCES) == ["oversubscribed", "floors_fill_server"]
    file = write_options(min_size=5, max_size=20, budget=80)
    assert list_rules(file, *THIRTY_INSTANCES) == []
    assert (
        count_connections(file, "--instances", 30),
        count_connections(file, "--instances", 2),
    ) == (80, 40)


@pytest.mark.parametrize("options", [{}, {"budget": 200}])
def test_suggested_budget_passes(report, list_rules, options):
    (finding,) = report("audit", write_options(max_size=20, **options), *THIRTY_INSTANCES)[
        "findings"
    ]
    suggested = int(re.search(r"budget = (\d+)", finding["remedy"])[1])
    assert (
        suggested,
        list_rules(write_options(max_size=20, budget=suggested), *THIRTY_INSTANCES),
    ) == (77, [])


@pytest.mark.parametrize(("second", "total"), [("shop", 60), ("jobs", 120)])
def test_only_pools_with_same_name_share_budget(count_connections, second, total):
    files = (
        write_options("a.toml", name="shop", budget=60),
        write_options("b.toml", name=second, budget=60),
    )
    assert count_connections(*files, "--instances", 30) == total


def test_unusable_budget_is_reported(list_rules):
    assert list_rules(write_options(budget=30), *THIRTY_INSTANCES) == ["budget_too_small"]
    assert list_rules(write_options(budget=30, url="mysql://db/shop")) == ["budget_cannot_work"]
    pgbouncer = write_file("pgbouncer.ini", "[pgbouncer]\npool_mode = transaction")
    assert list_rules(write_options(budget=30, url="postgresql://db:6432/shop"), pgbouncer) == [
        "budget_cannot_work"
    ]
    assert list_rules(write_options(budget=30), pgbouncer) == []


def test_unencodable_name_is_escaped():
    Path("café.toml").write_text("max_size = 20")
    command = [
        sys.executable,
        "-m",
        "poolwarden",
        "audit",
        "café.toml",
        *map(str, THIRTY_INSTANCES),
    ]
    process = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (process.returncode, process.stderr) == (1, b"")
    assert rb"caf\xe9" in process.stdout


def test_pgbouncer_defaults_and_includes_apply(count_connections, list_rules):
    write_file("dbs.ini", "  shop = host=db\n  billing = host=db max_db_connections=7 ; small\n")
    file = write_file("pgbouncer.ini", "[databases]\n%include dbs.ini\n[pgbouncer]\n")
    assert count_connections(file) == 27
    assert list_rules(file, write_hikari(), "--instances", 3) == ["oversubscribed"]


def test_toml_options_are_audited(list_rules):
    result = list_rules(SAMPLES / "poolwarden.toml", "--idle-drop", "350s", "--max-connections", 30)
    assert result == ["oversubscribed", "outlives_idle_drop", "long_checkout_timeout"]
    file = write_file("pyproject.toml", '[tool.poolwarden.a]\nstatement_timeout = "off"')
    assert list_rules(file) == ["no_statement_timeout"]


ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("application.yml", "server.port: 80", "no data source or HikariCP settings"),
        ("application.properties", "", "no data source or HikariCP settings"),
        ("setup.ini", "[flake8]\nignore = E1", "no [pgbouncer]"),
        ("postgresql.conf", "", "is empty"),
        ("other.conf", "port = 80", "no PostgreSQL"),
        ("pyproject.toml", '[project]\nname = "x"', "no pool options"),
        ("notes.txt", "max_size = 5", "cannot tell"),
        ("a.yml", "a:\n\tb: 1", "a.yml:2: not valid YAML: it has a tab"),
        ("a.yml", "a: 1\na: 2", "a.yml:2: a is given twice"),
        ("a.yml", "[" * 200, "nested"),
        ("a.yml", ALIASES, "too many properties"),
        ("a.yml", "spring.datasource.hikari.maximum-pool-size: ten", "a.yml:1"),
        ("a.properties", "spring.datasource.hikari.minimum-idle=5 # few", "a line of its own"),
        ("postgresql.conf", "\nprimary_conninfo = hunter2 x", "postgresql.conf:2"),
        ("postgresql.conf", "include 'postgresql.conf'", "circular"),
        ("postgresql.conf", "statement_timeout = soon", "not a duration"),
        ("pgbouncer.ini", "[pgbouncer]\npool_mode = transacton", "is not one of session,"),
        ("pool.toml", "max_size = false", "must be a whole number, not false"),
        ("pgbouncer.ini", "[databases]\nhunter2", "pgbouncer.ini:2"),
        ("pgbouncer.ini", "[databases]\nshop = host=db hunter2", "database shop"),
        ("a.yml", "---\n" * 501, "over 500 documents"),
        ("a.properties", "a=" + "b\\\n" * 2001, "2,000 lines"),
        ("pool.toml", "[pool]\nmax_sise = 5", "is it max_size?"),
        ("pool.toml", "min_size = 20", "min_size (20) is above max_size (10)"),
        ("pool.toml", "lanes.api.reserved = -1", "lanes.api.reserved must be at least 0"),
        ("pool.toml", "max_size = " + "9" * 400, "max_size must be at most"),
        ("my.cnf", "[client]\npassword = hunter2", "no [mysqld]"),
        ("settings.py", "DATABASES = {hunter2", "settings.py:1: not valid Python"),
        ("pool.toml", "max_size = ", "not valid TOML"),
        ("a.yml", "a\0:\0", "UTF-16"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_explicit_file_is_rejected_beside_valid_one(refusal, name, text, expected_message):
    line = refusal("audit", write_file(name, text), write_hikari("valid/application.properties"))
    assert expected_message in line
    assert "hunter2" not in line


def test_file_over_10_mb_is_rejected(refusal):
    assert "10 MB" in refusal("audit", write_file("postgresql.conf", "#" * 10_000_001))
