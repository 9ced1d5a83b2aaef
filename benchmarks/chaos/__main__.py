import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from benchmarks.chaos import rows  # noqa: F401  (fills ROWS)
from benchmarks.chaos.cell import ROWS, Outcome, Row, run_cell
from benchmarks.chaos.contenders import CONTENDERS, Contender
from benchmarks.manual import (
    PEERS,
    TablePrinter,
    add_write_option,
    describe_conditions,
    write_table,
)
from harness.postgres import Postgres

LABEL = "make chaos"
GROUPS = "BSL"  # borrowers, servers, load


def run_row(server: Postgres, row: Row, kinds: list[type[Contender]]) -> list[Outcome | None]:
    databases = {kind: server.create_database() for kind in kinds if row.applies_to(kind)}
    with ThreadPoolExecutor(row.concurrency) as executor:
        cells = {
            kind: executor.submit(run_cell, row, kind, server.url(database, sslmode="require"))
            for kind, database in databases.items()
        }
    for database in databases.values():
        server.drop_database(database)
    return [cells[kind].result() if kind in cells else None for kind in kinds]


def format_outcome(outcome: Outcome | None) -> str:
    return f"{'✓' if outcome.passed else '✗'} {outcome.text}" if outcome else "n/a"


def parse_arguments() -> tuple[list[Row], list[type[Contender]], bool]:
    keys = sorted(ROWS, key=lambda key: (GROUPS.index(key[0]), int(key[1:].rstrip("P")), key))
    parser = argparse.ArgumentParser("python -m benchmarks.chaos")
    parser.add_argument("rows", nargs="*", help=f"any of {' '.join(keys)}; B, S or L for a group")
    parser.add_argument("--only", default="", help="run only the pools whose title has this")
    add_write_option(parser)
    args = parser.parse_args()
    requested = {word.upper() for word in args.rows}
    if unknown := requested - {*keys, *GROUPS}:
        parser.error(f"no row {min(unknown)}; the rows are {' '.join(keys)}")
    if not (kinds := [kind for kind in CONTENDERS if args.only.lower() in kind.title.lower()]):
        parser.error(f"the pools are: {'; '.join(kind.title for kind in CONTENDERS)}")
    if args.write and (requested or args.only):
        parser.error("--write replaces the whole table, so name no rows or pools")
    selected = [ROWS[key] for key in keys if not requested or requested & {key, key[0]}]
    return selected, kinds, args.write


def main() -> int:
    selected_rows, kinds, should_write = parse_arguments()
    failures, loads = [], []
    with Postgres(tls=True, max_connections=400) as server:
        server.create_role(password="unused")  # which also creates the group `password_users`
        table = TablePrinter("#", "Fault", *(kind.title for kind in kinds))
        for row in selected_rows:
            outcomes = run_row(server, row, kinds)
            loads.append(os.getloadavg()[0])
            table.add_line(row.key, row.title, *map(format_outcome, outcomes))
            failures += [
                f"{row.key} ({kind.title})"
                for kind, outcome in zip(kinds, outcomes, strict=True)
                if outcome and (outcome.is_row_error or (kind.is_ours and not outcome.passed))
            ]
        [(server_version,)] = server.execute("SHOW server_version")
    conditions = describe_conditions(fmean(loads), *PEERS, server=server_version)
    print(f"\n{conditions}")
    if should_write:
        write_table(LABEL, f"{table.text}\n{conditions}")
    if failures:
        print(f"Failed: {', '.join(failures)}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
