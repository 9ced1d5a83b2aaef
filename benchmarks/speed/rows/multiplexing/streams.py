"""1,000 concurrent 5 s streams on 10 connections under uvicorn, beside a quick endpoint."""

import asyncio
import resource
import statistics
import time
from typing import NamedTuple

from benchmarks.manual import ROOT
from benchmarks.speed.measure import Check, register_measurement
from benchmarks.speed.workload import add_driver
from harness.server import HOST
from harness.web import Uvicorn

STREAM_COUNT, STREAM_SECONDS, MAX_P99 = 1000, 5, 0.1
RAMP_SECONDS = 3  # streams start evenly over this time, so all are open for the next 2 s
QUICK_INTERVAL = 0.02
REQUEST_TIMEOUT = 30


class Response(NamedTuple):
    is_complete: bool
    seconds: float  # from the scheduled start, so a late client does not hide latency


async def send_request(port: int, path: str, start_at: float, line_count: int) -> Response:
    """Use a plain socket, since an HTTP client would take much of the server's CPU."""
    await asyncio.sleep(start_at - time.monotonic())
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            reader, writer = await asyncio.open_connection(HOST, port)
            try:
                writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                data = await reader.read()
            finally:
                writer.close()
    except OSError:
        data = b""
    is_complete = data[9:12] == b"200" and data.count(b"owner 7") == line_count
    return Response(is_complete, time.monotonic() - start_at)


async def send_load(port: int) -> tuple[list[Response], list[Response]]:
    """Return the responses of the streams, and those of the quick endpoint."""
    await asyncio.gather(*(send_request(port, "/quick", time.monotonic(), 1) for _ in range(30)))
    start_at, path = time.monotonic() + 0.1, f"/stream/{STREAM_SECONDS}"
    streams = [
        send_request(port, path, start_at + index * RAMP_SECONDS / STREAM_COUNT, STREAM_SECONDS)
        for index in range(STREAM_COUNT)
    ]
    quick = [
        send_request(port, "/quick", start_at + index * QUICK_INTERVAL, 1)
        for index in range(round((RAMP_SECONDS + STREAM_SECONDS) / QUICK_INTERVAL))
    ]
    responses = await asyncio.gather(*streams, *quick)
    return responses[:STREAM_COUNT], responses[STREAM_COUNT:]


def measure_pool(environment, plugins: str) -> tuple[int, int, float]:
    """Return the failed streams, the failed quick requests, and the quick requests' p99."""
    url = add_driver(environment.url, "asyncpg")
    app = "benchmarks.speed.streaming_app:app"
    with Uvicorn(app, ROOT, "--log-level", "critical", DATABASE_URL=url, PLUGINS=plugins) as server:
        streams, quick = environment.resolve(send_load(server.port))
    durations = [response.seconds for response in quick]
    return (
        sum(not response.is_complete for response in streams),
        sum(not response.is_complete for response in quick),
        statistics.quantiles(durations, n=100, method="inclusive")[-1],
    )


@register_measurement("1,000 streams of 5 s on 10 connections: FastAPI under uvicorn")
def measure_streams(environment):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 4 * STREAM_COUNT), hard_limit))
    failed_streams, failed_quick, p99 = measure_pool(environment, "poolwarden")
    stock_failed_streams, stock_failed_quick, stock_p99 = measure_pool(environment, "")
    measured = f"{failed_streams} fail (stock: {stock_failed_streams})"
    yield Check("The streams", "none fails", measured, not failed_streams)
    measured = f"{p99 * 1000:,.0f} ms, {failed_quick} fail"
    measured += f" (stock: {stock_p99 * 1000:,.0f} ms, {stock_failed_quick} fail)"
    is_met = p99 < MAX_P99 and not failed_quick
    yield Check("A quick endpoint", f"p99 under {MAX_P99 * 1000:.0f} ms", measured, is_met)
