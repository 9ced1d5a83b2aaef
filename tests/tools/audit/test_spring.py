"""Spring's sources of properties, and how data sources are told apart."""

import pytest

BASE = "spring.datasource:\n  url: jdbc:postgresql://db/shop\n  hikari.maximum-pool-size: 5\n"
SIZE = "spring.datasource.hikari.maximum-pool-size"


@pytest.mark.parametrize(
    "variable",
    [
        "SPRING_DATASOURCE_HIKARI_MAXIMUM_POOL_SIZE: 40",
        "SPRING_DATASOURCE_HIKARI_MAXIMUMPOOLSIZE: 40",
        f"{SIZE}: 40",
        f"JAVA_TOOL_OPTIONS: -Xmx1g -D{SIZE}=40",
        f"""SPRING_APPLICATION_JSON: '{{"{SIZE}": 40}}'""",
        "SPRING_PROFILES_ACTIVE: prod",
    ],
)
def test_deployment_environment_overrides_file(audit, variable):
    files = {"application.yml": BASE, "values.yaml": f"replicaCount: 8\nenv:\n  {variable}"}
    if "PROFILES" in variable:
        files |= {"application-prod.yml": f"{SIZE}: 40", "application-big.yml": f"{SIZE}: 90"}
    assert [row[1:] for row in audit(files).list_rows()] == [(40, 1, 8)]


@pytest.mark.parametrize(
    "source", ["classpath:pool.yml", "optional:file:./pool.yml", "[application.yml, pool.yml]"]
)
@pytest.mark.parametrize("path", ["application.yml", "."])
def test_import_overrides_importing_file(audit, source, path):
    files = {"application.yml": f"{BASE}spring.config.import: {source}", "pool.yml": f"{SIZE}: 60"}
    assert [row[1] for row in audit(files, path).list_rows()] == [60]


def test_remote_import_is_unknown(audit):
    text = f"{BASE}spring.config.import: configserver:http://user:hunter2@config"
    result = audit({"application.yml": text})
    assert "spring.config.import" in result.unknowns
    assert "hunter2" not in result.unknowns


@pytest.mark.parametrize("is_explicit", [False, True])
def test_profile_of_one_service_never_overrides_another(audit, is_explicit):
    files = {
        "orders/application.yml": "spring.application.name: orders",
        "orders/application-prod.yml": BASE.replace("5", "50"),
        "billing/application-prod.yml": BASE,
    }
    result = audit(files, *(files if is_explicit else ()), instances=4, overlap_percent=0)
    assert result.servers["db"][0] == 220


@pytest.mark.parametrize(
    ("text", "expected_sizes"),
    [
        (f"{BASE}reports.datasource.url: jdbc:postgresql://db/reports", [5, 10]),
        (f"{BASE}spring.flyway.url: jdbc:postgresql://db/shop", [5]),
        (f"{BASE}spring.datasource.type: org.apache.tomcat.jdbc.pool.DataSource", [None]),
        (
            "spring.datasource.dynamic:\n  hikari.max-pool-size: 40\n  datasource:\n"
            "    a.url: jdbc:postgresql://db/a\n"
            "    b: {url: 'jdbc:postgresql://db/b', hikari.maximum-pool-size: 3}",
            [40, 3],
        ),
    ],
)
def test_each_data_source_is_counted(audit, text, expected_sizes):
    assert [row[1] for row in audit({"application.yml": text}).list_rows()] == expected_sizes


@pytest.mark.parametrize("url", ["jdbc:h2:mem:a", "jdbc:sqlite:a.db", "jdbc:hsqldb:file:a"])
def test_embedded_database_takes_no_server_slot(audit, url):
    files = {"application.yml": f"spring.datasource.url: {url}"}
    result = audit(files, instances=50, max_connections=100)
    assert (result.servers, result.rules, result.report["can_exhaust"]) == ({}, [], False)


@pytest.mark.parametrize(
    "key",
    [
        "spring.datasource.hikari.max-pool-size",
        "spring.datasource.hikari.maximum-pool-sise",
        "spring.datasource.maximum-pool-size",
        "spring.datasource.hikary.maximum-pool-size",
    ],
)
def test_misspelled_key_is_reported_and_default_applies(audit, key):
    text = f"spring.datasource.url: jdbc:postgresql://db/shop\n{key}: 60"
    result = audit({"application.yml": text})
    (finding,) = (f for f in result.report["findings"] if f["rule"] == "ignored_setting")
    assert (finding["line"], "maximum-pool-size" in finding["remedy"]) == (2, True)
    assert [row[1] for row in result.list_rows()] == [10]


@pytest.mark.parametrize(
    ("first", "second", "expected_peaks"),
    [
        ("localhost", "127.0.0.1:5432", [20]),
        ("DB", "db.shop.svc.cluster.local.", [20]),
        ("primary,standby", "primary", [20, 10]),
        ("db", "db:5433", [10, 10]),
        ("db-1", "db-2", [10, 10]),
    ],
)
def test_host_aliases_and_lists_share_a_server(audit, first, second, expected_peaks):
    text = f"a.datasource.url: jdbc:postgresql://{first}/x\nb.datasource.url: jdbc:postgresql://{second}/x"
    result = audit({"application.yml": text}, overlap_percent=0)
    assert [peak for peak, _ in result.servers.values()] == expected_peaks
