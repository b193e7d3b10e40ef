"""Where does a learned table beat the classical rules, and by how much?

Lost sales, Poisson demand of 5 a period, holding 1 and shortage 9. A base-stock rule counts a unit
on order as it counts one on hand. The longer the lead time, the more that costs.
"""

import tempfile

import qcontrol

print("lead time   optimum  Q-learned  capped base stock  base stock")
for lead_time in (1, 2, 3):
    result = qcontrol.restock(demand="poisson:5", lead_time=lead_time, holding=1, shortage=9)
    cost = result.cost
    print(
        f"{lead_time:9} {cost['optimal']:9.4f} {cost['learned']:10.4f} "
        f"{cost['capped_base_stock']:18.4f} {cost['base_stock']:11.4f}"
    )

with tempfile.TemporaryDirectory() as directory:
    result.save(directory)
    policy = qcontrol.load(f"{directory}/policy.json")

print("\nThree states with 14 units on hand and on order, at lead time 3:")
rule = result.plan.rules["base_stock"]
for on_hand, due in [(14, [0, 0]), (4, [5, 5]), (0, [6, 8])]:
    order = policy.order(on_hand, due)
    print(
        f"  on hand {on_hand:2}, due {due}: the table orders {order}, base stock {rule.need(14):g}"
    )
