"""The class names and attribute keys under which built-in types enter a fingerprint.

The strings are part of saved format 1 and never change. Each key is paired with an attribute
access, so renaming a class or an attribute leaves every fingerprint unchanged.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from plants.base import Axis, Plant
from plants.grid_world import GridWorld
from plants.inventory.dynamics import InventoryParameters
from plants.inventory.plant import Inventory, InventoryBounds
from plants.processes.base import OperatingConditions, Process
from qcontrol.discretizer.grid import Discretizer
from qcontrol.learning.learners.agents import Replay, TDAgent
from qcontrol.learning.learners.rollouts import PairedRollouts
from qcontrol.learning.learners.schedules import Exponential, Linear, VisitCount
from qcontrol.learning.learners.sweeps import PairedSweeps
lazy from plants.processes.linear import LinearProcess
lazy from plants.processes.nonlinear import NonlinearProcess


class _Declaration(NamedTuple):
    class_name: str
    keys_by_attribute: dict[str, str]


class _AttributeNames:
    """A stand-in for an instance, each of whose attributes evaluates to its own name."""

    def __getattr__(self, name: str) -> str:
        return name


def get_class_name(cls: type) -> str:
    """Return the declared name of `cls`. An undeclared class has its Python name."""
    declaration = _get_declarations(cls).get(cls)
    return declaration.class_name if declaration else cls.__name__


def rename_to_keys(cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `attributes` of an instance of `cls` by their declared keys, sorted.

    An undeclared attribute, such as one that a user's subclass adds, keeps its name.
    """
    declarations, keys = _get_declarations(cls), dict[str, str]()
    for base in filter(declarations.__contains__, cls.__mro__):
        keys |= declarations[base].keys_by_attribute
    renamed = {keys.get(name, name): value for name, value in attributes.items()}
    return {key: renamed[key] for key in sorted(renamed)}


def _get_declarations(cls: type) -> dict[type, _Declaration]:
    # The process classes import SciPy, which a study of a plant does not otherwise need.
    return _declare_processes() if issubclass(cls, Process) else _DECLARATIONS


def _declare_type[Instance](
    cls: type[Instance], class_name: str, read_fields: Callable[[Instance], Mapping[str, object]]
) -> dict[type, _Declaration]:
    names: Any = _AttributeNames()
    keys = {str(attribute): key for key, attribute in read_fields(names).items()}
    return {cls: _Declaration(class_name, keys)}


def _read_timed_schedule(schedule: Linear | Exponential) -> dict[str, object]:
    return {
        "start": schedule.start,
        "end": schedule.end,
        "steps": schedule.steps,
        "episodes": schedule.episodes,
    }


_DECLARATIONS = {
    **_declare_type(
        Axis,
        "Axis",
        lambda axis: {"name": axis.name, "low": axis.low, "high": axis.high, "whole": axis.whole},
    ),
    **_declare_type(
        Plant,
        "Plant",
        lambda plant: {
            "step": plant.step,
            "allowed": plant.allowed,
            "start": plant.start,
            "disturbance": plant.disturbance,
            "observed": plant.observed,
            "action_names": plant.action_names,
            "parameters": plant.parameters,
            "max_steps": plant.max_steps,
            "terminates": plant.terminates,
            "name": plant.name,
            "_states": plant._states,
        },
    ),
    **_declare_type(
        GridWorld, "GridWorld", lambda world: {"rows": world.rows, "shape": world.shape}
    ),
    **_declare_type(
        Inventory,
        "Inventory",
        lambda inventory: {
            "demand": inventory.demand,
            "terms": inventory.terms,
            "bounds": inventory.bounds,
            "quantities": inventory.quantities,
        },
    ),
    **_declare_type(
        InventoryBounds,
        "Bounds",
        lambda bounds: {
            "order": bounds.max_order,
            "position": bounds.position,
            "owed": bounds.max_backorders,
        },
    ),
    **_declare_type(
        InventoryParameters,
        "Terms",
        lambda terms: {
            "lead_time": terms.lead_time,
            "holding": terms.holding,
            "shortage": terms.shortage,
            "order_cost": terms.order_cost,
            "unit_cost": terms.unit_cost,
            "waste": terms.waste,
            "backorders": terms.backorders,
            "review": terms.review,
            "pack": terms.pack,
            "min_order": terms.min_order,
            "max_order": terms.max_order,
            "capacity": terms.capacity,
            "shelf_life": terms.shelf_life,
            "issue": terms.issue,
        },
    ),
    **_declare_type(
        OperatingConditions,
        "Conditions",
        lambda conditions: {
            "limits": conditions.limits,
            "setpoints": conditions.setpoints,
            "noise": conditions.noise,
            "dt": conditions.dt,
            "duration": conditions.duration,
            "time_unit": conditions.time_unit,
            "input_unit": conditions.input_unit,
            "output_unit": conditions.output_unit,
        },
    ),
    **_declare_type(
        Discretizer,
        "Discretizer",
        lambda grid: {
            "names": grid.names,
            "edges": grid.edges,
            "shape": grid.shape,
            "size": grid.size,
            "clips": grid.clips,
            "layout": grid.layout,
        },
    ),
    **_declare_type(
        TDAgent,
        "TrajectoryAgent",
        lambda agent: {
            "learning_rate": agent.learning_rate,
            "discount": agent.discount,
            "epsilon": agent.epsilon,
            "initial_value": agent.initial_value,
            "double": agent.double,
            "n_step": agent.n_step,
            "replay": agent.replay,
            "target_every": agent.target_every,
            "planning": agent.planning,
        },
    ),
    **_declare_type(
        Replay,
        "Replay",
        lambda replay: {
            "capacity": replay.capacity,
            "batch": replay.batch,
            "warm_up": replay.warm_up,
        },
    ),
    **_declare_type(Linear, "Linear", _read_timed_schedule),
    **_declare_type(Exponential, "Exponential", _read_timed_schedule),
    **_declare_type(
        VisitCount,
        "VisitCount",
        lambda schedule: {
            "scale": schedule.scale,
            "power": schedule.power,
            "start": schedule.start,
            "end": schedule.end,
        },
    ),
    **_declare_type(
        PairedRollouts,
        "PairedRollouts",
        lambda agent: {
            "horizon": agent.horizon,
            "discount": agent.discount,
            "hold": agent.hold,
            "min_samples": agent.min_samples,
            "confidence": agent.confidence,
            "initial": agent.initial,
            "neighbours": agent.neighbours,
            "round_steps": agent.round_steps,
            "workers": agent.workers,
        },
    ),
    **_declare_type(
        PairedSweeps,
        "PairedSweeps",
        lambda agent: {
            "discount": agent.discount,
            "memory": agent.memory,
            "stratified": agent.stratified,
        },
    ),
}


@functools.cache
def _declare_processes() -> dict[type, _Declaration]:
    return {
        **_declare_type(
            Process,  # type: ignore[type-abstract]
            "Process",
            lambda process: {
                "dead_time": process.dead_time,
                "rest_input": process.rest_input,
                "conditions": process.conditions,
                "name": process.name,
            },
        ),
        **_declare_type(
            LinearProcess,
            "LinearProcess",
            lambda process: {
                "a": process.a,
                "b": process.b,
                "c": process.c,
                "d": process.d,
                "period": process.period,
                "rest_output": process.rest_output,
            },
        ),
        **_declare_type(
            NonlinearProcess,
            "NonlinearProcess",
            lambda process: {
                "derivative": process.derivative,
                "guess": process.guess,
                "output": process.output,
                "parameters": process.parameters,
            },
        ),
    }
