"""Translates a diagnosis's remedy into a change of the playground's settings."""

from typing import Any, Final

from poolwarden.diagnosis.erlang import recommend_size
from poolwarden.snapshot import Diagnosis
from poolwarden.tools.simulation.scenario import Scenario
from poolwarden.tools.web.controls import SLIDERS

type Fix = dict[str, Any]


def _build_fix(label: str, *, restart: bool = False, **settings: object) -> Fix:
    return {"label": label, "settings": settings, "restart": restart}


LEAK_FIX: Final = _build_fix("Use a with block, and redeploy", leak=0, restart=True)
IDLE_HOLD_FIX: Final = _build_fix("Release before the call", outside=0)


def suggest_fix(diagnosis: Diagnosis, scenario: Scenario) -> Fix | None:
    """Return None if no setting expresses the remedy."""
    traffic, is_unprotected = scenario.traffic[0], not scenario.protected
    min_hold_ms = SLIDERS["hold"].minimum
    match diagnosis.cause:
        case "leak":
            return LEAK_FIX
        case "held_idle" if traffic.outside:
            return IDLE_HOLD_FIX
        case "slow_query" if diagnosis.findings[0].site != traffic.site:
            if is_unprotected:
                return _build_fix("Give the batch a lane", protected=True)
            lane_size = sum(lane.max_size or 0 for lane in scenario.pool.lanes.values())
            load = scenario.get_load(traffic)
            return _suggest_max_size(lane_size + recommend_size(load), scenario)
        case "slow_query" if traffic.hold > min_hold_ms / 1000:
            return _build_fix(f"Make the query take {min_hold_ms} ms", hold=min_hold_ms)
        case "undersized":
            return _suggest_max_size(diagnosis.recommended_size or 0, scenario)
        case "server_full" if is_unprotected:
            return _build_fix("Share a budget", protected=True)
        case "unreachable" if is_unprotected:
            return _build_fix("Turn on keepalive and checks", protected=True)
    return None


def _suggest_max_size(required_size: int, scenario: Scenario) -> Fix | None:
    size = min(required_size, SLIDERS["max_size"].maximum)
    if size <= scenario.pool.max_size:
        return None
    return _build_fix(f"Raise the maximum size to {size}", max_size=size)
