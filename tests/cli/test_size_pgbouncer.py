"""`size --pgbouncer-ini`."""

import configparser
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from harness.install import require_executable
from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres
from poolwarden import Pool

LOAD = ("--rate", 500, "--hold", "20ms", "--instances", 10)


class GeneratedPgBouncer(PgBouncer):
    """Runs the generated file, overriding only the listen address."""

    def build_command(self):
        with (self.work_directory / "pgbouncer.ini").open("a") as ini:
            ini.write(f"listen_port = {self.port}\nunix_socket_dir =\n")
        (self.work_directory / "userlist.txt").write_text('"app" "s3cret"\n')
        return [require_executable("pgbouncer"), "pgbouncer.ini"]


@pytest.mark.parametrize("name", ["shop", 'my "shop"'])
def test_generated_file_serves_fleet_that_exceeds_server(report, cleanup, name):
    server = cleanup.enter_context(Postgres(max_connections=18, tls=True))
    server.create_role("app", password="s3cret")
    login = {"database": quote(server.create_database(name)), "user": "app"}
    login["password"] = "s3cret"
    pgbouncer = GeneratedPgBouncer(server)
    cleanup.callback(pgbouncer.close)
    file = pgbouncer.work_directory / "pgbouncer.ini"
    direct = server.url(**login, sslmode="require")
    plan = report("size", *LOAD, "--server", direct, "--pgbouncer-ini", file)
    assert (plan["fits"], plan["pgbouncer"]["pool_size"], plan["status"]) == (False, 13, 0)
    assert "s3cret" not in file.read_text()
    assert report("audit", file, "--max-connections", 18)["findings"] == []

    url = pgbouncer.start().url(**login)
    size = plan["recommended"]
    pools = [Pool(url, min_size=size, max_size=size, timeout=60) for _ in range(13)]
    for pool in pools:
        cleanup.callback(pool.close)
    sql = "SELECT pid, ssl FROM pg_stat_ssl, pg_sleep(0.3) WHERE pid = pg_backend_pid()"
    with ThreadPoolExecutor(plan["deploy_total"]) as threads:
        backends = set(threads.map(lambda pool: pool.query_one(sql), pools * size))
    assert 1 < len(backends) <= 13
    assert all(ssl for _, ssl in backends)
    doctor_report = report("doctor", "--pgbouncer", url, "--duration", "0s")
    assert doctor_report["pgbouncer"]["pools"][0]["size"] == 13


@pytest.mark.parametrize(("limit", "size", "status"), [(100, 19, 0), (20, 15, 0), (10, 6, 1)])
def test_pool_size_is_lower_of_demand_and_server_limit(run, limit, size, status):
    result = run("size", *LOAD, "--max-connections", limit, "--pgbouncer-ini")
    ini = configparser.ConfigParser()
    ini.read_string(result.stdout)
    assert (ini.getint("pgbouncer", "default_pool_size"), result.exit_code) == (size, status)


def test_pgbouncer_ini_requires_limit_and_does_not_overwrite(refusal, tmp_path):
    file = tmp_path / "pgbouncer.ini"
    file.write_text("mine")
    assert "--max-connections" in refusal("size", *LOAD, "--pgbouncer-ini")
    assert "no slot" in refusal("size", *LOAD, "--max-connections", 3, "--pgbouncer-ini")
    assert "exists" in refusal("size", *LOAD, "--max-connections", 99, "--pgbouncer-ini", file)
    assert file.read_text() == "mine"


def test_pool_size_without_load_is_fleet_total_within_server_limit(report):
    flags = ("size", "--size", 5, "--max-connections", 100, "--pgbouncer-ini", "-")
    assert report(*flags, "--instances", 4)["pgbouncer"]["pool_size"] == 20
    result = report(*flags, "--instances", 40)
    assert (result["pgbouncer"]["pool_size"], result["status"]) == (87, 0)
