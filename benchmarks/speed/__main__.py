import argparse
import gc
import importlib
import os
import pkgutil
import statistics
import sys
import time
import traceback

import psycopg

from benchmarks.manual import PEERS, add_write_option, describe_conditions, write_table
from benchmarks.speed import rows
from benchmarks.speed.environment import Servers
from benchmarks.speed.measure import ROWS, Check, Result, Row, RunOptions
from benchmarks.speed.report import COLUMNS, LATENCY, LOOPBACK, format_checks, format_timings

GROUPS = ("multiplexing", "integrations", "core", "drivers")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed")
    add = parser.add_argument
    add("words", nargs="*", help="run the rows whose name has all these words")
    add("--row", action="append", default=[], help="run the rows whose name has this text")
    add("--group", choices=GROUPS, help="run only this table of docs/benchmarks.md")
    add("--list", action="store_true", help="print the selected rows' names, and run nothing")
    add("--network", choices=["loopback", "1ms"], help="measure only this column")
    add("--only", default="", help="run only the contenders whose name has this text")
    add("--effort", type=float, default=1, help="multiplies the number of rounds")
    add_write_option(parser)
    args = parser.parse_args()
    args.columns = {None: COLUMNS, "loopback": [LOOPBACK], "1ms": [LATENCY]}[args.network]
    args.names = [
        name
        for name, row in ROWS.items()
        if all(word.lower() in name.lower() for word in args.words)
        and any(text.lower() in name.lower() for text in args.row or [""])
        and args.group in (None, row.group)
        and (row.has_latency_column or LOOPBACK in args.columns)
    ]
    if not args.names:
        parser.error("no row matches; --list prints every name")
    if args.effort <= 0:
        parser.error(f"--effort must be positive, not {args.effort:g}")
    if args.write and (args.words or args.row or args.only or args.network):
        parser.error("--write replaces whole tables, so select rows only with --group")
    return args


def measure_added_latency(servers: Servers) -> float:
    """Return the seconds that the proxy adds to the median round trip."""
    server, medians = servers.postgres, []
    for port in (server.port, servers.get_proxy(server.port).port):
        with psycopg.connect(server.url(port=port), autocommit=True) as connection:
            durations = []
            for _ in range(200):
                started_at = time.perf_counter()
                connection.pgconn.exec_(b"")
                durations.append(time.perf_counter() - started_at)
            medians.append(statistics.median(durations))
    return medians[1] - medians[0]


def measure_column(row: Row, options: RunOptions) -> Result:
    """Report an exception as an unmet target, so that the other rows still run."""
    try:
        return row.measure(options)
    except Exception as error:
        traceback.print_exc()
        return Result([Check("The benchmark", "runs", f"`{type(error).__name__}`", False)])


def measure_row(name: str, servers: Servers, args: argparse.Namespace) -> dict:
    row, started_at = ROWS[name], time.monotonic()
    print(f"{name}...", end=" ", file=sys.stderr, flush=True)
    results = {
        column: measure_column(row, RunOptions(servers, column == LATENCY, args.only, args.effort))
        for column in args.columns
        if row.has_latency_column or column == LOOPBACK
    }
    print(f"{time.monotonic() - started_at:.1f} s", file=sys.stderr)
    return results


def main() -> None:
    for module in pkgutil.walk_packages(rows.__path__, f"{rows.__name__}."):
        importlib.import_module(module.name)
    args = parse_arguments()
    if args.list:
        print(*args.names, sep="\n")
        return
    gc.freeze()  # a collection between batches then skips the imported frameworks
    with Servers() as servers:
        [(server_version,)] = servers.postgres.execute("SHOW server_version")
        for group in GROUPS:
            if not (names := [name for name in args.names if ROWS[name].group == group]):
                continue
            conditions = describe_conditions(os.getloadavg()[0], *PEERS, server=server_version)
            conditions += f" The proxy added {measure_added_latency(servers) * 1000:.2f} ms."
            results = {name: measure_row(name, servers, args) for name in names}
            summary = f"{format_checks(results)}\n{conditions}"
            print(format_timings(results), summary, "", sep="\n", flush=True)
            if args.write:
                write_table(f"make bench: {group}", summary)


if __name__ == "__main__":
    main()
