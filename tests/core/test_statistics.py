from poolwarden.core.statistics import LONGEST_WINDOW
from tests.core.virtual import VirtualPool


def test_history_discards_long_holds_older_than_its_window():
    pool = VirtualPool(1)
    pool.add_workers(1, 0.3)
    history = pool.run_until(100).state_machine.lanes["default"].history
    assert len(history.long_holds) == 1 + int(LONGEST_WINDOW / 0.3)
    assert history.long_count == int(100 / 0.3)
