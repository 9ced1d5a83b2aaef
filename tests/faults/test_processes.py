"""Signals, forks, gevent and the end of the interpreter."""

import time

import pytest

from harness.waiting import await_until
from tests.contract.backends import only


@only("threads", "-dbapi")  # a callable cannot be passed to a program
@pytest.mark.parametrize("raised", ["KeyboardInterrupt", "TimeoutError"])
def test_capacity_survives_an_exception_from_a_signal_handler_at_any_moment(program, raised):
    assert program("interrupts", raised) == {"wrong answers": 0, "stalls": 0}


@only("asyncio", "postgres")
@pytest.mark.parametrize("raised", ["KeyboardInterrupt", "TimeoutError"])
def test_capacity_survives_signal_handler_exception_on_running_event_loop(program, raised):
    assert program("loop_interrupts", raised) == {"wrong answers": 0}


@only("server", "-psycopg2")  # which waits in C, where Python's signal handlers cannot run
async def test_ctrl_c_stops_the_query_on_the_server(db, program):
    assert program("ctrl_c", db.sleep(30)) == "interrupted"
    await await_until(lambda: not db.outside.sessions())


@only("server")
def test_forked_child_opens_own_connections_and_leaves_parents_open(db, program):
    report = program("forking", db.outside.session_id)
    assert report["child"]["session"] != report["before"] == report["after"]
    assert report["child"]["inherited handle"] == "ConnectionReleased"
    assert (db.ids(), report["opened"]) == ([1], 2)


@only("sqlite", "threads")
def test_forked_child_does_not_roll_back_its_parents_sqlite_transaction(db, program):
    report = program("forking", "SELECT count(*) FROM items")
    assert report["child"] == {"session": 0, "inherited handle": "ConnectionReleased"}
    assert (db.ids(), report["opened"]) == ([1], 2)


@only("server", "threads", "-psycopg2")  # which needs psycogreen
async def test_gevent_patched_late_is_served_and_a_half_read_connection_discarded(db, program):
    report = program("greenlets", db.backend.connection_type.__module__, db.outside.sleep)
    assert report["waiters"] == ["served"] * 3
    assert report["beats during a query"] >= 3
    assert (report["next answer"], report["opened"]) == ("mine", 2)
    assert report["seconds"] < 5
    await await_until(lambda: not db.outside.sleeping())


@only("server")
def test_interpreter_exits_though_the_pool_is_open_and_the_network_stalled(program):
    last_line_ran_at = program("careless_exit")
    assert time.time() - last_line_ran_at < 8
