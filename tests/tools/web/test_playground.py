"""The playground's backend, without a browser."""

import random

import pytest

from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.web.controls import SLIDERS, get_default_settings
from poolwarden.tools.web.playground import PlaygroundBackend

API_CALL_SITE = "shop/orders.py:31"


class Tab:
    def __init__(self, preset, backend=None, tab_id="tab", **changes):
        self.backend = backend or PlaygroundBackend()
        self.settings = get_default_settings(PRESETS[preset]) | changes
        self.identity = {"tab": tab_id, "run": 0}
        self.samples = []

    def get_frame(self, seconds=0.25, restart=False):
        request = {"settings": self.settings, "seconds": seconds, "restart": restart}
        frame = self.backend.get_frame(request | self.identity)
        self.samples += frame["samples"]
        self.assert_status_matches_figures(frame)
        return frame

    def collect_frames(self, duration):
        frames = [self.get_frame(0)]
        while frames[-1]["time"] < frames[0]["time"] + duration:
            frames.append(self.get_frame())
        return frames

    def assert_status_matches_figures(self, frame):
        status, pools = frame["status"], frame["pools"]
        waiting = sum(pool["waiting"] for pool in pools)
        errors = self.samples[-1]["errors"] if self.samples else 0
        has_lost = any(row["state"] in ("leaked", "dead") for row in frame["holders"])
        if status["severity"] == "ok":
            assert (waiting, errors, has_lost) == (0, 0, False)
        elif status["severity"] == "info":
            assert (errors, has_lost) == (0, False)
            assert all(row["longest"] < 0.25 for row in frame["waiters"])
        elif status["severity"] == "error":
            assert waiting or errors or has_lost or any(pool["shedding"] for pool in pools)
        api_rows = [row for row in frame["waiters"] if row["site"] == API_CALL_SITE]
        if "Only lane" in status["summary"]:
            assert api_rows == []
        if "contained" in status["headline"]:
            assert all(row["count"] <= pools[0]["max_size"] for row in api_rows)


def list_headlines(frames):
    return [frame["status"]["headline"] for frame in frames]


def test_storm_is_not_contained_while_api_requests_queue():
    tab = Tab("slow-query-storm", protected=True, max_size=5)
    frame = tab.collect_frames(13)[-1]
    assert frame["status"]["headline"] == "Slow queries"
    [row] = [row for row in frame["waiters"] if row["site"] == API_CALL_SITE]
    assert f"{row['count']} api requests waiting" in frame["status"]["summary"]
    tab.settings |= frame["fix"]["settings"]
    assert list_headlines(tab.collect_frames(3))[-1] == "Slow queries, contained"


def test_status_reports_queue_before_diagnosis_exists():
    headlines = list_headlines(Tab("undersized").collect_frames(5))
    assert list(dict.fromkeys(headlines[2:])) == ["Requests are queueing", "Pool too small"]


@pytest.mark.parametrize("fix_time", [5, 9, 14])
@pytest.mark.parametrize(
    ("preset", "changes"),
    [("external-call", {}), ("undersized", {}), ("leak", {}), ("normal", {"hold": 2000})],
)
def test_correct_fix_leads_to_recovery_without_another_diagnosis(preset, changes, fix_time):
    tab = Tab(preset, writes_first=True, **changes)
    fix = tab.collect_frames(fix_time)[-1]["fix"]
    tab.settings |= fix["settings"]
    tab.get_frame(0, restart=fix["restart"])
    headlines = list_headlines(tab.collect_frames(15))
    assert headlines[0] == "Recovering"
    assert set(headlines) <= {"Recovering", "Busy", "Nothing is wrong"}
    assert headlines[-1] != "Recovering"


@pytest.mark.parametrize(
    ("preset", "headline"), [("leak", "Connection leak"), ("external-call", "Held while idle")]
)
def test_reading_holder_is_survived_until_it_writes_first(preset, headline):
    tab = Tab(preset)
    frame = tab.collect_frames(30)[-1]
    assert frame["status"]["headline"] == f"{headline}, survived"
    assert frame["pools"][0]["detached"] > 0
    assert not any(sample["errors"] for sample in tab.samples)
    tab.settings["writes_first"] = True
    assert list_headlines(tab.collect_frames(30))[-1] == headline
    assert any(sample["errors"] for sample in tab.samples)


@pytest.mark.parametrize("preset", ["leak", "external-call"])
def test_fix_for_survived_fault_clears_its_status(preset):
    tab = Tab(preset)
    fix = tab.collect_frames(20)[-1]["fix"]
    tab.settings |= fix["settings"]
    tab.get_frame(0, restart=fix["restart"])
    assert list_headlines(tab.collect_frames(10))[-1] == "Nothing is wrong"


def test_insufficient_fix_keeps_diagnosis():
    tab = Tab("undersized")
    tab.collect_frames(5)
    tab.settings["max_size"] = 12
    assert set(list_headlines(tab.collect_frames(4))) == {"Pool too small"}


@pytest.mark.parametrize("preset", PRESETS)
def test_status_matches_figures_under_random_slider_changes(preset):
    generator, tab = random.Random(preset), Tab(preset)
    severities = set()
    for _ in range(5):
        severities |= {frame["status"]["severity"] for frame in tab.collect_frames(5)}
        key = generator.choice(["max_size", "timeout", "hold", "outside", "leak"])
        minimum = 10 if key == "max_size" else SLIDERS[key].minimum
        tab.settings[key] = generator.randint(minimum, SLIDERS[key].maximum)
    assert len(severities) > 1


def test_samples_are_identical_at_any_speed():
    def collect_samples(step):
        tab = Tab("normal")
        while len(tab.samples) < 20:
            tab.get_frame(step)
        return tab.samples[:20]

    assert collect_samples(0.3) == collect_samples(7)


def test_resets_and_reloads_do_not_evict_another_tab():
    backend = PlaygroundBackend()
    paused_tab, other_tab = Tab("leak", backend, "paused"), Tab("normal", backend, "other")
    paused_at = paused_tab.get_frame(2)["time"]
    for index in range(100):
        other_tab.identity["run"] = index
        assert other_tab.get_frame(0.5)["time"] == 0.5
        Tab("normal", backend, index).get_frame(0)
        backend.close_tab({"tab": index})
    assert paused_tab.get_frame(0)["time"] == paused_at > 0
