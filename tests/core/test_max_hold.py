import math

import pytest

from poolwarden.core.max_hold import get_end_time
from poolwarden.core.slots import IN_USE, CheckoutRecord, Slot, SlotState

ACQUIRED_AT, MAX_HOLD = 0.0, 30.0


def create_slot(state=IN_USE):
    return Slot(state=state, checkout=CheckoutRecord(acquired_at=ACQUIRED_AT))


def fail_if_called(slot, now):
    pytest.fail("get_pin was called")


def test_hold_shorter_than_max_hold_is_not_inspected():
    assert get_end_time(create_slot(), MAX_HOLD, 29.9, fail_if_called) == 30


@pytest.mark.parametrize("state", [state for state in SlotState if state is not IN_USE])
def test_slot_without_holder_is_never_ended(state):
    assert get_end_time(create_slot(state), MAX_HOLD, 100, fail_if_called) == math.inf


@pytest.mark.parametrize(
    ("pin", "now", "expected"),
    [
        (("none", None), 100, math.inf),
        (("session", None), 30, 30),
        (("session", None), 100, 100),
        (("call", 90.0), 100, 120),
        (("call", 60.0), 100, 90),
        (("call", 0.0), 100, 30),  # the simulator's clock starts at zero
        (("call", None), 100, 100.05),
    ],
)
def test_end_time_of_hold_past_max_hold_depends_on_its_pin(pin, now, expected):
    assert get_end_time(create_slot(), MAX_HOLD, now, lambda *_: pin) == pytest.approx(expected)
