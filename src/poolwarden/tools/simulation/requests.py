"""A simulated request, the options that apply to it, and its checkout."""

from dataclasses import dataclass

from poolwarden.config import DEFAULT_LANE, UNSET, Config, convert_none_to_inf
from poolwarden.core.lanes import Lanes
from poolwarden.tools.simulation.outcomes import Outcomes
from poolwarden.tools.simulation.scenario import Traffic
from poolwarden.tools.simulation.server import Connection


class Route:
    """The lane and timeouts that apply to one kind of traffic, and its outcomes."""

    def __init__(self, traffic: Traffic, config: Config, outcomes: Outcomes) -> None:
        self.traffic = traffic
        self.outcomes = outcomes
        self.lane = traffic.lane if traffic.lane in config.lanes else DEFAULT_LANE
        lane = Lanes(config)[self.lane]
        self.timeout = convert_none_to_inf(lane.timeout)
        lane_timeout = lane.statement_timeout
        self.statement_timeout = convert_none_to_inf(
            config.statement_timeout if lane_timeout is UNSET else lane_timeout
        )
        self.idle_in_transaction_timeout = convert_none_to_inf(config.idle_in_transaction_timeout)
        # A request of one statement that ends within this time needs no `Borrower`.
        self.fast_path_limit = min(self.statement_timeout, convert_none_to_inf(config.max_hold))


# Route, time in SQL, time outside SQL, time in SQL after that, and whether it leaks. A tuple
# (benchmark: simulator).
type Request = tuple[Route, float, float, float, bool]


@dataclass(slots=True, eq=False)
class Borrower:
    """A request that may pause, fail or leak. It is its checkout's `proxy_ref`."""

    route: Route
    outside_time: float
    later_sql_time: float
    leaks: bool
    slot: Connection  # a placeholder while detached
    acquired_at: float
    statement_started_at: float = 0.0
    has_leaked: bool = False

    @property
    def in_transaction(self) -> bool:
        return self.outside_time > 0 or self.route.traffic.writes_first

    @property
    def has_checkout(self) -> bool:
        """False once the checkout is released, or ended by `max_hold`."""
        return self.slot.checkout.proxy_ref is self


def has_leaked(slot: Connection) -> bool:
    borrower: Borrower | None = slot.checkout.proxy_ref
    return borrower is not None and borrower.has_leaked
