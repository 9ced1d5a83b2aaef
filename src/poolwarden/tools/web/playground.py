"""The playground's backend. Each tab has its own simulation, and advances its clock."""

from dataclasses import asdict
from typing import Any, Final

from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.web.controls import (
    SLIDERS,
    SPEEDS,
    build_scenario,
    get_default_settings,
    get_default_speed,
)
from poolwarden.tools.web.query import parse_query
from poolwarden.tools.web.simulation_run import SimulationRun

_MAX_TAB_COUNT: Final = 64
_MAX_STEP: Final = 60  # simulated seconds
_DEFAULT_CHART_WINDOW: Final = 60


class PlaygroundBackend:
    def __init__(self) -> None:
        self._runs: dict[str, SimulationRun] = {}  # by tab ID, least recently used first

    def get_setup(self, request: dict[str, Any]) -> dict[str, Any]:
        return {
            "mode": "playground",
            "sliders": {key: asdict(slider) for key, slider in SLIDERS.items()},
            "speeds": SPEEDS,
            "presets": {
                name: {
                    "description": preset.description,
                    "settings": get_default_settings(preset),
                    "window": (
                        preset.duration if preset.database.idle_drop else _DEFAULT_CHART_WINDOW
                    ),
                    "speed": get_default_speed(preset),
                }
                for name, preset in PRESETS.items()
            },
            **parse_query(str(request.get("query", "")))._asdict(),
        }

    def get_frame(self, request: dict[str, Any]) -> dict[str, Any]:
        """Apply `settings` to the simulation of `tab`, and advance it by `seconds`.

        A new `run` value replaces that tab's simulation.
        """
        scenario, seconds = build_scenario(request.get("settings")), request.get("seconds", 0)
        if not isinstance(seconds, int | float) or not 0 <= seconds <= _MAX_STEP:
            raise ValueError(f"seconds must be from 0 to {_MAX_STEP}")
        tab_id, run_id = str(request.get("tab")), request.get("run")
        run = self._runs.pop(tab_id, None)
        if run is None or run.run_id != run_id or run.world.scenario.name != scenario.name:
            run = SimulationRun(scenario, run_id)
        else:
            run.apply_scenario(scenario, restart=bool(request.get("restart")))
        self._runs[tab_id] = run
        if len(self._runs) > _MAX_TAB_COUNT:
            del self._runs[next(iter(self._runs))]
        samples = [sample._asdict() for sample in run.advance_clock(seconds)]
        return run.build_frame() | {"samples": samples}

    def close_tab(self, request: dict[str, Any]) -> dict[str, Any]:
        self._runs.pop(str(request.get("tab")), None)
        return {}
