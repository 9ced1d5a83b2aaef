"""Clients run jobs on every worker while faults are injected."""

import asyncio
import faulthandler
import sys
import threading
import time
from collections.abc import Callable, Iterable
from random import Random

import poolwarden
from benchmarks.manual import TablePrinter
from benchmarks.transfers.faults import CLIENTS, FaultInjector
from benchmarks.transfers.ledger import Ledger
from benchmarks.transfers.resources import ResourceUsage, get_peak_megabytes
from benchmarks.transfers.workers import SIZE, WORKERS, Worker
from harness.postgres import Postgres
from harness.relay import Relay
from harness.runtimes import ASYNCIO, Runtime

CLIENTS_PER_WORKER = 2 * SIZE  # for each worker, so that some wait
SHUTDOWN_TIMEOUT = 20  # seconds for the clients to finish their last jobs
RECOVERY_TRANSFER_COUNT, RECOVERY_TIMEOUT = 5, 30
CANCELLED_SHARE = 0.15
LINE_COUNT, MAX_SAMPLES_PER_LINE = 10, 15


class Run:
    def __init__(
        self,
        server: Postgres,
        *,
        workers: list[str],
        jobs: dict[Callable, int],
        duration: float,
        rate: float,
        seed: int,
        multiplex: bool | str,
    ) -> None:
        self.ledger = Ledger(seed)
        self.samples: list[ResourceUsage] = []
        self.fault_count = 0
        self.progress_table = ""
        self._server, self._names, self._jobs = server, workers, jobs
        self._duration, self._seed = duration, seed
        self._interval = len(workers) * CLIENTS_PER_WORKER / rate
        self._multiplex = multiplex
        self._random = Random(seed)
        self._stop_faults, self._stop_clients = threading.Event(), threading.Event()

    async def execute(self, relay: Relay) -> dict[str, int]:
        """Returns counts that must all be zero."""
        server = self._server
        workers = [
            WORKERS[name](relay.route(server.url()), self._multiplex) for name in self._names
        ]
        injector = FaultInjector(server, relay, self._seed, self._stop_faults)
        clients = [
            start_on_runtime(worker, self._run_client(worker))
            for worker in workers
            for _ in range(CLIENTS_PER_WORKER)
        ]
        injection = asyncio.create_task(
            asyncio.to_thread(injector.run, min(self._duration / 20, 6))
        )
        try:
            await self._report_progress()
            self._stop_faults.set()
            await injection
            unrecovered_count = await self._count_unrecovered_workers()
        finally:
            self._stop_faults.set()
            self._stop_clients.set()
        print(
            "\nFaults:",
            ", ".join(f"{n} {fault}" for fault, n in sorted(injector.fault_counts.items())),
        )
        self.fault_count = injector.fault_counts.total()
        finished, stuck = await asyncio.wait(clients, timeout=SHUTDOWN_TIMEOUT)
        if stuck:
            print_stuck_clients(stuck)
        for client in finished:
            client.result()
        detaches = [pool.snapshot().counters.detaches for pool in poolwarden.pools()]
        print("Detaches in each pool:", ", ".join(f"{count:,}" for count in detaches))
        capacity = [await measure_capacity(worker) for worker in workers]
        for worker in workers:
            await start_on_runtime(worker, worker.close())
        return {
            "clients stuck": len(stuck),
            "workers that did not recover after the last fault": unrecovered_count,
            "pools that never detached under multiplex='always'": (
                detaches.count(0) if self._multiplex == "always" else 0
            ),
            "connections lost from the pools": SIZE * len(workers) - sum(capacity),
            "tasks left": await wait_until_zero(ASYNCIO, lambda: len(asyncio.all_tasks()) - 1),
            "backends left": await wait_until_zero(
                ASYNCIO, lambda: len(server.execute(f"SELECT {CLIENTS}"))
            ),
        }

    async def _count_unrecovered_workers(self) -> int:
        """Wait for every worker to acknowledge `RECOVERY_TRANSFER_COUNT` more transfers."""
        acknowledged = self.ledger.acknowledged
        expected = {name: acknowledged[name] + RECOVERY_TRANSFER_COUNT for name in self._names}

        def count_workers() -> int:
            return sum(acknowledged[name] < count for name, count in expected.items())

        await ASYNCIO.wait_until(lambda: not count_workers(), timeout=RECOVERY_TIMEOUT)
        return count_workers()

    async def _run_client(self, worker: Worker) -> None:
        random, ledger = self._random, self.ledger
        while not self._stop_clients.is_set():
            [job] = random.choices(list(self._jobs), self._jobs.values())
            with ledger.record_errors(worker.name):
                if worker.is_async and random.random() < CANCELLED_SHARE:
                    async with asyncio.timeout(random.uniform(0, 0.006)):
                        await job(worker, ledger, random)
                else:
                    await job(worker, ledger, random)
            # Clients wake together, so that a throttled load still comes in bursts that queue.
            await worker.runtime.sleep(-time.monotonic() % self._interval)

    async def _report_progress(self) -> None:
        table = TablePrinter(
            "Second", "Acknowledged", "MB", "Peak MB", "Python blocks", "Threads", "Sockets", "CPU"
        )
        step, started_at = self._duration / LINE_COUNT, time.monotonic()
        count = max(min(int(step / 2), MAX_SAMPLES_PER_LINE), 1)  # each takes a full collection
        for line in range(LINE_COUNT):
            cpu = time.process_time()
            for n in range(1, count + 1):
                await asyncio.sleep(started_at + (line + n / count) * step - time.monotonic())
                self.samples.append(ResourceUsage.sample())
            megabytes, blocks, threads, sockets = ResourceUsage.median(self.samples[-count:])
            table.add_line(
                *(f"{(line + 1) * step:g}", f"{self.ledger.acknowledged.total():,}"),
                *(f"{megabytes:.1f}", f"{get_peak_megabytes():.1f}", f"{blocks:,.0f}"),
                *(f"{threads:.0f}", f"{sockets:.0f}", f"{(time.process_time() - cpu) / step:.0%}"),
            )
        self.progress_table = table.text


def print_stuck_clients(clients: Iterable[asyncio.Future]) -> None:
    for pool in poolwarden.pools():
        print(pool.snapshot(), file=sys.stderr)
    for task in asyncio.all_tasks():
        print(asyncio.format_call_graph(task), file=sys.stderr)
    if not all(isinstance(client, asyncio.Task) for client in clients):
        faulthandler.dump_traceback()


async def measure_capacity(worker: Worker) -> int:
    """Return the number of backends on which `worker` can hold a transaction at once."""
    open_transactions, counts = set(), []

    async def hold_transaction() -> None:
        async with worker.transaction() as run:
            open_transactions.add(pid := await run("SELECT pg_backend_pid()", ()))  # which pins
            counts.append(len(open_transactions))
            try:
                await worker.runtime.wait_until(lambda: SIZE in counts, timeout=5)
            finally:
                open_transactions.discard(pid)

    await asyncio.gather(
        *(start_on_runtime(worker, hold_transaction()) for _ in range(SIZE)), return_exceptions=True
    )
    return max(counts, default=0)


def start_on_runtime(worker: Worker, coroutine) -> asyncio.Future:
    started = worker.runtime.start(coroutine)
    return started if worker.is_async else asyncio.wrap_future(started)


async def wait_until_zero(runtime: Runtime, count: Callable[[], int]) -> int:
    await runtime.wait_until(lambda: count() <= 0, timeout=5)
    return max(count(), 0)
