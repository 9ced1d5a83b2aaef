"""The CPU time that `poolwarden run --observe` adds to a request: `python -m benchmarks.observe`.

Each application of `examples/unmodified` serves `/pool`, which runs `SELECT 1`, under its real
server. A plain and an observed server take batches of requests in turn. A pair's figure is the
median ratio of their CPU times, all threads included, which Linux reports in nanoseconds. Two
processes differ by a percent or two whatever they run, so the result is the median of all pairs.
"""

import statistics
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path

from harness.postgres import Postgres
from harness.web import EXAMPLES, Gunicorn, Uvicorn

SERVER_PAIR_COUNT, BATCH_COUNT, BATCH_SIZE = 7, 30, 50
LIBRARIES = ("sqlalchemy", "django", "psycopg_pool", "asyncpg")


def create_server(library, is_observed, **environment):
    class Server(Uvicorn if library == "asyncpg" else Gunicorn):
        def build_command(self):
            command = super().build_command()
            if is_observed:
                index = command.index(sys.executable)
                command[index:index] = [sys.executable, "-m", "poolwarden", "run", "--observe"]
            return command

    options = () if library == "asyncpg" else ("--threads", "4", "--keep-alive", "60")
    return Server(f"with_{library}:app", EXAMPLES / "unmodified", *options, **environment)


def read_cpu_time(pid):
    """Return the seconds used by the process and its children."""
    total = 0.0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        total += int((thread / "schedstat").read_text().split()[0]) / 1e9
        total += sum(map(read_cpu_time, (thread / "children").read_text().split()))
    return total


def measure_batch(server, client):
    started = read_cpu_time(server._process.pid)
    for _ in range(BATCH_SIZE):
        client.request("GET", "/pool")
        response = client.getresponse()
        assert response.read() and response.status == 200
    return (read_cpu_time(server._process.pid) - started) / BATCH_SIZE


def measure_pair(library, **environment):
    """Return a plain and an observed CPU time for each batch, after a warm-up."""
    with (
        create_server(library, False, **environment) as plain,
        create_server(library, True, **environment) as observed,
    ):
        clients = {each: HTTPConnection(each.host, each.port) for each in (plain, observed)}
        batches = [
            [measure_batch(server, client) for server, client in clients.items()]
            for _ in range(BATCH_COUNT + 5)
        ]
        assert any(Path(environment["POOLWARDEN_WATCH_DIR"]).iterdir()), "no server is observed"
    return batches[5:]


def main():
    with Postgres() as postgres, tempfile.TemporaryDirectory() as directory:
        environment = {"DATABASE_URL": postgres.url("postgres"), "POOLWARDEN_WATCH_DIR": directory}
        for library in sys.argv[1:] or LIBRARIES:
            pairs = [measure_pair(library, **environment) for _ in range(SERVER_PAIR_COUNT)]
            request_time = statistics.median(plain for pair in pairs for plain, _ in pair)
            overheads = [statistics.median(b / a - 1 for a, b in pair) for pair in pairs]
            print(
                f"{library:13} {request_time * 1e6:5.0f} µs a request; observed: "
                f"{statistics.median(overheads):+.1%} "
                f"({min(overheads):+.1%} to {max(overheads):+.1%})"
            )


if __name__ == "__main__":
    main()
