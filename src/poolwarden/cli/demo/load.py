"""An open-loop load: requests arrive at a fixed rate, whether or not earlier ones have ended."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Final

from poolwarden import PoolExhausted, Snapshot
from poolwarden.cli.demo.environment import TIMEOUT
from poolwarden.cli.demo.shop import Shop

_FRAME_INTERVAL: Final = 0.05
_MAX_THREADS: Final = 200


@dataclass
class LoadResult:
    sent_count: int = 0
    latencies: list[float] = field(default_factory=list)  # of those served
    timeouts: list[PoolExhausted] = field(default_factory=list)
    peak_open: int = 0
    peak_waiting: int = 0
    detach_count: int = 0
    unreleased_count: int = 0  # checkouts, attached or detached, at the end of the load

    @property
    def served_count(self) -> int:
        return len(self.latencies)

    def get_latency(self, quantile: float) -> float | None:
        ordered = sorted(self.latencies)
        return ordered[int(len(ordered) * quantile)] if ordered else None

    def record_peaks(self, snapshot: Snapshot) -> None:
        self.peak_open = max(self.peak_open, snapshot.total)
        self.peak_waiting = max(self.peak_waiting, snapshot.waiting)


def run_load(
    shop: Shop,
    handler: Callable[[int], object],
    rate: int,
    seconds: float,
    show_progress: Callable[[Snapshot, LoadResult], None],
) -> LoadResult:
    """Open the shop's pool, load it, and close it."""
    result = LoadResult()

    def serve_request(number: int, arrived_at: float) -> None:
        try:
            handler(number)
        except PoolExhausted as error:
            result.timeouts.append(error)
            return
        except LookupError as error:  # an application error, which counts as a response
            shop.errors.append(error)
        result.latencies.append(time.monotonic() - arrived_at)

    count = round(rate * seconds)
    requests: list[Future[None]] = []
    with ThreadPoolExecutor(_MAX_THREADS, "shop") as workers:
        try:
            shop.pool.open(timeout=5)
            started_at = next_frame_at = time.monotonic()
            # By `end`, every request has a connection or has timed out.
            end = started_at + seconds + 3 * TIMEOUT
            while (now := time.monotonic()) < end:
                while result.sent_count < min((now - started_at) * rate, count):
                    requests.append(workers.submit(serve_request, result.sent_count, now))
                    result.sent_count += 1
                if now >= next_frame_at:
                    result.record_peaks(snapshot := shop.pool.snapshot())
                    show_progress(snapshot, result)
                    next_frame_at = now + _FRAME_INTERVAL
                if result.served_count + len(result.timeouts) == count:
                    break
                time.sleep(0.002)
            finished = [request for request in requests if request.done()]
            snapshot = shop.pool.snapshot()
            result.detach_count = snapshot.counters.detaches
            result.unreleased_count = snapshot.detached + sum(
                lane.in_use for lane in snapshot.lanes.values()
            )
        finally:
            workers.shutdown(wait=False, cancel_futures=True)
            shop.pool.close(timeout=0)
    for request in finished:
        request.result()
    return result
