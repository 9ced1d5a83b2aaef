import argparse
import os
import resource
import sys

from benchmarks.fleet import cost, power_loss, rebalancing, saturation
from benchmarks.manual import TablePrinter, add_write_option, describe_conditions, write_table

PARTS = {
    "budget": saturation.measure_budget,
    "pgbouncer": saturation.measure_pgbouncer,
    "rebalancing": rebalancing.measure,
    "power-loss": power_loss.measure,
    "cost": cost.measure,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fleet")
    parser.add_argument("parts", nargs="*", choices=PARTS, help="all, if none is named")
    parser.add_argument("--seconds", type=float, default=15, help="how long each load lasts")
    add_write_option(parser)
    args = parser.parse_args()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8192), hard_limit))

    failures = []
    for name in args.parts or PARTS:
        conditions = describe_conditions(os.getloadavg()[0], "psycopg-pool")
        rows = PARTS[name](args.seconds)
        table = TablePrinter(*next(rows).cells)
        for row in rows:
            table.add_line(*row.cells)
            failures += [f"{row.cells[0]}: {row.failure}"] if row.failure else []
        print(f"\n{conditions}\n")
        if args.write:
            write_table(f"make fleet: {name}", f"{table.text}\n{conditions}")
    for failure in failures:
        print(f"Missed by {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
