"""Detects watched processes that have ended."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Final

from poolwarden.diagnosis.view_model import PoolViewModel
from poolwarden.watch.socket_directory import process_exists

# A live agent recreates a deleted socket within 2 s. A PID that still exists after this timeout
# is a zombie, or belongs to an unrelated process because the agent ran in a container.
_MISSING_SOCKET_TIMEOUT: Final = 5.0
_RETENTION_TIME: Final = 60.0


class ProcessTracker:
    def __init__(self) -> None:
        self._pool_names: dict[int, list[str]] = {}  # by PID
        self._last_seen_at: dict[int, float] = {}
        self._ended: dict[int, tuple[float, PoolViewModel]] = {}  # in order of detection

    def update_processes(
        self, pools: Sequence[PoolViewModel], listening_pids: Collection[int], now: float
    ) -> list[PoolViewModel]:
        """Return a row for each ended process, latest first.

        A row expires after `_RETENTION_TIME`, but only while there are `pools` to show instead.
        """
        names: dict[int, set[str]] = defaultdict(set)
        for pool in pools:
            names[pool["process"]].add(pool["name"])
        self._pool_names |= {pid: sorted(pool_names) for pid, pool_names in names.items()}
        for pid in list(self._pool_names):
            if pid in listening_pids:
                self._last_seen_at[pid] = now
            elif now - self._last_seen_at[pid] > _MISSING_SOCKET_TIMEOUT or not process_exists(pid):
                del self._last_seen_at[pid]
                row = {"process": pid, "pools": self._pool_names.pop(pid)}
                self._ended[pid] = now, row | {"ended_at": time.strftime("%H:%M:%S")}
        self._ended = {
            pid: (detected_at, row)
            for pid, (detected_at, row) in self._ended.items()
            if pid not in listening_pids and (not pools or now - detected_at < _RETENTION_TIME)
        }
        return [row for _, row in reversed(self._ended.values())]
