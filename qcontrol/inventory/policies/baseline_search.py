"""Integer pattern search over a policy's parameters, for costs simulated on common demands."""

import functools
import math
from collections.abc import Callable, Iterable

from plants.inventory.demand import Demand
from plants.inventory.dynamics import InventoryParameters
from qcontrol.inventory.policies.performance import Performance

MAX_SEARCH_ITERATIONS = 200
FILL_RATE_PENALTY = 1e30  # any violation of a fill-rate target outweighs any cost
_STEPS_PER_SD = 32
_MIN_RELATIVE_SPREAD = 1e-7
_MOVES_BEFORE_DOUBLING = 3
_MAX_SECANT_ITERATIONS = 48
_PLATEAU_STEPS = 2**24


def compute_penalized_cost(performance: Performance, fill_rate: float | None) -> float:
    """Return the cost or, below the target `fill_rate`, a penalty that grows with the shortfall."""
    shortfall = 0.0 if fill_rate is None else fill_rate - performance.fill_rate
    return FILL_RATE_PENALTY * (1 + shortfall) if shortfall > 0 else performance.cost


def compute_demand_spread(demand: Demand) -> float:
    """Return the standard deviation, with a floor that keeps search steps above rounding error."""
    return max(demand.standard_deviation, _MIN_RELATIVE_SPREAD * demand.mean)


def compute_search_resolution(demand: Demand, terms: InventoryParameters) -> float:
    """Return the smallest step by which the search changes a level."""
    resolution = compute_demand_spread(demand) / _STEPS_PER_SD
    if demand.is_integer and terms.pack % 1 == 0:
        return max(1.0, resolution // 1)
    return float(2.0 ** math.floor(math.log2(resolution)))


def compute_initial_step(demand: Demand, terms: InventoryParameters) -> float:
    """Return a change of level that is large enough to affect the cost."""
    horizon_sd = demand.standard_deviation * math.sqrt(terms.lead_time + terms.review)
    return (
        max(
            horizon_sd,
            max(terms.smallest_order, terms.compute_economic_order_quantity(demand.mean)) / 3,
        )
        / 2
    )


def minimize_unimodal(cost: Callable[[int], float], start: int, step: int) -> int:
    """Return the integer that minimizes a unimodal `cost`, by pattern search."""
    cost = functools.cache(cost)
    best = _search_pattern(cost, start, max(1, step))
    distance = max(1, step) * _PLATEAU_STEPS
    # Far below a fill-rate target, the penalty may be constant.
    if cost(best) >= FILL_RATE_PENALTY > cost(best + distance):
        return _search_pattern(cost, best + distance, distance // 2)
    return best


def _search_pattern(cost: Callable[[int], float], start: int, step: int) -> int:
    best, direction, move_count = start, 1, 0
    for _ in range(MAX_SEARCH_ITERATIONS):
        if cost(best + direction * step) < cost(best):
            best, move_count = best + direction * step, move_count + 1
            step *= 2 if move_count >= _MOVES_BEFORE_DOUBLING else 1
        elif cost(best - direction * step) < cost(best):
            best, direction, move_count = best - direction * step, -direction, 1
        elif step == 1:
            break
        else:
            step, move_count = step // 2, 0
    return best


def find_lowest_feasible(
    measure_unmet_ratio: Callable[[int], float], start: int, step: int, tolerance: float = 0.0
) -> int:
    """Return the lowest level whose unmet demand, over the allowed amount, is at most 1.

    The logarithm of the ratio is nearly linear in the level, so a safeguarded secant method needs
    few simulations. It also stops at a ratio within `tolerance` of 1. If no level is feasible, it
    returns the lowest one visited that attains the best ratio.
    """
    logs: dict[int, float] = {}
    level, step, low, high = start, max(1, step), -math.inf, math.inf
    for _ in range(_MAX_SECANT_ITERATIONS):
        logs[level] = math.log(max(measure_unmet_ratio(level), 1e-3))
        low, high = (low, level) if logs[level] <= 0 else (level, high)
        if -tolerance < logs[level] <= 0 or high - low <= 1:
            break
        if high - low < math.inf:
            fraction = (logs[int(low)] + tolerance / 2) / (logs[int(low)] - logs[int(high)])
            level = int(
                low + min(math.ceil((high - low) * min(max(fraction, 0.2), 0.8)), high - low - 1)
            )
            continue
        if len(logs) > 1:
            decrease = abs(logs[level] - list(logs.values())[-2])
            step = math.ceil(step * min(max(abs(logs[level]) / (decrease or 1e-9), 0.5), 8))
        if step > _PLATEAU_STEPS**2:
            break
        level += step if logs[level] > 0 else -step
    if high < math.inf:
        # Without any demand in the sample, every level is feasible.
        return int(high) if low > -math.inf or logs[level] > -tolerance else start
    return min(level for level, log in logs.items() if log <= min(logs.values()) + 1e-3)


def minimize_level_and_shape(
    coarse_cost: Callable[[int, int], float],
    fine_cost: Callable[[int, int], float],
    level: int,
    step: int,
    shapes: Iterable[int],
) -> tuple[int, int]:
    """Return the best level and shape parameter, such as a cap or a lot size.

    The cost is unimodal in the level but not in the shape. So each of `shapes` is evaluated with
    `coarse_cost`, and the best local minima are refined with `fine_cost`.
    """
    coarse_cost, fine_cost = functools.cache(coarse_cost), functools.cache(fine_cost)
    best_levels: dict[int, int] = {}

    def optimize_level(cost: Callable[[int, int], float], shape: int, start: int, step: int) -> int:
        best_levels[shape] = minimize_unimodal(lambda level: cost(level, shape), start, step)
        return best_levels[shape]

    def compute_profile_cost(shape: int) -> float:
        if shape < candidates[0]:
            return math.inf
        start = best_levels[min(best_levels, key=lambda visited: abs(visited - shape))]
        return fine_cost(optimize_level(fine_cost, shape, start, step // 4), shape)

    candidates = sorted(set(shapes))
    for shape in candidates:
        level = optimize_level(coarse_cost, shape, level, step)
    costs = [coarse_cost(best_levels[shape], shape) for shape in candidates]
    local_minima = [
        index
        for index, cost in enumerate(costs)
        if cost == min(costs[max(index - 1, 0) : index + 2])
    ]
    refined_shapes = []
    for index in sorted(local_minima, key=costs.__getitem__)[:2]:
        if costs[index] <= 1.02 * min(costs):
            shape, bracket = candidates[index], candidates[max(index - 1, 0) : index + 2]
            if len(candidates) > 1:
                shape_step = (bracket[-1] - bracket[0]) // 4
                shape = minimize_unimodal(compute_profile_cost, shape, shape_step)
            refined_shapes.append(shape)
    shape = min(refined_shapes, key=compute_profile_cost)
    return best_levels[shape], shape
