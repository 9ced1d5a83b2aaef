"""The page, in headless Chromium."""

import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.browser import launch_chromium, serve_page
from harness.waiting import wait_until

expect.set_options(timeout=30_000)
LAYOUT_CHECK = Path(__file__).with_name("layout.js").read_text()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test if the page logs an error or sends a request to another host."""
    page, errors = browser.new_page(viewport={"width": 1360, "height": 900}), []
    page.on("pageerror", errors.append)
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or errors.append(r.url))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def without_charts(page):
    """Plotly accounts for most of the browser's CPU time. Other tests cover the charts."""
    page.route("**/plotly.min.js", lambda r: r.fulfill(body="", content_type="text/javascript"))


def expect_cause(page, cause):
    expect(page.locator("#diagnosis")).to_have_attribute("data-cause", cause)


def get_clock_seconds(page):
    minutes, rest = page.locator("#clock").inner_text().split(":")
    return int(minutes) * 60 + int(rest)


def wait_for_clock(page, duration):
    expect(page.locator("#clock")).to_contain_text(":")
    end = get_clock_seconds(page) + duration
    while get_clock_seconds(page) < end:
        page.wait_for_timeout(50)


@pytest.mark.usefixtures("without_charts")
def test_each_preset_is_diagnosed_and_fixed_by_button(page, playground_url):
    page.goto(playground_url)
    for preset, cause, state, evidence, fix in [
        ("Leak", "leak", "leaked", "shop/cart.py:57", "Use a with block"),
        ("Undersized", "undersized", "sql", "requests a second", "Raise the maximum size"),
        ("External call", "held_idle", "held", "charge_card", "Release before the call"),
        ("Fleet", "server_full", "waiting", "too many clients", "Share a budget"),
        ("Idle drop", "unreachable", "dead", "350 s", "Turn on keepalive"),
        ("Slow-query storm", "slow_query", "sql", "shop/reports.py:12", "Give the batch a lane"),
    ]:
        page.get_by_role("button", name=preset).click()
        if cause in ("leak", "held_idle"):
            page.get_by_label("Writes first").check()
        # The storm lasts 20 s, which must leave a slow machine time to click.
        speed = {"Idle drop": "60", "Slow-query storm": "5"}.get(preset, "20")
        page.get_by_label("Speed").select_option(speed)
        expect_cause(page, cause)
        expect(page.locator(f"#pools .{state}").first).to_be_visible()
        expect(page.locator("#evidence")).to_contain_text(evidence)
        expect(page.locator(f"#rows .{state}").first).to_be_visible()
        if preset == "Fleet":
            expect(page.locator("#pools .unhealthy").last).to_contain_text("Instance 10")
        page.get_by_role("button", name=fix).click()
        if cause == "slow_query":
            expect(page.locator("#headline")).to_have_text("Slow queries, contained")
        else:
            expect_cause(page, "none")
        wait_for_clock(page, 6)
        expect(page.locator("#errors")).to_have_text("0")
    page.get_by_role("button", name="Normal").click()
    page.get_by_label("Speed").select_option("60")
    wait_for_clock(page, 30)
    expect(page.locator("#headline")).to_have_text("Nothing is wrong")


def test_sliders_change_running_simulation(page, playground_url):
    page.goto(f"{playground_url}?speed=20")
    wait_for_clock(page, 5)
    before = get_clock_seconds(page)
    page.get_by_label("Query time").fill("2000")
    expect_cause(page, "slow_query")
    expect(page.locator("#pools .waiting").first).to_be_visible()
    page.get_by_label("Request rate").fill("1")
    page.get_by_label("Maximum size").fill("30")
    expect(page.locator("#pools .cells .cell")).to_have_count(30)
    expect_cause(page, "none")
    expect(page.locator("#pools .waiting")).to_have_count(0)
    page.get_by_label("Query time").fill("50")
    page.get_by_label("Idle timeout").fill("10")
    page.get_by_label("Minimum size").fill("4")
    expect(page.locator("#pools .unopened")).to_have_count(26)
    page.get_by_label("Checkout timeout").fill("30")
    page.get_by_label("Request rate").fill("20")
    page.get_by_label("Writes first").check()
    page.get_by_label("Leak probability").fill("100")
    expect_cause(page, "leak")
    # With the first timeout of 5 s, no more than about 100 would ever wait.
    expect(page.locator("#waiting")).to_have_text(re.compile(r"[3-6]\d\d"))
    assert get_clock_seconds(page) > before
    expect(page.locator(".plot .scatterlayer .trace")).to_have_count(8)


@pytest.mark.usefixtures("without_charts")
def test_url_reflects_keyboard_changes_and_survives_reload(page, playground_url):
    page.goto(f"{playground_url}?preset=leak&hold=99999&timeout=soon&min_size=9")
    expect(page.get_by_label("Query time")).to_have_value("5000")
    expect(page.get_by_role("alert")).to_contain_text("Changed hold=99999 to 5000 ms")
    expect(page.get_by_role("alert")).to_contain_text("Ignored timeout=soon")
    page.get_by_label("Protections").press("Space")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    page.get_by_label("Leak probability").press("End")
    expected = "?preset=leak&protections=off&min_size=5&max_size=5&hold=5000ms&leak=1.0"
    expect(page).to_have_url(playground_url + expected)
    page.reload()
    expect(page.get_by_label("Maximum size")).to_have_value("5")
    expect(page.get_by_label("Leak probability")).to_have_value("100")
    expect(page.get_by_label("Protections")).not_to_be_checked()
    expect(page.locator("#clock")).to_contain_text(":")
    expect(page.locator("#notice")).to_be_hidden()


@pytest.mark.usefixtures("without_charts")
def test_pause_stops_clock_and_reset_restarts_it(page, playground_url):
    page.goto(f"{playground_url}?preset=leak&speed=60&writes_first")
    expect(page.locator("#pools .leaked")).to_have_count(10)
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Reset").click()
    expect(page.locator("#pools .leaked")).to_have_count(0)
    page.get_by_label("Writes first").check()
    page.get_by_label("Maximum size").fill("7")
    expect(page.locator("#pools .cells .cell")).to_have_count(7)
    assert get_clock_seconds(page) == 0
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#pools .leaked")).to_have_count(7)


@pytest.mark.usefixtures("without_charts")
def test_fix_updates_description_and_reset_restores_preset(page, playground_url):
    page.goto(f"{playground_url}preset=External-Call&speed=20")
    description, note = page.locator("#description"), page.get_by_text("Load shedding overrides")
    expect(description).to_contain_text("calls a payment service")
    expect(page.locator("#headline")).to_have_text("Held while idle, survived")
    expect(page.locator("#rows .detached")).to_be_visible()
    expect(page.locator("#errors")).to_have_text("0")
    page.get_by_label("Writes first").check()
    expect(note).to_be_visible()
    expect(page.locator("#evidence")).to_contain_text("pinned by an uncommitted write")
    expect(page).to_have_url(f"{playground_url}?preset=external-call&writes_first=on&speed=20")
    page.get_by_role("button", name="Release before the call").click()
    expect(description).to_have_text(
        "Changed from the preset: time outside SQL 0 ms (was 800 ms), writes first on."
    )
    expect(page.locator("#headline")).to_have_text("Nothing is wrong")
    expect(note).to_be_hidden()
    page.get_by_role("button", name="Reset").click()
    expect(description).to_contain_text("calls a payment service")
    expect(page.locator("#headline")).to_have_text("Held while idle, survived")
    expect(page).to_have_url(f"{playground_url}?preset=external-call&speed=20")


@pytest.mark.usefixtures("without_charts")
def test_resets_in_one_tab_do_not_restart_another(page, browser, playground_url):
    page.goto(f"{playground_url}?preset=leak&speed=60")
    wait_for_clock(page, 60)
    page.get_by_role("button", name="Pause").click()
    with browser.new_page() as other_page:
        other_page.route("**/plotly.min.js", lambda route: route.abort())
        other_page.goto(playground_url)
        for _ in range(18):
            with other_page.expect_response("**/api/frame"):
                other_page.locator("#reset").dispatch_event("click")
    page.get_by_label("Maximum size").fill("12")
    expect(page.locator("#pools .cells .cell")).to_have_count(12)
    assert get_clock_seconds(page) >= 60


def test_layout_fits_narrow_viewports_and_theme_survives_reload(page, playground_url):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{playground_url}?preset=fleet&speed=20&hold=2s&max_size=50")
    expect(page.locator("#errors")).to_contain_text(",")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator(".plot .scatterlayer")).to_have_count(4)
    for width in (320, 360, 390, 480, 720, 1180):
        page.set_viewport_size({"width": width, "height": 700})
        wait_until(lambda: page.evaluate(LAYOUT_CHECK) == [])  # charts resize asynchronously
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 246, 249)")


@pytest.mark.usefixtures("without_charts")
def test_longest_state_name_fits_narrowest_viewport(page, playground_url):
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(f"{playground_url}?preset=leak&speed=20")
    expect(page.locator("#rows")).to_contain_text("Leaked, detached")
    assert page.evaluate(LAYOUT_CHECK) == []


def test_watch_page_escapes_text_and_reports_process_state(page, start_application):
    with serve_page("watch", "--web", "--interval", "200ms") as url:
        page.goto(url)
        expect(page.locator("#headline")).to_have_text("Waiting for a pool")
        process = start_application("markup")
        expect_cause(page, "leak")
        title = f"<img src=x onerror=alert(1)> [bold] · process {process.pid}"
        expect(page.locator("#pools h3")).to_have_text(title)
        expect(page.locator("#rows")).to_contain_text('SELECT ? AS "<b>')
        expect(page.locator("#evidence")).to_contain_text("<i>")
        assert page.locator("main img, #rows b, #evidence i").count() == 0
        assert page.locator("main :is(input, button):visible").count() == 0
        process.communicate()
        expect(page.locator("#headline")).to_have_text("The process has ended")
        expect(page.get_by_role("alert")).to_contain_text(f"Process {process.pid} (<img")
        process = start_application("healthy")
        expect(page.locator("#headline")).to_have_text("Nothing is wrong")
        process.send_signal(signal.SIGSTOP)
        expect(page.locator("#headline")).to_have_text("A process cannot be read")
        page.goto("about:blank")
