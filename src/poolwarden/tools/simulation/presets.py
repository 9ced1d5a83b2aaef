"""Built-in scenarios for the common causes of pool exhaustion."""

from dataclasses import replace
from typing import Final

from poolwarden.config import Config, Lane
from poolwarden.tools.simulation.scenario import Database, Scenario, Traffic

_POOL: Final = Config(name="shop", min_size=2)
_API: Final = Traffic(
    name="api",
    rate=60,
    hold=0.05,
    distribution="uniform",
    site="shop/orders.py:31",
    function="list_orders",
    statement="SELECT * FROM orders WHERE customer = ?",
)
_BATCH: Final = Traffic(
    name="batch",
    rate=1,
    hold=15,
    distribution="constant",
    arrivals="even",
    lane="batch",
    start=2,
    busy=20,
    quiet=45,
    site="shop/reports.py:12",
    function="nightly_totals",
    statement="SELECT region, sum(total) FROM orders GROUP BY region",
)
_CART: Final = replace(
    _API,
    rate=4,
    leak=0.2,
    site="shop/cart.py:57",
    function="show_cart",
    statement="SELECT * FROM cart_items WHERE cart = ?",
)
_PAYMENTS: Final = replace(
    _API,
    rate=20,
    outside=0.8,
    hold_after=0.005,
    site="shop/orders.py:88",
    function="pay",
    statement="SELECT total FROM orders WHERE id = ?",
    outside_at="shop/billing.py:41 in charge_card() -> httpx.post",
)

_SCENARIOS: Final = (
    Scenario(
        name="normal",
        description="Short queries, and a pool with spare capacity.",
        pool=_POOL,
        traffic=(_API,),
    ),
    Scenario(
        name="slow-query-storm",
        description="A nightly batch of 15 s queries shares the pool with the API.",
        pool=replace(_POOL, lanes={"batch": Lane(max_size=4, timeout=60)}),
        traffic=(replace(_API, rate=40), _BATCH),
        duration=65,
    ),
    Scenario(
        name="leak",
        description="One request in five never returns its connection.",
        pool=_POOL,
        traffic=(_CART,),
        duration=60,
    ),
    Scenario(
        name="undersized",
        description="Healthy 50 ms queries arrive at 1.5 times the pool's capacity.",
        pool=_POOL,
        traffic=(replace(_API, rate=300),),
    ),
    Scenario(
        name="external-call",
        description="Each request calls a payment service with its transaction open.",
        pool=_POOL,
        traffic=(_PAYMENTS,),
    ),
    Scenario(
        name="idle-drop",
        description="Traffic pauses, and a load balancer drops connections idle for 350 s.",
        pool=replace(_POOL, min_size=10),
        database=Database(idle_drop=350),
        traffic=(replace(_API, busy=60, quiet=360),),
        duration=480,
    ),
    Scenario(
        name="fleet",
        description="Ten instances of 20 start one by one, against a server that allows 100.",
        pool=replace(_POOL, max_size=20, budget=95),
        database=Database(max_connections=100),
        traffic=(replace(_API, rate=1300),),
        instances=10,
        stagger=2,
        duration=60,
    ),
)
PRESETS: Final = {scenario.name: scenario for scenario in _SCENARIOS}
