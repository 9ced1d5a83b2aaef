"""Turns the checker's findings into failures of the test that caused them."""

from collections.abc import Generator
from typing import Any, Final, get_args

import pytest

from poolwarden.adapter_api.inspection import add_listener, remove_listener
from poolwarden.pytest_plugin.checker import ActiveFixture, Check, Checker
from poolwarden.pytest_plugin.instrumentation import install_wrappers

_CHECKS: Final = get_args(Check.__value__)
_FAILED: Final = pytest.StashKey[bool]()

type Wrapper = Generator[None, Any, Any]


class Hooks:
    def __init__(self, config: pytest.Config) -> None:
        self._checker = Checker()
        patches = pytest.MonkeyPatch()
        config.add_cleanup(patches.undo)
        install_wrappers(self._checker, patches)
        add_listener(self._checker)
        config.add_cleanup(lambda: remove_listener(self._checker))

    def pytest_report_header(self) -> str:
        return "poolwarden: checking for leaks, nested checkouts and network I/O in transactions"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        is_distributed = terminalreporter.config.pluginmanager.has_plugin("dsession")  # xdist
        if not self._checker.has_seen_checkout and not is_distributed:
            terminalreporter.write_line(
                "poolwarden: nothing was checked, because no test used a poolwarden pool",
                yellow=True,
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._checker.scope = item
        result = yield
        _get_allowed_checks(item)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Wrapper:
        checker = self._checker
        outer = checker.scope, checker.in_fixture
        checker.scope, checker.in_fixture = request.node, True
        try:
            value = yield
        finally:
            checker.scope, checker.in_fixture = outer
        checker.fixtures[fixturedef] = ActiveFixture(request.node, value, fixturedef.func)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._checker.fixtures.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Wrapper:
        self._checker.exempt_open_transactions()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Wrapper:
        try:
            return (yield)
        finally:
            # After teardown, since a fixture may release what its test acquired.
            self._checker.find_held(
                {*item.listchain()} - {*(nextitem.listchain() if nextitem else ())}
            )
            self._checker.scope = None

    # Innermost, so that `xfail` and other plugins see the outcome that is decided here.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        if call.when == "setup":
            item.stash[_FAILED] = call.excinfo is not None
            return (yield)
        if call.when == "call":
            self._checker.find_dropped(item)
            item.stash[_FAILED] = call.excinfo is not None
        findings = self._checker.take_findings()
        allowed = (
            _get_allowed_checks(item) if call.when == "call" or not item.stash[_FAILED] else _CHECKS
        )
        text = "\n\n".join(text for check, text in findings if check not in allowed)
        if text and call.excinfo is None:
            failed = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when)
            call.excinfo = failed.excinfo
        elif text:
            item.add_report_section(call.when, "poolwarden", text)
        return (yield)


def _get_allowed_checks(item: pytest.Item) -> set[str]:
    allowed: set[str] = set()
    for mark in item.iter_markers("poolwarden_allow"):
        invalid = [repr(arg) for arg in mark.args if arg not in _CHECKS]
        if invalid := invalid + [f"{name}=" for name in mark.kwargs if name != "reason"]:
            checks = ", ".join(map(repr, _CHECKS))
            pytest.fail(f"poolwarden_allow takes {checks} and reason=, not {invalid[0]}", False)
        allowed.update(mark.args or _CHECKS)
    return allowed
