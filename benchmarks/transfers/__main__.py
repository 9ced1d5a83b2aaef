import argparse
import asyncio
import logging
import os
import sys
import threading

from benchmarks.manual import PEERS, add_write_option, describe_conditions, write_table
from benchmarks.transfers import jobs
from benchmarks.transfers.ledger import SCHEMA, Ledger, Outcome
from benchmarks.transfers.resources import check_growth, count_sockets
from benchmarks.transfers.run import Run, wait_until_zero
from benchmarks.transfers.workers import WORKERS
from harness.postgres import Postgres
from harness.relay import Relay
from harness.runtimes import THREADS
from poolwarden.text import parse_duration

MULTIPLEX = {"true": True, "false": False, "always": "always"}


class ErrorCounter(logging.Handler):
    """Counts errors that no fault explains: in pool maintenance, or never retrieved from a task."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        if is_unretrieved_connection_error(record):
            return
        if record.levelno >= logging.ERROR and record.name in ("poolwarden", "asyncio"):
            self.count += 1
            print(self.format(record), file=sys.stderr)


def is_unretrieved_connection_error(record: logging.LogRecord) -> bool:
    """asyncpg's TLS handshake and the relay's streams leave one in a bare future when cancelled."""
    unread = record.getMessage().startswith("Future exception was never retrieved")
    return unread and isinstance(record.exc_info[1], ConnectionError)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.transfers")
    parser.add_argument("--soak", action="store_true", help="mix in other work, and fail on growth")
    parser.add_argument("--duration", type=parse_duration, help="5min, or 30min for a soak")
    parser.add_argument("--rate", type=float, default=150, help="jobs a second, at most")
    parser.add_argument("--workers", nargs="+", choices=WORKERS, default=list(WORKERS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--multiplex", choices=MULTIPLEX, default="true", help="the pools' option")
    add_write_option(parser)
    args = parser.parse_args()
    if args.duration is None:
        args.duration = 1800 if args.soak else 300
    if not (args.duration > 0 and args.rate > 0):
        parser.error("--duration and --rate must be above zero")
    return args


def print_summary(ledger: Ledger, workers: list[str]) -> None:
    outcomes = [f"{ledger.outcomes.count(outcome):,} {outcome.name.lower()}" for outcome in Outcome]
    print("Transfers:", ", ".join(outcomes).replace("_", " "))
    for worker in workers:
        errors = [f"{n} {kind}" for (who, kind), n in ledger.errors.most_common() if who == worker]
        print(f"  {worker}: {ledger.acknowledged[worker]:,} acknowledged; {', '.join(errors)}")
    print()


def main() -> int:
    args = parse_arguments()
    workers = list(dict.fromkeys(args.workers))
    logging.getLogger().addHandler(error_counter := ErrorCounter())

    with Postgres(tls=True) as server:
        server.execute(SCHEMA)
        [(server_version,)] = server.execute("SHOW server_version")
        run = Run(
            server,
            workers=workers,
            jobs=jobs.MIXED if args.soak else jobs.TRANSFERS,
            duration=args.duration,
            rate=args.rate,
            seed=args.seed,
            multiplex=MULTIPLEX[args.multiplex],
        )
        sockets_before = count_sockets()
        with Relay(server.port) as relay:
            counts = asyncio.run(run.execute(relay))
        counts = run.ledger.audit(server) | counts
        counts["threads left"] = THREADS.run(
            wait_until_zero(THREADS, lambda: threading.active_count() - 1)
        )
        counts["sockets left"] = count_sockets() - sockets_before
        counts["errors logged by a pool or the event loop"] = error_counter.count

    print_summary(run.ledger, workers)
    failed = {f"{count} {problem}": bool(count) for problem, count in counts.items()}
    if args.soak:
        failed |= check_growth(run.samples)
    for check, has_failed in failed.items():
        print(f"{'FAILED' if has_failed else 'ok':6} {check}")
    if args.write:
        failures = [check for check, has_failed in failed.items() if has_failed]
        verdict = f"Failed: {'; '.join(failures)}." if failures else "Every check passed."
        summary = (
            f"A run of {args.duration:g} s met {run.fault_count} faults, and acknowledged "
            f"{run.ledger.acknowledged.total():,} transfers. {verdict}\n\n"
            f"{describe_conditions(os.getloadavg()[0], *PEERS, server=server_version)}"
        )
        if args.soak:
            write_table("make soak", f"{run.progress_table}\n{summary}")
        else:
            write_table("make transfers", summary)
    return 1 if any(failed.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
