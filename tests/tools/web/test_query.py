import pytest

from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.web.controls import build_scenario, get_default_settings
from poolwarden.tools.web.query import parse_query

DEFAULTS = get_default_settings(PRESETS["normal"])


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", {}),
        ("protected=false", {"protected": False}),
        ("protections=OFF", {"protected": False}),
        ("preset=fleet&protected=on", {"preset": "fleet", "protected": True}),
        ("preset=Leak", {"preset": "leak", "leak": 20}),
        ("leak", {"preset": "leak"}),
        ("preset=Slow_Query+storm", {"preset": "slow-query-storm"}),
        ("preset=leak?max_size=7", {"preset": "leak", "max_size": 7}),
        ("writes-first", {"writes_first": True}),
        ("writes_first=off", {}),
        ("leak=0.2", {"leak": 20}),
        ("leak=0.07", {"leak": 7}),
        ("leak=1.0", {"leak": 100}),
        ("leak=20", {"leak": 20}),
        ("leak=1%", {"leak": 1}),
        ("leak=20%25", {"leak": 20}),
        ("hold=1s", {"hold": 1000}),
        ("hold=800", {"hold": 800}),
        ("timeout=2000ms&idle-timeout=1min", {"timeout": 2, "idle_timeout": 60}),
        ("--Max-Size=20&rate=100/s", {"max_size": 20, "rate": 100}),
    ],
)
def test_accepted_spelling_sets_value_without_warning(query, expected):
    settings, _, warnings = parse_query(query)
    assert settings == get_default_settings(PRESETS[expected.get("preset", "normal")]) | expected
    assert warnings == []


@pytest.mark.parametrize(
    ("query", "expected", "warning"),
    [
        ("preset=leek", {}, "Ignored preset=leek: the presets are normal,"),
        ("maxsize=20", {}, "Ignored maxsize=20: no such setting; is it max_size?"),
        ("seed=4", {}, "Ignored seed=4: only poolwarden simulate"),
        ("timeout=soon", {}, "Ignored timeout=soon: 'soon' is not a duration"),
        ("rate=nan", {}, "Ignored rate=nan: expected a number"),
        ("protections=both", {}, "Ignored protections=both: expected on or off"),
        ("protected=", {}, "Ignored protected: expected on or off"),
        ("speed=3", {}, "Ignored speed=3: the speeds are"),
        ("rate=5&rate=6", {"rate": 6}, "Ignored rate=5: rate=6 overrides it"),
        ("hold=20ms", {"hold": 50}, "Changed hold=20ms to 50 ms"),
        ("max_size=1e300", {"max_size": 50}, "Changed max_size=1e300 to 50"),
        ("timeout=1.4s", {"timeout": 1}, "Changed timeout=1.4s to 1 s"),
        ("leak=1", {"leak": 100}, "Read leak=1 as 100%"),
        ("min_size=9&max_size=5", {"min_size": 5, "max_size": 5}, "Lowered min_size=9"),
    ],
)
def test_ignored_or_adjusted_parameter_produces_warning(query, expected, warning):
    settings, _, [actual] = parse_query(query)
    assert settings == DEFAULTS | expected
    assert actual.startswith(warning)
    build_scenario(settings)


def test_speed_defaults_to_preset_speed():
    assert [parse_query(query).speed for query in ("", "idle-drop", "speed=5x")] == [1, 20, 5]
