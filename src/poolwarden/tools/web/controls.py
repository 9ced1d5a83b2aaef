"""The playground's settings, and their conversion to and from a scenario."""

from dataclasses import dataclass
from typing import Any, Final

from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.simulation.scenario import Scenario

type Settings = dict[str, Any]  # `preset`, two switches, and an integer for each slider


@dataclass(frozen=True)
class Slider:
    label: str
    group: str
    minimum: int
    maximum: int
    unit: str = ""
    step: int = 1


SLIDERS: Final = {
    "min_size": Slider("Minimum size", "Pool", 1, 10),
    "max_size": Slider("Maximum size", "Pool", 5, 50),
    "timeout": Slider("Checkout timeout", "Pool", 1, 30, "s"),
    "idle_timeout": Slider("Idle timeout", "Pool", 10, 120, "s"),
    "rate": Slider("Request rate", "Application", 1, 500, "/s"),
    "hold": Slider("Query time", "Application", 50, 5000, "ms", 10),
    "outside": Slider("Time outside SQL", "Application", 0, 5000, "ms", 10),
    "leak": Slider("Leak probability", "Application", 0, 100, "%"),
}
SPEEDS: Final = (0.25, 1, 5, 20, 60)  # simulated seconds per real second
# The protections prevent these presets' failures, so they start with protections off.
_UNPROTECTED_PRESETS: Final = ("slow-query-storm", "idle-drop", "fleet")


def _get_scale_factors(scenario: Scenario) -> dict[str, float]:
    """Return the scenario value of one unit of each slider. `rate` is per instance."""
    factors = {"hold": 0.001, "outside": 0.001, "leak": 0.01, "rate": scenario.instances}
    return dict.fromkeys(SLIDERS, 1) | factors


def get_default_settings(preset: Scenario) -> Settings:
    values = vars(preset.pool) | vars(preset.traffic[0])
    factors = _get_scale_factors(preset)
    sliders = {key: round(values[key] / factor) for key, factor in factors.items()}
    return {
        "preset": preset.name,
        "protected": preset.name not in _UNPROTECTED_PRESETS,
        **sliders,
        "writes_first": preset.traffic[0].writes_first,
    }


def get_default_speed(preset: Scenario) -> float:
    return 20 if preset.database.idle_drop else 1


def build_scenario(settings: object) -> Scenario:
    if not isinstance(settings, dict) or str(settings.get("preset")) not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}")
    for key, slider in SLIDERS.items():
        value = settings.get(key)
        if type(value) is not int or not slider.minimum <= value <= slider.maximum:
            raise ValueError(f"{key} must be an integer from {slider.minimum} to {slider.maximum}")
    preset = PRESETS[settings["preset"]]
    changes = {key: settings[key] * factor for key, factor in _get_scale_factors(preset).items()}
    switches = {key: bool(settings.get(key)) for key in ("protected", "writes_first")}
    return preset.replace_fields(**switches, **changes)
