"""How fast restocking simulates, reads and orders.

Run: python benchmarks/inventory_speed.py [simulation] [commands] [release] [scaling]
The peer needs `pip install inventorize`. The part `release` needs QCONTROL_RELEASED, the path of a
checkout of the released version with its own .venv.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from common import SHARED, measure_process, print_table, run_parts

from plants import Demand, InventoryParameters
from qcontrol.inventory.policies.baselines import Rule
from qcontrol.inventory.policies.simulation import Simulator

DATA = SHARED / "data" / "demand"
COSTS = ["--holding", "0.2", "--shortage", "1"]
READ_CODE = (
    "import sys; from qcontrol.readers.sales.history import read_history; "
    "from qcontrol.readers.options import SalesReadOptions; "
    "read_history(sys.argv[1], SalesReadOptions())"
)
# Prints the CPU seconds of a call, after a smaller one that loads the compiled code.
TIMING_CODE = """
import json, time, qcontrol
def order_parts(name):
    options = {{"fill_rate": 0.95, "backtest": False, "workers": 1}}
    items = qcontrol.restock(f"{{name}}.csv", stock=f"{{name}}_stock.csv", **options).items
    fill_rates = [item.expected_fill_rate for item in items if item.expected_cost]
    return sum(item.expected_cost or 0 for item in items), min(fill_rates)
def run_study(**options):
    study = qcontrol.granularity("inventory", workers=1, progress=False, **options)
    return study.to_pandas().groupby("states")["cost"].mean().min()
{warm_up}
start_time = time.process_time()
quality = {call}
print(json.dumps([time.process_time() - start_time, quality]))
"""


def measure_simulation():
    demands = Demand.poisson(5).sample(np.random.default_rng(0), 5_000_000)
    simulator = Simulator(InventoryParameters(lead_time=2, holding=1, shortage=9), demands)
    qcontrol_rate = len(demands) / min(
        timeit.repeat(lambda: simulator.simulate_policy(Rule(19)), number=1, repeat=5)
    )
    header = ["Base stock at lead time 2", "Periods a second", "Ratio"]
    if importlib.util.find_spec("inventorize") is None:
        print_table(header, [["qcontrol", qcontrol_rate, "inventorize is not installed"]])
        return
    import inventorize

    def run_peer():
        with warnings.catch_warnings(record=True):
            inventorize.sim_base_pois(demands[:100_000], 5, 2, 0.95, Base=19)

    peer_rate = 100_000 / min(timeit.repeat(run_peer, number=1, repeat=5))
    print_table(
        header,
        [["inventorize", peer_rate, 1], ["qcontrol", qcontrol_rate, qcontrol_rate / peer_rate]],
    )


def measure_command(name, directory, *arguments):
    seconds, megabytes = measure_process(arguments, directory)
    return name, seconds, megabytes / 1024


def simulate_sales(items, periods, step, rng):
    levels = rng.lognormal(0.5, 1.2, (items, 1))
    season = 1 + 0.3 * np.sin(np.arange(periods) * step * 2 * np.pi / 364)
    sales = rng.poisson(levels * season * rng.gamma(5, 0.2, (items, periods)))
    dates = pd.date_range("2021-01-04", periods=periods, freq=f"{step}D").strftime("%Y-%m-%d")
    return pd.DataFrame(sales, pd.Index([f"{n:06}" for n in range(items)], name="item"), dates)


def write_inputs(directory):
    rng = np.random.default_rng(0)
    for items in (600, 6000):
        simulate_sales(items, 157, 7, rng).to_csv(f"{directory}/weekly{items}.csv")
    simulate_sales(600, 730, 1, rng).to_csv(f"{directory}/daily.csv")
    lines = simulate_sales(5000, 1000, 1, rng).rename_axis(columns="date").stack()
    lines.rename("quantity").to_csv(f"{directory}/long.csv")


def generate_command_rows(directory):
    restock = ["-m", "qcontrol", "restock", *COSTS, "--lead-time"]
    for name in ("may compile", "again"):
        yield measure_command(
            f"poisson:5, lead time 4, {name}", directory, *restock, 4, "--demand", "poisson:5"
        )
    if SHARED.is_dir():
        vn2 = [*restock, 2, DATA / "vn2_sales_weekly.csv", "--in-stock", DATA / "vn2_in_stock.csv"]
        yield measure_command("VN2, 599 items, no back-test", directory, *vn2, "--no-backtest")
        yield measure_command("VN2, 599 items", directory, *vn2)
    for items in (600, 6000):
        weekly = [*restock, 2, f"weekly{items}.csv"]
        yield measure_command(
            f"{items:,} simulated items, no back-test", directory, *weekly, "--no-backtest"
        )
        yield measure_command(f"{items:,} simulated items", directory, *weekly)
    yield measure_command("600 items by day, lead time 14", directory, *restock, 14, "daily.csv")
    yield measure_command("Reading 5 million lines", directory, "-c", READ_CODE, "long.csv")
    yield measure_command(
        "Orders from them, no back-test", directory, *restock, 2, "long.csv", "--no-backtest"
    )


def measure_commands():
    with tempfile.TemporaryDirectory() as directory:
        # Made in another process, whose memory would otherwise count towards each command's.
        with ProcessPoolExecutor(1) as process:
            process.submit(write_inputs, directory).result()
        header = ["Whole command, compiled code cached", "Seconds", "Largest process, GB"]
        print_table(header, generate_command_rows(directory))


def write_spare_parts(path_stem, item_count):
    """Write three years of intermittent weekly sales, and each item's lead time and costs."""
    rng, shape = np.random.default_rng(0), (item_count, 156)
    sale_probabilities = rng.uniform(0.05, 0.4, (item_count, 1))
    sizes = rng.geometric(1 / rng.uniform(1, 8, (item_count, 1)), shape)
    dates = pd.date_range("2021-01-04", periods=shape[1], freq="7D").strftime("%Y-%m-%d")
    index = pd.Index([f"part{number}" for number in range(item_count)], name="item")
    sales = pd.DataFrame(sizes * (rng.random(shape) < sale_probabilities), index, dates)
    sales.to_csv(f"{path_stem}.csv")
    stock = {
        "on_hand": rng.integers(0, 20, item_count),
        "lead_time": rng.integers(1, 21, item_count),
        "holding": rng.lognormal(-3, 1, item_count).round(4),
        "order_cost": rng.choice([0, 2, 5, 20], item_count),
        "min_order": rng.choice([0, 0, 5, 10], item_count),
    }
    pd.DataFrame(stock, index).to_csv(f"{path_stem}_stock.csv")


def measure_call(checkout, directory, warm_up, call):
    """Return the CPU seconds and the result of `call`, in `checkout` or else in this version."""
    python = Path(checkout, ".venv/bin/python") if checkout else sys.executable
    environment = os.environ | {"PYTHONPATH": checkout or str(Path(__file__).resolve().parents[1])}
    command = [python, "-c", TIMING_CODE.format(warm_up=warm_up, call=call)]
    return json.loads(subprocess.check_output(command, cwd=directory, env=environment))


def measure_release():
    if not (released := os.environ.get("QCONTROL_RELEASED")):
        print("\nSkipped: this needs QCONTROL_RELEASED.")
        return
    checkouts = str(Path(released).resolve()), None
    parts_warm_up, study_warm_up = (
        "order_parts('parts6')",
        "run_study(bins=[3], seeds=2, steps=[1e5])",
    )
    with tempfile.TemporaryDirectory() as directory:
        for item_count in (6, 20, 3000):
            write_spare_parts(f"{directory}/parts{item_count}", item_count)
        with ThreadPoolExecutor(1) as thread:  # the longest call runs beside the others
            catalogue = thread.submit(
                measure_call, None, directory, parts_warm_up, "order_parts('parts3000')"
            )
            studies = [
                measure_call(checkout, directory, study_warm_up, "run_study()")
                for checkout in checkouts
            ]
            (old_seconds, old_quality), (_, new_quality) = (
                measure_call(checkout, directory, parts_warm_up, "order_parts('parts20')")
                for checkout in checkouts
            )
        new_seconds, _ = catalogue.result()
    rows = [
        ("Spare parts, CPU s per item (20; 3,000)", old_seconds / 20, new_seconds / 3000),
        ("Expected cost of the same 20", old_quality[0], new_quality[0]),
        ("Their lowest fill rate, for 0.95", old_quality[1], new_quality[1]),
        ("Inventory granularity study, CPU s", studies[0][0], studies[1][0]),
        ("Mean cost on its best grid", studies[0][1], studies[1][1]),
    ]
    print_table(
        ["Work", "Released", "This version", "Ratio"],
        ([name, f"{old:.4g}", f"{new:.4g}", f"{old / new:.3f}"] for name, old, new in rows),
    )


def write_weekly_sales(path, item_count):
    simulate_sales(item_count, 157, 7, np.random.default_rng(0)).to_csv(path)


def generate_scaling_rows(directory):
    restock = ["-m", "qcontrol", "restock", *COSTS, "--lead-time", 2, "--on-hand", 0]
    for item_count in (10_000, 100_000):
        path = f"{directory}/weekly{item_count}.csv"
        with ProcessPoolExecutor(1) as process:
            process.submit(write_weekly_sales, path, item_count).result()
        for name, options in (("no back-test", ["--no-backtest"]), ("back-test", [])):
            arguments = *restock, path, *options, "--out", f"out{item_count}{len(options)}"
            yield measure_command(f"{item_count:,} weekly items, {name}", directory, *arguments)


def measure_scaling():
    with tempfile.TemporaryDirectory() as directory:
        header = ["Whole command", "Seconds", "Largest process, GB"]
        print_table(header, generate_scaling_rows(directory))


if __name__ == "__main__":
    run_parts(__doc__, measure_simulation, measure_commands, measure_release, measure_scaling)
