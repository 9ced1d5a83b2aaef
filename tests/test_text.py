import pytest

from poolwarden.text import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("20ms", 0.02), (" 1.5 S", 1.5), ("5min", 300), (".5h", 1800), ("0", 0)]
)
def test_durations_are_read_as_typed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["20", "", "-1s", "1,5s", "nan", "3 weeks", "1e9s"])
def test_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match=r"unit|duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.02, "20 ms"), (0.9999, "1 s"), (350, "350 s"), (1800, "30 min")]
)
def test_durations_are_shown_in_a_natural_unit(seconds, text):
    assert format_duration(seconds) == text
