"""Make the simulated shop in examples/data: 26 weeks of daily sales, and today's stock."""

from pathlib import Path

import numpy as np
import pandas as pd

DATA = Path(__file__).parent / "data"
WEEKDAY_FACTORS = np.array([0.8, 0.8, 0.9, 1.0, 1.2, 1.6, 0.7])

rng = np.random.default_rng(0)
days = pd.date_range("2025-01-06", periods=182)
rates = {
    "0012 milk": 24 * WEEKDAY_FACTORS[days.day_of_week],
    "0045 coffee": np.linspace(5, 11, len(days)) * WEEKDAY_FACTORS[days.day_of_week],
    "0310 oat bars": 6 * WEEKDAY_FACTORS[days.day_of_week] * (days >= "2025-04-01"),
    "0777 saffron": np.full(len(days), 0.3),
}
frames = []
for item, rate in rates.items():
    demand = rng.poisson(rate * rng.gamma(25, 1 / 25, len(days)))
    in_stock = rng.random(len(days)) > 0.02
    sold = np.where(in_stock, demand, demand // 2)
    frame = pd.DataFrame({"date": days, "item": item, "sold": sold, "in_stock": in_stock})
    frames.append(frame[rate > 0])
sales = pd.concat(frames).sort_values("date", kind="stable")
sales.to_csv(DATA / "simulated_sales.csv", index=False, lineterminator="\n")

stock = pd.DataFrame(
    {
        "item": list(rates),
        "on_hand": [30, 12, 9, 1],
        "due_1": [18, 0, 0, 0],
        "pack": [6, 1, 12, 1],
        "order_up_to": [110, 40, 30, 5],
    }
)
stock.to_csv(DATA / "simulated_stock.csv", index=False, lineterminator="\n")
