"""Learn to restock from a log of stock, orders and sales alone, then check it in the simulator.

The log is simulated: a buyer who orders up to about 24, which is too high, with random noise.
"""

import numpy as np
import pandas as pd

import plants
import qcontrol

HOLDING, MARGIN = 1, 9
shop = plants.Inventory("poisson:5", lead_time=2, holding=HOLDING, shortage=MARGIN)


def simulate_order_log(days, rng):
    on_hand, due, rows = 10, 5, []
    for demand in shop.demand.sample(rng, days).astype(int):
        free_capacity = shop.bounds.position - on_hand - due
        order = int(np.clip(24 - on_hand - due + rng.integers(-6, 3), 0, min(free_capacity, 8)))
        sales = min(on_hand, demand)
        rows.append((on_hand, due, order, sales))
        on_hand, due = on_hand - sales + due, order
    return pd.DataFrame(rows, columns=["on_hand", "due", "order", "sales"])


log = simulate_order_log(50_000, np.random.default_rng(0))
# A log never shows lost demand. A margin on each sale is equivalent to a cost on each lost sale.
log["reward"] = MARGIN * log["sales"] - HOLDING * (log["on_hand"] - log["sales"])
log["period"] = 0
learned = qcontrol.train_offline(
    log, observation=["period", "on_hand", "due"], action="order", plant=shop, discount=0.95
)

# The simulator serves only for evaluation. Orders in unlogged states are clipped to the allowed.
exact = qcontrol.solve(shop)
max_orders = np.isfinite(exact.q).sum(axis=1) - 1
median_orders = log.groupby(["on_hand", "due"])["order"].median().round()
states = exact.transitions.grid.centres()[:, 1:].astype(int)
logged_policy = [median_orders.get(tuple(state), 5) for state in states]
for name, orders in [("logged policy", logged_policy), ("learned from the log", learned.greedy)]:
    print(f"{name:21} {-exact.evaluate(np.minimum(orders, max_orders)):.3f} a day")
print(f"{'exact optimum':21} {-exact.value:.3f} a day")
