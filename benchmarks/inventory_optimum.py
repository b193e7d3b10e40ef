"""The Q-learned restocking policy against exact optima, and the compact one against the rules.

Run: python benchmarks/inventory_optimum.py [exact] [compact]
"""

import json
import resource
import time

from common import SHARED, has_public_data, print_table, run_parts

import qcontrol
from plants import Demand, InventoryParameters
from qcontrol.inventory.budgets import FULL_BUDGET
from qcontrol.inventory.compact import CompactSettings, CompactTask, optimize_constant_level
from qcontrol.inventory.policies.simulation import Simulator


def load_reference(name):
    return json.loads((SHARED / "reference" / f"{name}.json").read_text(encoding="utf-8"))


def generate_case_families():
    """Yield each family's name and its cases, as options and the known optimum."""
    for family in ("poisson", "geometric"):
        cases = [case for case in load_reference("lost_sales") if case["demand"] == family]
        yield (
            f"Lost sales, {family}",
            [
                (
                    {"demand": f"{family}:5"}
                    | {key: case[key] for key in ("lead_time", "shortage")},
                    case["optimal"],
                )
                for case in cases
            ],
        )
    backordered = {"lead_time": 0, "shortage": 9, "order_cost": 64, "backorders": True}
    yield (
        "(s, S)",
        [
            (backordered | {"demand": f"poisson:{case['mean']}"}, case["cost"])
            for case in load_reference("s_S")
        ],
    )
    perishable = {"demand": "gamma:4,2", "shortage": 5, "unit_cost": 3, "max_order": 10}
    case_keys = ("lead_time", "shelf_life", "waste", "issue")
    yield (
        "Perishable",
        [
            (perishable | {key: case[key] for key in case_keys}, case["optimal"])
            for case in load_reference("perishable")
        ],
    )
    order_cost_case = {"demand": "poisson:5", "lead_time": 2, "shortage": 14, "order_cost": 5}
    yield "Lost sales, order cost", [(order_cost_case, 11.4631)]


def generate_exact_rows():
    qcontrol.restock(demand="poisson:1", lead_time=1, holding=1, shortage=4)
    for name, cases in generate_case_families():
        gaps, errors, times = [], [], []
        for options, reference_optimum in cases:
            start_time = time.process_time()
            cost = qcontrol.restock(holding=1, **options).cost
            times.append(time.process_time() - start_time)
            gaps.append(cost["learned"] / cost["optimal"] - 1)
            errors.append(abs(cost["optimal"] - reference_optimum))
        yield name, len(cases), f"{max(gaps):.4%}", f"{max(errors):.5f}", max(times), sum(times)


def measure_exact():
    if has_public_data():
        gaps = ["Worst learned gap", "Worst solver error"]
        print_table(
            ["Cases", "Count", *gaps, "Slowest, CPU s", "All, CPU s"], generate_exact_rows()
        )
        print_table(
            ["Peak memory, GB"], [[resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]]
        )


def generate_compact_rows():
    cases = [
        (f"{family}:5", lead_time, shortage)
        for family in ("poisson", "geometric")
        for lead_time in (6, 8, 10)
        for shortage in (4, 39)
    ]
    cases += [("poisson:500", 2, 9), ("negbin:500,150", 4, 19), ("negbin:5000,1000", 30, 19)]
    for demand_model, lead_time, shortage in cases:
        options = {"lead_time": lead_time, "holding": 1, "shortage": shortage}
        runs = qcontrol.restock(
            demand=demand_model, compact=CompactSettings(), **options
        ).plan.performance
        demand, terms = Demand.from_string(demand_model), InventoryParameters(**options)
        tuning = Simulator.from_distribution(
            demand, terms, FULL_BUDGET.tuning_periods, 0, 0
        ).truncate_demands(8)
        task = CompactTask(demand, optimize_constant_level(demand, tuning))
        start = task.build_policy(task.optimize_linear_levels(tuning))
        periods = int(runs["learned"].totals[:, 0].sum())
        initial_cost = (
            Simulator.from_distribution(demand, terms, periods, 0, 1).simulate_policy(start).cost
        )
        capped, learned = runs["capped_base_stock"], runs["learned"]
        extra_cost, half_width = (
            part / capped.cost for part in learned.compute_cost_difference(capped)
        )
        costs = (f"{cost:.5g}" for cost in (capped.cost, initial_cost, learned.cost))
        yield (
            demand_model,
            lead_time,
            shortage,
            *costs,
            f"{extra_cost:+.2%} ± {100 * half_width:.2f}",
        )


def measure_compact():
    costs = ["Capped base stock", "Initial linear policy", "Q-learned"]
    print_table(["Demand", "Lead time", "Shortage", *costs, "Change"], generate_compact_rows())


if __name__ == "__main__":
    run_parts(__doc__, measure_exact, measure_compact)
