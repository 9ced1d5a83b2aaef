"""The page, in headless Firefox."""

from pathlib import Path

import pytest

from harness.browser import serve_page
from harness.firefox import launch_firefox
from harness.waiting import wait_until

LAYOUT_CHECK = Path(__file__).with_name("layout.js").read_text()


@pytest.fixture(scope="module")
def firefox():
    with launch_firefox() as firefox:
        yield firefox


@pytest.fixture
def page(firefox):
    firefox.errors.clear()
    firefox.set_viewport(1360, 900)
    yield firefox
    firefox.open_url("about:blank")
    assert firefox.errors == []


def test_preset_is_diagnosed_fixed_and_reset(page, playground_url):
    page.open_url(f"{playground_url}preset=Leak&speed=20&seed=4&writes_first")
    page.wait_for_text("#notice", "Ignored seed=4")
    page.wait_for_text("#evidence", "shop/cart.py:57")
    wait_until(lambda: page.evaluate("document.querySelectorAll('.plot .trace').length") == 8)
    page.click("#pause")
    page.click("#fix")
    page.wait_for_text("#description", "leak probability 0% (was 20%)")
    page.wait_for_text("#headline", "Nothing is wrong")
    page.click("#reset")
    page.wait_for_text("#headline", "Connection leak, survived")


def test_layout_fits_narrow_viewports_and_theme_survives_reload(page, playground_url):
    page.open_url(f"{playground_url}?preset=fleet&speed=20&hold=2s&max_size=50")
    page.wait_for_text("#errors", ",")
    page.click("#pause")
    for width in (320, 390):
        page.set_viewport(width, 700)
        wait_until(lambda: page.evaluate(LAYOUT_CHECK) == [])  # charts resize asynchronously
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(244, 246, 249)"
    page.click("#theme")
    page.reload()
    assert page.evaluate(background) == "rgb(13, 17, 23)"


def test_watch_page_reconnects_after_restart_and_shows_reclaimed_leaks(page, start_application):
    start_application("dropping")
    with serve_page("watch", "--web", "--interval", "200ms", "--pool", "shp") as url:
        page.open_url(url)
        page.wait_for_text("#headline", "No pool is named 'shp'")
        page.wait_for_text("#summary", "'shop'")
    page.wait_for_text("#headline", "Disconnected")
    with serve_page("watch", "--web", "--interval", "200ms", "--pool", "shop") as restarted_url:
        assert restarted_url == url
        page.wait_for_text("#summary", "reclaimed 3 connections")
        assert page.get_text("#headline") == "Connection leak, reclaimed"
        assert "with block" in page.get_text("#remedy")
        assert "applications.py:" in page.get_text("#rows")
        assert page.evaluate("document.querySelector('#notice').hidden")
