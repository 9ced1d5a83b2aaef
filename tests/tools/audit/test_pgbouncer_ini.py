"""pgbouncer.ini, and the clients that connect through it."""

import pytest


def create_client(url, size):
    return {"pool.toml": f"url = 'postgresql://{url}'\nmax_size = {size}"}


@pytest.mark.parametrize(
    ("database", "users", "main", "expected_peak"),
    [
        ("", "a = pool_size=90\nb = pool_size=90", "", 180),
        ("pool_size=5", "a = pool_size=90 reserve_pool_size=2\nb =", "", 97),
        ("user=b", "a = pool_size=90\nb = pool_size=7", "", 7),
        ("user=c", "a = pool_size=90", "", 20),
        ("pool_size=200", "", "max_user_connections = 50", 50),
        ("pool_size=200", "a = max_user_connections=0", "max_user_connections = 50", 200),
        ("max_db_connections=30", "a = pool_size=90", "", 30),
        ("", "", "default_pool_size = 0\nmax_client_conn = 900", 900),
        ("pool_size=0", "", "max_db_connections = 40", 40),
        ("pool_size=0 max_db_client_connections=60", "", "", 60),
        ("", "a = pool_size=0", "", 100),
        ("", "", "default_pool_size = 90\n[pgbouncer]\nlisten_port = 1", 20),
        ("", "", "default_pool_size = ${SIZE}", 35),
        ("pool_size=${UNSET:-45}", "", "", 45),
    ],
)
def test_settings_give_server_connection_count(audit, database, users, main, expected_peak):
    text = f"[databases]\nshop = host=db {database}\n[users]\n{users}\n[pgbouncer]\n{main}"
    result = audit({"pgbouncer.ini": text}, variables=(("SIZE", "35"),))
    assert result.servers["db"][0] == expected_peak


def test_unset_placeholder_is_unknown(audit):
    text = "[databases]\nshop = host=db\n[pgbouncer]\ndefault_pool_size = ${UNSET}"
    result = audit({"pgbouncer.ini": text}, max_connections=100)
    assert "pgbouncer.ini:4: default_pool_size is unknown: no file sets UNSET" in result.unknowns


def test_host_list_counts_against_each_host(audit):
    text = "[databases]\na = host=one,two pool_size=80\nb = host=ONE pool_size=80\n[pgbouncer]"
    result = audit({"pgbouncer.ini": text}, max_connections=100)
    assert result.servers == {"one": (160, 97), "two": (80, 97)}
    assert result.rules == ["pgbouncer_oversubscribed"]


@pytest.mark.parametrize(("host", "expected_peak"), [("db", 80), ("pooler", 20)])
def test_url_that_names_the_server_bypasses_pgbouncer(audit, host, expected_peak):
    text = "[databases]\nshop = host=db\n[pgbouncer]\nlisten_port = 5432"
    result = audit(
        {
            "pgbouncer.ini": text,
            "poolwarden.toml": f"url = 'postgresql://{host}/shop'\nmax_size = 30",
        }
    )
    assert result.servers == {"db": (expected_peak, None)}


@pytest.mark.parametrize(
    ("database", "users", "main", "expected_remedies"),
    [
        ("", "", "", []),
        ("pool_mode=session", "", "", ["Set pool_mode = transaction."]),
        ("user=app", "app = pool_mode=Session", "", ["Set pool_mode = transaction."]),
        ("max_db_client_connections=25", "", "", ["Set max_db_client_connections = 30 or more."]),
        (
            "",
            "",
            "max_user_client_connections = 25",
            ["Set max_user_client_connections = 30 or more."],
        ),
        ("", "app = max_user_client_connections=0", "max_user_client_connections = 25", []),
        ("", "", "default_pool_sise = 50", ["Rename it to default_pool_size."]),
    ],
)
def test_limits_of_one_database_or_user_apply(audit, database, users, main, expected_remedies):
    text = (
        f"[databases]\nshop = host=db {database}\nother = host=db\n[users]\n{users}\n"
        f"[pgbouncer]\npool_mode = transaction\n{main}"
    )
    files = {"pgbouncer.ini": text} | create_client("app@pooler:6432/shop", 30)
    result = audit(files, *files, overlap_percent=0)
    assert [finding["remedy"] for finding in result.report["findings"]] == expected_remedies


@pytest.mark.parametrize("name", ["dbs.ini", "etc/dbs.ini", "/etc/pgbouncer/dbs.ini"])
def test_include_is_found_beside_file_or_from_working_directory(audit, name):
    files = {"etc/pgbouncer.ini": f"[databases]\n%include {name}\n[pgbouncer]"}
    assert audit(files | {"etc/dbs.ini": "a = host=db pool_size=33"}).servers["db"][0] == 33
