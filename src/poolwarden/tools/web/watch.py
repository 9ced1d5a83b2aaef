"""The backend of `watch --web`."""

import math
import time
from typing import Any

from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.tools.web.status import (
    Severity,
    Status,
    build_diagnosis_status,
    build_status,
    describe_errors,
    describe_queue,
)
from poolwarden.watch.client import Watcher
from poolwarden.watch.messages import (
    describe_detached,
    describe_detached_leaks,
    describe_ended_processes,
    describe_missing_pools,
    describe_reclaimed_leaks,
    get_leak_remedy,
)


class WatchBackend:
    def __init__(self, watcher: Watcher, interval: float) -> None:
        self._watcher = watcher
        self._interval = interval
        self._frame: dict[str, Any] = {}
        self._expires_at = -math.inf

    def get_setup(self, request: dict[str, Any]) -> dict[str, Any]:
        warning = "Ignored the URL's parameters: set the options on the command line."
        warnings = [warning] if request.get("query") else []
        return {"mode": "watch", "interval": self._interval, "warnings": warnings}

    def get_frame(self, request: dict[str, Any]) -> dict[str, Any]:
        """Poll the applications about once per interval, however many tabs are open."""
        if time.monotonic() >= self._expires_at:
            try:
                frame = self._watcher.poll_processes()
            except OSError as error:
                raise ValueError(str(error)) from None
            self._frame = frame | {
                "time": frame["sample"]["time"],
                "samples": [frame["sample"]],
                "status": _evaluate_status(frame),
                "notices": [*frame["problems"], *describe_ended_processes(frame["ended"])],
            }
            self._expires_at = time.monotonic() + self._interval * 0.9
        return self._frame

    def close_tab(self, request: dict[str, Any]) -> dict[str, Any]:
        return {}  # all tabs share one frame


def _evaluate_status(frame: PoolViewModel) -> Status:
    queue, errors = describe_queue(frame["waiters"]), describe_errors(frame["sample"]["errors"])
    if diagnosis := frame["diagnosis"]:
        location = f"Pool {diagnosis['pool']}, process {diagnosis['process']}."
        return build_diagnosis_status(diagnosis, location)
    if errors:
        return build_status("error", "Checkouts are failing", errors, queue)
    if frame["reclaimed"]:
        summary = describe_reclaimed_leaks(frame["reclaimed"])
        status = build_status("warning", "Connection leak, reclaimed", summary)
        status["remedy"] = get_leak_remedy(frame)
        return status
    if summary := describe_detached_leaks(frame):
        return build_status("warning", "Connection leak, survived", summary)
    if frame["problems"]:
        return build_status("warning", "A process cannot be read", *frame["problems"])
    if not frame["pools"]:
        severity: Severity = "warning" if frame["ended"] or frame["other_pools"] else "info"
        return build_status(severity, *describe_missing_pools(frame))
    if queue:
        return build_status(
            "info", "Busy", "No checkout is failing.", queue, describe_detached(frame)
        )
    summary = "No running pool is exhausted or has leaked a connection."
    return build_status("ok", "Nothing is wrong", summary, describe_detached(frame))
